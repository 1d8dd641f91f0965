"""The check that no reward function goes above its declared `max`."""

from collections.abc import Iterable, Iterator, Mapping

from rollyard.env.outcomes import exceeds_maximum
from rollyard.records import Finding, RewardValue


def check_maxima(plays: Iterable[tuple[str, Mapping[str, RewardValue]]]) -> Iterator[Finding]:
    """Report each such reward once. A play is what to call an episode, and the episode's reward values by name."""
    evidence_by_name = {}
    for description, reward_values in plays:
        for name, reward in reward_values.items():
            if reward.max is not None and isinstance(reward.value, float) and exceeds_maximum(reward.value, reward.max):
                evidence_by_name[name] = f"{description} earned {reward.value:g}, and max is {reward.max:g}"
    for name, evidence in evidence_by_name.items():
        message = f'reward "{name}" goes above its max'
        yield Finding("rewards", "warning", message, evidence, "Correct the reward, or its max")
