"""Finding tags in a reply. A tag inside a call's argument is only text, so each format says where its arguments lie.

No pattern here reads a stretch of text more than a few times, so a search is linear in the length of the reply.
"""

import re
from dataclasses import dataclass
from functools import cache

CALL = "<tool_call>"
END_CALL = "</tool_call>"
XML_CALL_START = rf"{CALL}\s*<function="

UNFINISHED_END = r"\Z"
"""In a regex: the end of a reply that has no end token. For a finished reply, it is replaced by `(?!)`, which fails."""


@dataclass(frozen=True)
class CallTags:
    """The tags around a format's calls."""

    opening: str
    closing: str
    """Empty if a call reaches to the next opening tag."""
    arguments_pattern: str
    """A regex for the text to skip when looking for a tag, so that a tag inside a call's argument does not count.

    It may include the delimiter before the arguments. `literals` and `element` build such patterns.
    """

    def find(self, text: str, position: int, *tags: str, is_unfinished: bool = False) -> int:
        """Where the next of the tags starts, outside any call's arguments. The text's length if none does.

        If the reply `is_unfinished` (truncated, or being streamed), an argument that is left open reaches to its end.
        """
        for match in _tags_or_arguments(tags, self.arguments_pattern, is_unfinished).finditer(text, position):
            if match["tag"]:
                return match.start()
        return len(text)

    def end_of_call(self, text: str, start: int, *, is_unfinished: bool = False) -> int:
        """Where the call at `start` ends, before any closing tag."""
        if self.closing:
            return self.find(text, start, self.closing, is_unfinished=is_unfinished)
        return self.find(text, start + len(self.opening), self.opening, is_unfinished=is_unfinished)

    def split(self, text: str) -> tuple[str, list[str]]:
        """The text outside the calls, and the text inside each one's tags. The last may be left open."""
        prose = []
        bodies = []
        position = 0
        while (start := text.find(self.opening, position)) >= 0:
            end = self.end_of_call(text, start)
            prose.append(text[position:start])
            bodies.append(text[start + len(self.opening) : end])
            position = end + len(self.closing)
        prose.append(text[position:])
        return "".join(prose), bodies


def literals(quotes: str = '"') -> str:
    """A regex for JSON or Python literals, up to the first tag outside a string.

    A string counts only if a delimiter follows it. Otherwise a missing quote would hide the tags that come later.
    """
    between_strings = rf"[^{quotes}\\<\[]|\[(?![/A-Z]{{2}})"  # Mistral's tags are in square brackets
    strings = [
        rf"{quote}(?:[^{quote}\\]|\\.)*+(?:{quote}(?=\s*[,:)}}\]])|(?:{quote}\s*|\\)?{UNFINISHED_END})"
        for quote in quotes
    ]
    return f"(?:{'|'.join([between_strings, *strings])})*+"


def element(opening: str, closing: str) -> str:
    """A regex for the text from one tag to another, in which the first does not occur again."""
    start = re.escape(opening)
    end = re.escape(closing)
    return f"{start}(?:(?!{start}|{end}).)*+(?:{end}|{UNFINISHED_END})"


_JSON_CALL = rf'(?:(?<={CALL})\s*\{{|\{{(?=\s*"(?:name|parameters|type":\s*"function)")){literals()}'
_XML_CALL = rf"{XML_CALL_START}(?:(?!{XML_CALL_START}).)*?</parameter>\s*</function>\s*(?={END_CALL}|</think>|(?!.))"
_UNFINISHED_XML_CALL = (
    rf"{XML_CALL_START}[^>]*>\s*<parameter=(?:(?!{XML_CALL_START}|</function>\s*{END_CALL}).)*+{UNFINISHED_END}"
)

COMMON_CALL_TAGS = CallTags(CALL, END_CALL, f"{_XML_CALL}|{_UNFINISHED_XML_CALL}|{_JSON_CALL}")
"""For calls in JSON, with or without `<tool_call>` tags, and for those in Qwen's XML."""


@cache
def _tags_or_arguments(tags: tuple[str, ...], arguments: str, is_unfinished: bool) -> re.Pattern[str]:
    if not is_unfinished:
        arguments = arguments.replace(UNFINISHED_END, "(?!)")
    return re.compile(f"(?P<tag>{'|'.join(map(re.escape, tags))})|{arguments}", re.DOTALL)
