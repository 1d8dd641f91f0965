"""A model's syntax for replies: its way of reasoning together with the format of its calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollyard.chat.formats import CallFormat
from rollyard.chat.parsers import Tools
from rollyard.chat.reasoning import END_THINK, THINK, THINK_TAGS, Channels, ReasoningSyntax
from rollyard.records import FunctionCall


class Reply(NamedTuple):
    """The parts of a reply's text."""

    reasoning: str | None
    body: str
    """The text without the reasoning. Any calls are in it as the model wrote them."""
    prose: str
    """The body without the calls."""
    calls: list[FunctionCall]


@dataclass(frozen=True)
class ReplySyntax:
    """Reads and writes the text of replies."""

    reasoning: ReasoningSyntax
    calls: CallFormat

    @property
    def special_tokens(self) -> tuple[str, ...]:
        """The tags that a model writes inside a reply."""
        return *self.reasoning.special_tokens, *self.calls.special_tokens

    @property
    def delimiters(self) -> tuple[str, ...]:
        """The texts that change how what follows them is read, so that no part of one may be streamed."""
        headers = (self.reasoning.message_start, " to=", "to=") if isinstance(self.reasoning, Channels) else ()
        return *self.special_tokens, *THINK_TAGS.special_tokens, self.calls.tags.opening, *headers

    @property
    def body_special_tokens(self) -> tuple[str, ...]:
        """The tags that a body with calls is written with."""
        if channels := self.calls.channels:
            return *channels.special_tokens, channels.message_end
        return self.calls.special_tokens

    @property
    def calls_are_messages(self) -> bool:
        return self.calls.channels is not None

    @property
    def uses_think_tags(self) -> bool:
        return self.reasoning.opening == THINK

    def read(self, text: str, tools: Tools, *, starts_in_reasoning: bool = False, is_unfinished: bool = False) -> Reply:
        """Parse a reply. With no tools it has no calls. `is_unfinished` says that the model has not ended it."""
        tags = self.calls.tags
        reasoning, body = self.reasoning.split(
            text, tags, starts_in_reasoning=starts_in_reasoning, is_unfinished=is_unfinished
        )
        if self.calls_are_messages:
            prose, calls = self.calls.parse(body, tools)
            if tools and calls:
                return Reply(reasoning, body, prose, calls)
            tools = []
        if isinstance(self.reasoning, Channels):
            body = self.reasoning.without_headers(body)
        if reasoning is None and not self.uses_think_tags:  # a prompt may ask any model for them
            reasoning, body = THINK_TAGS.split(body, tags, is_unfinished=is_unfinished)
        prose, calls = self.calls.parse(body, tools) if tools else (body, [])
        return Reply(reasoning, body, prose, calls)

    def write_body(self, prose: str, calls: Sequence[dict[str, Any]]) -> str:
        """The body of a reply with these calls, each of which has a name and a dict of arguments."""
        texts = [self.calls.write(call["name"], call["arguments"]) for call in calls]
        if channels := self.calls.channels:
            return channels.join([channels.before_call_header + prose, *texts] if prose else texts)
        return "\n".join([prose, *texts] if prose else texts)

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether the model's first token after this prompt is part of its reasoning."""
        return prompt.rstrip().endswith(self.reasoning.opening)

    def translate_think_tags(self, prefill: str) -> str:
        """A prefill, with the model's own syntax in place of a leading `<think>` block, open or closed."""
        if self.uses_think_tags or not prefill.lstrip().startswith(THINK):
            return prefill
        reasoning, closing, answer = prefill.lstrip().removeprefix(THINK).partition(END_THINK)
        if not closing:
            return self.reasoning.before_reasoning + reasoning.lstrip()
        header = self.reasoning.answer_header if isinstance(self.reasoning, Channels) else ""
        closed = self.reasoning.before_reasoning + reasoning.strip() + self.reasoning.after_reasoning
        return closed + header + answer.lstrip()

    def begins_with_answer(self, prefill: str) -> bool:
        """Whether a prefill begins the answer, and not reasoning or a message's header."""
        if isinstance(self.reasoning, Channels):
            return not any(segment.header for segment in self.reasoning.segments(prefill)[:1])
        reasoning, _ = self.reasoning.split(prefill, self.calls.tags, is_unfinished=True)
        return reasoning is None

    def before_call(self, prefill: str, *, starts_in_reasoning: bool) -> str:
        """The text that must follow a prefill before a call can: the end of its reasoning or its message."""
        syntax = self.reasoning
        is_in_reasoning = starts_in_reasoning or prefill.rfind(syntax.opening) > prefill.rfind(syntax.closing)
        if not isinstance(syntax, Channels):
            return syntax.after_reasoning if is_in_reasoning else ""
        if self.calls_are_messages:
            return syntax.after_reasoning if prefill else ""
        # A prompted call is part of the answer.
        if is_in_reasoning:
            return syntax.after_reasoning + syntax.answer_header
        return "" if prefill else syntax.answer_header
