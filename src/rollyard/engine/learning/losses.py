"""The loss functions. Each returns a sum over a micro-batch, which the learner divides by the objective's divisor."""

import math
from typing import NamedTuple, assert_never

import torch
from torch import Tensor

from rollyard.config import EPISODE_LEVEL_LOSSES
from rollyard.engine.learning.interface import LossFunction, Objective
from rollyard.errors import RollyardError, with_author_frames

_RATIO_CAP_MARGIN = 1e-3
"""How far the cap on importance ratios stays above the upper clip bound of PPO and GSPO.

A capped ratio that lay inside the clip range would keep a gradient that clipping should remove.
"""


class LossInputs(NamedTuple):
    """Tensors with one entry for each trained token."""

    logprobs: Tensor
    sampled_logprobs: Tensor
    token_weights: Tensor
    example_indexes: Tensor
    """The index of the token's example."""


def needs_whole_examples(objective: Objective) -> bool:
    """Whether the loss is not a plain sum over tokens, so that an example cannot be split between micro-batches."""
    return objective.loss in EPISODE_LEVEL_LOSSES or callable(objective.loss)


def total_loss(objective: Objective, inputs: LossInputs) -> Tensor:
    """The objective's loss, summed over tokens or, for `gspo`, over examples."""
    if callable(objective.loss):
        return _custom_loss(objective.loss, inputs)
    if objective.loss == "cross_entropy":
        return -(inputs.token_weights * inputs.logprobs).sum()

    log_ratios = inputs.logprobs - inputs.sampled_logprobs
    advantages = inputs.token_weights
    low = 1 - objective.clip[0]
    high = 1 + objective.clip[1]
    if objective.loss == "importance_sampling":
        return -(_ratios(log_ratios, objective.max_ratio) * advantages).sum()
    if objective.loss == "cispo":  # MiniMax 2025: clips the weight, so every token keeps a gradient
        return -(log_ratios.detach().exp().clamp(low, high) * advantages * inputs.logprobs).sum()
    if objective.loss == "gspo":  # Zheng et al. 2025: one ratio for each episode, the geometric mean of its tokens'
        log_ratios = _mean_by(inputs.example_indexes, log_ratios)
        advantages = _mean_by(inputs.example_indexes, advantages)
        return _clipped_surrogate(log_ratios, advantages, low, high, objective.max_ratio)
    if objective.loss == "ppo":
        return _clipped_surrogate(log_ratios, advantages, low, high, objective.max_ratio)
    assert_never(objective.loss)


def _clipped_surrogate(
    log_ratios: Tensor, advantages: Tensor, low: float, high: float, max_ratio: float | None
) -> Tensor:
    """PPO's loss. Clipping does not bound a large ratio with a negative advantage, so ratios are also capped."""
    if max_ratio:
        max_ratio = max(max_ratio, high + _RATIO_CAP_MARGIN)
    ratios = _ratios(log_ratios, max_ratio)
    return -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages).sum()


def total_kl(objective: Objective, inputs: LossInputs, reference_logprobs: Tensor) -> Tensor:
    """The sum of the tokens' estimates of KL(policy || reference), each of which is at least 0.

    The estimate is Schulman's k3 times the importance ratio. On policy the ratio is 1, but it has a gradient,
    without which the expected gradient would be that of KL(reference || policy).
    """
    reference_log_ratios = reference_logprobs - inputs.logprobs
    k3 = reference_log_ratios.expm1() - reference_log_ratios
    return (_ratios(inputs.logprobs - inputs.sampled_logprobs, objective.max_ratio) * k3).sum()


def _ratios(log_ratios: Tensor, max_ratio: float | None) -> Tensor:
    """Importance ratios. One above `max_ratio` has the value and gradient that it would have at that limit."""
    if max_ratio is None:
        return log_ratios.exp()
    excess = (log_ratios.detach() - math.log(max_ratio)).clamp(min=0)
    return (log_ratios - excess).exp()


def _mean_by(keys: Tensor, values: Tensor) -> Tensor:
    """The mean of the values for each distinct key."""
    _, index, counts = keys.unique(return_inverse=True, return_counts=True)
    means: Tensor = values.new_zeros(len(counts)).index_add(0, index, values) / counts
    return means


def _custom_loss(function: LossFunction, inputs: LossInputs) -> Tensor:
    """The sum of a user's loss. It is called once per example, so it cannot depend on how the batch was packed."""
    _, tokens_per_example = inputs.example_indexes.unique_consecutive(return_counts=True)
    sizes = tokens_per_example.tolist()
    columns = (tensor.split(sizes) for tensor in (inputs.logprobs, inputs.sampled_logprobs, inputs.token_weights))
    sums = []
    for logprobs, sampled_logprobs, advantages in zip(*columns, strict=True):
        try:
            losses = function(logprobs, sampled_logprobs, advantages)
        except Exception as error:
            raise RollyardError(f"the loss function raised {with_author_frames(error)}") from None
        if not isinstance(losses, Tensor) or losses.shape not in (logprobs.shape, ()):
            raise RollyardError(
                f"the loss function must return a tensor with a loss for each token, not {losses!r:.80}"
            )
        sums.append(losses.sum())
    total = torch.stack(sums).sum()
    if not total.requires_grad:
        raise RollyardError("the loss function's result has no gradient: it must be computed from logprobs, by torch")
    return total
