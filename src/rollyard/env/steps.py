"""Reading what a tool or a world returns, as plain data. These run where the author's function ran."""

import reprlib
from typing import Any, cast

from rollyard.env.outcomes import as_finite_number, as_reward
from rollyard.env.text import as_text
from rollyard.errors import clean_text
from rollyard.records import Missing, Step


def read_tool_result(value: Any) -> Step | str:
    """A tool's result as text, or as a `Step` whose message is text."""
    return _plain_step(value, as_text(value.message)) if isinstance(value, Step) else as_text(value)


def read_reset(value: Any) -> Step:
    """What a world's `reset` returned, which is a `Step` or only its message."""
    step = value if isinstance(value, Step) else Step(value)
    return _plain_step(step, _message_text(step.message))


def read_step(value: Any) -> Step | Missing:
    """What a world's `step` returned, or `Missing` if that is not a `Step`."""
    if not isinstance(value, Step):
        return Missing(f"returned {_short_repr(value)}, not a Step(message, reward=, done=)")
    return _plain_step(value, _message_text(value.message))


def read_constraint(value: Any) -> bool | Missing:
    """Whether a constraint holds. None, as from a forgotten `return`, is `Missing` and does not count as False."""
    number = as_finite_number(value)
    if isinstance(number, Missing):
        return Missing(f"returned {_short_repr(value)}, not True or False")
    return bool(number)


def _plain_step(step: Step, text: str) -> Step:
    """A step of built-in types. A reward that is not a number becomes `Missing`, and later a `metric_failure`."""
    return Step(text, cast(float, as_reward(step.reward)), bool(step.done))


def _message_text(message: Any) -> str:
    return "" if message is None else as_text(message)


def _short_repr(value: Any) -> str:
    return clean_text(reprlib.repr(value))
