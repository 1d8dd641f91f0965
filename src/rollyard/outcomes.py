"""The reward rules: from what happened in an episode to its reward, its advantage and its fate."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

from rollyard.config import LimitRule, RewardRules
from rollyard.records import EpisodeRecord, Grade, Missing, Outcome

PLATFORM_FAILURES: tuple[Outcome, ...] = ("metric_failure", "environment_failure")


def as_metric(value: object) -> float | Missing:
    """A finite number, or the reason why the value is not one."""
    if type(value) is float and math.isfinite(value):
        return value
    if getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        value = value.item()  # type: ignore[attr-defined]
    with suppress(OverflowError):
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    return Missing(f"gave {value!r:.80}, not a finite number")


class Settlement(NamedTuple):
    outcome: Outcome
    reward: float | None
    error: str | None = None


def rule_for(outcome: Outcome, rules: RewardRules) -> LimitRule:
    return "score" if outcome == "completed" else getattr(rules, outcome)


def settle(outcome: Outcome, grades: Mapping[str, Grade], rules: RewardRules) -> Settlement:
    """The final outcome and reward. A dropped episode has no reward.

    A failed metric matters only where the metrics would have been used: otherwise a policy could escape the
    penalty for a broken constraint by also breaking a reward function.
    """
    rule = rule_for(outcome, rules)
    if rule != "score":
        return Settlement(outcome, None if isinstance(rule, str) else rule)
    terms = []
    for name, grade in grades.items():
        if isinstance(grade.value, Missing):
            return settle("metric_failure", {}, rules)._replace(error=f'reward "{name}" {grade.value.why}')
        terms.append(grade.weight * grade.value)
    return Settlement(outcome, math.fsum(terms))


def assign_fates(group: Sequence[EpisodeRecord], *, remove_constant: bool) -> list[EpisodeRecord]:
    """Give each episode of a group its advantage (reward minus the group's mean) and its fate."""
    rewards = [episode.reward for episode in group if episode.reward is not None]
    # Rounding must not pass for signal: the mean of three 0.1s is not 0.1, nor is 0.1 + 0.2 equal to 0.3.
    constant = not rewards or math.isclose(min(rewards), max(rewards), rel_tol=1e-12)
    mean = 0 if constant else math.fsum(rewards) / len(rewards)
    return [
        replace(episode, fate="dropped")
        if episode.reward is None
        else replace(
            episode,
            advantage=0.0 if constant else episode.reward - mean,
            fate="no_signal" if constant and remove_constant else "trained",
        )
        for episode in group
    ]
