"""One optimiser step: a forward and a backward pass over each distinct token that leads to a loss."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import anyio
import torch
from torch import Tensor

from rollyard.config import Settings
from rollyard.errors import RollyardError
from rollyard.learning.losses import Terms, kl_penalty, policy_loss
from rollyard.learning.scoring import Forest, inputs
from rollyard.model.network import Network
from rollyard.records import Lesson, Trace, Update
from rollyard.store.checkpoints import OPTIMIZER
from rollyard.tree import pack

MAX_GRAD_NORM = 1.0
_SAMPLERS_SHARE = 0.5
_RECOMPUTED_ROOM, _RECOMPUTED_COST = 5, 1.5
"""Recomputing each layer in the backward pass fits this many times the tokens in the same memory, at this cost."""

_MicroBatch = list[tuple[int, Trace]]
"""Turns, each with the index of its lesson."""


class LocalTrainer:
    """The `Trainer` for a model in this process."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        tokenizer: Any = None,
        give_way: Callable[[float], Awaitable[None]] | None = None,
    ) -> None:
        """`give_way` lets a sampler that is running ahead have the model between micro-batches."""
        self._network = network
        self._settings = settings
        self._tokenizer = tokenizer
        self._give_way = give_way
        self._flat = network.why_flat is not None
        self._budget = settings.micro_batch_tokens or (
            4096 if network.device.type != "cpu" else 1024 if network.is_fused else 704
        )
        self._base = network.frozen_copy() if settings.kl_coefficient and not network.adapter else network
        self._parameters = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, settings.learning_rate, (0.9, 0.95), weight_decay=0, fused=True
        )

    async def update(self, batch: Sequence[Lesson]) -> Update:
        """If it is cancelled, it has changed nothing."""
        network, settings = self._network, self._settings
        if not any(lesson.advantage or settings.kl_coefficient for lesson in batch):
            return Update()  # with no gradient, Adam's momentum alone would move the weights
        if not settings.max_staleness:  # nothing is being sampled, so the backward pass can have the cache's memory
            await network.worker.run(network.invalidate)
        updates, update = self._accumulate(batch), Update()
        while True:
            started = time.monotonic()
            if not (so_far := await network.worker.run(partial(next, updates, None))):
                break
            update = so_far
            if self._give_way:
                await self._give_way((time.monotonic() - started) * _SAMPLERS_SHARE)
        with anyio.CancelScope(shield=True):
            norm = await network.worker.run(self._apply)
        return replace(update, grad_norm=norm)

    async def logprob_gap(self, batch: Sequence[Lesson]) -> float | None:
        return await self._network.worker.run(partial(self._logprob_gap, batch))

    async def save(self, folder: Path) -> None:
        await self._network.worker.run(partial(self._save, folder))

    async def restore(self, folder: Path, version: int) -> None:
        await self._network.worker.run(partial(self._restore, folder))
        self._network.version = version

    def backward(self, batch: Sequence[Lesson]) -> Update:
        """Leave the gradient of the batch's loss on the parameters."""
        return [Update(loss=0.0), *self._accumulate(batch)][-1]

    def _accumulate(self, batch: Sequence[Lesson]) -> Iterator[Update]:
        """A micro-batch at a time, with the measurements so far."""
        settings = self._settings
        tokens = sum(len(trace.sampled) for lesson in batch for trace in lesson.traces)
        count = len(batch) if settings.loss == "gspo" else tokens
        # An episode with no advantage counts in the denominator, but has no gradient to compute.
        batch = [lesson for lesson in batch if lesson.advantage or settings.kl_coefficient]
        flat_tokens = sum(len(Forest(lesson.traces).tokens) for lesson in batch if lesson.traces)
        loss, kl, computed, gaps, drifts = 0.0, 0.0, 0, list[float](), list[float]()
        self._optimizer.zero_grad()
        for turns in self._micro_batches(batch):
            forest = Forest([trace for _, trace in turns], flat=self._flat)
            base_logprobs = self._base_logprobs(forest) if settings.kl_coefficient else None
            with self._network.recomputing() if len(forest.tokens) > self._budget else nullcontext():
                terms = self._terms(batch, turns, forest)
            share = policy_loss(settings.loss, terms, settings.clip) / count
            if base_logprobs is not None:
                penalty = kl_penalty(terms.logprobs, base_logprobs) / tokens
                share, kl = share + settings.kl_coefficient * penalty, kl + penalty.item()
            share.backward()
            loss, computed = loss + share.item(), computed + len(forest.tokens)
            for is_current, difference in self._differences(turns, terms):
                (gaps if is_current else drifts).append(difference)
            yield Update(
                loss=loss,
                kl=kl if settings.kl_coefficient else None,
                logprob_gap=max(gaps, default=None),
                drift=fmean(drifts) if drifts else None,
                trained_tokens=tokens,
                flat_tokens=flat_tokens,
                computed_tokens=computed,
            )

    def _apply(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRAD_NORM)
        if not norm.isfinite():
            raise RollyardError(
                "the gradient is not finite, so it was not applied; lower learning_rate or the rewards' scale"
            )
        self._network.invalidate()  # first, as the optimiser may need the memory
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._network.version += 1
        return float(norm)

    def _save(self, folder: Path) -> None:
        self._network.save(folder)
        torch.save(self._optimizer.state_dict(), folder / OPTIMIZER)
        if self._tokenizer:
            self._tokenizer.save_pretrained(folder)

    def _restore(self, folder: Path) -> None:
        self._network.restore(folder)
        if (folder / OPTIMIZER).exists():
            self._optimizer.load_state_dict(torch.load(folder / OPTIMIZER, self._network.device, weights_only=True))

    @torch.no_grad()
    def _logprob_gap(self, batch: Sequence[Lesson]) -> float | None:
        gaps = list[float]()
        for turns in self._micro_batches(batch):
            terms = self._terms(batch, turns, Forest([trace for _, trace in turns], flat=self._flat))
            gaps += (difference for is_current, difference in self._differences(turns, terms) if is_current)
        return max(gaps, default=None)

    def _differences(self, turns: _MicroBatch, terms: Terms) -> Iterator[tuple[bool, float]]:
        """For each token: whether these very weights sampled it, and how far apart the two log-probabilities are."""
        now = self._network.version
        current = (version == now for _, trace in turns for version in trace.versions or [now] * len(trace.sampled))
        return zip(current, (terms.logprobs.detach() - terms.sampled_logprobs).abs().tolist(), strict=True)

    def _micro_batches(self, batch: Sequence[Lesson]) -> Iterator[_MicroBatch]:
        units = [[(index, trace) for trace in lesson.traces] for index, lesson in enumerate(batch) if lesson.traces]
        if self._settings.loss != "gspo" and not self._flat:  # only gspo's terms need a whole episode
            units = [[turn] for unit in units for turn in unit]
        # Rows share nothing, which a first token of its own for each episode tells the packer.
        sequences = [[[index] * self._flat + inputs(trace) for index, trace in unit] for unit in units]
        plans = [list(pack(sequences, self._budget))]
        if len(plans[0]) > 1 and not self._flat and self._network.layers:
            plans.append(list(pack(sequences, self._budget * _RECOMPUTED_ROOM)))

        def cost(plan: list[tuple[list[int], int]]) -> float:
            return sum(size * (_RECOMPUTED_COST if size > self._budget else 1) for _, size in plan)

        # Small trees repeat the prefix across each cut. Where that is long, large ones that recompute are cheaper.
        for members, _ in min(plans, key=cost):
            yield [turn for member in members for turn in units[member]]

    def _terms(self, batch: Sequence[Lesson], turns: _MicroBatch, forest: Forest) -> Terms:
        tensor = partial(torch.tensor, device=self._network.device)
        episodes = [index for index, trace in turns for _ in trace.sampled]
        return Terms(
            logprobs=forest.logprobs(self._network, self._settings.sampling.temperature),
            sampled_logprobs=tensor([logprob for _, trace in turns for logprob in trace.logprobs]),
            advantages=tensor([float(batch[index].advantage) for index in episodes]),
            episodes=tensor(episodes),
        )

    @torch.no_grad()
    def _base_logprobs(self, forest: Forest) -> Tensor:
        with self._base.adapter.disable_adapter() if self._base.adapter else nullcontext():
            return forest.logprobs(self._base, self._settings.sampling.temperature)
