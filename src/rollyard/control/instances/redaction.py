"""Redacting secrets from an instance's output. An error often quotes the key that caused it, and runs store errors.

By the time that a secret leaves an instance it may have been escaped, split into lines or cut short. So each is looked
for in all its spellings, line by line as well as whole, and on both sides of a mark that stands for omitted text.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

log = logging.getLogger(__name__)

_MIN_SECRET_LENGTH = 8
"""Anything shorter would turn up in ordinary text."""
_MIN_LENGTH_AT_NOTICE = 3
"""The same, for a piece beside the notice in a tool's shortened output. Such notices are rare, unlike ellipses."""
_MAX_REWRITES = 3
_MAX_HELD_CHARACTERS = 1 << 18
_LINE_BREAK = re.compile(r"[\r\n]|\\n")  # a key inside a JSON file has its line breaks escaped
_OMISSION = re.compile(r"(?P<notice> \[\.\.\. \d+ characters cut \.\.\.\] )|\.{3,}|…")
_OMISSIONS_IN_JSON = (b"...", rb"\u2026")

_REWRITES: tuple[Callable[[str], str], ...] = (
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: repr(text)[1:-1],
    lambda text: repr(f"{text}'\"")[1:-4],  # repr escapes single quotes if the text around has both kinds
    lambda text: repr(text.encode(errors="replace"))[2:-1],
    lambda text: re.sub(r"\r?\n", "\n", text),
    lambda text: re.sub(r"\r?\n", "\r\n", text),
    lambda text: " ".join(text.split()),  # as in an error's one-line form
)
"""What programs do to text on its way out."""


class _Span(NamedTuple):
    """The place of a secret, or of a piece of one, in a text."""

    start: int
    end: int
    name: str


class Redactor:
    """Replaces the value of each secret with `[ITS_NAME]`, and warns once per secret."""

    def __init__(self, label: str, secrets: Mapping[str, str]) -> None:
        self._label = label
        self._warned: set[str] = set()
        self._names_by_spelling = {spelling: name for name, value in secrets.items() for spelling in _spellings(value)}
        # These two rule out most frames and most ellipses at little cost.
        self._spellings_in_json = [json.dumps(spelling)[1:-1].encode() for spelling in self._names_by_spelling]
        self._short_pieces = {
            spelling[start : start + _MIN_LENGTH_AT_NOTICE]
            for spelling in self._names_by_spelling
            for start in range(len(spelling))
        }

    def redact_text(self, text: str) -> str:
        spans = [*self._find_whole(text), *self._find_cut(text)]
        parts = []
        position = 0
        for start, end, name in sorted(spans, key=lambda span: (span.start, -span.end)):
            if end > position:  # otherwise it is inside the last one
                parts += [text[position:start], f"[{name}]"]
                position = end
                self._warn_once(name)
        return "".join(parts) + text[position:]

    def redact_lines(self, lines: Iterable[str]) -> Iterator[str]:
        """Redact a stream's lines, or parts of long lines. Each is held back while a secret may go on in the next."""
        held = ""
        for line in lines:
            held += line
            may_go_on = any(0 < _overlap(held, spelling) < len(spelling) for spelling in self._names_by_spelling)
            if not may_go_on or len(held) > _MAX_HELD_CHARACTERS:
                yield from _split_lines(self.redact_text(held))
                held = ""
        if held:
            yield from _split_lines(self.redact_text(held))

    def redact_frame(self, frame: bytes) -> bytes:
        """Redact a JSON frame. Only its strings are changed, so that a secret of digits cannot change a reward."""
        if self._spellings_in_json and any(sign in frame for sign in (*_OMISSIONS_IN_JSON, *self._spellings_in_json)):
            with suppress(ValueError, RecursionError):  # the receiver will reject such a frame anyway
                return json.dumps(self._redact_json(json.loads(frame))).encode()
        return frame

    def _redact_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redact_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._redact_json(item) for item in value]
        return self.redact_text(value) if isinstance(value, str) else value

    def _find_whole(self, text: str) -> Iterator[_Span]:
        for spelling, name in self._names_by_spelling.items():
            start = text.find(spelling)
            while start >= 0:
                yield _Span(start, start + len(spelling), name)
                start = text.find(spelling, start + len(spelling))

    def _find_cut(self, text: str) -> Iterator[_Span]:
        """Find the start of a secret just before an omission, and the end of one just after it."""
        for omission in _OMISSION.finditer(text):
            start, end = omission.span()
            min_length = _MIN_LENGTH_AT_NOTICE if omission["notice"] else _MIN_SECRET_LENGTH
            neighbours = (text[max(0, start - _MIN_LENGTH_AT_NOTICE) : start], text[end : end + _MIN_LENGTH_AT_NOTICE])
            if self._short_pieces.isdisjoint(neighbours):
                continue
            for spelling, name in self._names_by_spelling.items():
                before = _overlap(text[max(0, start - len(spelling)) : start], spelling)
                if before >= min_length:
                    yield _Span(start - before, start, name)
                after = _overlap(spelling, text[end : end + len(spelling)])
                if after >= min_length:
                    yield _Span(end, end + after, name)

    def _warn_once(self, name: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("%s has shown its secret %s, which was replaced by its name", self._label, name)


def _spellings(secret: str) -> set[str]:
    """The secret and each of its lines, as they are and as programs rewrite them."""
    pieces = {piece.strip() for piece in (secret, *_LINE_BREAK.split(secret))}
    spellings = {piece for piece in pieces if len(piece) >= _MIN_SECRET_LENGTH}
    if spellings:
        spellings.add(quote(secret.strip(), safe="", errors="replace"))  # as in a URL
    for _ in range(_MAX_REWRITES):
        spellings |= {rewrite(spelling) for spelling in spellings for rewrite in _REWRITES}
    return {spelling for spelling in spellings if len(spelling) >= _MIN_SECRET_LENGTH}


def _overlap(first: str, second: str) -> int:
    """The length of the longest end of `first` that is also the start of `second`."""
    start = first.find(second[:1], max(0, len(first) - len(second)))
    while start >= 0:
        if second.startswith(first[start:]):
            return len(first) - start
        start = first.find(second[:1], start + 1)
    return 0


def _split_lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n")
