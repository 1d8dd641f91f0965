"""What an author says about a tool, and the operations that a model is offered as a result."""

import re
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import Field

from rollyard.concurrency import Worker, call
from rollyard.config import Count, Seconds, Table, validate
from rollyard.errors import InputError
from rollyard.records import Episode, ToolSchema
from rollyard.tools.signature import Signature

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "_rollyard_tool"
_LIFECYCLE = ("reset", "step", "close")
EPISODE = "episode"
"""The lane of calls that can touch the episode's world."""


class ToolLimits(Table):
    timeout: Seconds = 60
    """Seconds for one call, not counting the wait for a slot."""
    max_calls: Count | None = None
    """Calls in one episode. Past it the model gets a refusal and goes on."""
    max_concurrency: Count = 512
    """Calls at once, over all episodes."""
    max_output: Annotated[int, Field(ge=100)] = 16_000
    """Characters of a result that the model sees."""


@dataclass(frozen=True)
class Scope:
    """What a call may use of the episode that made it."""

    episode: Episode
    worker: Worker


@dataclass(frozen=True)
class Operation:
    """One function that a model can call."""

    name: str
    description: str
    parameters: dict[str, Any]
    run: Callable[[Scope, dict[str, Any]], Awaitable[Any]]
    limits: ToolLimits
    lane: Hashable = None
    """Calls of one turn that have the same lane run in the order written. Those with none all run at once."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise InputError(
                f'"{self.name}" cannot name a tool: give one of letters, digits, _ and - with Tool(name=...)'
            )

    @property
    def schema(self) -> ToolSchema:
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": self.parameters},
        }


class Tool:
    """A function with settings: `timeout`, `max_calls`, `max_concurrency`, `max_output`, and another `name`."""

    def __init__(self, function: Callable[..., Any], /, *, name: str | None = None, **limits: Any) -> None:
        if not callable(function):
            raise InputError(f"a tool must be a function, not {function!r:.80}")
        name = name or name_of(function)
        signature = Signature(function, name)

        async def run(scope: Scope, arguments: dict[str, Any]) -> Any:
            # Through the episode, the function can reach a world, whose objects may be tied to its thread.
            worker = scope.worker if signature.episode_parameters else None
            return await call(worker, function, **signature.bind(arguments, scope.episode))

        checked = validate(ToolLimits, limits, f'tool "{name}"')
        lane = EPISODE if signature.episode_parameters else None
        self.operation = Operation(name, signature.description, signature.parameters, run, checked, lane)


def tool(method: F) -> F:
    """Offer a world's method to the model."""
    setattr(method, _MARK, True)
    return method


def world_operations(world: type) -> list[Operation]:
    """The methods marked `@tool`, in the order of their definition."""
    members = {name: member for base in reversed(world.__mro__) for name, member in vars(base).items()}
    names = [name for name in members if getattr(getattr(world, name, None), _MARK, False) is True]
    if reserved := [name for name in names if name in _LIFECYCLE]:
        raise InputError(f"{world.__name__}.{reserved[0]} is Rollyard's to call, so it cannot be a tool: rename it")

    def operation(name: str) -> Operation:
        unbound = not isinstance(members[name], staticmethod | classmethod)
        signature = Signature(getattr(world, name), name, is_method=unbound)

        async def run(scope: Scope, arguments: dict[str, Any]) -> Any:
            return await call(
                scope.worker, getattr(scope.episode.world, name), **signature.bind(arguments, scope.episode)
            )

        return Operation(name, signature.description, signature.parameters, run, ToolLimits(), EPISODE)

    return [operation(name) for name in names]


def name_of(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))
