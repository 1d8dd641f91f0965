"""The guest's main loop, which serves the host's requests."""

from __future__ import annotations

import base64
import gc
import os
import pwd
import signal
import stat
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable, Iterator, NoReturn

from rollyard.env.sandbox.guest import files
from rollyard.env.sandbox.guest.listeners import Listeners
from rollyard.env.sandbox.guest.messages import receive, send
from rollyard.env.sandbox.guest.processes import CommandTimer, Processes
from rollyard.env.sandbox.guest.script import libc
from rollyard.env.sandbox.guest.shell import Shell
from rollyard.env.sandbox.guest.streams import MAX_OUTPUT_BYTES, EventLoop, Input, Output

_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.25
_BACKDATE_SECONDS = 60
_ABORTED = "aborted"


class Guest:
    """Serves the host's requests, one at a time. The method `do_<action>` handles each action.

    `setup` is the host's handshake, which `link.guest_setup` makes.
    """

    def __init__(self, incoming: int, outgoing: int, setup: dict[str, Any]) -> None:
        self._incoming = incoming
        self._send = partial(send, outgoing)
        self._loop = EventLoop()
        self._loop.readers[incoming] = self._on_message
        self._processes = Processes(self._loop, setup)
        self._listeners = Listeners(self._loop, self._send)
        self._keeps_processes: bool = setup["keep_processes"]
        self._request: dict[str, Any] | None = None
        self._is_aborted = False
        self._checked_at = 0.0
        self._has_killed_jobs = False
        """Whether jobs have exceeded the memory limit since the last execution, which the next one reports."""
        self._shell: Shell | None = None
        self._fingerprints: dict[str, tuple[int, ...]] = {}
        self._parts: Iterator[dict[str, Any]] = iter(())
        os.environ.update(setup["variables"])
        if setup["venv"]:
            os.environ["PATH"] = os.pathsep.join([f"{setup['venv']}/bin", *os.get_exec_path()])

    def serve(self) -> NoReturn:
        try:
            self._send({})  # ready
            while True:
                request = self._next_request()
                handle = getattr(self, f"do_{request.pop('action')}")
                try:
                    reply = handle(**request)
                except OSError as error:
                    reply = {"errno": error.errno, "strerror": error.strerror}
                except ValueError as error:  # a path that no file can have
                    reply = {"errno": None, "strerror": str(error)}
                self._send(reply)
        except (EOFError, ConnectionError):  # the host has disconnected
            self._processes.kill_all()
            os._exit(0)

    # Files

    def do_read(self, path: str) -> dict[str, Any]:
        return {"data": base64.b64encode(files.read(path)).decode()}

    def do_write(self, path: str, data: str, executable: bool) -> dict[str, Any]:
        """Write a file. Only the first release's clients, through a broker, set `executable`."""
        files.write(path, base64.b64decode(data), executable)
        return {}

    def do_list(self, path: str) -> dict[str, Any]:
        """List the regular files below a folder. The list is None if `path` is not a folder."""
        if not os.path.isdir(path):
            return {"files": None}
        return {"files": [name for name, status in files.walk(path) if stat.S_ISREG(status.st_mode)]}

    def do_names(self, path: str) -> dict[str, Any]:
        """List what is directly in a folder. A subfolder's name ends with a slash."""
        with os.scandir(path) as found:
            return {"names": sorted(f"{child.name}/" if child.is_dir() else child.name for child in found)}

    def do_remove(self, path: str, names: list[str] | None) -> dict[str, Any]:
        """Remove some paths below a folder or, without `names`, all that it holds."""
        for name in os.listdir(path) if names is None else names:
            files.remove(f"{path}/{name}")
        return {}

    def do_unpack(self, path: str, entries: list[list[Any]], payload: bytes) -> dict[str, Any]:
        is_one_file = bool(entries) and not entries[0][0]
        folder = os.path.dirname(path) if is_one_file else path
        os.makedirs(folder or ".", exist_ok=True)
        files.unpack(path, (files.FileEntry(*entry) for entry in entries), payload)
        return {}

    def do_pack(self, path: str, names: list[str] | None) -> dict[str, Any]:
        """Start to pack a file, a folder, or some paths below a folder. `do_next_part` gives the result."""
        if names is not None:
            found = [(name, os.lstat(f"{path}/{name}")) for name in names]
        elif os.path.isdir(path):
            found = list(files.walk(path))
        else:
            found = [("", os.stat(path))]
        self._parts = files.pack(path, found)
        return {}

    def do_next_part(self, path: str) -> dict[str, Any]:
        return next(self._parts, {})

    def do_mark(self, path: str, just_written: list[str]) -> dict[str, Any]:
        """Remember the state of a folder, for `do_changes`.

        Before Linux 6.13, writes within a few milliseconds can give a file the same times. So the files that were just
        written are backdated, or an immediate edit that kept the size would go unseen.
        """
        earlier = time.time() - _BACKDATE_SECONDS
        for file in just_written:
            os.utime(file, (earlier, earlier))
        self._fingerprints = files.fingerprints(path)
        return {}

    def do_changes(self, path: str) -> dict[str, Any]:
        """List what has been made or changed, and what has been removed, since `do_mark`."""
        now = files.fingerprints(path)
        changed = [name for name in now if now[name] != self._fingerprints.get(name)]
        return {"changed": changed, "removed": [name for name in self._fingerprints if name not in now]}

    # Processes

    def do_execute(self, program: dict[str, Any], cwd: str, stdin: str, timeout: float) -> dict[str, Any]:
        """Run Python code or a command in a child process. Unless processes are kept, then kill all that remain."""
        earlier = self._processes.pids() if self._keeps_processes else set()
        timer = CommandTimer(self._processes, earlier, None)
        child_input = Input(self._loop)
        stdout = Output(self._loop)
        stderr = Output(self._loop)
        child = self._processes.start(program, cwd, [child_input.read_end, stdout.write_end, stderr.write_end])
        child_input.write(base64.b64decode(stdin), is_last=True)
        stopped = self._watch(lambda: child.exit_code, [stdout, stderr], timer, timeout)
        child_input.close()

        left_running = 0
        if not self._keeps_processes:
            left_running = self._processes.kill_all()
        elif stopped:
            self._processes.signal_command(child, earlier, signal.SIGKILL)
        reply = self._reply(child.exit_code, stopped, stdout.take(), stderr.take())
        stdout.is_watched = False
        stderr.is_watched = False
        return {**reply, "left_running": 0 if stopped else left_running}

    def do_shell(self, command: str, timeout: float) -> dict[str, Any]:
        """Run a command in the sandbox's shell. From then on, processes are kept."""
        self._keeps_processes = True
        was_lost = self._drop_ended_shell()
        if not self._shell:
            self._shell = Shell(self._loop, self._processes)
        shell = self._shell
        earlier = self._processes.pids()
        timer = CommandTimer(self._processes, earlier, shell.process.pid)
        shell.output.is_watched = True
        shell.run(command)
        stopped = self._watch(shell.exit_code, [shell.output], timer, timeout)
        output = shell.take_output()
        if stopped:
            shell.interrupt(earlier)
            output += shell.take_output()  # such as the traceback that says where it hung
        shell.output.is_watched = False
        reply = self._reply(shell.exit_code(), stopped, output, "")
        return {**reply, "left_running": 0, "shell_was_lost": was_lost, "shell_ended": self._drop_ended_shell()}

    def do_listen(self) -> dict[str, Any]:
        return {"port": self._listeners.listen()}

    def start_job(self, argv: list[str]) -> None:
        """Start a command in the background, with no input or output."""
        self._processes.start({"argv": argv}, ".", [os.open(os.devnull, os.O_RDWR)] * 3)

    def _on_message(self) -> None:
        message = receive(self._incoming)
        event = message.pop("event", None)
        if event == "acknowledge":
            self._listeners.on_acknowledged()
        elif event == "data":
            self._listeners.on_data(**message)
        elif message["action"] == "abort":
            self._is_aborted = True
        else:
            self._is_aborted = False
            self._request = message

    def _next_request(self) -> dict[str, Any]:
        """Wait for a request. Meanwhile, hold the background jobs to the memory limit."""
        while self._request is None:
            self._loop.run_once(_IDLE_POLL_SECONDS if self._keeps_processes else None)
            if self._keeps_processes and self._is_time_to_check(_IDLE_POLL_SECONDS):
                self._kill_jobs_over_memory()
        request = self._request
        self._request = None
        return request

    def _kill_jobs_over_memory(self) -> None:
        if self._shell and self._processes.exceeds_memory():
            self._has_killed_jobs = True
            self._processes.signal_command(self._shell.process, {self._shell.process.pid}, signal.SIGKILL)
        if self._processes.exceeds_memory():
            self._has_killed_jobs = True
            self._processes.kill_all()

    def _watch(
        self, exit_code: Callable[[], int | None], outputs: list[Output], timer: CommandTimer, timeout: float
    ) -> str | None:
        """Run the loop until a command ends. If it must be stopped first, return the limit's name, or `_ABORTED`."""
        self._checked_at = time.monotonic()
        while True:
            self._loop.run_once(_POLL_SECONDS)
            has_ended = exit_code() is not None
            if has_ended:
                for output in outputs:
                    output.drain()
            if sum(len(output.data) for output in outputs) > MAX_OUTPUT_BYTES:
                return "output"
            if has_ended:
                return None
            if self._is_aborted:
                return _ABORTED
            if self._is_time_to_check(_POLL_SECONDS):
                if self._processes.exceeds_memory():
                    return "memory"
                if timer.has_passed(timeout):
                    return "time"

    def _is_time_to_check(self, interval: float) -> bool:
        now = time.monotonic()
        if now - self._checked_at < interval:
            return False
        self._checked_at = now
        return True

    def _reply(self, exit_code: int | None, stopped: str | None, stdout: str, stderr: str) -> dict[str, Any]:
        if stopped == "memory":
            self._kill_jobs_over_memory()  # since it may be an earlier job that has grown
        killed_jobs = self._has_killed_jobs
        self._has_killed_jobs = False
        return {
            "stdout": stdout,
            "stderr": stderr,
            "exit_code": -signal.SIGKILL if exit_code is None else exit_code,
            "stopped": None if stopped == _ABORTED else stopped,
            "killed_jobs": killed_jobs,
        }

    def _drop_ended_shell(self) -> bool:
        """Forget the shell if it has ended, and return whether it had."""
        if not self._shell or self._shell.process.exit_code is None:
            return False
        self._shell.close()
        self._shell = None
        return True


def warm_up() -> None:
    """Do once what every fork would otherwise do for itself."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")  # if the machine runs out of memory, sandboxes go before anything else
    compile("", "", "exec")
    gc.freeze()
    with suppress(AttributeError):  # a fork's cost grows with the pages mapped, and compiling left many unused
        libc.malloc_trim(0)


def serve_standard_streams(setup: dict[str, Any]) -> NoReturn:
    """Serve the host on stdin and stdout. This is the entry point of every back end but bubblewrap."""
    incoming = os.dup(0)
    outgoing = os.dup(1)
    warm_up()
    for folder in setup["shared_folders"]:
        os.makedirs(folder, exist_ok=True)
        os.chmod(folder, 0o777)
    os.makedirs(setup["folder"], exist_ok=True)
    os.chdir(setup["folder"])
    if setup["user"]:
        _become(setup["user"])
    guest = Guest(incoming, outgoing, setup)
    if setup["entrypoint"]:
        guest.start_job(setup["entrypoint"])
    guest.serve()


def _become(user: str) -> None:
    """Give up root for a user, who is named as in a Dockerfile's USER: by name or number, perhaps with a group."""
    import grp

    name, _, group = user.partition(":")
    account = next((entry for entry in pwd.getpwall() if name in (entry.pw_name, str(entry.pw_uid))), None)
    if not (account or name.isdigit()):
        raise SystemExit(f'the image has no user "{name}"')
    group_id = account.pw_gid if account else 0
    if group:
        group_id = int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    os.setgroups(os.getgrouplist(account.pw_name, group_id) if account else [])
    os.setgid(group_id)
    os.setuid(account.pw_uid if account else int(name))
    os.environ["HOME"] = account.pw_dir if account else "/"
