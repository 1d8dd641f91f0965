"""The pool of warm instances, and the leases on them. It is all in memory, so no lease ever waits for a database."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary

import anyio

from rollyard.base.home import home
from rollyard.control.instances.fairness import FairSlots
from rollyard.control.instances.instance import Instance, InstanceSpec
from rollyard.control.instances.lease_registry import LeaseInfo, LeaseRegistry, scan_pools
from rollyard.control.instances.multiplexer import Channel, MessageTooLarge
from rollyard.errors import Conflict, NotFound, RollyardError, Unavailable
from rollyard.store.files import now

log = logging.getLogger(__name__)

DEFAULT_CAPACITY = 1024
"""The max number of leases that are served at once."""
MAX_SESSIONS_PER_INSTANCE = 128
_MAX_INSTANCES = 32
_MAX_LEASES = 10_000
"""Counting both active and queued leases."""
_KEEP_WARM_SECONDS = 300
_POLL_SECONDS = 0.5
_RETIRE_TIMEOUT_SECONDS = 15


@dataclass(eq=False)
class _LeaseState:
    """The pool's mutable record of one lease."""

    id: str
    spec: InstanceSpec
    holder: str
    ttl: float
    expires_at: float = 0
    created: str = field(default_factory=now)
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    """Cancelling this ends the lease."""
    wait_over: anyio.Event = field(default_factory=anyio.Event)
    """Set once the lease is active, has failed or has been released."""
    instance: Instance | None = None
    channel: Channel | None = None
    error: RollyardError | None = None
    is_busy: bool = False
    """Whether a frame is waiting for its response."""

    @property
    def state(self) -> Literal["queued", "starting", "active"]:
        if self.channel:
            return "active"
        return "starting" if self.instance else "queued"

    def info(self) -> LeaseInfo:
        return LeaseInfo(
            self.id,
            self.spec.label,
            self.holder,
            self.state,
            self.created,
            self.ttl,
            self.instance.pid if self.instance else None,
        )


class InstancePool:
    """Grants leases, starts instances to serve them, and keeps idle instances warm for a while."""

    def __init__(self, capacity: int) -> None:
        self.instances: list[Instance] = []
        self._stopping: list[Instance] = []
        self._slots = FairSlots(capacity)
        self._leases: dict[str, _LeaseState] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._registry: LeaseRegistry | None = None

    def leases(self) -> list[LeaseInfo]:
        return [lease.info() for lease in self._leases.values()]

    @property
    def folder(self) -> Path | None:
        """The folder of the pool's `LeaseRegistry`, or None while the pool is empty."""
        return self._registry.folder if self._registry else None

    async def acquire(self, id: str, spec: InstanceSpec, *, holder: str, ttl: float, wait: float) -> LeaseInfo:
        """Request a lease, and wait up to `wait` seconds for it to become active.

        The lease that is returned may still be queued or starting. Calling again with its id keeps its queue position.
        """
        if id not in self._leases:
            if len(self._leases) >= _MAX_LEASES:
                raise Unavailable(f"{_MAX_LEASES} leases are held or waiting already")
            if not self._registry:
                self._registry = LeaseRegistry()
                self._spawn(self._maintain(self._registry))
            self._leases[id] = _LeaseState(id, spec, holder, ttl)
            self._spawn(self._run_lease(self._leases[id], self._registry))
        lease = self._leases[id]
        if lease.spec.label != spec.label or lease.holder != holder:
            raise Conflict(f"the id {id} is another lease's")
        self.renew(id)
        with anyio.move_on_after(min(wait, lease.ttl / 2)):
            await lease.wait_over.wait()
        if lease.error:
            self.release(id)
            raise lease.error
        if id not in self._leases:
            raise Unavailable("the lease was released before it was granted")
        return self.renew(id)

    def find(self, id: str) -> LeaseInfo:
        return self._get(id).info()

    def renew(self, id: str) -> LeaseInfo:
        lease = self._get(id)
        lease.expires_at = time.monotonic() + lease.ttl
        return lease.info()

    def release(self, id: str) -> None:
        if lease := self._leases.pop(id, None):
            lease.cancel_scope.cancel()

    async def send_frame(self, id: str, frame: bytes) -> bytes:
        """Send a frame to the lease's session, and return the response. If none arrives, the lease is released."""
        self.renew(id)
        lease = self._leases[id]
        if lease.is_busy:
            raise Conflict(f"lease {id} is answering another frame")
        if not (lease.channel and lease.instance):
            raise Conflict(f"lease {id} is not active yet")
        lease.is_busy = True
        try:
            lease.channel.send(frame)
            response = await lease.channel.receive_async()
        except BaseException as error:
            self.release(id)
            if isinstance(error, MessageTooLarge):
                raise Unavailable(f"{lease.spec.label} sent {error}") from None
            if not isinstance(error, ConnectionError):
                raise
            reason = "it was released" if lease.instance.is_usable else await lease.instance.wait_for_exit()
            raise Unavailable(f"the lease was lost: {reason}") from None
        lease.is_busy = False
        return lease.instance.redactor.redact_frame(response)

    async def retire(self, matches: Callable[[InstanceSpec], bool] | None = None) -> None:
        """Stop instances, and wait until they have exited.

        With `matches`, stop the instances whose spec it accepts, and release their leases. Without, stop the idle ones.
        """
        for lease in list(self._leases.values()):
            if matches and matches(lease.spec):
                self.release(lease.id)
        in_use = {lease.instance for lease in self._leases.values()}
        for instance in list(self.instances):
            if instance not in in_use and (not matches or matches(instance.spec)):
                self._stop(instance)
        with anyio.move_on_after(_RETIRE_TIMEOUT_SECONDS, shield=True):
            for instance in list(self._stopping):
                await instance.wait_for_exit()

    def _get(self, id: str) -> _LeaseState:
        if id not in self._leases:
            raise NotFound(f"there is no lease {id}: it has expired or was released")
        return self._leases[id]

    def _spawn(self, job: Coroutine[None, None, None]) -> None:
        """Run a background task, holding a reference so that it is not garbage-collected."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run_lease(self, lease: _LeaseState, registry: LeaseRegistry) -> None:
        """Wait for a slot and an instance, open the lease's session, and hold them all until the lease is released."""
        try:
            with lease.cancel_scope:
                async with self._slots.slot(lease.holder):
                    instance = self._find_or_start_instance(lease.spec, registry)
                    while instance is None:
                        await anyio.sleep(_POLL_SECONDS)
                        instance = self._find_or_start_instance(lease.spec, registry)
                    lease.instance = instance
                    instance.num_leases += 1
                    lease.channel = await instance.open_session()
                    lease.wait_over.set()
                    await anyio.sleep_forever()
        except RollyardError as error:
            lease.error = error
        finally:
            lease.wait_over.set()
            if lease.channel:
                lease.channel.disconnect()
            if lease.instance:
                lease.instance.num_leases -= 1
                lease.instance.idle_since = time.monotonic()

    def _find_or_start_instance(self, spec: InstanceSpec, registry: LeaseRegistry) -> Instance | None:
        """Find an instance with room for a session, or start one. Returns None if no more can be started yet.

        The oldest instance is preferred, so that the others can go idle.
        """
        for instance in self.instances:
            if instance.is_usable and instance.num_leases < MAX_SESSIONS_PER_INSTANCE and instance.spec == spec:
                return instance
        if len(self.instances) >= _MAX_INSTANCES:
            idle = [instance for instance in self.instances if not instance.num_leases]
            if not idle:
                return None
            self._stop(min(idle, key=lambda instance: instance.idle_since))
        self.instances.append(Instance(spec, registry))
        return self.instances[-1]

    def _stop(self, instance: Instance) -> None:
        async def forget_after_exit() -> None:
            await instance.wait_for_exit()
            self._stopping.remove(instance)

        instance.stop()
        self.instances.remove(instance)
        self._stopping.append(instance)
        self._spawn(forget_after_exit())

    async def _maintain(self, registry: LeaseRegistry) -> None:
        """Periodically expire leases, stop idle instances and sync the registry, until the pool is empty."""
        try:
            await anyio.to_thread.run_sync(scan_pools)  # cleans up after dead pools
            while self._leases or self.instances or self._stopping:
                before = time.monotonic()
                await anyio.sleep(_POLL_SECONDS)
                overslept = max(0, time.monotonic() - before - _POLL_SECONDS)
                self._expire(overslept)
                with suppress(OSError):  # a full disk must not end the leases
                    ids_to_release = await anyio.to_thread.run_sync(registry.sync, self.leases())
                    for id in ids_to_release:
                        self.release(id)
        finally:
            self._registry = None
            for instance in self.instances:
                instance.stop()
            registry.close()

    def _expire(self, blocked_seconds: float) -> None:
        """Release expired leases, and stop the instances that are dead or have been idle for too long.

        No heartbeat can arrive while this process is blocked, so every lease is first extended by `blocked_seconds`.
        """
        current_time = time.monotonic()
        for lease in list(self._leases.values()):
            lease.expires_at += blocked_seconds
            if lease.expires_at < current_time:
                log.info("Lease %s on %s has expired", lease.id, lease.spec.label)
                self.release(lease.id)
        for instance in list(self.instances):
            keep_warm = current_time - instance.idle_since < _KEEP_WARM_SECONDS and instance.spec.folder.exists()
            is_needed = instance.num_leases > 0 or keep_warm
            if not (instance.is_usable and is_needed):
                self._stop(instance)


_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Path, InstancePool]] = WeakKeyDictionary()


def current_pool(capacity: int = DEFAULT_CAPACITY) -> InstancePool:
    """The pool of the running event loop and the current Rollyard home. `capacity` applies only if it is new.

    Clients share the pool, so that one finds the instances that another has left warm.
    """
    pools = _pools.setdefault(asyncio.get_running_loop(), {})
    key = home()
    if key not in pools:
        pools[key] = InstancePool(capacity)
    return pools[key]
