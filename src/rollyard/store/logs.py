"""Reading a run's log, by byte offset, as a terminal would have left it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

PAGE = 1 << 20
_ESCAPES = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])|[\x00-\x08\x0b-\x1f\x7f]"
)


@dataclass(frozen=True)
class LogPage:
    lines: list[str]
    offset: int
    """Where to go on from."""
    more: bool
    """Whether there is more to read already."""
    ended: bool
    """Whether there never will be."""


def read_page(path: Path, offset: int, *, search: str | None, over: bool) -> LogPage:
    """Whole lines only, until the run is over: the last may be a progress bar that is still being drawn."""
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(PAGE)
    more = len(data) == PAGE
    if more or not over:
        data = data[: data.rfind(b"\n") + 1 or (PAGE if more else 0)]
    raw = data.removesuffix(b"\n").split(b"\n") if data else []
    lines = [line for line in map(_clean, raw) if _matches(line, search)]
    return LogPage(lines, offset + len(data), more, over and not more)


def tail_offset(path: Path, count: int, search: str | None) -> int:
    """Where the last lines that match begin."""
    with path.open("rb") as file:
        offset = file.seek(0, 2)
        while offset and count:
            for line in reversed(_lines_before(file, offset)):
                offset -= len(line)
                if not (count := count - _matches(_clean(line.removesuffix(b"\n")), search)):
                    break
    return offset


def _lines_before(file: BinaryIO, end: int) -> list[bytes]:
    start = file.seek(max(0, end - PAGE))
    lines: list[bytes] = re.findall(rb"[^\n]*\n|[^\n]+", file.read(end - start))
    return lines[1:] if start and len(lines) > 1 else lines


def _clean(line: bytes) -> str:
    drawn = (_ESCAPES.sub("", part) for part in reversed(line.decode(errors="replace").split("\r")))
    return next(filter(str.strip, drawn), "")


def _matches(line: str, search: str | None) -> bool:
    return not search or search.casefold() in line.casefold()
