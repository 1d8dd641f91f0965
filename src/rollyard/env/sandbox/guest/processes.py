"""Starting, measuring and stopping the processes of a sandbox."""

from __future__ import annotations

import os
import resource
import signal
import time
from contextlib import suppress
from typing import Any, Iterable, NoReturn

from rollyard.env.sandbox.guest.script import enter_venv, libc, run_script
from rollyard.env.sandbox.guest.streams import CHUNK_BYTES, EventLoop

MAX_TIMEOUT_FACTOR = 4
"""On a busy machine, an execution may take up to this many times its timeout."""

_PR_SET_DUMPABLE = 4
_CANNOT_EXECUTE = 126  # the shell's exit status for it
_MAX_SECONDS_TO_DIE = 5


class Child:
    """A process that the guest has started. It leads a process group."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.exit_code: int | None = None
        """Once it has ended: its exit status, or minus the number of the signal that ended it."""


class Processes:
    """All the processes of a sandbox, apart from the guest.

    As process 1, the guest owns every process that it can see. Without isolation, it owns only the process groups of
    its children, and measures nothing.
    """

    def __init__(self, loop: EventLoop, setup: dict[str, Any]) -> None:
        self._setup = setup
        self._is_init = os.getpid() == 1
        self._script = "/tmp/main.py" if self._is_init else os.path.abspath(".main.py")
        self._running: dict[int, Child] = {}
        self._groups: set[int] = set()
        self._child_ended, notify = os.pipe()  # SIGCHLD writes to this pipe, which wakes the loop
        os.set_blocking(notify, False)
        signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        loop.readers[self._child_ended] = self._on_child_ended
        if self._is_init:  # keep the code that we run out of our memory and our descriptors
            libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)

    def start(self, program: dict[str, Any], cwd: str, streams: list[int]) -> Child:
        """Run Python `code` or an `argv`, whose descriptors 0, 1, 2... are `streams`. Those are closed here."""
        try:
            pid = self._fork()
            if pid == 0:
                self._run_child(program, cwd, streams)
        finally:
            for descriptor in set(streams):
                os.close(descriptor)
        self._running[pid] = Child(pid)
        self._groups.add(pid)
        return self._running[pid]

    def pids(self) -> set[int]:
        if not self._is_init:
            return set()
        return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}

    def started_since(self, earlier: set[int], shell: int | None) -> set[int]:
        """The processes that a command has started, given those that ran before it. An earlier job's are left out."""
        parents = {}
        for pid in self.pids() - earlier:
            with suppress(OSError, ValueError):
                _, parents[pid] = _state_and_parent(pid)
        of_earlier_jobs = earlier - {shell}
        while True:
            found = {pid for pid, parent in parents.items() if parent in of_earlier_jobs} - of_earlier_jobs
            if not found:
                return set(parents) - of_earlier_jobs
            of_earlier_jobs |= found

    def signal_command(self, leader: Child, earlier: set[int], number: int) -> None:
        """Send a signal to the processes that a command has started. `leader` is its first process, or its shell."""
        if not self._is_init:
            _send([-leader.pid], number)
            return
        _send([-1], signal.SIGSTOP)  # so that none can fork between being listed and being signalled
        started = self.started_since(earlier, leader.pid)
        _send(started, number)
        _send([-1], signal.SIGCONT)
        deadline = time.monotonic() + _MAX_SECONDS_TO_DIE
        while number == signal.SIGKILL and any(map(_is_alive, started)) and time.monotonic() < deadline:
            time.sleep(0.002)
        self._reap(os.WNOHANG)

    def kill_all(self) -> int:
        """Kill and reap every process, and return how many were killed."""
        _send([-1] if self._is_init else [-group for group in self._groups], signal.SIGKILL)
        self._groups.clear()
        return self._reap(0)

    def exceeds_memory(self) -> bool:
        pids = self.pids()
        resident_bytes = 0
        for pid in pids:
            with suppress(OSError, ValueError, IndexError):
                resident_bytes += _read_numbers(f"/proc/{pid}/statm")[1] * resource.getpagesize()
        max_bytes: int = self._setup["memory"]
        # Resident sizes are quick to read but count shared pages repeatedly, so an excess needs confirming.
        return resident_bytes > max_bytes and sum(map(_anonymous_memory, pids)) > max_bytes

    def _fork(self) -> int:
        try:
            return os.fork()
        except BlockingIOError:  # earlier jobs have used up the container's processes, which must not end the sandbox
            self.kill_all()
            return os.fork()

    def _on_child_ended(self) -> None:
        os.read(self._child_ended, CHUNK_BYTES)
        self._reap(os.WNOHANG)

    def _reap(self, options: int) -> int:
        """Reap children, and the orphans that process 1 inherits. Returns how many of them a signal had ended."""
        signalled = 0
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, options)
                if pid == 0:
                    break
                signalled += os.WIFSIGNALED(status)
                if pid in self._running:
                    exit_code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                    self._running.pop(pid).exit_code = exit_code
        return signalled

    def _run_child(self, program: dict[str, Any], cwd: str, streams: list[int]) -> NoReturn:
        """In the forked child: apply the limits, and run the program."""
        status = _CANNOT_EXECUTE
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            highest = max(map(int, os.listdir("/dev/fd")))
            for number, descriptor in enumerate(streams):
                os.dup2(descriptor, number)
            os.closerange(len(streams), highest + 1)
            if self._is_init:
                libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)
            for name, value in self._setup["rlimits"].items():
                with suppress(ValueError):  # a lower limit holds already
                    resource.setrlimit(getattr(resource, name), (value, value))
            os.chdir(cwd)
            if "argv" in program:
                # Python ignores these signals, and the program would inherit that.
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                os.execvp(program["argv"][0], program["argv"])
            if self._setup["venv"]:
                enter_venv(self._setup["venv"])
            status = run_script(program["code"], self._script)
        except BaseException as error:
            os.write(2, f"{error}\n".encode(errors="replace"))
        finally:
            os._exit(status & 255)


class CommandTimer:
    """Times one command. Waiting for a CPU is not counted, so that a busy machine does not fail correct code."""

    def __init__(self, processes: Processes, earlier: set[int], shell: int | None) -> None:
        self._processes = processes
        self._earlier = earlier
        self._shell = [shell] if shell else []
        self._shell_before = _cpu_and_queued_seconds(self._shell)
        self._started_at = time.monotonic()

    def has_passed(self, timeout: float) -> bool:
        elapsed = time.monotonic() - self._started_at
        if elapsed <= timeout:
            return False
        started = self._processes.pids() - self._earlier
        cpu_seconds, queued_seconds = _cpu_and_queued_seconds([*started, *self._shell])
        cpu_seconds -= self._shell_before[0]
        queued_seconds -= self._shell_before[1]
        return max(cpu_seconds, elapsed - queued_seconds, elapsed / MAX_TIMEOUT_FACTOR) > timeout


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _is_alive(pid: int) -> bool:
    try:
        state, _ = _state_and_parent(pid)
    except (OSError, ValueError):
        return False
    return state != b"Z"


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    """A process's state, such as Z for a zombie, and its parent's pid."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        _, _, after_name = file.read().rpartition(b")")
    state, parent = after_name.split()[:2]
    return state, int(parent)


def _cpu_and_queued_seconds(pids: Iterable[int]) -> tuple[float, float]:
    """The time for which these processes have run, and for which they have waited for a CPU."""
    cpu_seconds = 0.0
    queued_seconds = 0.0
    for pid in pids:
        with suppress(OSError, ValueError):
            cpu_ns, queued_ns = _read_numbers(f"/proc/{pid}/schedstat")[:2]
            cpu_seconds += cpu_ns / 1e9
            queued_seconds += queued_ns / 1e9
    return cpu_seconds, queued_seconds


def _anonymous_memory(pid: int) -> float:
    """A process's share, in bytes, of the pages that no file on disk backs. Slow to read, but counts no page twice."""
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            return sum(int(line.split()[1]) << 10 for line in file if line.startswith((b"Pss_Anon", b"Pss_Shmem")))
    except PermissionError:  # the process hides its memory, so assume the worst
        return float("inf")
    except OSError:  # it has exited
        return 0


def _read_numbers(path: str) -> list[int]:
    with open(path, "rb") as file:
        return [int(word) for word in file.read().split()]
