"""One episode's tokens: each context is joined from the ids that were sampled, never from their text."""

from collections.abc import Sequence
from typing import NamedTuple

from rollyard.chat.calls import END_THINK, PARSERS, THINK, split_reasoning
from rollyard.chat.encoding import MARK
from rollyard.chat.replies import assistant_message
from rollyard.chat.template import Template
from rollyard.records import Message, ToolSchema


class _Prefix(NamedTuple):
    """Rendered text, the ids that stand for it, and the tag that it ends with."""

    text: str
    ids: list[int]
    tag: str = ""


class Conversation:
    """Turns a growing list of messages into contexts, and sampled ids into messages.

    Each turn renders the whole conversation. As far as that text agrees with the turns already taken, their ids are
    reused, and only the rest is encoded. So where the template rewrites history, as Qwen3's does when it removes old
    reasoning, the context simply parts from the earlier one: a branch of the token tree.
    """

    def __init__(self, template: Template, tools: Sequence[ToolSchema]) -> None:
        self._template = template
        self._tools = tools
        self._known = [_Prefix("", [])]
        self._prompt = _Prefix("", [])
        self._length = 0
        self._sampled: Sequence[int] = ()
        self._written: dict[int, Message] = {}
        self._calls = 0

    def context(self, messages: Sequence[Message]) -> list[int]:
        """The ids that prompt the next reply. `messages` extends the last call's by that reply and its answers."""
        history = [self._written.get(index, message) for index, message in enumerate(messages)]
        text = self._template.render(history, self._tools, marked=self._written)
        self._keep_last_reply(text)
        known = next(prefix for prefix in reversed(self._known) if text.startswith(prefix.text))
        ids = known.ids + self._template.encoder.encode(text[len(known.text) :], after=known.tag)
        self._prompt, self._length, self._sampled = _Prefix(text, ids), len(messages), ()
        return ids

    def read(self, sampled: Sequence[int]) -> Message:
        """The message that these ids, sampled after the last context, stand for."""
        stopped = sampled[-1] in self._template.stop
        text = self._template.encoder.decode(sampled[:-1] if stopped else sampled)
        reasoning, said = split_reasoning(text, opened=self._prompt.text.rstrip().endswith(THINK))
        prose, calls = PARSERS[self._template.syntax](said, self._tools) if self._tools else (said, [])
        # The template gets the calls as they were written: it could not render malformed ones from their parts.
        self._written[self._length] = assistant_message(said, reasoning)
        self._sampled = sampled
        self._calls += len(calls)
        return assistant_message(prose, reasoning, calls, first_id=self._calls - len(calls))

    def _keep_last_reply(self, text: str) -> None:
        """Let the last reply's ids stand for its text, unless the template has changed it or what came before."""
        start = len(self._prompt.text)
        end = text.find(MARK, start)
        if not self._sampled or end < 0 or not text.startswith(self._prompt.text):
            return
        if END_THINK in self._template.encoder.decode(self._sampled) and END_THINK not in text[start:end]:
            return
        # The end token that was sampled takes the place of the template's, whichever of the model's it is.
        tag, end = self._template.encoder.tag_at(text, end + len(MARK))
        self._known.append(_Prefix(text[:end], [*self._prompt.ids, *self._sampled], tag))
