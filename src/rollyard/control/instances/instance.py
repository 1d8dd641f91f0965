"""The host's side of an instance: starting, monitoring and stopping the sandboxed process that serves a version.

The program inside the sandbox is in `main.py`.
"""

import asyncio
import io
import json
import logging
import subprocess
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from rollyard.base.locks import lock
from rollyard.control.instances import isolation
from rollyard.control.instances.lease_registry import LeaseRegistry
from rollyard.control.instances.multiplexer import Channel, Multiplexer
from rollyard.control.instances.redaction import Redactor
from rollyard.control.instances.resource_monitor import ResourceMonitor
from rollyard.env.folder import Manifest
from rollyard.env.sandbox.broker import Broker
from rollyard.errors import InputError, NotFound, RollyardError, Unavailable, one_line
from rollyard.protocols.openenv.frames import MAX_FRAME_BYTES

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_SHUTDOWN_GRACE_SECONDS = 5
_MAX_SANDBOXES = 1024
_MAX_LINES_LOGGED = 10_000
_MAX_LINES_IN_ERROR = 30
_MAX_READ_CHARACTERS = 1 << 16
_MAX_LINE_CHARACTERS = 2000
_KILLED_STATUS = 137
"""128 + SIGKILL: how a sandbox reports that its program was killed."""


@dataclass(frozen=True)
class InstanceSpec:
    """Everything that an instance is made from. Leases with equal specs share instances."""

    label: str
    """The version's name, as messages show it."""
    folder: Path
    manifest: Manifest
    pins: Sequence[str]
    """The exact versions of the manifest's dependencies."""
    secrets: Mapping[str, str] = field(repr=False)
    args: Mapping[str, Any]
    tools: Mapping[str, Any]
    timeout: float


class Instance:
    """A sandboxed process that serves many sessions of one version. It starts as soon as it is constructed.

    A dedicated thread starts and supervises the process, because bubblewrap dies with the thread that started it.
    """

    def __init__(self, spec: InstanceSpec, registry: LeaseRegistry) -> None:
        self.spec = spec
        self.num_leases = 0
        self.idle_since = time.monotonic()
        self.pid: int | None = None
        self.redactor = Redactor(spec.label, spec.secrets)
        self._registry = registry
        self._multiplexer: Multiplexer | None = None
        self._stopping = threading.Event()
        self._recent_output: deque[str] = deque(maxlen=_MAX_LINES_IN_ERROR)
        self._ready: Future[None] = Future()
        self._exit_reason: Future[str] = Future()
        # A running future cannot be cancelled, so one cancelled waiter does not affect the others.
        self._ready.set_running_or_notify_cancel()
        self._exit_reason.set_running_or_notify_cancel()
        threading.Thread(target=self._supervise, daemon=True, name="rollyard-instance").start()

    @property
    def is_usable(self) -> bool:
        """Whether the instance is starting or running, and so can take new sessions."""
        if self._stopping.is_set():
            return False
        return not (self._multiplexer and self._multiplexer.ended.is_set())

    async def open_session(self) -> Channel:
        """Wait until the instance is ready, and open a channel to a new session. Raises if it cannot start."""
        await asyncio.wrap_future(self._ready)
        assert self._multiplexer
        return self._multiplexer.open(MAX_FRAME_BYTES)

    def stop(self) -> None:
        """Tell the instance to stop, without waiting for it."""
        self._stopping.set()

    async def wait_for_exit(self) -> str:
        """Wait until the process has ended and been cleaned up. Returns the reason why it ended."""
        return await asyncio.wrap_future(self._exit_reason)

    def _supervise(self) -> None:
        """Run the process to its end, and then report the reason to all waiters."""
        failure: RollyardError
        try:
            with ExitStack() as stack:
                reason = self._run(stack)
            failure = Unavailable("\n".join([f"{self.spec.label} {reason}", *self._recent_output]))
        except Exception as error:
            failure = error if isinstance(error, RollyardError) else RollyardError(one_line(error))
        self._stopping.set()
        if not self._ready.done():
            self._ready.set_exception(failure)
        self._exit_reason.set_result(str(failure))

    def _run(self, stack: ExitStack) -> str:
        """Start the process, and monitor it until it ends. Returns the reason, as a phrase to follow the label."""
        manifest = self.spec.manifest
        command = self._prepare(stack)
        process = subprocess.Popen(
            command.arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=command.variables,
            cwd="/",
            start_new_session=True,
        )
        stdin, stdout, stderr = cast(list[IO[bytes]], [process.stdin, process.stdout, process.stderr])
        self.pid = process.pid
        output_reader = threading.Thread(target=self._read_output, args=[stderr], daemon=True)
        output_reader.start()
        broker = Broker(
            _MAX_SANDBOXES, allow_network=manifest.network, network_hint="set network = true in its manifest"
        )
        self._multiplexer = Multiplexer(stdout, stdin, broker.accept, first_channel=0)
        # A container's engine enforces the limits itself.
        monitor = None if command.container else ResourceMonitor(process.pid, memory=manifest.memory, cpu=manifest.cpu)
        try:
            exceeded_limit = self._watch(self._multiplexer, monitor)
            was_stopped = not self._multiplexer.ended.is_set()
            if not exceeded_limit:
                self._multiplexer.close_output()  # the end of its input tells the instance to close its sessions
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SHUTDOWN_GRACE_SECONDS)
        finally:
            self._stopping.set()
            process.kill()
            process.wait()
            output_reader.join(1)
        if exceeded_limit:
            return exceeded_limit
        if was_stopped:
            return "was stopped"
        hint = ", perhaps at its memory limit" if process.returncode == _KILLED_STATUS else ""
        return f"ended with status {process.returncode}{hint}"

    def _prepare(self, stack: ExitStack) -> isolation.Command:
        """Lock the version's files and venvs, and register any container, until `stack` closes. Returns the command."""
        spec = self.spec
        if not spec.folder.is_dir():
            raise NotFound(f"{spec.label} has been deleted")
        stack.enter_context(lock(spec.folder, shared=True))  # so that a delete leaves the files until the instance ends
        command = isolation.build_command(spec.manifest, spec.pins, spec.folder, stack)
        if command.container:
            stack.enter_context(self._registry.track_container(*command.container))
        return command

    def _watch(self, multiplexer: Multiplexer, monitor: ResourceMonitor | None) -> str | None:
        """Send the setup message, and then ping the instance until it ends, is stopped or exceeds a limit.

        Returns a description of the limit that it exceeded, if any.
        """
        spec = self.spec
        control = multiplexer.open()
        with suppress(ConnectionError):
            control.send(self._setup_message())
            response = control.next_message()
            sent_at = time.monotonic()
            response.add_done_callback(self._on_setup_response)
            while not (self._stopping.wait(_POLL_SECONDS) or multiplexer.ended.is_set()):
                if monitor and monitor.throttle_and_check_memory():
                    return f"passed its memory limit of {spec.manifest.memory.human_readable()}"
                if response.done():
                    control.send(b"{}")
                    response = control.next_message()
                    sent_at = time.monotonic()
                elif time.monotonic() - sent_at > spec.timeout:
                    return f"did not answer in {spec.timeout:g} s (timeouts.environment)"
        return None

    def _setup_message(self) -> bytes:
        """The first message to the instance, which tells it what to load."""
        spec = self.spec
        setup = {
            "name": spec.label,
            "entry": spec.manifest.entry,
            "args": spec.args,
            "settings": {"tools": spec.tools, "timeouts": {"environment": spec.timeout}},
            "secrets": spec.secrets,
        }
        return json.dumps(setup, default=str).encode()

    def _on_setup_response(self, response: Future[bytes]) -> None:
        """Mark the instance as ready, or stop it if it could not load its environment."""
        with suppress(ConnectionError, ValueError, AttributeError):
            reply = json.loads(self.redactor.redact_frame(response.result()))
            if error := reply.get("error"):
                is_transient = reply.get("may_pass")
                error_type = Unavailable if is_transient else InputError
                self._recent_output.append(str(error))
                self._ready.set_exception(error_type(f"{self.spec.label} cannot start: {error}"))
                self.stop()
            else:
                self._ready.set_result(None)

    def _read_output(self, stream: IO[bytes]) -> None:
        """Log what the instance prints, with secrets redacted, and keep the last lines for error messages."""
        with io.TextIOWrapper(stream, encoding="utf-8", errors="replace", newline="\n") as text:
            lines = iter(lambda: text.readline(_MAX_READ_CHARACTERS), "")
            for number, line in enumerate(self.redactor.redact_lines(lines)):
                self._recent_output.append(line.rstrip()[:_MAX_LINE_CHARACTERS])
                if number < _MAX_LINES_LOGGED:
                    log.debug("%s: %s", self.spec.label, self._recent_output[-1])
