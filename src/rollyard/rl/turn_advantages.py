"""Credit for each turn: a turn's advantage is the discounted reward that followed it, less a baseline.

The baseline comes only from the group's other episodes, which do not depend on that turn's reply. So it adds no bias,
however long the policy makes its episodes. A group reward is the exception, since it ties the episodes together.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from rollyard.records import EpisodeRecord, Group

_ROUNDING = 1e-12


class _Trajectory:
    """A scored episode, as each turn's observation and discounted return."""

    def __init__(self, episode: EpisodeRecord, discount: float) -> None:
        assert episode.reward is not None
        rewards = [turn.reward for turn in episode.turns[:-1]]
        rewards.append(episode.reward - sum(rewards))  # the last turn also gets the final reward
        self.returns = list(accumulate(reversed(rewards), lambda later, reward: reward + discount * later))[::-1]
        self.observations = []
        """For each turn, what the environment had said since the turn before."""
        start = 0
        for turn in episode.turns:
            end = turn.position or 0
            self.observations.append([message["content"] for message in episode.messages[start:end]])
            start = end + 1

    def return_from(self, turn: int) -> float:
        """The return from a turn on or, if the episode was shorter, from its last."""
        return self.returns[min(turn, len(self.returns) - 1)]


def with_turn_advantages(group: Group, *, discount: float, estimator: str, remove_constant: bool) -> Group:
    """Give each turn of a group its advantage, and each episode its fate.

    Args:
        estimator: "leave_one_out", or "centered", which is the same times (n - 1) / n for a group of n.
        remove_constant: Whether a group with no advantage at all is left out of training.
    """
    trajectories = {
        index: _Trajectory(episode, discount)
        for index, episode in enumerate(group)
        if episode.reward is not None and episode.turns
    }
    scale = 1 - 1 / max(2, len(trajectories)) if estimator == "centered" else 1
    smallest = _ROUNDING * max([1, *map(abs, group.rewards)])
    episodes = list(group)
    for index, trajectory in trajectories.items():
        peers = [other for other in trajectories.values() if other is not trajectory]
        turns = []
        for number, turn in enumerate(group[index].turns):
            advantage = scale * _advantage(trajectory, number, peers)
            turns.append(replace(turn, advantage=advantage if abs(advantage) > smallest else 0.0))
        episodes[index] = replace(group[index], turns=turns)

    is_removed = remove_constant and not any(episode.has_signal for episode in episodes)
    return Group(_with_fate(episode, is_removed=is_removed) for episode in episodes)


def _advantage(trajectory: _Trajectory, turn: int, peers: Sequence[_Trajectory]) -> float:
    """A turn's return, less the peers' mean return from the same observation.

    If no peer saw that observation, their returns from the same turn number are used.
    """
    baselines = _returns_after_same_observation(trajectory, turn, peers) or [peer.return_from(turn) for peer in peers]
    return trajectory.returns[turn] - fmean(baselines) if baselines else 0


def _returns_after_same_observation(trajectory: _Trajectory, turn: int, peers: Sequence[_Trajectory]) -> list[float]:
    """The return of each peer that also saw this turn's observation, from the turn at which the peer saw it.

    If a peer saw it more than once, the occurrence that is closest in turn number is used.
    """
    returns = []
    for peer in peers:
        visits = [number for number, seen in enumerate(peer.observations) if seen == trajectory.observations[turn]]
        if visits:
            returns.append(peer.return_from(min(visits, key=lambda number: abs(number - turn))))
    return returns


def _with_fate(episode: EpisodeRecord, *, is_removed: bool) -> EpisodeRecord:
    """The episode with its fate. Its own advantage, which is only shown, is that of its first turn."""
    if episode.reward is None:
        return replace(episode, fate="dropped")
    advantage = next((turn.advantage for turn in episode.turns), None) or 0.0
    return replace(episode, advantage=advantage, fate="no_signal" if is_removed else "trained")
