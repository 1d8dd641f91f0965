"""Parsers that extract reasoning and tool calls from a reply's text.

A parser never raises. A malformed call is still returned as a call, with the model's text as its arguments, so that
the code that validates every other call also tells the model what was wrong with this one.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from rollyard.base.json_schemas import JsonSchema
from rollyard.chat.tool_calls import function_call
from rollyard.records import FunctionCall, ToolSchema

THINK = "<think>"
END_THINK = "</think>"
CALL = "<tool_call>"
END_CALL = "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

_JSON = json.JSONDecoder(strict=False)  # models put real line breaks inside strings
_SPACE = re.compile(r"\s*")
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}
_JSON_CALL_START = rf'(?<={CALL})\s*\{{|\{{\s*"(?:name|parameters|type":\s*"function)"'
_XML_CALL_START = rf"{CALL}\s*<function="
_XML_CALL = re.compile(
    rf"{_XML_CALL_START}(?:(?!{_XML_CALL_START}).)*?</parameter>\s*</function>\s*(?={END_CALL}|{END_THINK}|\Z)",
    re.DOTALL,
)
"""A well-formed call in the XML format that has arguments, up to its closing tag."""
_CALL_UP_TO_ARGUMENTS = re.compile(
    rf'{_XML_CALL_START}[^>]*>\s*<parameter=|\s*\{{\s*"name":\s*"[^"]*",\s*"(?:arguments|parameters)":\s*\{{'
)
_XML_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|\Z))")


Parser = Callable[[str, Sequence[ToolSchema]], tuple[str, list[FunctionCall]]]
"""Takes a reply without its reasoning, and the tools. Returns the text around the calls, and the calls."""


def split_reasoning(text: str, *, starts_in_reasoning: bool = False) -> tuple[str | None, str]:
    """Split a reply into its reasoning (None if it has none) and the rest.

    `starts_in_reasoning` says that the prompt ended with an open `<think>`. A tag in a call's argument is only text.
    """
    first_tag = _find_tag(text, 0, THINK, END_THINK)
    if starts_in_reasoning or text.startswith(END_THINK, first_tag):
        text = THINK + text
    blocks = []
    rest = []
    position = 0
    while position < len(text):
        start = _find_tag(text, position, THINK, CALL)
        if text.startswith(THINK, start):
            rest.append(text[position:start])
            block, _, _ = text[start + len(THINK) :].partition(END_THINK)
            blocks.append(block.strip())
            position = start + len(THINK) + len(block) + len(END_THINK)
        else:  # a call, which is kept whole even if it is malformed
            end = _find_tag(text, start, END_CALL)
            rest.append(text[position:end])
            position = end
    if not blocks:
        return None, text
    return "\n\n".join(blocks), "".join(rest).strip()


def parse_hermes(text: str, tools: Sequence[ToolSchema]) -> tuple[str, list[FunctionCall]]:
    """Parse `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Qwen2.5, Qwen3 and Hermes write."""
    prose, bodies = _split_calls(text)
    return prose, [_parse_json_call(body) for body in bodies]


def parse_qwen3_xml(text: str, tools: Sequence[ToolSchema]) -> tuple[str, list[FunctionCall]]:
    """Parse `<tool_call><function=NAME><parameter=KEY>value</parameter></function></tool_call>`."""
    prose, bodies = _split_calls(text)
    return prose, [_parse_xml_call(body, tools) for body in bodies]


def parse_llama3_json(text: str, tools: Sequence[ToolSchema]) -> tuple[str, list[FunctionCall]]:
    """Parse a reply that is only `{"name": ..., "parameters": {...}}`, or several, with semicolons between."""
    body = text.strip().removeprefix(PYTHON_TAG).strip()
    first, _ = _decode_json(body, 0)
    if isinstance(first, dict):  # a JSON object may also be an ordinary answer
        is_call = "name" in first and ("parameters" in first or "arguments" in first)
    else:
        is_call = bool(re.match(r'\{\s*("type":\s*"function",\s*)?"name"', body))
    if not is_call and PYTHON_TAG not in text:
        return text, []
    calls = []
    while body:
        _, json_end = _decode_json(body, 0)
        end = json_end or len(body)
        calls.append(_parse_json_call(body[:end]))
        body = body[end:].lstrip("; \t\n")
    return "", calls


PARSERS: dict[str, Parser] = {"hermes": parse_hermes, "qwen3_xml": parse_qwen3_xml, "llama3_json": parse_llama3_json}


def _find_tag(text: str, position: int, *tags: str) -> int:
    """Where the next of the tags starts, outside any call's arguments. The text's length if none does."""
    pattern = re.compile("|".join([*tags, _XML_CALL_START, _JSON_CALL_START]))
    while match := pattern.search(text, position):
        if match[0] in tags:
            return match.start()
        position = max(match.end(), _call_end(text, match.start()))
    return len(text)


def _call_end(text: str, start: int) -> int:
    """Where the JSON or the XML of the call at `start` ends, or `start` if it is malformed.

    The arguments of a call that was cut, or that is still being streamed, reach to the end of the text.
    """
    xml_call = _XML_CALL.match(text, start)
    end = xml_call.end() if xml_call else _decode_json(text, start)[1]
    is_unfinished = end == start and _CALL_UP_TO_ARGUMENTS.match(text, start) and text.find(END_CALL, start) < 0
    return len(text) if is_unfinished else end


def _split_calls(text: str) -> tuple[str, list[str]]:
    """The text outside `<tool_call>` tags, and the text inside each pair. The last pair may be left open."""
    prose = []
    bodies = []
    position = 0
    while (start := text.find(CALL, position)) >= 0:
        end = _find_tag(text, start, END_CALL)
        prose.append(text[position:start])
        bodies.append(text[start + len(CALL) : end])
        position = end + len(END_CALL)
    prose.append(text[position:])
    return "".join(prose), bodies


def _decode_json(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start` and where it ends. If there is no valid JSON there, None and `start`."""
    try:
        return _JSON.raw_decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
    except (ValueError, RecursionError):
        return None, start


def _parse_json_call(body: str) -> FunctionCall:
    body = body.strip()
    call, end = _decode_json(body, 0)
    if not isinstance(call, dict) or end < len(body):
        name_match = re.search(r'"name"\s*:\s*"([^"]*)"', body)
        return function_call(name_match[1] if name_match else "", body or "?")
    return function_call(call.get("name"), call.get("arguments", call.get("parameters", {})))


def _parse_xml_call(body: str, tools: Sequence[ToolSchema]) -> FunctionCall:
    function = re.fullmatch(r"<function=([^>\n]*)>(.*)</function>", body.strip(), flags=re.DOTALL)
    if not function:
        return function_call("", "{}")
    name = function[1].strip()
    *elements, tail = _XML_VALUE_END.split(function[2])
    if tail.strip():
        return function_call("", "{}")
    texts: list[tuple[str, str]] = []
    for element in elements:
        match = re.match(r"\s*<parameter=([^>\n]*)>\n?(.*)", element, flags=re.DOTALL)
        if not match or _has_doubtful_tags(match[2]):
            return function_call("", "{}")
        texts.append((match[1].strip(), match[2].removesuffix("\n")))
    schema = JsonSchema(_parameters_schema(name, tools))
    return function_call(name, {key: _parse_xml_value(key, text, schema) for key, text in texts})


def _has_doubtful_tags(value: str) -> bool:
    """Whether a value's text could as well be the rest of a malformed call: another parameter, or another call."""
    _, _, after_closing_tag = value.partition("</parameter>")
    return "<parameter=" in after_closing_tag or bool(re.search(_XML_CALL_START, value))


def _parameters_schema(name: str, tools: Sequence[ToolSchema]) -> Any:
    """The JSON schema of the named tool's parameters. Empty if there is no such tool."""
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters", {})
    return {}


def _parse_xml_value(key: str, text: str, schema: JsonSchema) -> Any:
    """A parameter's value. The format has no quotes, so only the schema can tell the string "7" from the number.

    Where the schema allows both, the value is the number, or whatever else the text spells in JSON.
    """
    literal = text.strip()
    literal = _PYTHON_TO_JSON.get(literal, literal)
    value, end = _decode_json(literal, 0)
    if not 0 < end == len(literal):
        return text
    if not isinstance(value, str) and schema.allows_property(key, value):
        return value
    return text if schema.allows_property(key, text) else value
