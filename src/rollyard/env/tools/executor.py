"""Running the tool calls of a turn. A mistake by the model comes back to it as a one-line error."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from rollyard.base.concurrency import gather
from rollyard.base.deadlines import Deadline
from rollyard.chat.tool_calls import InvalidCall, parse_arguments
from rollyard.env.boundary.async_loop import LoopBlocked
from rollyard.env.boundary.calls import AuthorError, describe, is_failure_to_connect, raised_by
from rollyard.env.text import as_text
from rollyard.env.tools.interface import ToolContext, ToolFailure, ToolFunction
from rollyard.env.tools.toolbox import Toolbox
from rollyard.errors import InputError, Unavailable, message_of, one_line, shorten
from rollyard.records import Call, FunctionCall, Step

log = logging.getLogger(__name__)

UNKNOWN_TOOL = "(unknown)"
"""The name under which calls to no known tool are counted."""
_MAX_ERROR_CHARS = 500


@dataclass
class ToolResult:
    """The record of a finished call, and the `Step` that the tool returned, if any."""

    call: Call
    step: Step | None = None
    timed_out: bool = False
    blocked_by: LoopBlocked | None = None
    """Set if the call failed only because some async function had blocked the event loop."""


class _PendingCall(NamedTuple):
    """A call that has been accepted, and is yet to run."""

    position: int
    """Its index among the turn's calls."""
    function: ToolFunction
    arguments: dict[str, Any]


class ToolExecutor:
    """Runs one episode's tool calls, within the limits on their number, concurrency, time and output."""

    def __init__(self, toolbox: Toolbox, context: ToolContext, max_calls: int | None) -> None:
        self._toolbox = toolbox
        self._context = context
        self._max_calls = max_calls or math.inf
        self._call_counts: Counter[str] = Counter()
        self.world_call_timed_out = False
        """Whether a call that could reach the world has timed out, and so may have left it half changed."""

    async def run(self, calls: Sequence[FunctionCall], seconds: float) -> tuple[list[ToolResult], float]:
        """Run a turn's calls within a budget of `seconds`. Returns their results in order, and the seconds used.

        Calls in the same lane (see `ToolFunction.lane`) run one after another, and the lanes run concurrently.
        """
        results: dict[int, ToolResult] = {}
        lanes: dict[Hashable, list[_PendingCall]] = defaultdict(list)
        for position, call in enumerate(calls):
            name = call["name"]
            arguments: dict[str, Any] = {}
            try:
                arguments = parse_arguments(call["arguments"])
                function = self._accept_call(name)
                lanes[function.lane or position].append(_PendingCall(position, function, arguments))
            except InvalidCall as error:
                recorded_name = name if name in self._toolbox.functions else UNKNOWN_TOOL
                results[position] = _error_result(recorded_name, arguments, str(error))

        lane_seconds = await gather(partial(self._run_lane, lane, seconds, results) for lane in lanes.values())
        # If one of this turn's own calls blocked the loop, the others' failures are the model's doing too.
        blocked = next((result.blocked_by for result in results.values() if result.blocked_by), None)
        if blocked and not any(result.timed_out for result in results.values()):
            raise blocked
        return [results[position] for position in range(len(calls))], max(lane_seconds, default=0)

    def _accept_call(self, name: str) -> ToolFunction:
        """Find the named function, and count a call to it. Raises `InvalidCall` if it is unknown or over a limit."""
        function = self._toolbox.functions.get(name)
        if not function:
            problem = f'there is no tool "{name:.64}"' if name else "the call is malformed, or names no tool"
            raise InvalidCall(f"{problem}; the tools are: {', '.join(self._toolbox.functions) or 'none'}")
        if self._call_counts.total() >= self._max_calls:
            raise InvalidCall(f"no calls are left: the limit is {self._max_calls}")
        if self._call_counts[name] >= (function.limits.max_calls or math.inf):
            raise InvalidCall(f"no calls to {name} are left: the limit is {function.limits.max_calls}")
        self._call_counts[name] += 1
        return function

    async def _run_lane(self, lane: list[_PendingCall], budget: float, results: dict[int, ToolResult]) -> float:
        """Run calls one after another, and put their results in `results`. Returns the seconds that they took."""
        spent = 0.0
        episode_ended = False
        for position, function, arguments in lane:
            if episode_ended or spent >= budget:
                results[position] = _error_result(function.name, arguments, "not run, because the episode had ended")
                continue
            if function.prepare:
                await function.prepare(self._context)
            async with self._toolbox.semaphores[function.name]:
                result = await self._run_call(function, arguments, budget - spent)
            results[position] = result
            spent += result.call.seconds
            episode_ended = bool(result.step and result.step.done)
        return spent

    async def _run_call(self, function: ToolFunction, arguments: dict[str, Any], budget: float) -> ToolResult:
        """Run one call. An error or a timeout becomes its result, unless it is the environment's fault."""
        name = function.name
        timeout = min(function.limits.timeout, budget)
        deadline = Deadline(math.inf if function.enforces_timeout else timeout)
        try:
            with deadline:
                value = await function.run(self._context, arguments, timeout)
                return _to_result(function, arguments, value, deadline.elapsed())
        except LoopBlocked as error:
            return replace(_error_result(name, arguments, f"{name} was held up by another call"), blocked_by=error)
        except Exception as error:
            return _error_result(name, arguments, self._explain(function, error), deadline.elapsed())
        if function.reaches_world:
            self.world_call_timed_out = True
        result = _error_result(name, arguments, f"{name} did not return in {timeout:.3g} s", timeout)
        return replace(result, timed_out=True)

    def _explain(self, function: ToolFunction, error: Exception) -> str:
        """What to tell the model of a call's error. Raises `Unavailable` if the error is not the model's fault."""
        name = function.name
        raised = raised_by(error)
        summary = error.summary if isinstance(error, AuthorError) else one_line(error)
        if isinstance(raised, InvalidCall):
            return message_of(raised)
        if isinstance(raised, Unavailable | InputError):  # an InputError is about a setting
            raise Unavailable(message_of(raised)) from None
        if _is_or_holds(raised, function.limits.unavailable):
            raise Unavailable(f'tool "{name}" raised {summary}') from None

        if (name, type(raised)) not in self._toolbox.logged_errors:
            self._toolbox.logged_errors.add((name, type(raised)))
            log.debug('Tool "%s" raised %s', name, describe(error))
        if name not in self._toolbox.warned_of_connection and is_failure_to_connect(raised):
            self._toolbox.warned_of_connection.add(name)
            log.warning(
                'Tool "%s" could not connect (%.200s). The model is told, and the episode is scored. If that is not '
                "the model's fault, raise rollyard.Unavailable, or write Tool(..., unavailable=[%s])",
                name,
                summary,
                type(raised).__name__,
            )
        return summary


def _is_or_holds(error: BaseException, kinds: tuple[type[Exception], ...]) -> bool:
    """Whether the error is of one of these kinds, or is a task group's and holds one that is."""
    return isinstance(error, kinds) or (isinstance(error, BaseExceptionGroup) and bool(error.subgroup(kinds)))


def _to_result(function: ToolFunction, arguments: dict[str, Any], value: Any, seconds: float) -> ToolResult:
    """Convert what a tool returned to the result of its call."""
    if isinstance(value, ToolResult):  # from a `ToolExecutor` in another process
        return value
    if isinstance(value, ToolFailure):
        text = shorten(value.text, function.limits.max_output)
        return ToolResult(Call(function.name, arguments, error=text, seconds=seconds), value.step)
    step = value if isinstance(value, Step) else None
    text = shorten(as_text(step.message if step else value), function.limits.max_output)
    return ToolResult(Call(function.name, arguments, result=text, seconds=seconds), step)


def _error_result(name: str, arguments: dict[str, Any], why: str, seconds: float = 0) -> ToolResult:
    """The result of a failed call, with its reason on one short line."""
    line = " ".join(f"Error: {why}".split())
    return ToolResult(Call(name, arguments, error=shorten(line, _MAX_ERROR_CHARS), seconds=seconds))
