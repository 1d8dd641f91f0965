"""What all back ends share: a sandbox's spec, the link to its guest, and the handshake that opens the link."""

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import ByteSize, Field

from rollyard.base.validation import StrictModel
from rollyard.errors import RollyardError

DELEGATED_START_TIMEOUT_SECONDS = 960
"""The wait for a sandbox that a broker or an instance's parent process starts. It is long enough to pull an image."""
MAX_MESSAGE_BYTES = 100 << 20
"""The max bytes of one message on a link."""
_HEADER_BYTES = 4
_SEND_TIMEOUT_SECONDS = 60
_CLOSE_TIMEOUT_SECONDS = 10

Size = Annotated[ByteSize, Field(ge=1 << 20)]


class SandboxSpec(StrictModel):
    """A sandbox's image and resource limits. `Sandbox` documents the fields."""

    image: Annotated[str, Field(pattern=r"^\w[\w./:@-]*$")] | None = None
    memory: Size = ByteSize(1 << 30)
    disk: Size = ByteSize(256 << 20)
    processes: Annotated[int, Field(ge=2)] = 64
    network: bool = False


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
    """A link to a guest on this machine. On the socket, each message is preceded by its length."""

    def __init__(self, connection: socket.socket, clean_up: Callable[[], None] = lambda: None) -> None:
        self._socket = connection
        self._clean_up = clean_up

    def send(self, message: bytes) -> None:
        self._socket.settimeout(_SEND_TIMEOUT_SECONDS)
        self._socket.sendall(len(message).to_bytes(_HEADER_BYTES, "big") + message)

    def receive(self, timeout: float | None) -> bytes:
        self._socket.settimeout(timeout)
        length = int.from_bytes(self._read_exactly(_HEADER_BYTES), "big")
        if length > MAX_MESSAGE_BYTES:
            raise ConnectionError("the sandbox's guest process sent an invalid message")
        return self._read_exactly(length)

    def disconnect(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.disconnect()
        with self._socket, suppress(OSError):
            self._socket.settimeout(_CLOSE_TIMEOUT_SECONDS)
            while self._socket.recv(1 << 16):  # until the guest has exited
                pass
        self._clean_up()

    def _read_exactly(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            chunk = self._socket.recv(min(count - len(data), 1 << 20))
            if not chunk:
                raise ConnectionError("the sandbox's guest process has exited")
            data += chunk
        return bytes(data)


def send_handshake(link: Link, handshake: dict[str, Any]) -> Link:
    """Send limits to a guest, or a spec to a broker. If the link is dead, `wait_until_ready` will say why."""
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


def guest_limits(spec: SandboxSpec, **rlimits: int) -> dict[str, Any]:
    """The limits that the guest enforces, for the handshake. `rlimits` adds more, by their names in `resource`."""
    # RLIMIT_DATA, unlike RLIMIT_AS, leaves out address space that runtimes such as Java's only reserve.
    rlimits |= {"RLIMIT_DATA": spec.memory, "RLIMIT_FSIZE": spec.disk, "RLIMIT_NOFILE": 1024, "RLIMIT_CORE": 0}
    return {"memory": spec.memory, "disk": spec.disk, "rlimits": rlimits}


def python_arguments(entry: str, *modules: str) -> list[str]:
    """The arguments that make a Python without Rollyard load `modules` of this package, and then run the code `entry`.

    The modules' source is passed in a single `-c` argument, which Linux limits to 128 KiB.
    """
    lines = ["import sys"]
    for module in modules:
        source = Path(__file__).with_name(f"{module}.py").read_text(encoding="utf-8")
        lines.append(f"{module} = sys.modules['{__package__}.{module}'] = type(sys)('{module}')")
        lines.append(f"exec({source!r}, vars({module}))")
    return ["-I", "-X", "utf8", "-c", "\n".join([*lines, entry])]
