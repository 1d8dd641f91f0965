"""An episode's main rewards: those with the highest weight, which tell whether it solved its task."""

import math

from rollyard.env.environment import WORLD_REWARD
from rollyard.env.outcomes import is_at_maximum
from rollyard.records import EpisodeRecord, Missing, RewardValue


def main_function_values(episode: EpisodeRecord) -> dict[str, RewardValue]:
    """The values, by name, of the reward functions that have the highest weight, if that is above 0."""
    weighted = {
        name: reward for name, reward in episode.reward_values.items() if name != WORLD_REWARD and reward.weight > 0
    }
    max_weight = max((reward.weight for reward in weighted.values()), default=0)
    return {name: reward for name, reward in weighted.items() if reward.weight == max_weight}


def _main_reward_values(episode: EpisodeRecord) -> list[RewardValue]:
    """The values of the main rewards, which are those with the highest weight. Empty if the episode was not scored.

    The reward from a world's steps counts only if there is no other.
    """
    if episode.reward is None or episode.outcome not in ("completed", "turn_limit"):
        return []
    if main := main_function_values(episode):
        return list(main.values())
    world = episode.reward_values.get(WORLD_REWARD)
    return [world] if world and world.weight > 0 else []


def main_reward(episode: EpisodeRecord) -> float | None:
    """The lowest value among the episode's main rewards."""
    values = [reward.value for reward in _main_reward_values(episode) if not isinstance(reward.value, Missing)]
    return min(values, default=None)


def main_total(episode: EpisodeRecord) -> float:
    """The sum of the episode's main rewards, or minus infinity if it was not scored."""
    values = [reward.value for reward in _main_reward_values(episode) if not isinstance(reward.value, Missing)]
    return sum(values) if values else -math.inf


def is_at_declared_max(episode: EpisodeRecord) -> bool | None:
    """Whether the main rewards are all at their `max`, or None unless each has a value and declares a `max`."""
    at_max = []
    for reward in _main_reward_values(episode):
        if reward.max is None or isinstance(reward.value, Missing):
            return None
        at_max.append(is_at_maximum(reward.value, reward.max))
    return all(at_max) if at_max else None


def has_full_reward(episode: EpisodeRecord) -> bool:
    """Whether each main reward is at its declared `max` or, if it declares none, at 1 or more."""
    rewards = _main_reward_values(episode)
    return bool(rewards) and all(map(_is_full, rewards))


def _is_full(reward: RewardValue) -> bool:
    if isinstance(reward.value, Missing):
        return False
    return reward.value >= 1 if reward.max is None else is_at_maximum(reward.value, reward.max)
