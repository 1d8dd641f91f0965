"""Operations on leases. A lease is the exclusive use of one session of a deployed version, until it is released."""

from pathlib import Path
from typing import Annotated, Any

import anyio
from pydantic import Field

from rollyard.base.validation import Seconds
from rollyard.control import versions
from rollyard.control.instances.lease_registry import LeaseInfo, request_release, scan_pools
from rollyard.control.instances.pool import current_pool
from rollyard.control.names import DEFAULT_LEASE_TTL, MAX_LEASE_TTL, MIN_LEASE_TTL, version_name
from rollyard.control.operation import Caller, Limit, Page, Text, operation, paginate, threaded
from rollyard.env.folder import Manifest
from rollyard.errors import NotFound, TooLarge
from rollyard.protocols.openenv.frames import MAX_FRAME_BYTES

LeaseId = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{8,64}$")]

_ACQUIRE_WAIT_SECONDS = 20
"""The longest that one request waits for its lease to become active."""
_RELEASE_WAIT_SECONDS = 5
"""The longest that a request waits for another process to release a lease."""
_RELEASE_POLL_SECONDS = 0.1


@operation("PUT", "/leases/{id}")
async def acquire_lease(
    caller: Caller,
    id: LeaseId,
    env: Text,
    holder: Text = "",
    ttl: Annotated[float, Field(ge=MIN_LEASE_TTL, le=MAX_LEASE_TTL)] = DEFAULT_LEASE_TTL,
    args: dict[str, Any] | None = None,
    tools: dict[str, dict[str, Any]] | None = None,
    timeout: Seconds | None = None,
) -> LeaseInfo:
    """Request a session of a version, under an id of your choosing. Repeat the request until the lease is active."""
    wanted = version_name(env)
    caller.require(wanted.project, write=True)
    version = versions.find_cached(wanted)
    if version is None:
        version = await threaded(versions.find)(caller, wanted)
    spec = versions.instance_spec(
        caller,
        wanted._replace(version=version.version),
        versions.folder_of(version.digest),
        Manifest(**version.manifest),
        version.packages,
        args=args,
        tools=tools,
        timeout=timeout,
    )
    holder = " ".join(part for part in (caller.token, holder) if part)
    return await current_pool().acquire(id, spec, holder=holder, ttl=ttl, wait=_ACQUIRE_WAIT_SECONDS)


@operation("POST", "/leases/{id}/frames")
async def send_frame(caller: Caller, id: LeaseId, frame: bytes) -> bytes:
    """Send an OpenEnv frame, such as a reset or a step, and get the response frame. This renews the lease."""
    _require_write_access(caller, current_pool().find(id))
    if len(frame) > MAX_FRAME_BYTES:
        raise TooLarge(f"a frame can have at most {MAX_FRAME_BYTES >> 20} MiB")
    return await current_pool().send_frame(id, frame)


@operation("PUT", "/leases/{id}/heartbeat")
async def renew_lease(caller: Caller, id: LeaseId) -> LeaseInfo:
    """Keep a lease from expiring for another `ttl` seconds."""
    _require_write_access(caller, current_pool().find(id))
    return current_pool().renew(id)


@operation("GET", "/leases")
async def list_leases(caller: Caller, cursor: Text | None = None, limit: Limit = 100) -> Page[LeaseInfo]:
    """List the leases of every process that uses this Rollyard home, including those of runs."""
    leases = current_pool().leases()
    leases += [lease for _, lease in await _leases_of_other_pools()]
    after = cursor or ""
    visible = (lease for lease in leases if caller.can_read(version_name(lease.env).project) and lease.id > after)
    return paginate(sorted(visible, key=lambda lease: lease.id), limit, lambda lease: lease.id)


@operation("DELETE", "/leases/{id}")
async def release_lease(caller: Caller, id: LeaseId) -> LeaseInfo:
    """End a lease, whoever holds it."""
    pool = current_pool()
    try:
        lease = pool.find(id)
    except NotFound:
        for folder, lease in await _leases_of_other_pools():
            if lease.id == id:
                _require_write_access(caller, lease)
                await _release_in_other_pool(folder, id)
                return lease
        raise
    _require_write_access(caller, lease)
    pool.release(id)
    return lease


def _require_write_access(caller: Caller, lease: LeaseInfo) -> None:
    caller.require(version_name(lease.env).project, write=True)


async def _release_in_other_pool(folder: Path, id: str) -> None:
    """Ask the pool with this registry folder to release a lease, and wait a few seconds for it to do so."""
    request_release(folder, id)
    with anyio.move_on_after(_RELEASE_WAIT_SECONDS):
        while any(lease.id == id for _, lease in await _leases_of_other_pools()):
            await anyio.sleep(_RELEASE_POLL_SECONDS)


async def _leases_of_other_pools() -> list[tuple[Path, LeaseInfo]]:
    """The leases that other pools have published, each with its pool's registry folder."""
    leases_by_folder = await threaded(scan_pools)()
    found: list[tuple[Path, LeaseInfo]] = []
    for folder, leases in leases_by_folder.items():
        if folder != current_pool().folder:
            found += [(folder, lease) for lease in leases]
    return found
