"""Rewriting calls in Python's syntax for transformers' parser, whose grammar is narrower than what models may write.

It takes no name outside ASCII, no integer above 2**53, no trailing comma, no line break in a string, and only JSON's
escapes.
"""

import re
from typing import Any

from rollyard.chat.tool_calls import function_call
from rollyard.records import FunctionCall

_INTEGER_PREFIX = "\ufdd3"
"""Begins a string that stands for a long integer. Unicode sets this code point aside for a program's own use."""
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)"""
    r"|(?P<word>[\w.$-]++)(?P<after_name>\s*+[(=])?"
    r"|(?P<line_end>\)[^\S\n]*+\n(?=\s*+\w))"
    r"|,(?=\s*+[)}\]])",
    re.DOTALL,
)
_IN_STRING = re.compile(r"\\x(?P<byte>[0-9a-fA-F]{2})|\\[\\'\"/bfnrtu]|(?P<bare>[\\\n\r])")


def to_strict_syntax(text: str) -> str:
    """A list of calls in the narrow grammar. Calls may be on lines of their own, with no commas between."""
    return _TOKEN.sub(_strict_token, text)


def restored_call(name: str, arguments: dict[str, Any]) -> FunctionCall:
    """The call that the model wrote, given the parts that were parsed from `to_strict_syntax`."""
    call = function_call(_decode_name(name), {_decode_name(key): value for key, value in arguments.items()})
    call["arguments"] = re.sub(f'"{_INTEGER_PREFIX}(-?[0-9]+)"', r"\1", call["arguments"])
    return call


def _strict_token(match: re.Match[str]) -> str:
    if match["string"]:
        return _IN_STRING.sub(_strict_escape, match[0])
    if match["after_name"]:
        return f"_{match['word'].encode().hex()}{match['after_name']}"
    if match["word"]:
        return f'"{_INTEGER_PREFIX}{match[0]}"' if re.fullmatch("-?[1-9][0-9]{15,}", match[0]) else match[0]
    return ")," if match["line_end"] else ""


def _strict_escape(match: re.Match[str]) -> str:
    """An escape as JSON writes it. As in Python, a backslash that begins no escape stands for itself."""
    if match["byte"]:
        return rf"\u00{match['byte']}"
    return rf"\u{ord(match[0]):04x}" if match["bare"] else match[0]


def _decode_name(name: str) -> str:
    return bytes.fromhex(name.removeprefix("_")).decode()
