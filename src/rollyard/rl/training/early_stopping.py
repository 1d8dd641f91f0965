"""Early stopping: ending a run that has nothing to learn from, and saying why."""

import math
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from rollyard.config import RewardRules
from rollyard.env.outcomes import PLATFORM_FAILURES, final_reward, is_at_maximum
from rollyard.records import EpisodeRecord, Group, Missing
from rollyard.rl.callbacks import failure_cause

_MAX_COUNTED_CAUSES = 20
_MAX_FAILED_STEPS = 3
"""A run stops after this many steps in a row in which every episode failed."""


class EarlyStop(NamedTuple):
    """Why a run has nothing to learn from. It ends the run early, or is reported after its last step."""

    reason: str
    is_fault: bool
    """Whether the run counts as failed. Otherwise it counts as completed."""


class _CountedReward(NamedTuple):
    """A reward function's value that counts towards an episode's reward."""

    name: str
    value: float
    declared_max: float | None


RewardRanges = dict[str, dict[str, tuple[float, float]]]
"""The lowest and highest value seen of each reward, by the name of its environment and then by its own."""


@dataclass
class Streak:
    """A tally of the groups since the last one with signal. Its size does not depend on how many there were."""

    groups: int = 0
    outcomes: dict[str, int] = field(default_factory=dict)
    causes: dict[str, int] = field(default_factory=dict)
    """The commonest causes of failure, with their counts."""
    reward_totals: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The sum and the number of each reward function's values."""
    scored: int = 0
    """The number of episodes that did not fail."""
    has_shortfall: bool = False
    """Whether one of those is known to have earned less than full reward."""
    ranges_without_max: RewardRanges = field(default_factory=dict)
    """Their rewards that declare no `max`. Whether these are full depends on the best that the whole run sees."""

    def add(self, groups: Sequence[Group]) -> None:
        episodes = [episode for group in groups for episode in group]
        self.groups += len(groups)
        self.outcomes = dict(Counter(self.outcomes) + Counter(str(episode.outcome) for episode in episodes))
        causes = Counter(self.causes) + Counter(failure_cause(episode) for episode in episodes if episode.error)
        self.causes = dict(causes.most_common(_MAX_COUNTED_CAUSES))
        for episode in episodes:
            self._add_rewards(episode)

    def _add_rewards(self, episode: EpisodeRecord) -> None:
        for name, reward in episode.reward_values.items():
            if episode.reward is not None and not isinstance(reward.value, Missing):
                total, count = self.reward_totals.get(name, (0.0, 0))
                self.reward_totals[name] = (total + reward.value, count + 1)
        if not _has_failed(episode):
            self.scored += 1
            self.has_shortfall |= _has_known_shortfall(episode)
            _widen(self.ranges_without_max, episode.env, _rewards_without_max(episode))


@dataclass
class StoppingState:
    """All that early stopping remembers. Each checkpoint stores it."""

    steps: int = 0
    failed_steps_in_a_row: int = 0
    streak: Streak = field(default_factory=Streak)
    reward_ranges: RewardRanges = field(default_factory=dict)
    """Over the whole run. A reward's highest value stands in for a `max` that is not declared."""


class EarlyStopping:
    """Stops a run whose episodes keep failing, or that has had `patience` groups in a row without signal."""

    def __init__(self, patience: int, state: StoppingState, *, had_signal: bool) -> None:
        """Go on from `state`. If that had ended the run, it is being resumed on purpose, and the counts start anew."""
        self.had_signal = had_signal
        """Whether any group of the run has had signal."""
        self._patience = patience or math.inf
        self._state = deepcopy(state)
        if self._is_exhausted():
            self._state = StoppingState(reward_ranges=self._state.reward_ranges)

    @property
    def state(self) -> StoppingState:
        """A copy of the current state."""
        return deepcopy(self._state)

    def observe(self, groups: Sequence[Group]) -> EarlyStop | None:
        """Count one step's groups. Returns an `EarlyStop` if the run should end."""
        state = self._state
        episodes = [episode for group in groups for episode in group]
        for episode in episodes:
            _widen(state.reward_ranges, episode.env, _counted_rewards(episode))
        state.steps += 1
        have_all_failed = all(_has_failed(episode) for episode in episodes)
        if have_all_failed:
            state.failed_steps_in_a_row += 1
        else:
            state.failed_steps_in_a_row = 0

        # Failures that [rewards] gives a number can have signal, as from a teacher, but it is not progress.
        if not have_all_failed and any(group.has_signal for group in groups):
            self.had_signal = True
            state.streak = Streak()
            return None

        state.streak.add(groups)
        return self._diagnose() if self._is_exhausted() else None

    def conclude(self) -> EarlyStop | None:
        """After the last step, say why the run learned nothing, or return None if it did learn.

        A short run may simply have been unlucky, so this is a fault only if every episode failed.
        """
        if self.had_signal:
            return None
        every_step_failed = self._state.failed_steps_in_a_row == self._state.steps
        return self._diagnose()._replace(is_fault=every_step_failed)

    def is_perfect(self, episode: EpisodeRecord) -> bool:
        """Whether an episode that has been observed earned full reward from every reward function."""
        if _has_failed(episode) or _has_known_shortfall(episode):
            return False
        return all(self._is_best(episode.env, reward.name, reward.value) for reward in _rewards_without_max(episode))

    def _is_exhausted(self) -> bool:
        return self._state.failed_steps_in_a_row >= _MAX_FAILED_STEPS or self._state.streak.groups >= self._patience

    def _is_best(self, env: str, name: str, value: float) -> bool:
        """Whether a reward with no `max` is full: the best value seen, which is at least 1 or better than the worst."""
        worst, best = self._state.reward_ranges[env][name]
        return value == best and (best >= 1 or best > worst)

    def _is_streak_perfect(self) -> bool:
        """Whether every episode of the streak that did not fail earned full reward."""
        streak = self._state.streak
        if not streak.scored or streak.has_shortfall:
            return False
        return all(
            self._is_best(env, name, lowest)
            for env, ranges in streak.ranges_without_max.items()
            for name, (lowest, _) in ranges.items()
        )

    def _diagnose(self) -> EarlyStop:
        """Explain the lack of signal: the episodes failed, the tasks are mastered, or the rewards never differ."""
        streak = self._state.streak
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in Counter(streak.outcomes).most_common())

        if self._state.failed_steps_in_a_row >= min(_MAX_FAILED_STEPS, self._state.steps):
            cause = next(iter(streak.causes), "[rewards] drops that outcome")
            reason = f"Every episode failed or was dropped ({outcomes}). The commonest cause: {cause}"
            return EarlyStop(reason, is_fault=True)

        if self._is_streak_perfect():
            if self.had_signal:
                reason = f"Mastered: the last {streak.groups} groups earned full reward. Add harder tasks to go on."
            else:
                reason = (
                    "Nothing was learned: does the reward depend on the reply? No group had signal, and the last "
                    f"{streak.groups} earned full reward. If it does, the tasks are too easy: add harder ones."
                )
            return EarlyStop(reason, is_fault=False)

        means = ", ".join(f"{name} {total / count:.3g}" for name, (total, count) in streak.reward_totals.items())
        reason = (
            f"No signal: in each of the last {streak.groups} groups the rewards were equal ({means}; {outcomes}), "
            "so there was nothing to learn from. If the tasks are too hard, start from demonstrations, add examples "
            "or partial credit, or take a larger model. If not, check that the reward depends on the reply."
        )
        return EarlyStop(reason, is_fault=not self.had_signal)


def all_rewards_declare_max(episodes: Sequence[EpisodeRecord]) -> bool:
    """Whether every reward that counts has a `max`, so that full reward is known and not guessed."""
    return all(reward.declared_max is not None for episode in episodes for reward in _counted_rewards(episode))


def _counted_rewards(episode: EpisodeRecord) -> list[_CountedReward]:
    """The episode's rewards that have a value, and a weight above 0."""
    return [
        _CountedReward(name, reward.value, reward.max)
        for name, reward in episode.reward_values.items()
        if reward.weight > 0 and not isinstance(reward.value, Missing)
    ]


def _rewards_without_max(episode: EpisodeRecord) -> list[_CountedReward]:
    return [reward for reward in _counted_rewards(episode) if reward.declared_max is None]


def _has_known_shortfall(episode: EpisodeRecord) -> bool:
    """Whether the episode has less than full reward, whatever the best of the rewards without a `max` may be."""
    rewards = _counted_rewards(episode)
    # The [rewards] settings can replace the earned reward with a fixed one, such as a constraint's penalty.
    earned = final_reward("completed", episode.reward_values, RewardRules()).reward
    if not rewards or episode.reward != earned:
        return True
    return any(maximum is not None and not is_at_maximum(value, maximum) for _, value, maximum in rewards)


def _widen(ranges: RewardRanges, env: str, rewards: Sequence[_CountedReward]) -> None:
    """Widen an environment's ranges to include these rewards."""
    env_ranges = ranges.setdefault(env, {})
    for name, value, _ in rewards:
        worst, best = env_ranges.get(name, (value, value))
        env_ranges[name] = (min(worst, value), max(best, value))


def _has_failed(episode: EpisodeRecord) -> bool:
    """Whether the episode was dropped, or its environment or a reward function failed."""
    return episode.reward is None or episode.outcome in PLATFORM_FAILURES
