"""The description of an environment. It is checked when it is made, so that mistakes show before a model loads."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollyard.environment.messages import checked_messages
from rollyard.environment.rewards import Reward, takes_episode
from rollyard.environment.tasks import Tasks, TaskSource
from rollyard.errors import InputError
from rollyard.records import Episode, Limits, Message
from rollyard.tools.tool import Tool, world_operations

WORLD = "world"
"""The name of the reward that sums the steps' rewards."""


class Environment:
    """Tasks, what a model can do about them, and how it is rewarded.

    Args:
        tasks: A file, a sequence of dicts, or a function from index to dict. A relative path starts at the folder
            of the file that makes the environment.
        eval_tasks: Held-out tasks, in the same forms.
        system_prompt: The system message.
        examples: Messages shown before every task.
        rewards: Functions of the episode, or `Reward`s. Their weighted sum is the episode's reward.
        constraints: Predicates of the episode, asked after each reply and before its action runs.
        tools: Typed functions with docstrings, or `Tool`s.
        world: A class with one instance an episode, and any of `reset`, `step`, `close` and methods marked `@tool`.
        limits: The budgets of an episode.
    """

    def __init__(
        self,
        tasks: TaskSource,
        *,
        eval_tasks: TaskSource | None = None,
        system_prompt: str | None = None,
        examples: Sequence[Message] = (),
        rewards: Sequence[Callable[[Episode], Any] | Reward] = (),
        constraints: Sequence[Callable[[Episode], Any]] = (),
        tools: Sequence[Callable[..., Any] | Tool] = (),
        world: Callable[[], Any] | None = None,
        limits: Limits = Limits(),
    ) -> None:
        for keyword, value in {"rewards": rewards, "constraints": constraints, "tools": tools}.items():
            if not isinstance(value, list | tuple):
                raise InputError(f"{keyword} must be a list: write {keyword}=[...]")
        if not isinstance(system_prompt, str | None):
            raise InputError(f"system_prompt must be a string, not {type(system_prompt).__name__}")
        if not isinstance(limits, Limits):
            raise InputError("limits must be a Limits, such as Limits(turns=5)")
        world_class = getattr(world, "func", world)  # a partial gives the class its arguments
        if world is not None and not isinstance(world_class, type):
            raise InputError("world must be a class, not an instance of one: each episode makes its own")
        if not (rewards or world or tools):
            raise InputError("nothing gives a reward: pass rewards=[...], or a world whose steps give one")

        self._system_prompt = system_prompt
        self._examples = checked_messages(examples, "examples")
        self._rewards = _checked_rewards(rewards)
        self._constraints = [takes_episode(constraint, "constraint") for constraint in constraints]
        self._tools = [each if isinstance(each, Tool) else Tool(each) for each in tools]
        self._world = world
        self._world_operations = world_operations(world_class) if isinstance(world_class, type) else []
        self._limits = limits

        caller = inspect.stack(0)[1].frame.f_globals.get("__file__")
        folder = Path(caller).resolve().parent if caller else Path.cwd()
        options: dict[str, Any] = {"folder": folder, "needs_prompt": not hasattr(world_class, "reset")}
        self._tasks = Tasks(tasks, keyword="tasks", **options)
        self._eval_tasks = None if eval_tasks is None else Tasks(eval_tasks, keyword="eval_tasks", **options)


def _checked_rewards(given: Sequence[Callable[[Episode], Any] | Reward]) -> list[Reward]:
    rewards = [each if isinstance(each, Reward) else Reward(each) for each in given]
    names = Counter([WORLD, *(reward.name for reward in rewards)])
    if taken := [name for name, count in names.items() if count > 1]:
        raise InputError(f'the reward name "{taken[0]}" is taken: give another with Reward(function, name=...)')
    return rewards
