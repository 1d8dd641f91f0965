"""The ways in which models set their reasoning apart: between two tags, or in a message of its own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from rollyard.chat.call_tags import COMMON_CALL_TAGS, UNFINISHED_END, CallTags

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class ReasoningTags:
    """Reasoning between an opening and a closing tag."""

    opening: str
    """The tag alone, such as `<think>`."""
    closing: str
    before_reasoning: str
    """The opening tag, with the white space that the model writes after it."""
    after_reasoning: str
    """The closing tag, with the white space that the model writes around it."""

    @property
    def special_tokens(self) -> tuple[str, ...]:
        """The tags that a model writes around its reasoning."""
        return self.opening, self.closing

    def split(
        self, text: str, calls: CallTags, *, starts_in_reasoning: bool = False, is_unfinished: bool = False
    ) -> tuple[str | None, str]:
        """Split a reply into its reasoning (None if it has none) and the rest.

        A closing tag with no opening one ends reasoning too. A tag in a call's argument is only text.
        """
        first_tag = calls.find(text, 0, self.opening, self.closing, is_unfinished=is_unfinished)
        if starts_in_reasoning or text.startswith(self.closing, first_tag):
            text = self.opening + text
        blocks = []
        rest = []
        position = 0
        while position < len(text):
            start = calls.find(text, position, self.opening, calls.opening, is_unfinished=is_unfinished)
            if text.startswith(self.opening, start):
                end = text.find(self.closing, start)
                if end < 0:
                    end = len(text)
                rest.append(text[position:start])
                blocks.append(text[start + len(self.opening) : end].strip())
                position = end + len(self.closing)
            else:  # a call, which is kept whole even if it is malformed
                end = calls.end_of_call(text, start, is_unfinished=is_unfinished)
                rest.append(text[position:end])
                position = end
        if not blocks:
            return None, text
        return "\n\n".join(blocks), "".join(rest).strip()


Kind: TypeAlias = Literal["reasoning", "text", "call"]


class Segment(NamedTuple):
    """One of the messages of a reply that is written in channels."""

    kind: Kind
    header: str
    text: str


@dataclass(frozen=True)
class Channels:
    """The syntax of a reply that is a series of messages, as in gpt-oss. A header says what kind each message is.

    For example: `<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.`
    """

    message_start: str
    """The text that begins a message, before its header. For a reply's first message, it is in the prompt."""
    message_end: str
    """The tag that ends a message, if another follows."""
    reasoning_header: str
    answer_header: str
    before_call_header: str
    """The header of text that comes before a call."""
    header_pattern: str
    """A regex for any header."""
    kind_of: Callable[[str], Kind]
    """Says from a header whether its message is reasoning, text or a call."""
    header_tags: tuple[str, ...]
    """The special tokens that occur in headers."""
    ends_last_message: bool = False
    """Whether the reply's last message also has a `message_end`, before the end-of-turn token."""

    @property
    def separator(self) -> str:
        """The text between two messages."""
        return self.message_end + self.message_start

    # These five are the attributes of `ReasoningTags`, so that either class can be a model's `ReasoningSyntax`.

    @property
    def opening(self) -> str:
        return self.reasoning_header

    @property
    def closing(self) -> str:
        return self.message_end

    @property
    def before_reasoning(self) -> str:
        return self.reasoning_header

    @property
    def after_reasoning(self) -> str:
        return self.separator

    @property
    def special_tokens(self) -> tuple[str, ...]:
        """The tags that stay unescaped in a reply.

        The separator is listed whole, with the assistant's role, so that a reply cannot begin another role's message.
        """
        return self.separator, *self.header_tags

    def segments(self, text: str, *, is_unfinished: bool = False) -> list[Segment]:
        """A reply's messages. One with no header is text."""
        header_pattern = self.header_pattern if is_unfinished else self.header_pattern.replace(UNFINISHED_END, "(?!)")
        end = re.escape(self.message_end)
        start = re.escape(self.message_start)
        segments = []
        for message in filter(None, re.split(rf"{end}(?:\s*{start})?|{start}", text)):
            if header := re.match(header_pattern, message, re.DOTALL):
                segments.append(Segment(self.kind_of(header[0]), header[0], message[header.end() :]))
            else:
                segments.append(Segment("text", "", message))
        return segments

    def split(
        self, text: str, calls: CallTags, *, starts_in_reasoning: bool = False, is_unfinished: bool = False
    ) -> tuple[str | None, str]:
        """Split a reply into its reasoning (None if it has none) and its other messages, with their headers."""
        if starts_in_reasoning:
            text = self.reasoning_header + text
        segments = self.segments(text, is_unfinished=is_unfinished)
        blocks = [segment.text.strip() for segment in segments if segment.kind == "reasoning"]
        others = [segment for segment in segments if segment.kind != "reasoning"]
        rest = self.join(
            [segment.header + segment.text for segment in others if segment.text or segment.kind == "call"]
        )
        return "\n\n".join(blocks) if blocks else None, rest

    def join(self, messages: Sequence[str]) -> str:
        """The text of a reply with these messages, each of which begins with its header."""
        last_end = self.message_end if messages and self.ends_last_message else ""
        return self.separator.join(messages) + last_end

    def without_headers(self, text: str) -> str:
        """The text of a reply's messages. A call keeps its header, which is what names it."""
        segments = self.segments(text)
        return "\n\n".join(header + text if kind == "call" else text for kind, header, text in segments)


ReasoningSyntax: TypeAlias = ReasoningTags | Channels


def recipient(header: str) -> str:
    """The name after `to=` in a header, if any."""
    match = re.search(r"to=([^\s<]*)", header)
    return match[1] if match else ""


def _harmony_kind(header: str) -> Kind:
    if "to=" in header and recipient(header) not in ("user", "assistant"):
        return "call"
    return "reasoning" if re.search(r"<\|channel\|>\s*analysis", header) else "text"


def _muse_kind(header: str) -> Kind:
    if recipient(header) == "self":
        return "reasoning"
    return "text" if recipient(header) in ("user", "commentary") else "call"


def _inkling_kind(header: str) -> Kind:
    if header.endswith("<|content_thinking|>"):
        return "reasoning"
    return "call" if header.endswith("<|content_invoke_tool_json|>") else "text"


THINK_TAGS = ReasoningTags(THINK, END_THINK, before_reasoning=f"{THINK}\n", after_reasoning=f"\n{END_THINK}\n\n")
MISTRAL_TAGS = ReasoningTags("[THINK]", "[/THINK]", before_reasoning="[THINK]", after_reasoning="[/THINK]")
GEMMA_TAGS = ReasoningTags(
    "<|channel>thought", "<channel|>", before_reasoning="<|channel>thought\n", after_reasoning="\n<channel|>"
)
HARMONY_CHANNELS = Channels(
    reasoning_header="<|channel|>analysis<|message|>",
    message_end="<|end|>",
    message_start="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
    before_call_header="<|channel|>commentary<|message|>",
    header_pattern=r"\s*(?:to=|<\|channel\|>|(?=<\|message\|>)).*?(?:<\|message\|>|(?!.))",
    kind_of=_harmony_kind,
    header_tags=("<|channel|>", "<|constrain|>", "<|message|>"),
)
MUSE_CHANNELS = Channels(
    reasoning_header=" to=self<|message|>",
    message_end="<|eom|>",
    message_start="<|start|>assistant",
    answer_header=" to=user<|message|>",
    before_call_header=" to=commentary<|message|>",
    header_pattern=r"\s*to=.*?(?:<\|message\|>|(?!.))",
    kind_of=_muse_kind,
    header_tags=("<|message|>",),
)
INKLING_CHANNELS = Channels(
    reasoning_header="<|content_thinking|>",
    message_end="<|end_message|>",
    message_start="<|message_model|>",
    answer_header="<|content_text|>",
    before_call_header="<|content_text|>",
    header_pattern=rf"[\w.-]*+(?:<\|content_(?:thinking|text|invoke_tool_json)\|>|{UNFINISHED_END})",
    kind_of=_inkling_kind,
    header_tags=("<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"),
    ends_last_message=True,
)


def split_reasoning(text: str, *, is_unfinished: bool = False) -> tuple[str | None, str]:
    """Split text into the reasoning in its `<think>` tags (None if it has none) and the rest."""
    return THINK_TAGS.split(text, COMMON_CALL_TAGS, is_unfinished=is_unfinished)
