"""The local learner: forward, backward and optimiser steps. Examples share the tokens of their prefixes."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import anyio
import torch
from torch import Tensor

from rollyard.engine.learning import state
from rollyard.engine.learning.interface import (
    AdamParameters,
    ForwardResult,
    Objective,
    TokenSequence,
    TrainingExample,
    default_micro_batch_tokens,
)
from rollyard.engine.learning.losses import LossInputs, needs_whole_examples, total_kl, total_loss
from rollyard.engine.learning.micro_batches import (
    Entry,
    PrefixedMicroBatches,
    entries_by_example,
    fits_one_padded_row,
    plan_micro_batches,
)
from rollyard.engine.learning.packed_batch import PackedBatch
from rollyard.engine.learning.process_group import ProcessGroup, clip_gradients
from rollyard.engine.learning.shared_prefix import SharedPrefix
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.model.loading import TokenizerInfo
from rollyard.errors import RollyardError

_SAMPLER_TIME_FRACTION = 0.5
"""After each micro-batch, a sampler that shares the model may run for this fraction of the micro-batch's time."""
_DUMMY_MICRO_BATCH = [Entry(-1, 0, TokenSequence([0], [0]))]
"""A micro-batch with no loss. Sharded ranks fetch weights from each other, so all must make equally many passes."""


@dataclass
class _RankTotals:
    """What one rank has measured, summed over its micro-batches."""

    loss: float = 0
    kl: float = 0
    computed_tokens: int = 0
    logprobs: dict[tuple[int, int], list[float]] = field(default_factory=dict)
    """Keyed by the index of the example, and the index of the sequence within it."""

    def add_logprobs(self, entries: Sequence[Entry], logprobs: Tensor) -> None:
        values = iter(logprobs.tolist())
        for entry in entries:
            self.logprobs[entry.example, entry.index_in_example] = list(islice(values, len(entry.sequence.targets)))


class LocalLearner:
    """The `Learner` for a model in this process. In a process group, every rank has one and makes the same calls."""

    def __init__(
        self,
        model: LanguageModel,
        *,
        micro_batch_tokens: int | None = None,
        needs_reference: bool = False,
        tokenizer_info: TokenizerInfo | None = None,
        yield_to_sampler: Callable[[float], Awaitable[None]] | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        """Prepare to train the model's trainable parameters.

        Args:
            needs_reference: Whether objectives will have a KL term. With no adapter, that takes a copy of the model.
            tokenizer_info: Saved with the weights.
            yield_to_sampler: Lets a sampler that shares the model run between micro-batches. Without it nothing is
                sampled during training, so the KV cache is freed to make room for the backward pass.
        """
        self._model = model
        self._tokenizer_info = tokenizer_info
        self._yield_to_sampler = yield_to_sampler
        self._process_group = process_group or ProcessGroup()
        self._frozen_copy = model.frozen_copy() if needs_reference and not model.adapter else None
        self._reference_adapter: list[Tensor] | None = None
        if self._process_group.is_sharded:
            self._process_group.shard(model)
            if self._frozen_copy:
                self._process_group.shard(self._frozen_copy)
        default_tokens = default_micro_batch_tokens(model.device.type, is_fused=model.is_fused)
        self._micro_batch_tokens = micro_batch_tokens or default_tokens
        self._parameters = model.trained_parameters

    @cached_property
    def _optimizer(self) -> torch.optim.AdamW:
        """Made on first use, since a model that only gives log-probabilities has no weights to train."""
        # The faster kernels cannot take sharded and unsharded parameters together.
        kernel: dict[str, Any] = {"foreach": False} if self._process_group.is_sharded else {"fused": True}
        return torch.optim.AdamW(self._parameters, **kernel)

    async def logprobs(
        self, examples: Sequence[TrainingExample], temperature: float = 1, *, without_adapter: bool = False
    ) -> list[list[float]]:
        totals = _RankTotals()

        @torch.no_grad()
        def forward(entries: list[Entry], prefix: SharedPrefix) -> None:
            with self._model.adapter.disable_adapter() if without_adapter else nullcontext():
                totals.add_logprobs(entries, self._pack(entries, prefix).logprobs(self._model, temperature, prefix))

        for part in await self._model.worker.run(partial(self._plan, examples, keep_examples_whole=False)):
            prefix = SharedPrefix(part.prefix)
            for entries in part.micro_batches:
                await self._run_pass(partial(forward, entries, prefix))
        all_totals = await self._model.worker.run(partial(self._process_group.gather, totals))
        return _by_example(examples, all_totals)

    async def forward_backward(self, examples: Sequence[TrainingExample], objective: Objective) -> ForwardResult:
        worker = self._model.worker
        totals = _RankTotals()
        if not self._yield_to_sampler:
            await worker.run(self._model.drop_caches)
        loss_before_linearizing: float | None = None
        try:
            if (
                needs_whole_examples(objective)
                and self._model.needs_padding
                and not all(map(fits_one_padded_row, examples))
            ):
                # This model cannot use the token tree, and an example's padded rows may not fit one pass.
                # So passes with no gradient first give the loss L, and each token's dL/dlogp.
                # Backpropagating the sum of dL/dlogp * logp then gives the gradient of L.
                logprobs = await self.logprobs(examples, objective.temperature)
                linearize = partial(_linearize, objective, examples, logprobs, self._model.device)
                loss_before_linearizing, examples = await worker.run(linearize)
                objective = replace(objective, loss="cross_entropy")
            plan = await worker.run(partial(self._plan, examples, keep_examples_whole=needs_whole_examples(objective)))
            for part in plan:
                await self._forward_backward_part(part, objective, totals)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await worker.run(self._optimizer.zero_grad)
            raise
        all_totals = await worker.run(partial(self._process_group.gather, totals))
        kl = sum(rank.kl for rank in all_totals)
        if loss_before_linearizing is None:
            loss = sum(rank.loss for rank in all_totals)
        else:
            loss = loss_before_linearizing + objective.kl_weight * kl
        return ForwardResult(
            loss=loss,
            kl=kl,
            logprobs=_by_example(examples, all_totals),
            computed_tokens=sum(rank.computed_tokens for rank in all_totals),
            flat_tokens=sum(len(PackedBatch(example).tokens) for example in examples),
        )

    async def optim_step(self, adam: AdamParameters, version: int) -> float:
        with anyio.CancelScope(shield=True):
            norm = await self._model.worker.run(partial(self._step_optimizer, adam, version))
        return norm  # noqa: RET504 (to the type checker, a cancel scope may swallow an exception)

    async def set_reference(self) -> None:
        def copy_weights() -> None:
            if self._frozen_copy:
                self._frozen_copy.hf_model.load_state_dict(self._model.hf_model.state_dict())
            else:
                self._reference_adapter = [parameter.detach().clone() for parameter in self._parameters]

        await self._model.worker.run(copy_weights)

    async def save(self, folder: Path) -> None:
        await self._model.worker.run(partial(state.save, self._model, self._optimizer, self._process_group, folder))
        if self._tokenizer_info and self._process_group.rank == 0:
            await self._model.worker.run(partial(self._tokenizer_info.save_pretrained, folder))

    async def export(self, folder: Path) -> int:
        await self._model.worker.run(partial(state.save, self._model, None, self._process_group, folder))
        return self._model.version

    async def restore(self, folder: Path, version: int, *, with_optimizer: bool = True) -> None:
        optimizer = self._optimizer if with_optimizer else None
        await self._model.worker.run(partial(state.restore, self._model, optimizer, folder))
        self._model.version = version

    def _plan(self, examples: Sequence[TrainingExample], *, keep_examples_whole: bool) -> list[PrefixedMicroBatches]:
        """This rank's micro-batches."""
        process_group = self._process_group
        planned = plan_micro_batches(
            examples, self._model, process_group, self._micro_batch_tokens, keep_examples_whole=keep_examples_whole
        )
        if process_group.is_sharded:
            passes = sum(len(part.micro_batches) for part in planned)
            planned.append(
                PrefixedMicroBatches((), [_DUMMY_MICRO_BATCH] * (max(process_group.gather(passes)) - passes))
            )
        return planned

    async def _run_pass(self, compute: Callable[[], None]) -> None:
        """Call `compute` on the model's thread, and then give a sampler that shares the model its turn."""
        started = time.monotonic()
        await self._model.worker.run(compute)
        if self._yield_to_sampler:
            await self._yield_to_sampler((time.monotonic() - started) * _SAMPLER_TIME_FRACTION)

    async def _forward_backward_part(
        self, part: PrefixedMicroBatches, objective: Objective, totals: _RankTotals
    ) -> None:
        """Run the micro-batches that share a prefix, and then the prefix's own backward pass."""
        prefix = SharedPrefix(part.prefix)
        reference_prefix = SharedPrefix(part.prefix)
        for entries in part.micro_batches:
            compute = partial(self._forward_backward_micro_batch, objective, totals, entries, prefix, reference_prefix)
            await self._run_pass(compute)
        await self._run_pass(prefix.backward)
        totals.computed_tokens += len(part.prefix)

    def _forward_backward_micro_batch(
        self,
        objective: Objective,
        totals: _RankTotals,
        entries: list[Entry],
        prefix: SharedPrefix,
        reference_prefix: SharedPrefix,
    ) -> None:
        """Run the forward and backward pass of one micro-batch, and add its figures to `totals`."""
        packed = self._pack(entries, prefix)
        reference_logprobs = None
        if objective.kl_weight:
            reference_logprobs = self._reference_logprobs(packed, objective.temperature, reference_prefix)
        with self._model.gradient_checkpointing() if len(packed.tokens) > self._micro_batch_tokens else nullcontext():
            logprobs = packed.logprobs(self._model, objective.temperature, prefix)
        if entries is _DUMMY_MICRO_BATCH:
            (0 * logprobs).sum().backward()
            return
        totals.add_logprobs(entries, logprobs)
        inputs = _loss_inputs(entries, logprobs)
        loss = total_loss(objective, inputs) / objective.divisor
        if reference_logprobs is not None:
            kl = total_kl(objective, inputs, _of_trained_targets(entries, reference_logprobs))
            loss = loss + objective.kl_weight * kl
            totals.kl += kl.item()
        loss.backward()
        totals.loss += loss.item()
        totals.computed_tokens += len(packed.tokens)

    def _step_optimizer(self, adam: AdamParameters, version: int) -> float:
        """Take the optimiser step, on the model's thread. Returns the gradient's norm before clipping."""
        try:
            self._process_group.sum_gradients(self._parameters)
            norm = clip_gradients(self._parameters, adam.max_grad_norm)
            if not math.isfinite(norm):
                raise RollyardError(
                    "the gradient is not finite, so it was not applied; lower learning_rate or the rewards' scale"
                )
            # The step makes the sampler's KV cache stale. It goes first, as the optimiser may need its memory.
            self._model.drop_caches()
            [group] = self._optimizer.param_groups
            group.update(lr=adam.learning_rate, betas=adam.betas, eps=adam.eps, weight_decay=adam.weight_decay)
            self._optimizer.step()
        finally:
            self._optimizer.zero_grad()
        self._model.version = version
        return norm

    def _pack(self, entries: Sequence[Entry], prefix: SharedPrefix) -> PackedBatch:
        sequences = [entry.sequence for entry in entries]
        return PackedBatch(sequences, padded=self._model.needs_padding, prefix_length=len(prefix.tokens))

    @torch.no_grad()
    def _reference_logprobs(self, packed: PackedBatch, temperature: float, prefix: SharedPrefix) -> Tensor:
        """The targets' log-probabilities under the reference model of the KL penalty."""
        if self._frozen_copy:
            return packed.logprobs(self._frozen_copy, temperature, prefix)
        if self._reference_adapter:
            reference_weights = self._model.using_weights(self._reference_adapter)
        else:
            reference_weights = self._model.adapter.disable_adapter()
        with reference_weights:
            return packed.logprobs(self._model, temperature, prefix)


def loss_at(objective: Objective, examples: Sequence[TrainingExample], logprobs: Sequence[list[float]]) -> float:
    """The objective's loss, without its KL term, at log-probabilities that a learner has given for the examples."""
    loss, _ = _total_loss_at(objective, examples, logprobs, torch.device("cpu"))
    return loss.item() / objective.divisor


def _total_loss_at(
    objective: Objective, examples: Sequence[TrainingExample], logprobs: Sequence[list[float]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The summed loss at these log-probabilities, and the tensor of them in which it is differentiable."""
    values = torch.tensor([logprob for example in logprobs for logprob in example], device=device, requires_grad=True)
    entries = [entry for entries in entries_by_example(examples) for entry in entries]
    return total_loss(objective, _loss_inputs(entries, values)), values


def _of_trained_targets(entries: Sequence[Entry], values: Tensor) -> Tensor:
    """From a value for each target, those of the trained ones."""
    by_entry = values.split([len(entry.sequence.targets) for entry in entries])
    return torch.cat([own[entry.sequence.num_untrained :] for entry, own in zip(entries, by_entry, strict=True)])


def _loss_inputs(entries: Sequence[Entry], logprobs: Tensor) -> LossInputs:
    float_tensor = partial(torch.tensor, dtype=torch.float32, device=logprobs.device)
    examples = [entry.example for entry in entries for _ in entry.sequence.targets[entry.sequence.num_untrained :]]
    return LossInputs(
        logprobs=_of_trained_targets(entries, logprobs),
        sampled_logprobs=float_tensor([logprob for entry in entries for logprob in entry.sequence.sampled_logprobs]),
        token_weights=float_tensor([weight for entry in entries for weight in entry.sequence.token_weights]),
        example_indexes=torch.tensor(examples, device=logprobs.device),
    )


def _linearize(
    objective: Objective, examples: Sequence[TrainingExample], logprobs: Sequence[list[float]], device: torch.device
) -> tuple[float, list[TrainingExample]]:
    """The loss L at these log-probabilities, and the examples with -dL/dlogp as each token's cross-entropy weight."""
    loss, values = _total_loss_at(objective, examples, logprobs, device)
    [gradient] = torch.autograd.grad(loss, values)
    weights = iter((-gradient).tolist())
    weighted: list[TrainingExample] = [
        [
            replace(sequence, token_weights=list(islice(weights, len(sequence.targets))), num_untrained=0)
            for sequence in example
        ]
        for example in examples
    ]
    return loss.item() / objective.divisor, weighted


def _by_example(examples: Sequence[TrainingExample], all_totals: Sequence[_RankTotals]) -> list[list[float]]:
    """Each example's log-probabilities, joined from the ranks and micro-batches that computed its sequences."""
    by_sequence = {key: logprobs for rank in all_totals for key, logprobs in rank.logprobs.items()}
    return [
        [logprob for entry in entries for logprob in by_sequence[entry.example, entry.index_in_example]]
        for entries in entries_by_example(examples)
    ]
