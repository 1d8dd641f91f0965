"""Reward functions, and running one."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollyard.base.concurrency import WorkerThread
from rollyard.base.deadlines import Deadline
from rollyard.base.validation import set_fields
from rollyard.env.boundary.calls import call, name_of, raised_by
from rollyard.env.outcomes import as_reward
from rollyard.errors import InputError, RollyardError, clean_text
from rollyard.records import Episode, Missing, RewardValue, Score


@dataclass(frozen=True, init=False, eq=False)
class Reward:
    """A function of the episode, with its weight in the sum and the name it is logged by. Weight 0 only logs it.

    `max` is the function's best value, before the weight. Without it, checks and diagnoses guess what full reward is.
    In `group_rewards`, the function takes a group's episodes.
    """

    function: Callable[[Any], Any]
    weight: float
    name: str
    max: float | None

    def __init__(
        self, function: Callable[[Any], Any], weight: float = 1, name: str | None = None, max: float | None = None
    ) -> None:
        function = checked_episode_function(function, "reward")
        name = name or name_of(function)
        set_fields(
            self,
            function=function,
            name=name,
            weight=_checked_finite(weight, f'reward "{name}": the weight'),
            max=None if max is None else _checked_finite(max, f'reward "{name}": max'),
        )


def _checked_finite(value: object, what: str) -> float:
    number = as_reward(value)
    if isinstance(number, Missing):
        raise InputError(f"{what} must be a finite number, not {value!r}")
    return number


def checked_episode_function(function: Any, kind: str, argument: str = "the episode") -> Callable[[Any], Any]:
    """Return the function, or raise if it cannot be called with one argument. The error names `kind` and `argument`."""
    if not callable(function):
        raise InputError(f"a {kind} must be a function of {argument}, not {function!r:.80}")
    try:
        inspect.signature(function).bind("episode")
    except TypeError:
        raise InputError(f'{kind} "{name_of(function)}" must take one argument, {argument}') from None
    return function  # type: ignore[no-any-return]


async def compute_reward(reward: Reward, episode: Episode, thread: WorkerThread | None, timeout: float) -> RewardValue:
    """Run one reward function. Its value is `Missing` if it times out. Raises `AuthorError` if it raises."""
    with Deadline(timeout):
        return await call(reward.function, episode, read=partial(read_reward_value, reward), thread=thread)
    return timeout_value(reward, timeout)


def read_reward_value(reward: Reward, returned: Any) -> RewardValue:
    """What a reward function gave for one episode, which is a `Score` or only its number."""
    score = returned if isinstance(returned, Score) else Score(returned)
    return RewardValue(as_reward(score.value), reward.weight, clean_text(str(score.why)), reward.max)


def numbers_of(reward_values: Mapping[str, RewardValue]) -> dict[str, float]:
    """The value of each reward function that did not fail, by name."""
    return {name: reward.value for name, reward in reward_values.items() if isinstance(reward.value, float)}


def failure_value(reward: Reward, error: Exception) -> RewardValue:
    """The `Missing` value of a reward function that raised this error."""
    verb = "failed:" if type(raised_by(error)) is RollyardError else "raised"
    return RewardValue(Missing(f"{verb} {error}"), reward.weight)


def timeout_value(reward: Reward, timeout: float) -> RewardValue:
    """The `Missing` value of a reward function that did not return in time."""
    return RewardValue(Missing(f"did not return in {timeout:g} s"), reward.weight)
