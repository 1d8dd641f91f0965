"""Group rewards: functions that see all the episodes of a group, and give a value for each."""

import copy
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from random import Random
from typing import Any, NoReturn

from rollyard.base.deadlines import Deadline
from rollyard.env.boundary.calls import AuthorError, call
from rollyard.env.rewards import Reward, failure_value, read_reward_value, timeout_value
from rollyard.env.tasks import Task
from rollyard.errors import RollyardError, Unavailable, clean_text, message_of
from rollyard.records import Call, EpisodeSnapshot, Message, Missing, RewardValue


@dataclass(eq=False)
class FinishedEpisode:
    """The `Episode` that a group reward is given. Its world and its sandbox have been closed."""

    task: Task
    rng: Random
    messages: list[Message]
    reply: str
    calls: list[Call]
    sampled_tokens_by_turn: list[int]
    rewards: dict[str, float]
    """The value of each of the episode's own reward functions, by name, before its weight."""

    @property
    def sampled_tokens(self) -> int:
        return sum(self.sampled_tokens_by_turn)

    @property
    def world(self) -> NoReturn:
        raise _closed("world")

    @property
    def sandbox(self) -> NoReturn:
        raise _closed("sandbox")


def _closed(what: str) -> RollyardError:
    return RollyardError(
        f"an episode's {what} is closed before group rewards run: "
        "read it in a reward of weight 0, and take that reward's value from episode.rewards"
    )


async def compute_group_rewards(
    rewards: Sequence[Reward], task: Task, seed: int, snapshots: Sequence[EpisodeSnapshot], timeout: float
) -> list[dict[str, RewardValue]]:
    """Run each group reward in turn, and return each episode's values by name. Each has `timeout` seconds."""
    values_by_episode: list[dict[str, RewardValue]] = [{} for _ in snapshots]
    for reward in rewards:
        values = await _compute_group_reward(reward, task, seed, snapshots, timeout)
        for episode_values, value in zip(values_by_episode, values, strict=True):
            episode_values[reward.name] = value
    return values_by_episode


async def _compute_group_reward(
    reward: Reward, task: Task, seed: int, snapshots: Sequence[EpisodeSnapshot], timeout: float
) -> list[RewardValue]:
    """Run one group reward, and return its value for each episode.

    A timeout, or any error other than `Unavailable`, makes every value `Missing`.
    """
    # The function gets copies that it may change. They are in a tuple, so that it cannot reorder them by mistake.
    episodes = tuple(
        FinishedEpisode(task=copy.deepcopy(task), rng=Random(seed), **copy.deepcopy(vars(snapshot)))
        for snapshot in snapshots
    )

    def for_all(value: RewardValue) -> list[RewardValue]:
        return [value] * len(episodes)

    def read(returned: Any) -> list[RewardValue]:
        values = _one_per_episode(returned, len(episodes))
        if isinstance(values, Missing):
            return for_all(RewardValue(values, reward.weight))
        return [read_reward_value(reward, value) for value in values]

    try:
        with Deadline(timeout):
            return await call(reward.function, episodes, read=read)
    except AuthorError as error:
        if isinstance(error.raised, Unavailable):
            raise Unavailable(message_of(error.raised)) from None
        return for_all(failure_value(reward, error))
    return for_all(timeout_value(reward, timeout))


def _one_per_episode(returned: Any, count: int) -> list[Any] | Missing:
    """What a group reward returned, as a list, or `Missing` unless it is `count` values in an order."""
    is_scalar = getattr(returned, "shape", None) == ()  # a NumPy or torch scalar claims to be iterable
    if is_scalar or not isinstance(returned, Iterable) or isinstance(returned, str | bytes | Mapping | Set):
        return Missing(f"gave {clean_text(reprlib.repr(returned))}, not a list with one number for each episode")
    values = list(returned)
    if len(values) != count:
        return Missing(f"gave a list of {len(values)} for a group of {count}, not one number for each episode")
    return values
