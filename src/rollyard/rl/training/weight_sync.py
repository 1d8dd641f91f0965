"""Sending the learner's weights to samplers that have copies of their own."""

import secrets
import shutil
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Protocol

from rollyard.config import Settings
from rollyard.engine.learning.interface import Learner
from rollyard.engine.sampling.vllm import VllmAdapter, VllmSampler
from rollyard.store.runs import RunFolder


class Send(Protocol):
    """Delivers exported weights to one kind of sampler."""

    async def __call__(self, exported: Path, version: int) -> None:
        """Send the weights to the samplers. The folder `exported` is deleted on return."""


def publisher(learner: Learner, send: Send) -> Callable[[], Awaitable[None]]:
    """Make a function that exports the learner's weights to a temporary folder, and sends them."""

    async def publish() -> None:
        with tempfile.TemporaryDirectory(prefix="rollyard-") as folder:
            exported = Path(folder)
            version = await learner.export(exported)
            await send(exported, version)

    return publish


def vllm_sender(
    sampler: VllmSampler,
    folder: RunFolder,
    settings: Settings,
    stack: AsyncExitStack,
    announce: Callable[[VllmAdapter], Awaitable[None]] | None = None,
) -> Send:
    """Make a function that sends LoRA adapters to a vLLM server, which reads them from the run's folder.

    The last few adapters stay on disk, because vLLM may read an older one again for a reply that is under way.
    Closing `stack` deletes them all. `announce` tells a cluster's rollout workers the new adapter's name, before the
    old adapter is unloaded.
    """
    adapters_folder = folder.path / "adapters"
    stack.callback(shutil.rmtree, adapters_folder, ignore_errors=True)
    kept: deque[Path] = deque()
    max_kept = settings.max_staleness + 2

    async def send(exported: Path, version: int) -> None:
        adapter_path = adapters_folder / f"{folder.id}-{version}-{secrets.token_hex(3)}"
        kept.append(adapter_path)
        shutil.copytree(exported, adapter_path)
        await sampler.publish(VllmAdapter.read(adapter_path, version), announce)
        if len(kept) > max_kept:
            shutil.rmtree(kept.popleft())

    return send
