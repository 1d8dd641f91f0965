"""The client side of a lease. It works the same whether the instance pool is in this process or on a server."""

import asyncio
import os
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from rollyard.base.retrying import retry
from rollyard.control import leases
from rollyard.control.names import DEFAULT_LEASE_TTL
from rollyard.control.operation import ControlPlane
from rollyard.errors import Conflict, NotFound, RollyardError, TooLarge, Unavailable

_MAX_ATTEMPTS = 3
_HEARTBEATS_PER_TTL = 4
_RELEASE_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class LeaseRequest:
    """The version to lease, and the settings of the instance that is to serve it."""

    env: str
    holder: str | None
    """The name that `leases list` shows, and by which the queue shares out slots. Default: this host and process id."""
    args: Mapping[str, Any]
    tools: Mapping[str, dict[str, Any]]
    timeout: float | None = None
    ttl: float = DEFAULT_LEASE_TTL


class LeaseConnection:
    """A `Connection` to a leased session. It acquires the lease when first needed, and renews it until closed."""

    def __init__(self, control: ControlPlane, request: LeaseRequest) -> None:
        self._control = control
        self._request = request
        self._heartbeat: asyncio.Task[None] | None = None
        self.id: str | None = None

    async def open(self) -> None:
        """Acquire a lease, unless one is held already, and wait until it is active."""
        if self._heartbeat:
            return
        # The client chooses the id, so a repeated request is harmless, and a lease can be released even if the
        # response that granted it was lost.
        id = secrets.token_hex(8)
        self.id = id
        request = self._request
        holder = request.holder or f"{socket.gethostname()}:{os.getpid()}"
        while True:
            lease = await self._control.call(
                leases.acquire_lease,
                id,
                request.env,
                holder,
                request.ttl,
                dict(request.args),
                dict(request.tools),
                request.timeout,
            )
            if lease.state == "active":
                break
        self._heartbeat = asyncio.create_task(self._send_heartbeats(id))

    async def connect_and_send(self, frame: bytes) -> bytes:
        """Send a frame that is safe to repeat, such as a reset. If the lease is lost, retry on a new one."""

        async def attempt() -> bytes:
            await self.open()
            return await self.send(frame)

        return await retry(attempt, on=Unavailable, attempts=_MAX_ATTEMPTS)

    async def send(self, frame: bytes) -> bytes:
        """Send a frame once, and return the response."""
        if not (self.id and self._heartbeat):
            raise Unavailable("the lease was lost: reset to take another")
        try:
            return await self._control.call(leases.send_frame, self.id, frame)
        except BaseException as error:
            # After any other error the frame may have been acted on, so the session's state is unknown.
            was_rejected = isinstance(error, Conflict | TooLarge)
            if not was_rejected:
                await self.close()
            if isinstance(error, NotFound | TooLarge):
                raise Unavailable(str(error)) from None
            raise

    async def close(self) -> None:
        """Release the lease. If the release fails, the lease is left to expire."""
        id = self.id
        self.id = None
        if self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None
        if id:
            with anyio.move_on_after(_RELEASE_TIMEOUT_SECONDS, shield=True), suppress(RollyardError):
                await self._control.call(leases.release_lease, id)

    async def _send_heartbeats(self, id: str) -> None:
        with suppress(RollyardError):  # the next frame will get the same error
            while True:
                await anyio.sleep(self._request.ttl / _HEARTBEATS_PER_TTL)
                with suppress(Unavailable):
                    await self._control.call(leases.renew_lease, id)
