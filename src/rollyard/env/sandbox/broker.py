"""The broker, which starts sandboxes for another machine, or for a deployed instance that is itself sandboxed."""

import json
import os
import threading
from contextlib import suppress

from rollyard.base.validation import validate
from rollyard.env.sandbox import local
from rollyard.env.sandbox.link import CannotStart, Link
from rollyard.env.sandbox.spec import SandboxSpec
from rollyard.errors import RollyardError

ALLOW_ROOT_VARIABLE = "ROLLYARD_SANDBOX_ALLOW_ROOT"
_MAX_QUEUE_SECONDS = 20
_SPEC_TIMEOUT_SECONDS = 60
_DRAIN_TIMEOUT_SECONDS = 10


class Broker:
    """Starts one local sandbox per client, and relays messages between the two.

    Args:
        capacity: The max number of sandboxes at once.
        allow_network: Whether clients may ask for network access.
        network_hint: How to allow network access, for the error that denies it.
    """

    def __init__(self, capacity: int, *, allow_network: bool, network_hint: str) -> None:
        self._capacity = capacity
        self._slots = threading.Semaphore(capacity)
        self._threads = threading.Semaphore(2 * capacity)
        self._allow_network = allow_network
        self._network_hint = network_hint

    def accept(self, client: Link) -> None:
        """Serve a client on a new thread, or disconnect it if too many clients are waiting already."""

        def run() -> None:
            try:
                self.serve(client)
            finally:
                client.disconnect()
                self._threads.release()

        if self._threads.acquire(blocking=False):
            threading.Thread(target=run, daemon=True).start()
        else:
            client.disconnect()

    def serve(self, client: Link) -> None:
        """Run one sandbox for a client, until either side disconnects.

        At full capacity, the client waits up to `_MAX_QUEUE_SECONDS` and then gets an error.
        """
        with suppress(OSError):
            try:
                spec = validate(SandboxSpec, json.loads(client.receive(_SPEC_TIMEOUT_SECONDS)), "the sandbox")
                spec = self._permitted(spec)
                # Waiting forever would deadlock episodes that hold one sandbox and need another for grading.
                if not self._slots.acquire(timeout=_MAX_QUEUE_SECONDS):
                    raise CannotStart(f"all {self._capacity} sandboxes are in use; a broker has --capacity for more")
                try:
                    _relay(client, local.start(spec))
                finally:
                    self._slots.release()
            except (RollyardError, ValueError) as error:
                client.send(json.dumps({"error": str(error)}).encode())

    def _permitted(self, spec: SandboxSpec) -> SandboxSpec:
        """The spec to start a client's sandbox with. Raises `CannotStart` if it asks for more than is allowed here."""
        if spec.network and not self._allow_network:
            raise CannotStart(f"sandboxes get no network here: {self._network_hint}")
        if not spec.writable_container:
            return spec
        if os.environ.get(ALLOW_ROOT_VARIABLE) != "1":
            raise CannotStart(
                "this sandbox runs as root in its container, which a broker or a deployed version is given only if "
                f"{ALLOW_ROOT_VARIABLE}=1 is set on the machine that makes it"
            )
        root = spec.writable_container.model_copy(update={"build_has_network": self._allow_network})
        return spec.model_copy(update={"writable_container": root})


def _relay(client: Link, guest: Link) -> None:
    """Relay messages both ways until either side disconnects, and then disconnect the other."""

    def pump(source: Link, sink: Link) -> None:
        with suppress(OSError):
            while True:
                sink.send(source.receive(None))
        sink.disconnect()

    replies = threading.Thread(target=pump, args=(guest, client), daemon=True)
    try:
        client.send(b"{}")  # the handshake's reply: no error, so the sandbox is ready
        replies.start()
        pump(client, guest)
        replies.join(_DRAIN_TIMEOUT_SECONDS)
    finally:
        guest.close()
