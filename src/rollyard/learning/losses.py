"""Policy-gradient losses. Each returns a sum; the trainer divides by a count over the whole batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from rollyard.config import Loss


class Terms(NamedTuple):
    """One entry for each trained (episode, token) pair."""

    logprobs: Tensor
    sampled_logprobs: Tensor
    advantages: Tensor
    episodes: Tensor


def policy_loss(loss: Loss, terms: Terms, clip: tuple[float, float]) -> Tensor:
    """A sum over tokens, except that `gspo` sums over episodes, each of which must be whole in `terms`."""
    log_ratios, advantages = terms.logprobs - terms.sampled_logprobs, terms.advantages
    if loss == "gspo":  # Zheng et al. 2025: one ratio an episode, the geometric mean of its tokens'
        log_ratios, advantages = (_mean_by(terms.episodes, values) for values in (log_ratios, advantages))
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - clip[0], 1 + clip[1])
    match loss:
        case "importance_sampling":
            return -(ratios * advantages).sum()
        case "cispo":  # MiniMax 2025: clips the weight, so every token keeps a gradient
            return -(clipped.detach() * advantages * terms.logprobs).sum()
        case "ppo" | "gspo":
            return -torch.minimum(ratios * advantages, clipped * advantages).sum()


def kl_penalty(logprobs: Tensor, base_logprobs: Tensor) -> Tensor:
    """The sum of Schulman's k3 estimates of KL(policy, base), each of which is at least 0."""
    log_ratios = base_logprobs - logprobs
    return (log_ratios.expm1() - log_ratios).sum()


def _mean_by(keys: Tensor, values: Tensor) -> Tensor:
    _, index, counts = keys.unique(return_inverse=True, return_counts=True)
    means: Tensor = values.new_zeros(len(counts)).index_add(0, index, values) / counts
    return means
