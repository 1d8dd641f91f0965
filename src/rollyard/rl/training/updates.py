"""Optimiser updates: their minibatches, their metrics and the learning rate schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rollyard.config import Settings
from rollyard.engine.learning.interface import AdamParameters, ForwardResult, Objective, TrainingExample


@dataclass(frozen=True)
class Minibatch:
    """The examples of one optimiser update."""

    examples: Sequence[TrainingExample]
    objective: Objective
    trained_tokens: int
    """The sampled tokens of its episodes, even of those left out of `examples` because their advantage is 0."""


@dataclass(frozen=True)
class Update:
    """One optimiser update that has been made."""

    minibatch: Minibatch
    result: ForwardResult
    grad_norm: float


@dataclass(frozen=True, kw_only=True)
class UpdateMetrics:
    """The metrics of a step's updates. None means not measured: the step made no update, or has no KL penalty."""

    loss: float | None = None
    kl: float | None = None
    grad_norm: float | None = None
    trained_tokens: int = 0
    flat_tokens: int = 0
    """Tokens that the batch would need if its episodes shared no prefix with each other."""
    computed_tokens: int = 0
    """Tokens that went through the model."""


def update_metrics(updates: Sequence[Update]) -> UpdateMetrics:
    """Combine the measurements of one step's updates."""
    if not updates:
        return UpdateMetrics()
    tokens = sum(update.minibatch.trained_tokens for update in updates)
    has_kl = bool(updates[0].minibatch.objective.kl_weight)
    return UpdateMetrics(
        loss=fmean(update.result.loss for update in updates),
        kl=sum(update.result.kl for update in updates) / tokens if has_kl else None,
        grad_norm=fmean(update.grad_norm for update in updates),
        trained_tokens=tokens,
        flat_tokens=sum(update.result.flat_tokens for update in updates),
        computed_tokens=sum(update.result.computed_tokens for update in updates),
    )


def adam_parameters(settings: Settings, step: int) -> AdamParameters:
    """AdamW's parameters for a step, counted from 1."""
    optimizer = settings.optimizer
    return AdamParameters(
        learning_rate=settings.learning_rate * _schedule_factor(settings, step),
        betas=optimizer.betas,
        weight_decay=optimizer.weight_decay,
        max_grad_norm=optimizer.max_grad_norm,
    )


def _schedule_factor(settings: Settings, step: int) -> float:
    """The fraction of the peak learning rate that the schedule gives a step.

    No step gets a rate of 0: the warm-up begins one increment above it, and the decay ends one increment short of it.
    """
    warmup_steps = settings.optimizer.warmup_steps
    if step <= warmup_steps:
        return step / warmup_steps
    elapsed = (step - 1 - warmup_steps) / (settings.max_steps - warmup_steps)
    factors = {"constant": 1, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}
    return factors[settings.optimizer.schedule]
