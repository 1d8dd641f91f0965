"""The reward rules, which turn an episode's outcome and reward values into its final reward."""

import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from rollyard.config import LimitRule, RewardRules
from rollyard.errors import clean_text
from rollyard.records import Missing, Outcome, RewardValue

PLATFORM_FAILURES: tuple[Outcome, ...] = ("metric_failure", "environment_failure")
"""The outcomes that are not the policy's fault."""
_MAX_REWARD = 1e50
"""The largest size of a reward or a weight. Their product's square is still a float."""


def as_finite_number(value: Any) -> float | Missing:
    """The value as a float, or `Missing` with a reason if it is not a finite number."""
    if isinstance(value, Missing):
        return value
    if type(value) is not float and getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        value = value.tolist()
    is_number = hasattr(type(value), "__float__") and not hasattr(value, "__len__")
    with suppress(OverflowError, TypeError, ValueError):
        if is_number and math.isfinite(value):
            return float(value)
    return Missing(f"gave {clean_text(reprlib.repr(value))}, not a finite number")


def as_reward(value: Any) -> float | Missing:
    """The value as a float, or `Missing` with a reason if it is not a number that statistics can be taken of."""
    number = as_finite_number(value)
    if isinstance(number, float) and abs(number) > _MAX_REWARD:
        return Missing(f"gave {number:g}, whose size is over {_MAX_REWARD:g}")
    return number


class FinalReward(NamedTuple):
    """An episode's outcome and reward after the reward rules. A dropped episode has no reward."""

    outcome: Outcome
    reward: float | None
    error: str | None = None


def rule_for(outcome: Outcome, rules: RewardRules) -> LimitRule:
    """The rule for an outcome: "score" to use the reward functions, "drop", or a fixed reward."""
    return "score" if outcome == "completed" else getattr(rules, outcome)


def final_reward(outcome: Outcome, reward_values: Mapping[str, RewardValue], rules: RewardRules) -> FinalReward:
    """Apply the outcome's rule: sum the weighted reward values, give a fixed reward, or drop the episode.

    A failed reward function matters only where its value would have been used: otherwise a policy could escape the
    penalty for a broken constraint by also breaking a reward function.
    """
    rule = rule_for(outcome, rules)
    if rule != "score":
        return FinalReward(outcome, None if isinstance(rule, str) else rule)
    terms = []
    for name, reward_value in reward_values.items():
        if isinstance(reward_value.value, Missing):
            error = f'reward "{name}" {reward_value.value.why}'
            return final_reward("metric_failure", {}, rules)._replace(error=error)
        terms.append(reward_value.weight * reward_value.value)
    return FinalReward(outcome, math.fsum(terms))


def is_at_maximum(value: float, maximum: float) -> bool:
    """Whether a reward is at its declared maximum, to within rounding."""
    return value >= maximum or math.isclose(value, maximum)


def exceeds_maximum(value: float, maximum: float) -> bool:
    """Whether a reward is above its declared maximum by more than rounding."""
    return value > maximum and not math.isclose(value, maximum)
