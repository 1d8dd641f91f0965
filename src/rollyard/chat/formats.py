"""The formats of tool calls, by their names in `sampling.tool_format`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollyard.chat import parsers, writers
from rollyard.chat.call_tags import CALL, COMMON_CALL_TAGS, END_CALL, UNFINISHED_END, CallTags, element, literals
from rollyard.chat.parsers import GEMMA_QUOTE, PYTHON_TAG, BlockReader, Parser, SegmentReader, Tools
from rollyard.chat.reasoning import (
    GEMMA_TAGS,
    HARMONY_CHANNELS,
    INKLING_CHANNELS,
    MISTRAL_TAGS,
    MUSE_CHANNELS,
    THINK_TAGS,
    Channels,
    ReasoningSyntax,
    ReasoningTags,
)
from rollyard.records import FunctionCall

NAME_PLACEHOLDER = "\0"
"""Stands for the tool's name in the text that begins a call."""


@dataclass(frozen=True)
class CallFormat:
    """How one family of models writes its tool calls.

    Most families put a call between `tags`. A few, such as gpt-oss, write a reply as a series of messages, and a call
    as one of those. They have `channels`.
    """

    parse: Parser
    """Takes a reply without its reasoning, and the tools. Returns the text around the calls, and the calls."""
    write: Callable[[str, dict[str, Any]], str]
    """Takes a tool's name and arguments, and returns the text of the call."""
    call_prefill: str
    """The text of a call up to its arguments, with `NAME_PLACEHOLDER` in it. It is prefilled to force a call."""
    tags: CallTags = COMMON_CALL_TAGS
    """The tags around a call."""
    reasoning_tags: ReasoningTags = THINK_TAGS
    """The tags around the same models' reasoning."""
    channels: Channels | None = None
    """The headers that mark each message of a reply as reasoning, text or a call. They replace both kinds of tag."""
    special_tokens: tuple[str, ...] = ()
    """The special tokens that occur in a call, apart from `<tool_call>`, `</tool_call>` and those of `channels`.

    In a reply they are encoded as special tokens. In any other role's message they are escaped.
    """
    end_of_turn_tokens: tuple[str, ...] = ()
    """Two end tokens: one for a turn with calls, then one for a turn without. Empty if any end token will do."""
    call_suffix: str = ""
    """The text at which `find_rendered_calls` ends a call, such as "}". Needed with `channels`, or no closing tag."""
    opening_of_each_call: str = ""
    """The tag that starts each call, if a template may leave out `tags.opening`, as DeepSeek-R1's does."""
    is_bare_json: bool = False
    """Whether a call has no tags, so that a reply that starts with a brace may turn out to be one."""

    @property
    def reasoning_syntax(self) -> ReasoningSyntax:
        return self.channels or self.reasoning_tags

    def find_rendered_calls(self, text: str, first_value_at: int, last_value_at: int) -> tuple[int, int] | None:
        """Where one reply's calls start and end, in a conversation that a chat template has rendered.

        The calls are placeholders, each with one argument. The two indexes are those of the first and the last one's
        value in `text`. `Template.render` replaces this span with the text that the model sampled.
        """
        if self.channels:
            opening = self.channels.message_start
            skipped = len(opening)
        else:
            opening = self.tags.opening
            skipped = 0
        closing = self.call_suffix or self.tags.closing
        start = text.rfind(opening, 0, first_value_at)
        if closing in text[start:first_value_at]:  # that opening is an earlier reply's
            start = text.rfind(self.opening_of_each_call, start, first_value_at) if self.opening_of_each_call else -1
        end = text.find(closing, last_value_at)
        return (start + skipped, end + len(closing)) if start >= 0 and end >= 0 else None


def _parse_blocks(tags: CallTags, read: BlockReader, text: str, tools: Tools) -> tuple[str, list[FunctionCall]]:
    prose, bodies = tags.split(text)
    return prose, [call for body in bodies for call in read(body, tools)]


def _parse_segments(channels: Channels, read: SegmentReader, text: str, tools: Tools) -> tuple[str, list[FunctionCall]]:
    segments = channels.segments(text)
    prose = "\n\n".join(segment.text for segment in segments if segment.kind == "text")
    return prose, [call for segment in segments if segment.kind == "call" for call in read(segment, tools)]


def _in_tags(tags: CallTags, read: BlockReader, **fields: Any) -> CallFormat:
    """A format whose calls are between tags."""
    return CallFormat(partial(_parse_blocks, tags, read), tags=tags, **fields)


def _in_channels(channels: Channels, read: SegmentReader, **fields: Any) -> CallFormat:
    """A format in which each call is a `Segment` of the reply."""
    return CallFormat(partial(_parse_segments, channels, read), channels=channels, **fields)


_QUOTE = re.escape(GEMMA_QUOTE)
_GEMMA_STRING = (
    rf"(?<=[:,\[{{\s]){_QUOTE}(?:(?!{_QUOTE}).)*+(?:{_QUOTE}(?=\s*[,:}}\]])|(?:{_QUOTE}\s*)?{UNFINISHED_END})"
)
_PYTHON_LITERALS = literals("\"'")
_DEEPSEEK_TAGS = CallTags("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", f"<｜tool▁sep｜>{literals()}")
_DEEPSEEK_TOKENS = (
    *("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    *("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
)

FORMATS: dict[str, CallFormat] = {
    "hermes": CallFormat(
        parsers.parse_hermes,
        writers.hermes,
        f'{CALL}{{"name": "{NAME_PLACEHOLDER}", "arguments":',
    ),
    "qwen3_xml": _in_tags(
        COMMON_CALL_TAGS,
        parsers.read_qwen3_xml,
        write=writers.qwen3_xml,
        call_prefill=f"{CALL}\n<function={NAME_PLACEHOLDER}>\n",
    ),
    "llama3_json": CallFormat(
        parsers.parse_llama3_json,
        writers.llama3_json,
        f'{{"name": "{NAME_PLACEHOLDER}", "parameters":',
        special_tokens=(PYTHON_TAG,),
        is_bare_json=True,
    ),
    "glm": _in_tags(
        CallTags(CALL, END_CALL, element("<arg_value>", "</arg_value>")),
        parsers.read_glm,
        write=writers.glm,
        call_prefill=f"{CALL}{NAME_PLACEHOLDER}",
        special_tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        end_of_turn_tokens=("<|observation|>", "<|user|>"),
    ),
    "gemma4": _in_tags(
        CallTags("<|tool_call>", "<tool_call|>", _GEMMA_STRING),
        parsers.read_gemma4,
        write=writers.gemma4,
        call_prefill=f"<|tool_call>call:{NAME_PLACEHOLDER}{{",
        special_tokens=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        reasoning_tags=GEMMA_TAGS,
        end_of_turn_tokens=("<|tool_response>", "<turn|>"),
    ),
    "mistral": _in_tags(
        CallTags("[TOOL_CALLS]", "", rf"\[ARGS\]{literals()}"),
        parsers.read_mistral,
        write=writers.mistral,
        call_prefill=f"[TOOL_CALLS]{NAME_PLACEHOLDER}[ARGS]",
        special_tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        reasoning_tags=MISTRAL_TAGS,
        call_suffix="}",
    ),
    "deepseek_v3": _in_tags(
        _DEEPSEEK_TAGS,
        parsers.read_deepseek_v3,
        write=writers.deepseek_v3,
        call_prefill=f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME_PLACEHOLDER}\n```json\n",
        special_tokens=_DEEPSEEK_TOKENS,
        opening_of_each_call="<｜tool▁call▁begin｜>",
    ),
    "deepseek_v3_1": _in_tags(
        _DEEPSEEK_TAGS,
        parsers.read_deepseek_v3_1,
        write=writers.deepseek_v3_1,
        call_prefill=f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{NAME_PLACEHOLDER}<｜tool▁sep｜>",
        special_tokens=_DEEPSEEK_TOKENS,
    ),
    "deepseek_v4": _in_tags(
        CallTags("<｜DSML｜ calls>", "</｜DSML｜ calls>", element("<｜DSML｜ parameter ", "</｜DSML｜ parameter>")),
        parsers.read_deepseek_v4,
        write=writers.deepseek_v4,
        call_prefill=f'\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="{NAME_PLACEHOLDER}">\n',
        special_tokens=("｜DSML｜",),
    ),
    "lfm2": _in_tags(
        CallTags("<|tool_call_start|>", "<|tool_call_end|>", rf"(?<=<\|tool_call_start\|>)\[{_PYTHON_LITERALS}"),
        parsers.read_python_list,
        write=writers.lfm2,
        call_prefill=f"<|tool_call_start|>[{NAME_PLACEHOLDER}(",
        special_tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "olmo3": _in_tags(
        CallTags("<function_calls>", "</function_calls>", rf"(?<=<function_calls>){_PYTHON_LITERALS}"),
        parsers.read_python_lines,
        write=writers.olmo3,
        call_prefill=f"<function_calls>{NAME_PLACEHOLDER}(",
        special_tokens=("<function_calls>", "</function_calls>"),
    ),
    "harmony": _in_channels(
        HARMONY_CHANNELS,
        parsers.read_harmony,
        write=writers.harmony,
        call_prefill=f" to=functions.{NAME_PLACEHOLDER}<|channel|>commentary json<|message|>",
        end_of_turn_tokens=("<|call|>", "<|return|>"),
        call_suffix="}",
    ),
    "muse": _in_channels(
        MUSE_CHANNELS,
        parsers.read_muse,
        write=writers.muse,
        call_prefill=(
            f' to={NAME_PLACEHOLDER}<|message|><atem:function_calls>\n<atem:invoke name="{NAME_PLACEHOLDER}">\n'
        ),
        call_suffix="</atem:function_calls>",
    ),
    "inkling": _in_channels(
        INKLING_CHANNELS,
        parsers.read_inkling,
        write=writers.inkling,
        call_prefill=f'<|content_invoke_tool_json|>{{"name":"{NAME_PLACEHOLDER}","args":',
        call_suffix=INKLING_CHANNELS.message_end,
    ),
}

V1_FORMATS = ("hermes", "qwen3_xml", "llama3_json")
"""The formats of Rollyard 0.1, which keep the handling that stored runs were trained with.

A sampled reply in one of them goes to the chat template as plain content, with no placeholder calls. They are detected
by parsing a whole reply, since one of them has no tags.
"""
DETECTED_BY: dict[str, Collection[str]] = {"auto": FORMATS, "auto_v1": V1_FORMATS, "written": V1_FORMATS}
"""The formats that each of these `tool_format` settings may detect. Stored runs rely on the last two never growing.

With "written" the tools are prompted, but calls still have the detected format, or else that of Hermes.
"""
