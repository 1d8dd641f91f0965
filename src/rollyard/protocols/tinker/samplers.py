"""Samplers of saved weights. A few adapters are loaded at a time, each with its own decoder and KV cache."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rollyard.engine.model.language_model import LanguageModel
from rollyard.errors import NotFound
from rollyard.protocols.tinker.limits import MAX_SNAPSHOTS
from rollyard.protocols.tinker.served_model import ServedModel
from rollyard.records import Sampler
from rollyard.store.tinker_checkpoints import AdapterShape

_MAX_LOADED_ADAPTERS = 3


@dataclass(frozen=True)
class Snapshot:
    """An adapter in a folder that never changes."""

    folder: Path
    shape: AdapterShape


@dataclass(eq=False)
class LoadedSampler:
    """A model that samples, with the weights that it holds now. They are None for the base model."""

    model: LanguageModel
    sampler: Sampler
    snapshot: Snapshot | None
    users: int = 0


class SamplerPool:
    """Lends out samplers. A request for weights that are not loaded waits until some others have no user."""

    def __init__(self, base: ServedModel) -> None:
        self._base = base
        self._of_base = LoadedSampler(base.model, base.make_sampler(base.model), None)
        self._loaded: list[LoadedSampler] = []
        """Least recently used first."""
        self._queue = asyncio.Lock()
        """Admits requests in order, so that an adapter in constant use cannot starve one that waits to be loaded."""
        self._has_become_idle = asyncio.Event()

    @asynccontextmanager
    async def lend(self, snapshot: Snapshot | None) -> AsyncIterator[LoadedSampler]:
        async with self._queue:
            loaded = await self._find_or_load(snapshot) if snapshot else self._of_base
            loaded.users += 1
        try:
            yield loaded
        finally:
            loaded.users -= 1
            if not loaded.users:
                self._has_become_idle.set()

    async def _find_or_load(self, snapshot: Snapshot) -> LoadedSampler:
        loaded = next((each for each in self._loaded if each.snapshot == snapshot), None)
        if loaded:
            self._loaded.remove(loaded)
        else:
            # This wait is not shielded, or a cancelled request would go on to evict a sampler that another waits for.
            spare = await self._evict() if len(self._loaded) >= _MAX_LOADED_ADAPTERS else None
            # The load is, since a cancellation would interrupt the model's thread in the middle of a change.
            loaded = await asyncio.shield(self._load(snapshot, spare))
        self._loaded.append(loaded)
        return loaded

    async def _load(self, snapshot: Snapshot, spare: LoadedSampler | None) -> LoadedSampler:
        """A sampler with the snapshot's weights. `spare` is an evicted one, which is reused if its shape fits."""
        worker = self._base.model.worker
        for idle in (each for each in (spare, self._of_base, *self._loaded) if each and not each.users):
            await worker.run(idle.model.drop_caches)  # the new weights' cache needs the memory
        if not (spare and spare.snapshot and spare.snapshot.shape == snapshot.shape):
            model = await self._base.with_adapter(snapshot.shape)
            spare = LoadedSampler(model, self._base.make_sampler(model), snapshot)
        if not snapshot.folder.exists():
            raise NotFound(
                f"this sampling client's weights are gone, as a session keeps only the {MAX_SNAPSHOTS} that were "
                "used last. To keep weights, name them in save_weights_for_sampler"
            )
        await worker.run(partial(spare.model.restore, snapshot.folder))
        spare.snapshot = snapshot
        return spare

    async def _evict(self) -> LoadedSampler:
        """Take the least recently used sampler that has no user out of the pool, as soon as there is one."""
        while not (idle := next((each for each in self._loaded if not each.users), None)):
            self._has_become_idle.clear()
            await self._has_become_idle.wait()
        self._loaded.remove(idle)
        return idle
