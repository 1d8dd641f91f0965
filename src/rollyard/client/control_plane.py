"""Choosing the control plane that carries out operations: this process, or a server."""

import os
from collections.abc import Awaitable, Callable

import anyio

from rollyard.base.event_loop import block_on
from rollyard.control.operation import ControlPlane, LocalControlPlane, T


def choose_control_plane(url: str | None = None, token: str | None = None) -> ControlPlane:
    """Return the server at `url` (default: ROLLYARD_URL) or, if that is empty, this process."""
    if url is None:
        url = os.environ.get("ROLLYARD_URL", "").strip()
    if not url:
        return LocalControlPlane()
    from rollyard.control.remote import RemoteControlPlane

    return RemoteControlPlane(url, token or os.environ.get("ROLLYARD_TOKEN"))


def run_and_close(control: ControlPlane, work: Callable[[], Awaitable[T]]) -> T:
    """Run an async function from sync code, then close the control plane."""

    async def run() -> T:
        try:
            return await work()
        finally:
            with anyio.CancelScope(shield=True):
                await control.aclose()

    return block_on(run)
