"""Parsers that read tool calls from a reply's text.

A parser never raises. A malformed call is still returned as a call, with no name or with the model's text as its
arguments, so that the code that validates every other call also tells the model what was wrong with this one.

Lists of calls are read by transformers' `parse_response`. Arguments in XML, and Gemma's, are read here: transformers
skips a malformed element without a word, does not follow a schema's references, and takes only Gemma's plainest keys.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollyard.base.json_schemas import JsonSchema
from rollyard.chat.call_tags import COMMON_CALL_TAGS, XML_CALL_START
from rollyard.chat.python_calls import restored_call, to_strict_syntax
from rollyard.chat.reasoning import Segment, recipient
from rollyard.chat.tool_calls import function_call
from rollyard.records import FunctionCall, ToolSchema

PYTHON_TAG = "<|python_tag|>"
GEMMA_QUOTE = '<|"|>'

Tools = Sequence[ToolSchema]
Parser = Callable[[str, Tools], tuple[str, list[FunctionCall]]]
"""Takes a reply without its reasoning, and the tools. Returns the text around the calls, and the calls."""
BlockReader = Callable[[str, Tools], list[FunctionCall]]
"""Takes the text inside one pair of a format's tags, and the tools. Returns at least one call."""
SegmentReader = Callable[[Segment, Tools], list[FunctionCall]]
"""The same for a message in a channel."""

_JSON = json.JSONDecoder(strict=False)  # models put real line breaks inside strings
_SPACE = re.compile(r"\s*")
_CALL_SEPARATORS = re.compile(r"[; \t\n]*")
_PYTHON_TO_JSON = {"True": "true", "False": "false", "None": "null"}
_XML_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=|\Z))")
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"?'
_GEMMA_TOKEN = re.compile(
    rf'<\|"\|>(?P<string>.*?)<\|"\|>|{_JSON_STRING}|(?<=[{{,])(?P<key>[^{{}}\[\],:"<]++)(?=:)|\b(?:True|False|None)\b',
    re.DOTALL,
)


def _element_pattern(opening: str, rest_of_opening: str, closing: str) -> re.Pattern[str]:
    """A regex for one argument in XML. Its value cannot hold another argument, which would be a missing closing tag."""
    return re.compile(
        rf"\s*{opening}{rest_of_opening}(?P<value>(?:(?!{opening}).)*?){closing}\s*(?={opening}|\Z)", re.DOTALL
    )


_GLM_ARGUMENT = _element_pattern("<arg_key>", r"(?P<key>[^<]*)</arg_key>\s*<arg_value>", "</arg_value>")
_DSML_ARGUMENT = _element_pattern(
    "<｜DSML｜ parameter ", r'name="(?P<key>[^"]*)" string="(?P<is_string>true|false)">', "</｜DSML｜ parameter>"
)
_ATEM_ARGUMENT = _element_pattern("<atem:parameter ", r'name="(?P<key>[^"]*)">', "</atem:parameter>")


def parse_hermes(text: str, tools: Tools) -> tuple[str, list[FunctionCall]]:
    """Parse `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as Qwen2.5, Qwen3 and Hermes write."""
    prose, bodies = COMMON_CALL_TAGS.split(text)
    return prose, [_read_json_call(body) for body in bodies]


def parse_llama3_json(text: str, tools: Tools) -> tuple[str, list[FunctionCall]]:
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
    position = 0
    while position < len(body):
        _, json_end = _decode_json(body, position)
        end = json_end if json_end > position else len(body)
        calls.append(_read_json_call(body[position:end]))
        position = _CALL_SEPARATORS.match(body, end).end()  # type: ignore[union-attr]
    return "", calls


def read_qwen3_xml(body: str, tools: Tools) -> list[FunctionCall]:
    """Read `<function=NAME><parameter=KEY>value</parameter></function>`."""
    function = re.fullmatch(r"<function=([^>\n]*)>(.*)</function>", body.strip(), flags=re.DOTALL)
    if not function:
        return [_malformed()]
    *elements, tail = _XML_VALUE_END.split(function[2])
    if tail.strip():
        return [_malformed()]
    texts = {}
    for element in elements:
        match = re.match(r"\s*<parameter=([^>\n]*)>\n?(.*)", element, flags=re.DOTALL)
        if not match or _has_doubtful_tags(match[2]):
            return [_malformed()]
        texts[match[1].strip()] = match[2].removesuffix("\n")
    return [_typed_call(function[1].strip(), texts, tools)]


def read_glm(body: str, tools: Tools) -> list[FunctionCall]:
    """Read `NAME<arg_key>KEY</arg_key><arg_value>value</arg_value>`."""
    name = body.partition("<")[0]
    elements = _elements(_GLM_ARGUMENT, body.removeprefix(name))
    if elements is None or len(name.split()) != 1:
        return [_malformed()]
    return [_typed_call(name.strip(), {match["key"].strip(): match["value"] for match in elements}, tools)]


def read_gemma4(body: str, tools: Tools) -> list[FunctionCall]:
    """Read `call:NAME{KEY:<|"|>value<|"|>}`, which is JSON with bare keys and other quotes."""
    call = re.fullmatch(r"call:([^\s{]+)\s*(\{.*)", body.strip(), re.DOTALL)
    return [function_call(call[1], _GEMMA_TOKEN.sub(_gemma_token_as_json, call[2])) if call else _malformed()]


def read_mistral(body: str, tools: Tools) -> list[FunctionCall]:
    """Read `NAME[ARGS]{...}`. Some models put an id before the arguments."""
    head, _, arguments = body.partition("[ARGS]")
    return [_call_with_json(head.partition("[CALL_ID]")[0], arguments)]


def read_deepseek_v3(body: str, tools: Tools) -> list[FunctionCall]:
    """Read calls that have a name, and then JSON in a Markdown fence."""
    opening = r"<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[^<\n]*)\n```json"
    calls = _named_regions(body, opening, r"```\s*<｜tool▁call▁end｜>")
    return [_call_with_json(name, arguments) for name, arguments in calls]


def read_deepseek_v3_1(body: str, tools: Tools) -> list[FunctionCall]:
    """Read calls that have a name, a separator and JSON."""
    calls = _named_regions(body, "<｜tool▁call▁begin｜>(?P<name>[^<]*)<｜tool▁sep｜>", "<｜tool▁call▁end｜>")
    return [_call_with_json(name, arguments) for name, arguments in calls]


def read_deepseek_v4(body: str, tools: Tools) -> list[FunctionCall]:
    """Read `invoke` elements. Each `parameter` in them says whether it is a string or JSON."""
    calls = _named_regions(body, '<｜DSML｜ invoke name="(?P<name>[^"]*)">', "</｜DSML｜ invoke>")
    return [_read_dsml_call(name, text) for name, text in calls]


def read_python_list(body: str, tools: Tools) -> list[FunctionCall]:
    """Read `[NAME(KEY="value"), ...]`."""
    calls = _parse_response(to_strict_syntax(body), {"content": "python-call-list"})
    return [restored_call(call["name"], call["arguments"]) for call in calls] or [_malformed()]


def read_python_lines(body: str, tools: Tools) -> list[FunctionCall]:
    """Read `NAME(KEY="value")`, one call to a line."""
    return read_python_list(f"[{body}]", tools)


def read_harmony(segment: Segment, tools: Tools) -> list[FunctionCall]:
    """Read JSON that is sent `to=functions.NAME`."""
    return [_call_with_json(recipient(segment.header).removeprefix("functions."), segment.text)]


def read_muse(segment: Segment, tools: Tools) -> list[FunctionCall]:
    """Read `atem:invoke` elements."""
    block = re.fullmatch("<atem:function_calls>(.*)</atem:function_calls>", segment.text.strip(), re.DOTALL)
    calls = _named_regions(block[1] if block else "", '<atem:invoke name="(?P<name>[^"]*)">', "</atem:invoke>")
    return [_read_atem_call(name, text, tools) for name, text in calls]


def read_inkling(segment: Segment, tools: Tools) -> list[FunctionCall]:
    """Read `{"name": ..., "args": {...}}`."""
    return [_read_json_call(segment.text, arguments_key="args")]


def _malformed() -> FunctionCall:
    return function_call("", "{}")


def _call_with_json(name: str, arguments: str) -> FunctionCall:
    """A call whose arguments the model wrote as JSON, valid or not."""
    return function_call(name.strip(), arguments.strip()) if arguments.strip() else _malformed()


def _parse_response(text: str, calls_field: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What transformers reads with this field of a response template. Nothing if it fails, or leaves any text over."""
    # Only a model's own replies come here, so its tokenizer has imported transformers already.
    from transformers.utils.chat_parsing import parse_response  # noqa: TID251

    template = {"start_anchor": "\0", "fields": {"calls": calls_field}}
    if "open_pattern" in calls_field:
        template["fields"] = {"calls": calls_field, "leftover": {"repeats": True, "join": ""}}
    try:
        response = parse_response(text, template, prefix="")
    except (KeyError, ValueError):
        return []
    return [] if "leftover" in response else list(response.get("calls", ()))


def _named_regions(text: str, opening: str, closing: str) -> list[tuple[str, str]]:
    """The `name` in each opening pattern, and the text up to the closing one. If malformed, one pair with no name."""
    field = {
        "open_pattern": opening,
        "close_pattern": f"(?P<closing>{closing})",
        "repeats": True,
        "transform": {"name": "{name}", "text": "{content}", "closing": "{closing}"},  # fails if a region is left open
    }
    return [(region["name"], region["text"]) for region in _parse_response(text, field)] or [("", "")]


def _gemma_token_as_json(match: re.Match[str]) -> str:
    if match["string"] is not None:
        return json.dumps(match["string"], ensure_ascii=False)
    if match["key"] is not None:
        return json.dumps(match["key"].strip(), ensure_ascii=False)
    return _PYTHON_TO_JSON.get(match[0], match[0])


def _decode_json(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start` and where it ends. If there is no valid JSON there, None and `start`."""
    try:
        return _JSON.raw_decode(text, _SPACE.match(text, start).end())  # type: ignore[union-attr]
    except (ValueError, RecursionError):
        return None, start


def _read_json_call(body: str, arguments_key: str = "arguments") -> FunctionCall:
    body = body.strip()
    call, end = _decode_json(body, 0)
    if not isinstance(call, dict) or end < len(body):
        name_match = re.search(r'"name"\s*:\s*"([^"]*)"', body)
        return function_call(name_match[1] if name_match else "", body or "?")
    return function_call(call.get("name"), call.get(arguments_key, call.get("parameters", {})))


def _elements(pattern: re.Pattern[str], text: str) -> list[re.Match[str]] | None:
    """The matches that make up the whole of the text, or None if it holds anything else."""
    text = text.strip()
    matches = []
    position = 0
    while position < len(text):
        match = pattern.match(text, position)
        if not match:
            return None
        matches.append(match)
        position = match.end()
    return matches


def _read_dsml_call(name: str, text: str) -> FunctionCall:
    elements = _elements(_DSML_ARGUMENT, text)
    if elements is None:
        return _malformed()
    arguments = {}
    for match in elements:
        value = match["value"]
        if match["is_string"] == "false":
            literal = value.strip()
            value, end = _decode_json(literal, 0)
            if not 0 < end == len(literal):
                return _malformed()
        arguments[match["key"]] = value
    return function_call(name, arguments)


def _read_atem_call(name: str, text: str, tools: Tools) -> FunctionCall:
    elements = _elements(_ATEM_ARGUMENT, text)
    if elements is None:
        return _malformed()
    return _typed_call(name, {match["key"]: match["value"] for match in elements}, tools)


def _has_doubtful_tags(value: str) -> bool:
    """Whether a value's text could as well be the rest of a malformed call: another parameter, or another call."""
    _, _, after_closing_tag = value.partition("</parameter>")
    return "<parameter=" in after_closing_tag or bool(re.search(XML_CALL_START, value))


def _typed_call(name: str, texts: Mapping[str, str], tools: Tools) -> FunctionCall:
    """A call whose arguments were written without quotes, with the types that the tool's schema gives them."""
    schema = JsonSchema(_parameters_schema(name, tools))
    return function_call(name, {key: _typed_value(key, text, schema) for key, text in texts.items()})


def _parameters_schema(name: str, tools: Tools) -> Any:
    """The JSON schema of the named tool's parameters. Empty if there is no such tool."""
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters", {})
    return {}


def _typed_value(key: str, text: str, schema: JsonSchema) -> Any:
    """A parameter's value. With no quotes, only the schema can tell the string "7" from the number.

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
