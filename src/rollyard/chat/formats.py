"""The formats of tool calls, by their names in `sampling.tool_format`."""

import re
from collections.abc import Callable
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
)
from rollyard.records import FunctionCall

NAME = "\0"
"""Stands for the tool's name in the text that begins a call."""


@dataclass(frozen=True)
class CallFormat:
    """How one family of models writes its tool calls."""

    parse: Parser
    """Takes a whole reply, and returns its prose and its calls. `_in_tags` and `_in_channels` make it from a reader."""
    write: Callable[[str, dict[str, Any]], str]
    """Takes a tool's name and arguments, and returns the text of the call."""
    beginning: str
    """The text of a call up to its arguments, with `NAME` in it. It is prefilled when a request requires a call."""
    tags: CallTags = COMMON_CALL_TAGS
    """The tags around a call. A format whose calls are segments leaves this out, and gives `reasoning` a `Channels`."""
    special_tokens: tuple[str, ...] = ()
    """The special tokens of this family's tokenizer that occur in a call.

    They keep their ids in replies, and are plain text in other roles' messages. `<tool_call>`, `</tool_call>` and the
    tags of a `Channels` are handled already, and are not listed here.
    """
    reasoning: ReasoningSyntax = THINK_TAGS
    """The tags around the same models' reasoning, or the `Channels` that frame both their reasoning and their calls."""
    end_of_turn_tokens: tuple[str, ...] = ()
    """Two end tokens: one for a turn with calls, then one for a turn without. Empty if any end token will do."""
    end_marker: str = ""
    """The last characters of a call, such as "}". Required with `Channels`, or if `tags.closing` is empty.

    Only `span` uses it, on placeholder calls that have one simple argument. It is never applied to a model's own text.
    """
    inner_opening: str = ""
    """A tag that starts each call. Needed only if the template may omit `tags.opening`, as DeepSeek-R1's does."""
    is_bare_json: bool = False
    """Whether a call has no tags, so that a reply that starts with a brace may turn out to be one."""

    def span(self, text: str, first_value_at: int, last_value_at: int) -> tuple[int, int] | None:
        """Where the tool calls start and end in text that a chat template has rendered.

        `Template.render` renders placeholder calls, and then swaps in the text that the model sampled. The two
        indexes say where in `text` the first and the last placeholder have their argument's value.
        """
        if isinstance(self.reasoning, Channels):
            opening = self.reasoning.next_message
            skipped = len(opening)
        else:
            opening = self.tags.opening
            skipped = 0
        closing = self.end_marker or self.tags.closing
        start = text.rfind(opening, 0, first_value_at)
        if closing in text[start:first_value_at]:  # that is an earlier reply's
            start = text.rfind(self.inner_opening, start, first_value_at) if self.inner_opening else -1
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
    return CallFormat(partial(_parse_segments, channels, read), reasoning=channels, **fields)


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
    "hermes": CallFormat(parsers.parse_hermes, writers.hermes, f'{CALL}{{"name": "{NAME}", "arguments":'),
    "qwen3_xml": _in_tags(
        COMMON_CALL_TAGS, parsers.read_qwen3_xml, write=writers.qwen3_xml, beginning=f"{CALL}\n<function={NAME}>\n"
    ),
    "llama3_json": CallFormat(
        parsers.parse_llama3_json,
        writers.llama3_json,
        f'{{"name": "{NAME}", "parameters":',
        special_tokens=(PYTHON_TAG,),
        is_bare_json=True,
    ),
    "glm": _in_tags(
        CallTags(CALL, END_CALL, element("<arg_value>", "</arg_value>")),
        parsers.read_glm,
        write=writers.glm,
        beginning=f"{CALL}{NAME}",
        special_tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        end_of_turn_tokens=("<|observation|>", "<|user|>"),
    ),
    "gemma4": _in_tags(
        CallTags("<|tool_call>", "<tool_call|>", _GEMMA_STRING),
        parsers.read_gemma4,
        write=writers.gemma4,
        beginning=f"<|tool_call>call:{NAME}{{",
        special_tokens=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        reasoning=GEMMA_TAGS,
        end_of_turn_tokens=("<|tool_response>", "<turn|>"),
    ),
    "mistral": _in_tags(
        CallTags("[TOOL_CALLS]", "", rf"\[ARGS\]{literals()}"),
        parsers.read_mistral,
        write=writers.mistral,
        beginning=f"[TOOL_CALLS]{NAME}[ARGS]",
        special_tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        reasoning=MISTRAL_TAGS,
        end_marker="}",
    ),
    "deepseek_v3": _in_tags(
        _DEEPSEEK_TAGS,
        parsers.read_deepseek_v3,
        write=writers.deepseek_v3,
        beginning=f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",
        special_tokens=_DEEPSEEK_TOKENS,
        inner_opening="<｜tool▁call▁begin｜>",
    ),
    "deepseek_v3_1": _in_tags(
        _DEEPSEEK_TAGS,
        parsers.read_deepseek_v3_1,
        write=writers.deepseek_v3_1,
        beginning=f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",
        special_tokens=_DEEPSEEK_TOKENS,
    ),
    "deepseek_v4": _in_tags(
        CallTags("<｜DSML｜ calls>", "</｜DSML｜ calls>", element("<｜DSML｜ parameter ", "</｜DSML｜ parameter>")),
        parsers.read_deepseek_v4,
        write=writers.deepseek_v4,
        beginning=f'\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="{NAME}">\n',
        special_tokens=("｜DSML｜",),
    ),
    "lfm2": _in_tags(
        CallTags("<|tool_call_start|>", "<|tool_call_end|>", rf"(?<=<\|tool_call_start\|>)\[{_PYTHON_LITERALS}"),
        parsers.read_python_list,
        write=writers.lfm2,
        beginning=f"<|tool_call_start|>[{NAME}(",
        special_tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "olmo3": _in_tags(
        CallTags("<function_calls>", "</function_calls>", rf"(?<=<function_calls>){_PYTHON_LITERALS}"),
        parsers.read_python_lines,
        write=writers.olmo3,
        beginning=f"<function_calls>{NAME}(",
        special_tokens=("<function_calls>", "</function_calls>"),
    ),
    "harmony": _in_channels(
        HARMONY_CHANNELS,
        parsers.read_harmony,
        write=writers.harmony,
        beginning=f" to=functions.{NAME}<|channel|>commentary json<|message|>",
        end_of_turn_tokens=("<|call|>", "<|return|>"),
        end_marker="}",
    ),
    "muse": _in_channels(
        MUSE_CHANNELS,
        parsers.read_muse,
        write=writers.muse,
        beginning=f' to={NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
        end_marker="</atem:function_calls>",
    ),
    "inkling": _in_channels(
        INKLING_CHANNELS,
        parsers.read_inkling,
        write=writers.inkling,
        beginning=f'<|content_invoke_tool_json|>{{"name":"{NAME}","args":',
        end_marker=INKLING_CHANNELS.closing,
    ),
}

V1_FORMATS = ("hermes", "qwen3_xml", "llama3_json")
"""The formats that "written" and "auto_v1" choose from. Stored runs were trained with those, so it never grows."""
