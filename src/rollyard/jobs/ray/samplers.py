"""Sampler actors, which each hold a copy of the model, and how new weights reach them."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import anyio

from rollyard.config import Settings
from rollyard.engine.sampling.vllm import VllmAdapter
from rollyard.jobs import assembly
from rollyard.jobs.ray.actors import Actor
from rollyard.jobs.ray.bundle import fetch_model, temp_folder, write_files
from rollyard.records import Sample, Sampler, SampleRequest
from rollyard.store.adapters import WeightLayout

if TYPE_CHECKING:
    from rollyard.engine.model.language_model import LanguageModel


@dataclass(frozen=True)
class PublishedWeights:
    """Where to find one version of the policy's weights. The default means those that the model was loaded with.

    Every request carries the latest that its sender knows of, so a sampler that is behind or restarted catches up.
    """

    serial: int = 0
    """Counts publications. It only rises, whereas `version` falls when a run goes back to a checkpoint."""
    version: int = 0
    files_ref: Any = None
    """For sampler actors: the object ref of the exported files."""
    adapter: VllmAdapter | None = None
    """For a vLLM server: the adapter that it has loaded."""


class SamplerReplica:
    """The service in a sampler actor: a sampler with its own copy of the model."""

    def __init__(self, model: "LanguageModel", sampler: Sampler) -> None:
        self._model = model
        self._sampler = sampler
        self._loaded_serial = 0
        self._load_lock = anyio.Lock()

    async def sample(self, request: SampleRequest, weights: PublishedWeights) -> Sample:
        """Sample, after loading `weights` if they are newer than the model's."""
        if weights.serial > self._loaded_serial:
            async with self._load_lock:
                if weights.serial > self._loaded_serial:  # another request may have loaded them meanwhile
                    await self._load(weights)
        return await self._sampler.sample(request)

    async def _load(self, weights: PublishedWeights) -> None:
        async with AsyncExitStack() as stack:
            files = await weights.files_ref
            folder = temp_folder(stack)

            def restore() -> None:
                self._model.restore(write_files(files, folder))
                self._model.version = weights.version
                self._loaded_serial = weights.serial

            with anyio.CancelScope(shield=True):
                await self._model.worker.run(restore)


async def open_sampler_replica(
    stack: AsyncExitStack, settings: Settings, layout: WeightLayout | None, coordinator: Actor
) -> SamplerReplica:
    """A sampler actor's `ServiceFactory`: fetch the model if this node lacks it, and load it."""
    source = await fetch_model(settings.model, coordinator, stack)
    loaded = await assembly.load(settings, stack, trainable=True, source=source, layout=layout)
    return SamplerReplica(loaded.model, assembly.local_sampler(loaded.model, settings))
