"""Spelling out the characters that would control a terminal, for text that is printed or written to a log."""

import re

# Control characters but tab and newline; the embeddings, overrides and isolates that reorder text; lone surrogates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def spell_out(text: str) -> str:
    """The text with each control character replaced by its code, such as `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(_code, text)


def _code(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"
