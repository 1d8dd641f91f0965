"""One optimiser step: a forward and a backward pass over each distinct token that leads to a loss."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import anyio
import torch
from torch import Tensor

from rollyard.config import Settings
from rollyard.errors import RollyardError
from rollyard.learning import state
from rollyard.learning.audit import audit
from rollyard.learning.losses import Terms, kl_penalty, policy_loss
from rollyard.learning.scoring import Forest, inputs
from rollyard.learning.team import Team, clip_gradients
from rollyard.model.network import Network
from rollyard.records import Lesson, Trace, Update
from rollyard.tree import deal, pack

MAX_GRAD_NORM = 1.0
_SAMPLERS_SHARE = 0.5
_RECOMPUTED_ROOM, _RECOMPUTED_COST = 5, 1.5
"""Recomputing each layer in the backward pass fits this many times the tokens in the same memory, at this cost."""
_SLACK = 1.25
"""Where one episode passes even that, this lets the rest of its group share its prompt."""

_MicroBatch = list[tuple[int, Trace]]
"""Turns, each with the index of its lesson."""
_FILLER: _MicroBatch = [(0, Trace([0], [0], [0.0]))]


@dataclass
class _Tally:
    """What one member of the team has measured."""

    loss: float = 0
    kl: float = 0
    computed: int = 0
    gaps: list[float] = field(default_factory=list)
    drifts: list[float] = field(default_factory=list)


class LocalTrainer:
    """The `Trainer` for a model in this process. Every member of a team has one, and makes the same calls on it."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        tokenizer: Any = None,
        give_way: Callable[[float], Awaitable[None]] | None = None,
        team: Team | None = None,
    ) -> None:
        """`give_way` lets a sampler that is running ahead have the model between micro-batches."""
        self._network = network
        self._settings = settings
        self._tokenizer = tokenizer
        self._give_way = give_way
        self._team = team = team or Team()
        self._flat = network.why_flat is not None
        self._base = network.frozen_copy() if settings.kl_coefficient and not network.adapter else network
        for each in dict.fromkeys([network, self._base]) if team.is_sharded else ():
            team.shard(each)
        self._budget = settings.micro_batch_tokens or (
            4096 if network.device.type != "cpu" else 1024 if network.is_fused else 704
        )
        self._parameters = [parameter for parameter in network.model.parameters() if parameter.requires_grad]
        # The faster kernels cannot take sharded and whole parameters together.
        kernel = {"foreach": False} if team.is_sharded else {"fused": True}
        self._optimizer = torch.optim.AdamW(
            self._parameters, settings.learning_rate, (0.9, 0.95), weight_decay=0, **kernel
        )

    async def update(self, batch: Sequence[Lesson]) -> Update:
        """If it is cancelled, it has changed nothing."""
        network, settings = self._network, self._settings
        if not any(lesson.advantage or settings.kl_coefficient for lesson in batch):
            return Update()  # with no gradient, Adam's momentum alone would move the weights
        if url := settings.sampling.url:
            await network.worker.run(partial(audit, network, batch, settings.sampling.temperature, url))
        if not settings.max_staleness:  # nothing is being sampled, so the backward pass can have the cache's memory
            await network.worker.run(network.invalidate)
        passes, started = self._accumulate(batch), time.monotonic()
        while not (update := await network.worker.run(partial(next, passes))):
            if self._give_way:
                await self._give_way((time.monotonic() - started) * _SAMPLERS_SHARE)
            started = time.monotonic()
        with anyio.CancelScope(shield=True):
            norm = await network.worker.run(self._apply)
        return replace(cast(Update, update), grad_norm=norm)

    async def logprob_gap(self, batch: Sequence[Lesson]) -> float | None:
        return await self._network.worker.run(partial(self._logprob_gap, batch))

    async def save(self, folder: Path) -> None:
        await self._network.worker.run(partial(state.save, self._network, self._optimizer, self._team, folder))
        if self._tokenizer and not self._team.rank:
            await self._network.worker.run(partial(self._tokenizer.save_pretrained, folder))

    async def export(self, folder: Path) -> int:
        await self._network.worker.run(partial(state.save, self._network, None, self._team, folder))
        return self._network.version

    async def restore(self, folder: Path, version: int) -> None:
        await self._network.worker.run(partial(state.restore, self._network, self._optimizer, folder))
        self._network.version = version

    def backward(self, batch: Sequence[Lesson]) -> Update:
        """Leave the gradient of the batch's loss on the parameters."""
        return next(filter(None, self._accumulate(batch)))

    def _accumulate(self, batch: Sequence[Lesson]) -> Iterator[Update | None]:
        """It pauses after each micro-batch, and ends with the whole team's measurements."""
        settings, tally = self._settings, _Tally()
        tokens = sum(len(trace.sampled) for lesson in batch for trace in lesson.traces)
        count = len(batch) if settings.loss == "gspo" else tokens
        # An episode with no advantage counts in the denominator, but has no gradient to compute.
        batch = [lesson for lesson in batch if lesson.advantage or settings.kl_coefficient]
        self._optimizer.zero_grad()
        for turns in self._micro_batches(batch):
            forest = Forest([trace for _, trace in turns], flat=self._flat)
            base_logprobs = self._base_logprobs(forest) if settings.kl_coefficient else None
            with self._network.recomputing() if len(forest.tokens) > self._budget else nullcontext():
                terms = self._terms(batch, turns, forest)
            if turns is _FILLER:
                (0 * terms.logprobs).sum().backward()
                continue
            share = policy_loss(settings.loss, terms, settings.clip) / count
            if base_logprobs is not None:
                penalty = kl_penalty(terms.logprobs, base_logprobs) / tokens
                share, tally.kl = share + settings.kl_coefficient * penalty, tally.kl + penalty.item()
            share.backward()
            tally.loss, tally.computed = tally.loss + share.item(), tally.computed + len(forest.tokens)
            self._compare(turns, terms, tally)
            yield None
        self._team.sum_gradients(self._parameters)
        tallies = self._team.gather(tally)
        drifts = [drift for each in tallies for drift in each.drifts]
        yield Update(
            loss=sum(each.loss for each in tallies),
            kl=sum(each.kl for each in tallies) if settings.kl_coefficient else None,
            logprob_gap=_largest_gap(tallies),
            drift=fmean(drifts) if drifts else None,
            trained_tokens=tokens,
            flat_tokens=sum(len(Forest(lesson.traces).tokens) for lesson in batch if lesson.traces),
            computed_tokens=sum(each.computed for each in tallies),
        )

    def _apply(self) -> float:
        if not math.isfinite(norm := clip_gradients(self._parameters, MAX_GRAD_NORM)):
            raise RollyardError(
                "the gradient is not finite, so it was not applied; lower learning_rate or the rewards' scale"
            )
        self._network.invalidate()  # first, as the optimiser may need the memory
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._network.version += 1
        return norm

    @torch.no_grad()
    def _logprob_gap(self, batch: Sequence[Lesson]) -> float | None:
        tally = _Tally()
        for turns in self._micro_batches(batch):
            terms = self._terms(batch, turns, Forest([trace for _, trace in turns], flat=self._flat))
            if turns is not _FILLER:
                self._compare(turns, terms, tally)
        return _largest_gap(self._team.gather(tally))

    def _compare(self, turns: _MicroBatch, terms: Terms, tally: _Tally) -> None:
        """How far each token's two log-probabilities are apart is a gap if these very weights sampled it."""
        now = self._network.version
        versions = (version for _, trace in turns for version in trace.versions or [now] * len(trace.sampled))
        for version, apart in zip(versions, (terms.logprobs - terms.sampled_logprobs).abs().tolist(), strict=True):
            (tally.gaps if version == now else tally.drifts).append(apart)

    def _micro_batches(self, batch: Sequence[Lesson]) -> list[_MicroBatch]:
        """This member's share. Sharded members fetch weights from each other, so all must make as many passes."""
        units = [[(index, trace) for trace in lesson.traces] for index, lesson in enumerate(batch) if lesson.traces]
        if self._settings.loss != "gspo" and not self._flat:  # only gspo's terms need a whole episode
            units = [[turn] for unit in units for turn in unit]
        # Rows share nothing, which a first token of its own for each episode tells the packer.
        sequences = [[[index] * self._flat + inputs(trace) for index, trace in unit] for unit in units]
        if self._team.size > 1:
            mine = deal(sequences, self._team.size)[self._team.rank]
            units, sequences = [units[index] for index in mine], [sequences[index] for index in mine]
        plans = [list(pack(sequences, self._budget))]
        if len(plans[0]) > 1 and not self._flat and self._network.layers:
            plans.append(list(pack(sequences, self._budget * _RECOMPUTED_ROOM, _SLACK)))

        def cost(plan: list[tuple[list[int], int]]) -> float:
            return sum(size * (_RECOMPUTED_COST if size > self._budget else 1) for _, size in plan)

        # Small trees repeat the prefix across each cut. Where that is long, large ones that recompute are cheaper.
        found = [[turn for member in members for turn in units[member]] for members, _ in min(plans, key=cost)]
        return found + [_FILLER] * (max(self._team.gather(len(found))) - len(found) if self._team.is_sharded else 0)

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


def _largest_gap(tallies: Sequence[_Tally]) -> float | None:
    return max((gap for tally in tallies for gap in tally.gaps), default=None)
