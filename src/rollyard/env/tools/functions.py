"""Tools written in Python: functions, a world's methods, and classes with one instance per episode."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rollyard.base.concurrency import WorkerThread
from rollyard.env.boundary.calls import call, call_method, guarded, has_method, state_thread
from rollyard.env.steps import read_tool_result
from rollyard.env.tools.interface import EPISODE_LANE, ToolContext, ToolFunction, Toolset
from rollyard.env.tools.signature import Signature
from rollyard.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

_TOOL_ATTRIBUTE = "_rollyard_tool"
"""The mark that `tool` leaves on a method, as `abc.abstractmethod` leaves its own.

A registry would lose the mark when a class is pickled by value, and other decorators, such as pydantic's
`validate_call`, refuse a wrapper object.
"""
_LIFECYCLE_METHODS = ("reset", "step", "close")


def tool(method: F) -> F:
    """Offer a method of a world, or of a stateful tool's class, to the model."""
    setattr(method, _TOOL_ATTRIBUTE, True)
    return method


def class_of(target: object) -> type | None:
    """The class that the target is, or that it is a `partial` of."""
    inner = target.func if isinstance(target, partial) else target
    return inner if isinstance(inner, type) else None


def tool_function(function: Callable[..., Any], name: str) -> ToolFunction:
    """Wrap a typed Python function as a tool."""
    signature = Signature(function, name)
    function = signature.taking_keywords(function)

    async def run(context: ToolContext, arguments: dict[str, Any], timeout: float) -> Any:
        # Through the episode, the function can reach a world, whose objects may be tied to its thread.
        worker = context.worker if signature.episode_parameters else None
        keywords = partial(signature.bind, copy.deepcopy(arguments), context.episode)
        return await call(function, keywords=keywords, read=read_tool_result, thread=worker)

    takes_episode = bool(signature.episode_parameters)
    lane = EPISODE_LANE if takes_episode else None
    return ToolFunction(name, signature.description, signature.parameters, run, lane=lane, reaches_world=takes_episode)


def world_functions(world: type) -> list[ToolFunction]:
    """The `@tool` methods of a world's class, as tools that act on the calling episode's world."""
    methods = _tool_methods(world, lambda context: (context.episode.world, context.worker))
    return [replace(method, reaches_world=True) for method in methods]


def stateful_toolset(factory: Callable[[], Any], cls: type, timeout: float) -> Toolset:
    """The `@tool` methods of a class, as tools with one instance per episode.

    An episode's first call makes the instance with `factory`. It has its own thread, and is closed with the episode.
    """

    async def open_once(context: ToolContext) -> None:
        if factory not in context.tool_state:
            worker = state_thread(timeout)
            context.stack.callback(worker.close)
            instance = await guarded(f"making {cls.__name__}", timeout, partial(call, factory, thread=worker))
            context.tool_state[factory] = instance, worker
            if has_method(instance, "close"):
                context.stack.push_async_callback(
                    guarded, f"{cls.__name__}.close", timeout, partial(call_method, instance, "close", thread=worker)
                )

    methods = _tool_methods(cls, lambda context: context.tool_state[factory])
    if not methods:
        raise InputError(f"{cls.__name__} has no method marked @tool")
    return Toolset([replace(method, lane=factory, prepare=open_once) for method in methods])


def _is_tool(member: object) -> bool:
    return getattr(member, _TOOL_ATTRIBUTE, False) is True


def _tool_methods(cls: type, find_instance: Callable[[ToolContext], tuple[Any, WorkerThread]]) -> list[ToolFunction]:
    """The methods marked `@tool`, in the order of their definition.

    `find_instance` gives the object to call them on, and the thread to call them in.
    """
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    # `@tool` may be above or below `@staticmethod` and `@classmethod`.
    names = [name for name, member in members.items() if _is_tool(member) or _is_tool(getattr(cls, name, None))]
    if reserved := [name for name in names if name in _LIFECYCLE_METHODS]:
        raise InputError(f"{cls.__name__}.{reserved[0]} is Rollyard's to call, so it cannot be a tool: rename it")

    def as_tool_function(name: str) -> ToolFunction:
        takes_self = not isinstance(members[name], staticmethod | classmethod)
        signature = Signature(getattr(cls, name), name, owner=cls, takes_self=takes_self)

        async def run(context: ToolContext, arguments: dict[str, Any], timeout: float) -> Any:
            instance, worker = find_instance(context)
            keywords = partial(signature.bind, copy.deepcopy(arguments), context.episode)
            return await call_method(instance, name, keywords=keywords, read=read_tool_result, thread=worker)

        takes_episode = bool(signature.episode_parameters)
        return ToolFunction(
            name, signature.description, signature.parameters, run, lane=EPISODE_LANE, reaches_world=takes_episode
        )

    return [as_tool_function(name) for name in names]
