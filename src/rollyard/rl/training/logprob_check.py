"""Comparing the sampler's log-probabilities with the learner's, to catch a sampler that is not running the policy."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from rollyard.engine.learning.interface import Learner
from rollyard.errors import RollyardError
from rollyard.records import TurnTokens
from rollyard.rl.training.policy_gradient import example_for_logprobs

# How far two computations of the same log-probability may differ. In bfloat16, rounding alone makes a few tokens differ
# by much, and the more tokens there are, the larger the largest. A fault moves most tokens, which the mean shows.
_MAX_FLOAT32_GAP = 1e-3
_MAX_BFLOAT16_GAP = 1.0
_MAX_BFLOAT16_MEAN_GAP = 0.08

_MAX_CHECKED_TURNS = 8
_BETTER_FIT_FACTOR = 3
"""A misconfiguration is reported if it gives a mean gap this many times smaller than the right configuration does."""
_ROUNDING_MARGIN = 1e-4
_MIN_INFORMATIVE_TOKENS = 16
_MAX_MEAN_GAP = 0.5
"""A mean gap above this is too large for rounding."""


def logprob_differences(turns: Sequence[TurnTokens], logprobs: Sequence[float]) -> Iterator[tuple[int, float]]:
    """Compare the learner's `logprobs` with the sampler's, token by token.

    Yields the policy version that sampled each token, and the absolute difference between its two log-probabilities.
    """
    sampled = (pair for turn in turns for pair in zip(turn.versions, turn.logprobs, strict=True))
    for (version, sampled_logprob), logprob in zip(sampled, logprobs, strict=True):
        yield version, abs(logprob - sampled_logprob)


def describe_excess(gaps: Sequence[float], *, is_float32: bool) -> str | None:
    """Say how large the differences between log-probabilities are, if that is more than rounding explains."""
    if not gaps:
        return None
    mean = fmean(gaps)
    if math.isnan(mean):
        return "some log-probabilities are NaN"
    largest = max(gaps)
    has_large_gap = largest > (_MAX_FLOAT32_GAP if is_float32 else _MAX_BFLOAT16_GAP)
    has_large_mean = mean > _MAX_BFLOAT16_MEAN_GAP and len(gaps) >= _MIN_INFORMATIVE_TOKENS
    if has_large_gap or has_large_mean:
        return f"log-probabilities differ by up to {largest:.2g}, and by {mean:.2g} on average"
    return None


async def check_vllm_logprobs(
    learner: Learner, turns: Sequence[TurnTokens], version: int, temperature: float, url: str
) -> None:
    """Raise if the vLLM server at `url` did not sample the turns from this version of the policy.

    In bfloat16, no fixed threshold separates a small fault from rounding. So the learner also computes the
    log-probabilities as a misconfigured server would, to see whether those fit the server's much better.
    """
    current = [turn for turn in turns if set(turn.versions) == {version}]
    if not current:
        return
    stride = len(current) // _MAX_CHECKED_TURNS + 1
    checked = current[::stride]
    margin = _margin(checked)

    async def mean_gap(temperature: float, *, without_adapter: bool = False) -> float:
        [logprobs] = await learner.logprobs(
            [example_for_logprobs(checked)], temperature, without_adapter=without_adapter
        )
        return fmean(difference for _, difference in logprob_differences(checked, logprobs))

    gap = await mean_gap(temperature)
    gap_without_adapter = await mean_gap(temperature, without_adapter=True)
    if gap > _BETTER_FIT_FACTOR * gap_without_adapter + margin:
        raise RollyardError(f"{url} serves the base model in place of the adapter: start vLLM with --enable-lora")
    if temperature != 1:
        gap_without_temperature = await mean_gap(1)
        if gap > _BETTER_FIT_FACTOR * gap_without_temperature + margin:
            raise RollyardError(
                f"{url} gives log-probabilities from before the temperature: start vLLM with "
                "--logprobs-mode processed_logprobs"
            )
    if gap > _MAX_MEAN_GAP:
        raise RollyardError(f"{url} serves another model: its log-probabilities are off by {gap:.2g} on average")


def _margin(turns: Sequence[TurnTokens]) -> float:
    """How much of a gap to put down to rounding.

    The margin is wide if there are few distinct tokens, or only tokens that any model would be sure of: on those,
    rounding alone can make a misconfiguration fit better.
    """
    distinct = set()
    for turn in turns:
        for token, logprob in zip(turn.sampled, turn.logprobs, strict=True):
            distinct.add((token, round(logprob, 1)))
    informative_tokens = sum(logprob < 0 for _, logprob in distinct)
    return _ROUNDING_MARGIN if informative_tokens >= _MIN_INFORMATIVE_TOKENS else _MAX_MEAN_GAP / 2
