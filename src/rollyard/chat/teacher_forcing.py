"""Teacher forcing: the ids that a model would have sampled, had it written a conversation's replies itself."""

import re
import unicodedata
from collections.abc import Hashable, Sequence

from rollyard.chat.conversation import Conversation
from rollyard.chat.encoding import MARK
from rollyard.chat.messages import fingerprint
from rollyard.chat.reasoning import END_THINK, THINK, split_reasoning
from rollyard.chat.template import Template
from rollyard.errors import InputError, suggest
from rollyard.records import Message, PolicyRequest, ToolSchema

_PROMPT_TAIL_CHARS = 32
"""A reply is encoded together with this much of the prompt's end, which can affect the reply's first token."""


class TeacherForcing:
    """Feeds a demonstration through a `Conversation`, so that its contexts are built exactly as an episode's are."""

    def __init__(self, template: Template, preamble: Sequence[Message], tools: list[ToolSchema]) -> None:
        self._template = template
        self._tools = tools
        self._conversation = Conversation(template)
        self._history = list(preamble)
        self._episode_call_ids: dict[str, str] = {}
        """Maps the demonstration's id of each call in the last reply to the id that an episode would give it."""

    def append(self, message: Message) -> None:
        """Add a message that is only context, and is not trained on."""
        if message["role"] == "tool":
            given_id = message.get("tool_call_id", "")
            call_id = self._episode_call_ids.get(given_id, given_id)
            message = {"role": "tool", "tool_call_id": call_id, "content": message["content"]}
        self._history.append(message)

    def reply(self, message: Message) -> tuple[list[int], list[int]]:
        """Add an assistant message. Returns its prompt's ids, and its own up to and including the end token."""
        self._check_tool_names(message)
        context = self._conversation.context(PolicyRequest(list(self._history), self._tools))
        ids = self._encode(message)
        parsed = self._conversation.read(ids)
        self._check_tool_names(parsed)  # the message's text may have held a call
        _check_nothing_is_lost(message, parsed, self._template.encoder.decode(ids))
        call_pairs = zip(message.get("tool_calls", ()), parsed.get("tool_calls", ()), strict=False)
        self._episode_call_ids = {given_call["id"]: parsed_call["id"] for given_call, parsed_call in call_pairs}
        self._history.append(parsed)
        return context, ids

    def _encode(self, message: Message) -> list[int]:
        """The ids of a reply to the history so far, up to and including the end token."""
        encoder = self._template.encoder
        prompt_tail, text = self._render(message)
        prompt_ids = encoder.encode(prompt_tail)
        joined = encoder.encode(prompt_tail + text)
        if joined[: len(prompt_ids)] == prompt_ids:
            ids = joined[len(prompt_ids) :]
        else:  # one token would span the boundary, but a model is given the prompt's ids as they are
            ids = encoder.encode(text, after=self._template.end_of_turn)
        for count, token in enumerate(ids, 1):
            if token in self._template.stop:
                return ids[:count]
        if self._template.end_of_turn_tokens:  # GLM's turn ends with the token that begins the next one
            after_calls, after_answer = self._template.end_of_turn_tokens
            return ids + encoder.encode(after_calls if "tool_calls" in message else after_answer)
        raise InputError("the model's chat template ends a reply with no token at which the model would stop")

    def _render(self, message: Message) -> tuple[str, str]:
        """The end of the prompt, and the text that the template puts after it for this message."""
        # A template may write earlier messages differently once a reply follows, so only what comes after them counts.
        marked = [len(self._history) - 1]
        prompt = _after_mark(self._template.render(self._history, self._tools, marked))
        finished = _after_mark(self._template.render([*self._history, message], self._tools, marked, prompt=False))
        prompt_tail = prompt[-_PROMPT_TAIL_CHARS:]
        if finished.startswith(prompt):
            return prompt_tail, finished.removeprefix(prompt)

        # The prompt ends with a reasoning block, open or empty, which the template leaves out of a finished turn.
        syntax = self._template.syntax
        header, opening, block = prompt.rpartition(syntax.reasoning.opening)
        if not (opening and finished.startswith(header)):
            raise InputError("the model's chat template begins a finished reply differently from how it prompts one")
        _, text = syntax.reasoning.split(finished.removeprefix(header), syntax.calls.tags)
        if syntax.reasoning.closing not in block:
            text = self._template.encoder.escape_reply(_reasoning_of(message)) + syntax.reasoning.after_reasoning + text
        return prompt_tail, text

    def _check_tool_names(self, message: Message) -> None:
        known = [tool["function"]["name"] for tool in self._tools]
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            if name not in known:
                remedy = suggest(name, known) if known else 'give the row its "tools", or name an environment'
                raise InputError(f'calls "{name:.80}", which is not among its tools: {remedy}')


def _after_mark(text: str) -> str:
    return text.rpartition(MARK)[2]


def _reasoning_of(message: Message) -> str:
    """A message's reasoning, from its own field or else from a `<think>` block in its content."""
    inline, _ = split_reasoning(message["content"])
    return (message.get("reasoning_content") or inline or "").strip()


def _check_nothing_is_lost(given: Message, parsed: Message, rendered: str) -> None:
    """Raise if rendering lost part of a reply.

    Templates silently drop what they have no place for, such as text beside a tool call.
    """
    if not _is_preserved(_reasoning_of(given), rendered):
        raise InputError("the model's chat template leaves out the reasoning: remove it, or see sampling.template")
    calls_differ = "tool_calls" in given and _calls_fingerprint(given) != _calls_fingerprint(parsed)
    if calls_differ or not _is_preserved(given["content"], rendered):
        raise InputError(
            f"the model's chat template loses part of an assistant message, which it writes as {rendered!r:.200}. "
            'If it has tool calls, try sampling.tool_format = "written"'
        )


def _calls_fingerprint(message: Message) -> Hashable:
    return fingerprint(message | {"content": ""})


def _is_preserved(text: str, rendered: str) -> bool:
    """Whether every line of `text` is in `rendered`.

    Templates move reasoning and trim white space, and some tokenizers normalise Unicode. None of that counts as a loss.
    """
    rendered = unicodedata.normalize("NFKC", rendered)
    lines = re.split(rf"{THINK}|{END_THINK}|\n", unicodedata.normalize("NFKC", text))
    return all(line.strip() in rendered for line in lines)
