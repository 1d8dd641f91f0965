"""The bubblewrap back end. Each sandbox is forked from a long-lived server that runs inside bubblewrap."""

import atexit
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple
from weakref import WeakSet

from rollyard.base.venvs import Python
from rollyard.env.sandbox import dependencies, system_python
from rollyard.env.sandbox.link import (
    ENVIRONMENT_VARIABLES,
    CannotStart,
    Link,
    SocketLink,
    guest_program,
    guest_setup,
    send_handshake,
    wait_until_ready,
)
from rollyard.env.sandbox.spec import SandboxSpec

NOBODY = 65534
"""The user and group id of `nobody`."""

_START_TIMEOUT_SECONDS = 60
_MAX_IDLE_SERVERS = 8
_SYSTEM_PATHS = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"]
_GENERATED_FILES = {
    "/etc/passwd": "sandbox:x:1000:1000::/work:/bin/sh\n",
    "/etc/group": "sandbox:x:1000:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n",
    "/etc/nsswitch.conf": "hosts: files dns\n",
}
_NETWORK_PATHS = ["/etc/resolv.conf", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust"]


class _ServerKey(NamedTuple):
    """What the sandboxes of one fork server have in common."""

    network: bool = False
    dependencies: tuple[str, ...] = ()


class _ForkServer:
    """The host's handle on a running `guest/fork_server.py`.

    The server exits, and every sandbox with it, when the control socket closes, which includes this process dying.
    """

    def __init__(self, network: bool, venv: Path | None) -> None:
        _bwrap()  # these raise if a program is missing, before anything is opened
        system_python.executable()
        self._has_venv = venv is not None
        self._control, server_end = socket.socketpair()
        self._spare: tuple[SandboxSpec, Link] | None = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.taken: WeakSet[Link] = WeakSet()
        """The links that have been given out, and that someone still has."""
        self.cleanups = ExitStack()
        with server_end, ExitStack() as stack:
            files = {}
            for path, text in _GENERATED_FILES.items():
                files[path] = stack.enter_context(_temporary_file_with(text)).fileno()
            # The program is passed as a file and not as an argument, which `ps` would show inside.
            entry = f"guest.fork_server.serve_forks({network})"
            program = stack.enter_context(_temporary_file_with(guest_program(entry))).fileno()
            python = [system_python.executable(), "-I", "-X", "utf8", "-c", f"exec(open({program}).read())"]
            command, user = _server_command(_bwrap_options(network, files), python, venv)
            self.process = subprocess.Popen(
                command,
                stdin=server_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=[*files.values(), program],
                cwd="/",
                env={"PATH": system_python.PATH, **ENVIRONMENT_VARIABLES},
                start_new_session=True,
                **user,
            )

    def take(self, spec: SandboxSpec) -> Link:
        """Return an unused sandbox, and fork a spare so that it is ready if the next call has the same spec."""
        link = self._take_spare(spec) or self._fork(spec)
        self._spare = spec, self._fork(spec)
        self.taken.add(link)
        return link

    def _take_spare(self, spec: SandboxSpec) -> Link | None:
        """The spare sandbox if it has this spec. A spare with another spec is closed."""
        if not self._spare:
            return None
        spare_spec, link = self._spare
        if spare_spec == spec:
            return link
        link.close()
        return None

    def _fork(self, spec: SandboxSpec) -> Link:
        host_end, guest_end = socket.socketpair()
        venv = dependencies.MOUNT if self._has_venv else None
        setup = guest_setup(spec, venv=venv, RLIMIT_NPROC=spec.processes + 1)  # one more for the guest itself
        link = send_handshake(SocketLink(outgoing=host_end, incoming=host_end), setup)
        with guest_end:
            try:
                socket.send_fds(self._control, [b"."], [guest_end.fileno()])
            except OSError:
                self.process.wait()  # the caller will find the link dead, and `read_stderr` will say why
        return link

    def read_stderr(self) -> str:
        """The start of what the server has printed to stderr."""
        if self._stderr.closed:
            return ""
        return os.pread(self._stderr.fileno(), 1000, 0).decode(errors="replace").strip()

    def close(self) -> None:
        if self._spare:
            _, spare_link = self._spare
            spare_link.close()
        self._control.close()
        self._stderr.close()
        self.process.wait()
        self.cleanups.close()


_servers: dict[_ServerKey, _ForkServer] = {}
"""The running fork servers. The most recently used is last."""
_lock = threading.Lock()


def start(spec: SandboxSpec) -> Link:
    """Fork a sandbox, first starting its fork server if that is not running."""
    if spec.needs_container:
        raise CannotStart("it cannot run an image")
    key = _ServerKey(spec.network, tuple(sorted(spec.dependencies)))
    with ExitStack() as stack:
        venv = _hold_venv(spec, stack)  # outside the lock, since installing must not hold up other sandboxes
        with _lock:
            server = _servers.pop(key, None)
            if server and server.process.poll() is not None:
                server.close()
                server = None
            if not server:
                _stop_idle_servers()
                server = _ForkServer(spec.network, venv)
                server.cleanups.enter_context(stack.pop_all())
            _servers[key] = server
            link = server.take(spec)
    return wait_until_ready(link, _START_TIMEOUT_SECONDS, server.read_stderr)


def _hold_venv(spec: SandboxSpec, stack: ExitStack) -> Path | None:
    if not spec.dependencies:
        return None
    _bwrap()  # so that nothing is installed for a back end that is missing
    python = Python(system_python.version())
    return dependencies.hold_venv(spec.dependencies, python, system_python.executable(), stack)


def _stop_idle_servers() -> None:
    """Stop all but the most recent of the servers that have no sandbox. Every task may have its own dependencies."""
    idle = [key for key, server in _servers.items() if not server.taken]
    for key in idle[:-_MAX_IDLE_SERVERS]:
        _servers.pop(key).close()


@atexit.register
def stop() -> None:
    """Stop the fork servers, and with them all their sandboxes."""
    while _servers:
        _, server = _servers.popitem()
        server.close()


def _bwrap() -> str:
    found = shutil.which("bwrap")
    if not found:
        raise CannotStart("it is not installed")
    return found


def _server_command(options: list[str], python: list[str], venv: Path | None) -> tuple[list[str], dict[str, Any]]:
    """The command that runs `python` in bubblewrap, and the arguments of `Popen` that choose its user.

    Root runs it as `nobody`, because the kernel exempts the host's root from the process limit, whatever its id inside.
    """
    is_root = os.getuid() == 0
    source = Path("/mnt") if venv and is_root else venv
    mount = ["--ro-bind", str(source), dependencies.MOUNT] if source else []
    command = [_bwrap(), *mount, *options, *python]
    if not is_root:
        return command, {}
    if not venv:
        return command, {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    # `nobody` cannot reach into Rollyard's home. So an outer bubblewrap puts the venv within reach, then drops root.
    outer = [_bwrap(), "--dev-bind", "/", "/", "--ro-bind", str(venv), str(source)]
    drop_root = f"import os, sys; os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})"
    then_run = "os.execv(sys.argv[1], sys.argv[1:])"
    return [*outer, python[0], "-I", "-S", "-c", f"{drop_root}; {then_run}", *command], {}


def _temporary_file_with(text: str) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    os.pwrite(file.fileno(), text.encode(), 0)
    return file


def system_mounts(*, network: bool) -> list[str]:
    """The bubblewrap options that mount the system's programs and libraries, read-only."""
    paths = _SYSTEM_PATHS + _NETWORK_PATHS if network else _SYSTEM_PATHS
    options = []
    for path in paths:
        if path in _SYSTEM_PATHS and Path(path).is_symlink():
            options += ["--symlink", str(Path(path).readlink()), path]
        else:
            options += ["--dir", str(Path(path).parent), "--ro-bind-try", path, path]
    return options


def _bwrap_options(network: bool, files: dict[str, int]) -> list[str]:
    """The fork server's bubblewrap options. `files` maps paths to create to descriptors that hold their content."""
    options = ["--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--hostname", "sandbox"]
    options += ["--uid", "1000", "--gid", "1000", "--proc", "/proc"]
    if network:
        options.append("--share-net")
    options += system_mounts(network=network)
    for path, descriptor in files.items():
        options += ["--file", str(descriptor), path]
    # Not bubblewrap's own /dev, which is writable and has terminals: all the sandboxes would share those.
    for device in ("null", "zero", "full", "random", "urandom"):
        options += ["--dev-bind", f"/dev/{device}", f"/dev/{device}"]
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        options += ["--symlink", f"/proc/self/fd{target}", f"/dev/{name}"]
    return [*options, "--dir", "/dev/shm", "--dir", "/tmp", "--dir", "/work", "--remount-ro", "/", "--"]
