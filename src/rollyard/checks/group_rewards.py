"""Checks of group rewards, on groups made of the episodes that scripted policies have played."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from rollyard.base.concurrency import gather
from rollyard.checks.maxima import check_maxima
from rollyard.checks.player import Player
from rollyard.checks.scripted_policies import lazy_policies
from rollyard.env.environment import WORLD_REWARD
from rollyard.records import EpisodeRecord, Finding, Missing, RewardValue

_MIN_GROUP_SIZE = 2


class _Trial(NamedTuple):
    """A group that has been scored, with what to call it and how to make a group reward work on it."""

    description: str
    remedy: str
    episodes: Sequence[EpisodeRecord]


async def check_group_rewards(player: Player, task: int) -> list[Finding]:
    """Score a group of one, one of equal episodes, and groups of bad replies. Then score one again, and in reverse."""
    if not any(episode.awaits_group_rewards for _, episode in player.played):
        return []
    plain = await player.play_all(lazy_policies([]), [task])
    others = [episode for _, episode in player.played if episode.task == task and episode not in plain]
    episodes = _distinct([episode for episode in (*plain, *others) if episode.awaits_group_rewards])
    if not episodes:
        return []
    size = max(player.tasks.settings.group_size, _MIN_GROUP_SIZE)
    mixed = [episodes[start : start + size] for start in range(0, len(episodes), size)]

    async def trial(description: str, remedy: str, group: Sequence[EpisodeRecord]) -> _Trial:
        return _Trial(description, remedy, await player.score_group(group))

    # An empty reply comes first, and is a case of its own. The groups of one and of equals have an ordinary reply.
    ordinary = episodes[:_MIN_GROUP_SIZE][-1]
    cases = [
        ("a group of one", "Handle it: evaluation plays such groups, and dropped episodes leave them", [ordinary]),
        ("a group of equal episodes", "Handle it: a policy often repeats itself", [ordinary] * size),
        *(("a group with bad replies", "Catch what a bad reply can cause, and score it low", group) for group in mixed),
    ]
    trials = await gather(partial(trial, *case) for case in cases)

    scored = [episode for each in trials for episode in each.episodes]
    values_by_episode = [_group_values(episode, ordinary) for episode in scored]
    own_weight = max((reward.weight for reward in ordinary.reward_values.values()), default=0)
    group_weight = max((reward.weight for values in values_by_episode for reward in values.values()), default=0)
    player.has_main_group_reward = group_weight > 0 and group_weight >= own_weight

    if failures := list(_check_failures(trials)):
        return failures
    findings = list(check_maxima(("an episode", values) for values in values_by_episode))
    return findings + await _check_repeatability(player, mixed[0])


def _distinct(episodes: Sequence[EpisodeRecord]) -> list[EpisodeRecord]:
    """The episodes, without those that repeat an earlier one's conversation."""
    return list({repr(episode.messages): episode for episode in episodes}.values())


def _group_values(scored: EpisodeRecord, unscored: EpisodeRecord) -> dict[str, RewardValue]:
    """The values of a scored episode's group rewards. Its other rewards are those of any unscored one, or `world`."""
    own_names = {*unscored.reward_values, WORLD_REWARD}
    return {name: reward for name, reward in scored.reward_values.items() if name not in own_names}


def _check_failures(trials: Sequence[_Trial]) -> Iterator[Finding]:
    """Report each kind of group on which a group reward fails, or that it fails on all."""
    failures = {}
    for trial in trials:
        if error := next((episode.error for episode in trial.episodes if episode.error), None):
            failures[trial.description] = (error, trial.remedy)
    if all(episode.error for trial in trials for episode in trial.episodes):
        error, _ = failures[trials[-1].description]
        failures = {"every group": (error, "Correct that first")}
    for description, (error, remedy) in failures.items():
        yield Finding("group_rewards", "error", f"a group reward fails on {description}", error, remedy)


async def _check_repeatability(player: Player, group: Sequence[EpisodeRecord]) -> list[Finding]:
    """Report a group reward whose values change when it gets the same group again, or in reverse order."""
    first = await player.score_group(group)
    again = await player.score_group(group)
    in_reverse = (await player.score_group(group[::-1]))[::-1]
    findings = []
    for name in _group_values(first[0], group[0]):
        values = _numbers(first, name)
        if _differ(values, _numbers(again, name)):
            message = f'reward "{name}" gives the same group different values'
            evidence = f"first {values}, then {_numbers(again, name)}"
            remedy = "Take random numbers from episode.rng, and give a judge temperature=0"
            findings.append(Finding("determinism", "warning", message, evidence, remedy))
        elif _differ(values, _numbers(in_reverse, name)):
            message = f'reward "{name}" depends on the order of the episodes'
            evidence = f"they got {values}, and when given in reverse, {_numbers(in_reverse, name)}"
            remedy = "Return the values in the episodes' order, with ties equal. If it is a judge, try a larger one"
            findings.append(Finding("group_rewards", "warning", message, evidence, remedy))
    return findings


def _numbers(episodes: Sequence[EpisodeRecord], name: str) -> list[float]:
    """A reward's value in each episode, leaving out any failure."""
    values = [episode.reward_values[name].value for episode in episodes if name in episode.reward_values]
    return [value for value in values if not isinstance(value, Missing)]


def _differ(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two full lists of values differ by more than rounding."""
    if len(one) != len(other):
        return False
    return not all(math.isclose(a, b, abs_tol=1e-9) for a, b in zip(one, other, strict=True))
