"""The policy of `rollyard play`: a person."""

import json
import sys
from collections.abc import Sequence

from rollyard.chat.calls import WrittenCall, parse_hermes, split_reasoning
from rollyard.chat.replies import assistant_message
from rollyard.cli.terminal import out, plain, say
from rollyard.cli.views import show_messages
from rollyard.concurrency import call
from rollyard.errors import RollyardError
from rollyard.records import Message, ToolSchema, Turn


class Keyboard:
    def __init__(self) -> None:
        self._tools: Sequence[ToolSchema] = ()
        self._shown = 0
        self._calls = 0

    def speaker(self, tools: Sequence[ToolSchema], seed: int) -> "Keyboard":
        self._tools = tools
        for tool in (each["function"] for each in tools):
            arguments = json.dumps(dict.fromkeys(tool["parameters"].get("properties", ()), "..."), ensure_ascii=False)
            say(f"/{tool['name']} {arguments}  {tool['description']}", "dim")
        say("Type a reply" + ", or a call as above" * bool(tools) + ". End a line with \\ to add another.\n", "dim")
        return self

    async def reply(self, messages: Sequence[Message], *, tokens: int, max_tokens: int | None) -> Turn:
        self.catch_up(messages)
        reasoning, text = split_reasoning(await call(None, _read))
        name, _, arguments = text.removeprefix("/").partition(" ")
        if not self._tools:
            calls = []
        elif text.startswith("/"):
            text, calls = "", [WrittenCall(name, arguments)]
        else:
            text, calls = parse_hermes(text, self._tools)
        message = assistant_message(text, reasoning, calls, first_id=self._calls)
        self._calls += len(calls)
        self._shown += 1
        return Turn(message)

    def catch_up(self, messages: Sequence[Message]) -> None:
        if messages[self._shown :]:
            show_messages(messages[self._shown :])
        self._shown = len(messages)


def _read() -> str:
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        out.print(plain("you".ljust(len("assistant  ")), "green"), end="")
        if not (line := sys.stdin.readline()):
            raise RollyardError("the input ended before the episode did")
        lines.append(line.rstrip("\r\n"))
        if not sys.stdin.isatty():
            say(lines[-1])
    return "\n".join(line.removesuffix("\\") for line in lines)
