"""One optimiser step: a forward and a backward pass over each distinct token that leads to a loss."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import torch
from torch import Tensor

from rollyard.config import Settings
from rollyard.errors import RollyardError
from rollyard.learning.losses import Terms, kl_penalty, policy_loss
from rollyard.learning.scoring import Forest, inputs
from rollyard.model.hardware import release_memory
from rollyard.model.network import Network
from rollyard.records import Lesson, Trace, Update
from rollyard.store.checkpoints import OPTIMIZER
from rollyard.tree import pack

MAX_GRAD_NORM = 1.0

_MicroBatch = list[tuple[int, Trace]]
"""Turns, each with the index of its lesson."""


class LocalTrainer:
    """The `Trainer` for a model in this process."""

    def __init__(self, network: Network, settings: Settings, tokenizer: Any = None) -> None:
        self._network = network
        self._settings = settings
        self._tokenizer = tokenizer
        self._flat = network.why_flat is not None
        self._budget = settings.micro_batch_tokens or (704 if network.device.type == "cpu" else 4096)
        self._base = network.frozen_copy() if settings.kl_coefficient and not network.adapter else network
        self._parameters = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, settings.learning_rate, (0.9, 0.95), weight_decay=0, fused=True
        )

    async def update(self, batch: Sequence[Lesson]) -> Update:
        """If it is cancelled, it has changed nothing."""
        await self._network.worker.run(self._network.invalidate)  # first, for the memory that the sampler holds
        update = await self._network.worker.run(partial(self.backward, batch))
        with anyio.CancelScope(shield=True):
            norm = await self._network.worker.run(self._apply)
        return replace(update, grad_norm=norm)

    async def logprob_gap(self, batch: Sequence[Lesson]) -> float | None:
        return await self._network.worker.run(partial(self._logprob_gap, batch))

    async def save(self, folder: Path) -> None:
        await self._network.worker.run(partial(self._save, folder))

    async def restore(self, folder: Path) -> None:
        await self._network.worker.run(partial(self._restore, folder))

    def backward(self, batch: Sequence[Lesson]) -> Update:
        """Leave the gradient of the batch's loss on the parameters."""
        settings = self._settings
        tokens = sum(len(trace.sampled) for lesson in batch for trace in lesson.traces)
        count = len(batch) if settings.loss == "gspo" else tokens
        # An episode with no advantage counts in the denominator, but has no gradient to compute.
        batch = [lesson for lesson in batch if lesson.advantage or settings.kl_coefficient]
        loss, kl, gaps, computed = 0.0, 0.0, [], 0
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
            gaps.append(_gap(terms))
            release_memory()
        return Update(
            loss=loss,
            kl=kl if settings.kl_coefficient else None,
            logprob_gap=max(gaps, default=None),
            trained_tokens=tokens,
            flat_tokens=sum(len(Forest(lesson.traces).tokens) for lesson in batch),
            computed_tokens=computed,
        )

    def _apply(self) -> float:
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRAD_NORM)
        if not norm.isfinite():
            raise RollyardError(
                "the gradient is not finite, so it was not applied; lower learning_rate or the rewards' scale"
            )
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._network.invalidate()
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
        forests = (
            (turns, Forest([trace for _, trace in turns], flat=self._flat)) for turns in self._micro_batches(batch)
        )
        return max((_gap(self._terms(batch, turns, forest)) for turns, forest in forests), default=None)

    def _micro_batches(self, batch: Sequence[Lesson]) -> Iterator[_MicroBatch]:
        units = [[(index, trace) for trace in lesson.traces] for index, lesson in enumerate(batch) if lesson.traces]
        if self._settings.loss != "gspo" and not self._flat:  # only gspo's terms need a whole episode
            units = [[turn] for unit in units for turn in unit]
        # Rows share nothing, which a first token of its own for each episode tells the packer.
        sequences = [[[index] * self._flat + inputs(trace) for index, trace in unit] for unit in units]
        for members in pack(sequences, self._budget):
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


def _gap(terms: Terms) -> float:
    return (terms.logprobs.detach() - terms.sampled_logprobs).abs().max().item()
