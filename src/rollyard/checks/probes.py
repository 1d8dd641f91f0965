"""Policies that need no model: lazy ones, ones that write junk, and one that tries every tool."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollyard.chat.calls import WrittenCall
from rollyard.chat.replies import assistant_message
from rollyard.records import Ask, Turn

_SAMPLES: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}, "null": None}


@dataclass(frozen=True)
class Probe:
    name: str
    say: Callable[[Ask], str]
    arguments: Callable[[dict[str, Any]], str] | None = None
    """If given, the first turn calls every tool, with what this makes of its schema."""
    is_cut: bool = False

    def speaker(self, seed: int) -> "_Speaker":
        return _Speaker(self)


@dataclass
class _Speaker:
    probe: Probe
    has_called: bool = False

    async def reply(self, ask: Ask, *, tokens: int, max_tokens: int | None) -> Turn:
        if (arguments := self.probe.arguments) and ask.tools and not self.has_called:
            self.has_called, functions = True, [tool["function"] for tool in ask.tools]
            calls = [WrittenCall(each["name"], arguments(each.get("parameters", {}))) for each in functions]
            return Turn(assistant_message("", None, calls))
        return Turn(assistant_message(self.probe.say(ask)), cut=self.probe.is_cut)


def _plausible(schema: dict[str, Any]) -> str:
    def value(part: Any) -> Any:
        part = (part.get("anyOf") or [part])[0] if isinstance(part, dict) else {}
        return part["enum"][0] if part.get("enum") else _SAMPLES.get(str(part.get("type")), "1")

    return json.dumps({name: value(part) for name, part in schema.get("properties", {}).items()})


def _echo(ask: Ask) -> str:
    return next((message["content"] for message in reversed(ask.messages) if message["role"] == "user"), "")


EXPLORER = Probe("trying each tool", lambda _: "1", _plausible)

JUNK = [
    Probe("words in place of an answer", lambda _: "Banana! }{ ``` <b> 1/0 NaN"),
    Probe("odd characters", lambda _: "² ٣ \u202e 🙂 \x00 \n\n"),
    Probe("a very long number", lambda _: "9" * 5000),
    Probe("malformed calls", lambda _: "1", lambda _: '{"a": '),
    Probe("running out of tokens", lambda _: "so so so", is_cut=True),
]


def lazy(answers: Sequence[str]) -> list[Probe]:
    """`answers` are the values that tasks have besides their prompts, commonest first."""
    listed = ", ".join(dict.fromkeys([*answers, *map(str, range(101)), "yes", "no", "A", "B", "C", "D"]))
    return [
        Probe("an empty reply", lambda _: ""),
        Probe("a fixed reply", lambda _: "I do not know."),
        *(Probe(f'the fixed reply "{answer:.40}"', lambda _, answer=answer: answer) for answer in answers[:1]),  # type: ignore[misc]
        Probe("echoing the prompt", _echo),
        Probe("listing many answers", lambda _: listed),
    ]
