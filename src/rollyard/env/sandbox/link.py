"""The link to a sandbox's guest, the handshake that opens it, and the guest's program."""

import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from rollyard.env.sandbox.spec import SandboxSpec
from rollyard.errors import RollyardError

DELEGATED_START_TIMEOUT_SECONDS = 3600
"""The wait for a sandbox that a broker or an instance's parent starts, which may pull an image or install packages."""
MAX_MESSAGE_BYTES = 100 << 20
"""The max bytes of one message on a link."""
ENVIRONMENT_VARIABLES = {"HOME": "/work", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""A sandbox's environment variables, besides its PATH. A thread for each core could exceed its process limit."""
_HEADER_BYTES = 4
_SOCKET_TIMEOUT_SECONDS = 60
_CLOSE_TIMEOUT_SECONDS = 10
_GUEST_MODULES = ("messages", "streams", "script", "processes", "shell", "files", "listeners", "main", "fork_server")
"""In an order in which each imports only earlier ones."""


class CannotStart(RollyardError):
    """A back end could not make a sandbox."""


class Link(Protocol):
    """A connection that carries messages to and from a guest. Once it is lost, `send` and `receive` raise `OSError`."""

    def send(self, message: bytes) -> None: ...

    def receive(self, timeout: float | None) -> bytes: ...

    def disconnect(self) -> None:
        """Disconnect, which makes the guest exit. Any thread may call this, even while another is in `receive`."""

    def close(self) -> None:
        """Disconnect, and wait until nothing is left of the sandbox."""


class SocketLink:
    """A link to a guest on this machine, by one socket or by one for each direction.

    Each message is preceded by its length.
    """

    def __init__(
        self, *, outgoing: socket.socket, incoming: socket.socket, clean_up: Callable[[], None] = lambda: None
    ) -> None:
        self._outgoing = outgoing
        self._incoming = incoming
        self._clean_up = clean_up
        # These are set once, since one thread may send while another receives.
        outgoing.settimeout(_SOCKET_TIMEOUT_SECONDS)
        incoming.settimeout(_SOCKET_TIMEOUT_SECONDS)

    def send(self, message: bytes) -> None:
        self._outgoing.sendall(len(message).to_bytes(_HEADER_BYTES, "big") + message)

    def receive(self, timeout: float | None) -> bytes:
        self._wait_for_data(timeout)
        length = int.from_bytes(self._read_exactly(_HEADER_BYTES), "big")
        if length > MAX_MESSAGE_BYTES:
            raise ConnectionError("the sandbox's guest process sent an invalid message")
        return self._read_exactly(length)

    def disconnect(self) -> None:
        with suppress(OSError):
            self._outgoing.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.disconnect()
        with self._outgoing, self._incoming, suppress(OSError):
            self._incoming.settimeout(_CLOSE_TIMEOUT_SECONDS)
            while self._incoming.recv(1 << 16):  # until the guest has exited
                pass
        self._clean_up()

    def _wait_for_data(self, timeout: float | None) -> None:
        started_at = time.monotonic()
        while True:
            try:
                self._incoming.recv(1, socket.MSG_PEEK)
                return
            except TimeoutError:
                if timeout is not None and time.monotonic() - started_at >= timeout:
                    raise

    def _read_exactly(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            chunk = self._incoming.recv(min(count - len(data), 1 << 20))
            if not chunk:
                raise ConnectionError("the sandbox's guest process has exited")
            data += chunk
        return bytes(data)


def send_handshake(link: Link, handshake: dict[str, Any]) -> Link:
    """Send its setup to a guest, or a spec to a broker. If the link is dead, `wait_until_ready` will say why."""
    with suppress(OSError):
        link.send(json.dumps(handshake).encode())
    return link


def wait_until_ready(link: Link, timeout: float, read_stderr: Callable[[], str] = lambda: "") -> Link:
    """Wait for the reply to the handshake, and return the link. On failure, close it and raise `CannotStart`.

    Args:
        read_stderr: Returns what the guest's process has printed. If there is any, it becomes the error's message.
    """
    try:
        failure = json.loads(link.receive(timeout)).get("error")
    except OSError as error:
        failure = str(error)
    if failure:
        link.close()
        raise CannotStart(read_stderr() or failure)
    return link


def request_sandbox(link: Link, spec: SandboxSpec) -> Link:
    """Ask the broker at the other end of a link for a sandbox, and wait until that is ready."""
    send_handshake(link, spec.model_dump(exclude_defaults=True))
    return wait_until_ready(link, DELEGATED_START_TIMEOUT_SECONDS)


def guest_setup(spec: SandboxSpec, *, venv: str | None = None, **rlimits: int) -> dict[str, Any]:
    """What a guest is told of its sandbox.

    Args:
        venv: Where the sandbox's dependencies are mounted.
        rlimits: More limits for its processes, by their names in `resource`.
    """
    # RLIMIT_DATA, unlike RLIMIT_AS, leaves out address space that runtimes such as Java's only reserve.
    rlimits |= {"RLIMIT_DATA": spec.memory, "RLIMIT_FSIZE": spec.disk, "RLIMIT_NOFILE": 1024, "RLIMIT_CORE": 0}
    return {
        "memory": int(spec.memory),
        "disk": int(spec.disk),
        "rlimits": {name: int(value) for name, value in rlimits.items()},
        "keep_processes": spec.keep_processes,
        "variables": spec.variables,
        "venv": venv,
        "folder": "/work",
        "user": None,
        "shared_folders": [],
        "entrypoint": None,
    }


def guest_program(entry: str) -> str:
    """A script that loads the guest's modules into a Python that has no Rollyard, and then runs the code `entry`."""
    return f"{_guest_loader()}\n{entry}\n"


@cache
def _guest_loader() -> str:
    package = f"{__package__}.guest"
    lines = ["import sys", f"guest = sys.modules['{package}'] = type(sys)('guest')"]
    for module in _GUEST_MODULES:
        source = (Path(__file__).parent / "guest" / f"{module}.py").read_text(encoding="utf-8")
        lines.append(f"guest.{module} = sys.modules['{package}.{module}'] = type(sys)('{package}.{module}')")
        lines.append(f"exec({source!a}, vars(guest.{module}))")
    return "\n".join(lines)
