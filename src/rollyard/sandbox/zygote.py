"""The warm fork server that runs inside bubblewrap. For each socket it is handed, it forks a sandbox to serve it.

Bubblewrap hides the host. A fork alone would let files and daemons pass from one sandbox to the next, so each also
gets namespaces and a file system of its own. This process never reads from those sockets: no sandbox can inherit
another's code in its memory. Like `guest.py`, it uses the standard library alone.
"""

from __future__ import annotations

import _socket
import ctypes
import fcntl
import gc
import os
import signal
import struct
from typing import Any, NoReturn

from rollyard.sandbox.guest import Agent, libc, receive, send

_NEW = {"mount": 0x20000, "uts": 0x4000000, "ipc": 0x8000000, "user": 0x10000000, "pid": 0x20000000, "net": 0x40000000}
_MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_BIND = 2, 4, 8, 4096
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CAPABILITY_VERSION_3 = 0x20080522
_MOST_FILES = 20_000

_CAPABILITY_HEADER = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
_NO_CAPABILITIES = (ctypes.c_uint32 * 6)()


def serve_forks(network: bool) -> NoReturn:
    control = _socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the sandboxes
    for name in ("unshare", "mount", "capset", "prctl"):  # looked up once, here, and not in every fork
        getattr(libc, name)
    compile("", "", "exec")  # likewise the compiler's own start-up
    gc.freeze()
    while True:
        _, passed, _, _ = control.recvmsg(1, _socket.CMSG_SPACE(4))
        if not passed:
            os._exit(0)
        [link] = struct.unpack("i", passed[0][2])
        try:
            if os.fork() == 0:
                _sandbox(link, network)
        except OSError as error:
            send(link, {"error": str(error)})
        os.close(link)


def _sandbox(link: int, network: bool) -> NoReturn:
    try:
        os.dup2(1, 0)  # closes the control socket
        limits = receive(link)
        try:
            _isolate(limits, network)
        except OSError as error:
            send(link, {"error": str(error)})
        else:
            Agent(link, link, limits).serve()
    finally:
        os._exit(0)


def _isolate(limits: dict[str, Any], network: bool) -> None:
    """Returns in a new process: number 1 of its namespace, with no privileges."""
    user, group = os.getuid(), os.getgid()
    _check("unshare", libc.unshare(sum(flag for kind, flag in _NEW.items() if kind != "net" or not network)))
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{user} {user} 1")
    _write("/proc/self/gid_map", f"{group} {group} 1")
    if os.fork():
        os._exit(0)
    _mount("proc", "/proc", "proc", _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    # In a user namespace of its own making, the code could mount as much memory as it liked.
    _write("/proc/sys/user/max_user_namespaces", "0")
    _mount("tmpfs", "/work", "tmpfs", _MS_NOSUID | _MS_NODEV, f"size={limits['disk']},nr_inodes={_MOST_FILES}")
    for name, place in (("shm", "/dev/shm"), ("tmp", "/tmp"), ("work", "/work")):  # three views, one quota
        os.mkdir(f"/work/{name}")
        _mount(f"/work/{name}", place, "", _MS_BIND)
    os.chdir("/work")
    if not network:  # a loopback of its own, for code that tests a server
        probe = _socket.socket()
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        probe.close()
    _check("capset", libc.capset(_CAPABILITY_HEADER, _NO_CAPABILITIES))


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    _check(f"mount {target}", libc.mount(source.encode(), target.encode(), kind.encode(), flags, options.encode()))


def _write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    os.write(descriptor, text.encode())
    os.close(descriptor)


def _check(what: str, result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
