"""Reward functions, and running one."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollyard.base.concurrency import WorkerThread
from rollyard.base.deadlines import Deadline
from rollyard.base.validation import set_fields
from rollyard.env.boundary.calls import call, name_of
from rollyard.env.outcomes import as_reward
from rollyard.errors import InputError, clean_text
from rollyard.records import Episode, Missing, RewardValue, Score


@dataclass(frozen=True, init=False, eq=False)
class Reward:
    """A function of the episode, with its weight in the sum and the name it is logged by. Weight 0 only logs it.

    `max` is the function's best value, before the weight. Without it, checks and diagnoses guess what full reward is.
    """

    function: Callable[[Episode], Any]
    weight: float
    name: str
    max: float | None

    def __init__(
        self, function: Callable[[Episode], Any], weight: float = 1, name: str | None = None, max: float | None = None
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


def checked_episode_function(function: Any, kind: str) -> Callable[[Episode], Any]:
    """Return the function, or raise if it cannot be called with just an episode. `kind` names it in the error."""
    if not callable(function):
        raise InputError(f"a {kind} must be a function of the episode, not {function!r:.80}")
    try:
        inspect.signature(function).bind("episode")
    except TypeError:
        raise InputError(f'{kind} "{name_of(function)}" must take one argument, the episode') from None
    return function  # type: ignore[no-any-return]


async def compute_reward(reward: Reward, episode: Episode, thread: WorkerThread, timeout: float) -> RewardValue:
    """Run one reward function. Raises `AuthorError` if it raises, and `TimeoutError` if it does not return in time."""

    def read(value: Any) -> RewardValue:
        score = value if isinstance(value, Score) else Score(value)
        return RewardValue(as_reward(score.value), reward.weight, clean_text(str(score.why)), reward.max)

    with Deadline(timeout):
        return await call(reward.function, episode, read=read, thread=thread)
    raise TimeoutError
