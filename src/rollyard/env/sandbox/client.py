"""The host's client of one sandbox's guest. `Sandbox` is the public form of it."""

import asyncio
import base64
import errno
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, ParamSpec, TypeVar
from urllib.parse import urlsplit

from rollyard.env.sandbox import folders, routing
from rollyard.env.sandbox.folders import Part
from rollyard.env.sandbox.forwarding import Forwarder
from rollyard.env.sandbox.guest.files import MAX_FILE_BYTES
from rollyard.env.sandbox.guest.messages import decode, encode
from rollyard.env.sandbox.guest.processes import MAX_TIMEOUT_FACTOR
from rollyard.env.sandbox.guest.streams import MAX_OUTPUT_BYTES
from rollyard.env.sandbox.link import CannotStart, Link
from rollyard.env.sandbox.spec import SandboxSpec
from rollyard.errors import RollyardError, Unavailable, one_line

T = TypeVar("T")
P = ParamSpec("P")

_REPLY_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class ExecutionResult:
    """The output and exit code of code or a command. If a limit stopped it, the last line of `stderr` says which."""

    stdout: str
    stderr: str
    exit_code: int
    """The exit status, or minus the signal's number if a signal ended the process."""
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def output(self) -> str:
        """`stdout`, followed by `stderr`."""
        return join_lines(self.stdout, self.stderr)


class GuestClient:
    """Starts a sandbox on first use, and makes requests of its guest.

    The operations block, and are run with `submit` or `call`. That runs them in order on one dedicated thread, so a
    caller that stops waiting cannot leave a half-read reply for the next.
    """

    def __init__(self, spec: SandboxSpec, prepare: Callable[["GuestClient"], None]) -> None:
        """`prepare` is called once the sandbox has started, to give it its first files."""
        self.spec = spec
        self._prepare = prepare
        self._broker = routing.BROKER.get()
        self._executor = ThreadPoolExecutor(1, "rollyard-sandbox")
        self._send_lock = threading.Lock()
        self._link: Link | None = None
        self._forwarder: Forwarder | None = None
        self._lost_reason: str | None = None
        self._closing: Future[None] | None = None

    @property
    def has_started(self) -> bool:
        return self._link is not None

    def fresh_copy(self) -> "GuestClient":
        """The client of a new sandbox, which starts as this one did."""
        copy = GuestClient(self.spec, self._prepare)
        copy._broker = self._broker
        return copy

    def submit(self, operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._closing:
            raise RollyardError("this sandbox is closed")
        return self._executor.submit(operation, *args, **kwargs)

    async def call(self, operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Await an operation on the sandbox's thread, and abort it if the caller is cancelled."""
        future = self.submit(operation, *args, **kwargs)
        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.running():
                self._abort()

    def close(self) -> Future[None]:
        """Start closing the sandbox, and return a future that completes when it is gone."""
        if not self._closing:
            self._lost_reason = "it is closed"
            if self._link:
                self._link.disconnect()  # this interrupts whatever is running
            self._closing = self._executor.submit(lambda: self._link.close() if self._link else None)
            self._executor.shutdown(wait=False)
        return self._closing

    # The operations

    def connect(self) -> Link:
        """Return the link to the guest. On first use, start the sandbox and prepare it."""
        if not self._link and not self._lost_reason:
            try:
                self._link = routing.start(self.spec, self._broker)
            except (CannotStart, OSError) as error:
                raise Unavailable(str(error)) from None
            try:
                self._prepare(self)
            except Unavailable as error:
                self._lost_reason = self._lost_reason or str(error)
            except OSError as error:
                hint = "; give the sandbox a larger `disk`" if error.errno == errno.ENOSPC else ""
                self._lost_reason = f"its files could not be written: {error}{hint}"
            except Exception as error:  # such as for a file's content that is neither text nor bytes
                self._lost_reason = f"its files could not be written: {one_line(error)}"
        if self._lost_reason or not self._link:
            raise Unavailable(f"the sandbox was lost: {self._lost_reason}")
        return self._link

    def python(self, code: str, timeout: float, cwd: str = ".", stdin: str | bytes = "") -> ExecutionResult:
        return self._execute("execute", timeout, program={"code": code}, cwd=str(cwd), stdin=_to_base64(stdin))

    def run(
        self, command: str | Sequence[str], timeout: float, cwd: str = ".", stdin: str | bytes = ""
    ) -> ExecutionResult:
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else [str(part) for part in command]
        return self._execute("execute", timeout, program={"argv": argv}, cwd=str(cwd), stdin=_to_base64(stdin))

    def shell(self, command: str, timeout: float) -> ExecutionResult:
        """Run a command in the sandbox's one lasting shell. Both of its streams go to `stdout`."""
        return self._execute("shell", timeout, command=command)

    def read(self, path: str) -> bytes:
        return base64.b64decode(self._request("read", path=str(path))["data"])

    def write(self, path: str, content: str | bytes) -> None:
        self._request("write", path=str(path), data=_to_base64(content), executable=False)

    def names_in(self, folder: str) -> list[str]:
        """What is directly in a folder. A subfolder's name ends with a slash."""
        names: list[str] = self._request("names", path=folder)["names"]
        return names

    def remove(self, folder: str, names: Sequence[str] | None = None) -> None:
        """Remove some paths below a folder or, without `names`, all that it holds."""
        self._request("remove", path=folder, names=names)

    def upload(self, source: Path, path: str) -> None:
        self.unpack(folders.pack(source, self.spec.disk, follow_outer_links=True), str(path))

    def download(self, path: str, target: Path) -> None:
        files = self._request("list", path=str(path))["files"]
        if files is None:  # `path` is a single file
            files = [""]
        bytes_left = int(self.spec.disk)
        for name in map(PurePosixPath, files):
            if name.is_absolute() or ".." in name.parts:
                raise Unavailable(f"the sandbox named a file outside the folder: {name}")
            content = self.read(str(path / name))
            bytes_left -= len(content)
            if bytes_left < 0:  # hard links and sparse files can add up to far more than the disk holds
                raise OSError(errno.EFBIG, "larger than the sandbox's disk", path)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)

    def pack(self, path: str, max_bytes: int, names: Sequence[str] | None = None) -> list[Part]:
        """Pack a file, a folder, or some paths below a folder, for another sandbox's `unpack`."""
        self._request("pack", path=path, names=names)
        parts = []
        size = 0
        while part := self._request("next_part", path=path):
            size += len(part["payload"])
            if size > max_bytes:
                raise OSError(errno.EFBIG, f"larger than {max_bytes >> 20} MiB", path)
            parts.append(part)
        return parts

    def unpack(self, parts: Iterable[Part], path: str) -> None:
        for part in parts:
            self._request("unpack", path=path, **part)

    def mark(self, just_written: Iterable[str]) -> None:
        """Remember the state of the working folder, for `changes`. The files in `just_written` are backdated."""
        self._request("mark", path=".", just_written=[str(path) for path in just_written])

    def changes(self) -> tuple[list[str], list[str]]:
        """The paths in the working folder that have been made or changed since `mark`, and those removed."""
        reply = self._request("changes", path=".")
        return reply["changed"], reply["removed"]

    def forward(self, url: str) -> str:
        address = urlsplit(url)
        if address.scheme != "http" or not address.hostname or "@" in address.netloc:
            raise ValueError(f"only a plain http URL can be forwarded, not {url!r}")
        port = self._request("listen")["port"]
        self._forwarder = self._forwarder or Forwarder(self.connect(), self._send)
        self._forwarder.servers[port] = address.hostname, address.port or 80
        return address._replace(netloc=f"127.0.0.1:{port}").geturl()

    # Requests

    def _send(self, message: dict[str, Any]) -> None:
        assert self._link
        with self._send_lock:
            self._link.send(encode(message))

    def _abort(self) -> None:
        """Stop an execution whose caller was cancelled, so that it does not delay the next operation."""
        if self._link and self._send_lock.acquire(timeout=0.01):
            with suppress(OSError):
                self._link.send(b'{"action": "abort"}')
            self._send_lock.release()

    def _request(self, action: str, *, extra_seconds: float = 0, **arguments: Any) -> Any:
        """Have the guest run its method `do_<action>`, and return the reply. `extra_seconds` extends the timeout."""
        link = self.connect()
        path = arguments.get("path")
        if path and "\0" in path:
            raise OSError(errno.EINVAL, "a path cannot hold a NUL", path)
        timeout = extra_seconds + _REPLY_TIMEOUT_SECONDS
        try:
            self._send({"action": action, **arguments})
            reply = self._forwarder.next_reply(timeout) if self._forwarder else decode(link.receive(timeout))
        except OSError as error:
            self._lost_reason = self._lost_reason or str(error)
            raise Unavailable(f"the sandbox was lost: {self._lost_reason}") from None
        if "errno" in reply:
            if path is None:  # the guest could not even fork
                raise Unavailable(f"the sandbox cannot run anything: {reply['strerror']}")
            raise OSError(reply["errno"], reply["strerror"], path)
        return reply

    def _execute(self, action: str, timeout: float, **arguments: Any) -> ExecutionResult:
        if not 0 < timeout < 1e6:
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        reply = self._request(action, extra_seconds=timeout * MAX_TIMEOUT_FACTOR, timeout=timeout, **arguments)
        exceeded_limit = reply["stopped"]
        return ExecutionResult(
            stdout=reply["stdout"],
            stderr=join_lines(reply["stderr"], *self._ending_notes(reply, timeout)),
            exit_code=-signal.SIGKILL if exceeded_limit else reply["exit_code"],
            timed_out=exceeded_limit == "time",
        )

    def _ending_notes(self, reply: dict[str, Any], timeout: float) -> list[str]:
        """Lines to append to `stderr` about a limit that was exceeded, a fatal signal, or processes that were lost."""
        memory = self.spec.memory.human_readable()
        notes = []
        if reply.get("killed_jobs"):
            notes.append(f"[background jobs were stopped at the memory limit of {memory}]")
        if reply.get("shell_was_lost"):
            notes.append("[the earlier shell had ended, so this ran in a new one]")
        if reply.get("shell_ended"):
            notes.append("[the shell ended; the next command gets a new one]")
        if exceeded_limit := reply["stopped"]:
            limits = {"time": f"{timeout:g} s", "memory": memory, "output": f"{MAX_OUTPUT_BYTES >> 20}MiB"}
            notes.append(f"[stopped at the {exceeded_limit} limit of {limits[exceeded_limit]}]")
        elif reply["exit_code"] < 0:
            notes.append(f"[ended by a signal: {signal.strsignal(-reply['exit_code'])}]")
        if left_running := reply["left_running"]:
            noun = "processes" if left_running > 1 else "process"
            notes.append(f"[stopped {left_running} {noun} left running]")
        return notes


def _to_base64(content: str | bytes) -> str:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    if len(data) > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, f"larger than {MAX_FILE_BYTES >> 20} MiB")
    return base64.b64encode(data).decode()


def join_lines(*parts: str) -> str:
    """Concatenate the non-empty parts, starting each on a new line."""
    text = ""
    for part in filter(None, parts):
        if text and not text.endswith("\n"):
            text += "\n"
        text += part
    return text
