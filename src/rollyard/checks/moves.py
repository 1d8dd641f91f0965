"""The moves that a check can try in an environment, and a policy that plays a list of them."""

import json
import re
from dataclasses import dataclass

from rollyard.base.example_arguments import example_arguments, interleave
from rollyard.chat.messages import assistant_message
from rollyard.chat.tool_calls import function_call
from rollyard.records import InitialObservation, PolicyRequest, Turn

_MAX_CALLS = 32
"""The most calls that are tried, unless there are more tools than this."""
_MAX_WORDS = 12
_MAX_TEXT_CHARS = 2000
"""Words are taken from this many of a text's last characters."""
_QUOTED = re.compile(r"""(?<!\w)["'`]([\w -]{1,30})["'`](?![\w:])""")
_LISTED = re.compile(r"\b\w+(?=, | or )|(?<=, )\w+|(?<= or )\w+")


@dataclass(frozen=True)
class Move:
    """One reply: a plain one, or a call to one tool."""

    text: str
    """The reply or, in a call, the arguments as JSON."""
    tool: str | None = None

    def __str__(self) -> str:
        return f"calling {self.tool}({self.text:.100})" if self.tool else f'replying "{self.text}"'


@dataclass(frozen=True)
class MovesPolicy:
    """A policy that makes its moves in order, and then repeats the last one."""

    moves: tuple[Move, ...]
    truncated_turn: int | None = None
    """The index of the turn whose reply runs out of tokens."""

    @property
    def name(self) -> str:
        """How findings refer to the policy."""
        name = ", then ".join(str(move) for move in self.moves)
        if self.truncated_turn is not None:
            name += f", and running out of tokens on turn {self.truncated_turn + 1}"
        return name

    def move_at(self, turn: int) -> Move:
        return self.moves[min(turn, len(self.moves) - 1)]

    def session(self, seed: int) -> "_MovesSession":
        return _MovesSession(self)


@dataclass
class _MovesSession:
    """A `MovesPolicy`'s side of one episode."""

    policy: MovesPolicy
    turn: int = 0

    async def reply(self, request: PolicyRequest, *, max_context: int, tokens_left: int | None) -> Turn:
        turn = self.turn
        self.turn += 1
        move = self.policy.move_at(turn)
        is_truncated = turn == self.policy.truncated_turn
        if not move.tool:
            return Turn(assistant_message(move.text), is_truncated=is_truncated)
        calls = [] if is_truncated else [function_call(move.tool, move.text)]
        return Turn(assistant_message("", None, calls, first_id=turn), is_truncated=is_truncated)


def call_moves(initial: InitialObservation, *, with_words: bool) -> list[Move]:
    """Calls to each tool, with various arguments. `with_words` adds those of its schema and the prompt, as strings."""
    moves_by_tool = []
    for tool in initial.tools:
        function = tool["function"]
        schema = function.get("parameters", {})
        texts = [*_descriptions(function), *_instructions(initial)]
        all_arguments = example_arguments(schema, _words(texts) if with_words else ())
        moves_by_tool.append([Move(json.dumps(arguments), function["name"]) for arguments in all_arguments])
    return interleave(moves_by_tool)[: max(_MAX_CALLS, len(initial.tools))]


def reply_moves(initial: InitialObservation) -> list[Move]:
    """Plain replies that may be moves: words from the prompt, which usually names them."""
    return [Move(word) for word in dict.fromkeys(["1", *_words(_instructions(initial))])]


def _instructions(initial: InitialObservation) -> list[str]:
    """The texts of the last message and of the system prompt."""
    system = [message for message in initial.messages[:1] if message["role"] == "system"]
    return [message.get("content") or "" for message in [*initial.messages[-1:], *system]]


def _descriptions(value: object) -> list[str]:
    """Every `description` in a tool's definition."""
    if not isinstance(value, dict):
        return []
    own = [value["description"]] if isinstance(value.get("description"), str) else []
    return [*(text for child in value.values() for text in _descriptions(child)), *own]


def _words(texts: list[str]) -> list[str]:
    """The few words of the texts that most likely name a move: quoted ones, then listed ones, then the last ones."""
    endings = [text[-_MAX_TEXT_CHARS:] for text in texts]
    quoted = [phrase for text in endings for phrase in _QUOTED.findall(text)]
    listed = [word for text in endings for word in _LISTED.findall(text)]
    others = [word for text in endings for word in reversed(re.findall(r"\w+", text))]
    return list(dict.fromkeys([*quoted, *listed, *others]))[:_MAX_WORDS]
