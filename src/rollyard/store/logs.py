"""Reading a run's log in pages, by byte offset. Colours and half-drawn progress bars are left out.

Control characters are spelled out when a log is written. The logs of the first release hold them as they are.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rollyard.base.escapes import spell_out

CARRIAGE_RETURN = spell_out("\r")
"""What starts each redraw of a line, as a log holds it."""

_PAGE_BYTES = 1 << 20
_CONTROL_SEQUENCES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])|[\x00-\x08\x0b-\x1f\x7f]"
    r"|\\x1b\[[\d;]*[mKA]"  # spelled out: colours, and the two codes with which progress bars redraw
)


@dataclass(frozen=True)
class LogPage:
    """Consecutive lines of a run's log."""

    lines: list[str]
    offset: int
    """The byte offset at which the next page starts."""
    more: bool
    """Whether more of the log can be read right away."""
    ended: bool
    """Whether the run is over and this is the last page."""


def read_page(path: Path, offset: int, *, search: str | None, over: bool) -> LogPage:
    """Read one page from `offset`, keeping the lines that contain `search`.

    Until the run is `over`, an unterminated last line is held back: it may be a progress bar that is being redrawn.
    """
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(_PAGE_BYTES)
    more = len(data) == _PAGE_BYTES
    if more or not over:
        end_of_last_line = data.rfind(b"\n") + 1
        is_one_long_line = more and end_of_last_line == 0
        if not is_one_long_line:
            data = data[:end_of_last_line]
    raw_lines = data.removesuffix(b"\n").split(b"\n") if data else []
    lines = [line for line in map(_clean, raw_lines) if _matches(line, search)]
    return LogPage(lines, offset=offset + len(data), more=more, ended=over and not more)


def tail_offset(path: Path, count: int, search: str | None) -> int:
    """The byte offset at which the last `count` lines that contain `search` begin."""
    with path.open("rb") as file:
        offset = file.seek(0, os.SEEK_END)
        while offset and count:
            for line in reversed(_lines_before(file, offset)):
                offset -= len(line)
                if _matches(_clean(line.removesuffix(b"\n")), search):
                    count -= 1
                if count == 0:
                    break
    return offset


def _lines_before(file: BinaryIO, end: int) -> list[bytes]:
    """Up to a page of the lines before the offset `end`, with their line breaks."""
    start = file.seek(max(0, end - _PAGE_BYTES))
    lines: list[bytes] = re.findall(rb"[^\n]*\n|[^\n]+", file.read(end - start))
    if start > 0 and len(lines) > 1:  # the page may begin in the middle of a line
        return lines[1:]
    return lines


def _clean(line: bytes) -> str:
    """A line's last non-blank redraw, without control sequences. A carriage return starts each redraw."""
    for redraw in reversed(line.decode(errors="replace").replace(CARRIAGE_RETURN, "\r").split("\r")):
        text = _CONTROL_SEQUENCES.sub("", redraw)
        if text.strip():
            return text
    return ""


def _matches(line: str, search: str | None) -> bool:
    return not search or search.casefold() in line.casefold()
