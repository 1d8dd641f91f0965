"""A run's stored episodes: one JSON Lines file per step and per evaluation, with one line per episode.

An episode's id is its file's name and its line's index, such as `step-000012:3`.
"""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from rollyard.errors import InputError
from rollyard.records import Group, Report
from rollyard.store.episode_format import FORMAT_1_KEYS, FORMAT_2_DEFAULTS, stored
from rollyard.store.files import FORMAT, Damaged, decode, encode, entries, flush, is_partial, write_text
from rollyard.store.integrity import MISSING

_EPISODE_ID = re.compile(r"(step-\d{6,9}|eval-\d{6,9}-\d{1,9}):(\d{1,9})")
_FILE_NAME = re.compile(r"(step-[0-9]{6,9}|eval-[0-9]{6,9}-[0-9]{1,9})\.jsonl")
_MAX_COUNTED_BYTES = 64 << 10
"""A larger file is checked by its last byte alone, since a cut is unlikely to fall on a line break."""


class EpisodeLine(NamedTuple):
    """A stored episode of which only the start has been parsed, which is ten times as fast."""

    head: dict[str, Any]
    """Its `env`, `outcome` and `reward`, among others."""
    decode: Callable[[], Iterator[dict[str, Any]]]
    """Yields the whole episode, unless its line is damaged."""


class Episodes:
    """The folder that holds one run's episodes. Reading skips what is damaged, and `damage` then names it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_errors: dict[str, str] = {}
        """What reading has found wrong, by file."""
        self._line_counts: dict[str, int] = {}
        """The number of lines in each file that was read to its end."""

    def add(self, step: int, groups: Sequence[Group], *, evaluation: int | None = None) -> None:
        """Write the episodes of a step. For an evaluation, `evaluation` is the index of the held-out environment."""
        name = file_name(step, evaluation)
        rows = ({"group": number} | stored(episode) for number, group in enumerate(groups) for episode in group)
        self._folder.mkdir(exist_ok=True)
        write_text(self._path(name), "".join(map(encode, rows)))

    def extend(self, name: str, offset: int, rows: Sequence[Mapping[str, Any]]) -> int:
        """Write episodes at a byte offset of a file, in place of all that follows it. Returns the file's new size.

        So a write can be repeated, and one that was cut off does no harm.
        """
        self._folder.mkdir(exist_ok=True)
        with self._path(name).open("ab") as file:
            if offset > file.tell():
                raise Damaged(f"{self._path(name)} is cut short")
            file.truncate(offset)
            size = offset + file.write("".join(map(encode, rows)).encode())
        if size:
            flush(self._path(name))
        else:
            self._path(name).unlink()  # an empty file would count as cut short
        return size

    def stamp(self, name: str) -> tuple[Path, int, int] | None:
        """A value that changes whenever a file does, or None if the file is missing."""
        with suppress(OSError):
            status = self._path(name).stat()
            return self._path(name), status.st_size, status.st_mtime_ns
        return None

    def of_file(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield the episodes of one file."""
        for index, line in self._lines(name):
            yield from self._decoded(name, index, line)

    def read(
        self, *, step: int | None = None, after: str | None = None, skip: Container[str] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield the episodes in the order in which they ran, each with its `id` and `step`. See `scan`."""
        for name, index, line in self._select(step, after, skip):
            yield from self._decoded(name, index, line)

    def scan(
        self, *, step: int | None = None, after: str | None = None, skip: Container[str] = ()
    ) -> Iterator[EpisodeLine]:
        """Like `read`, for a caller that needs only a few of the episodes in full.

        Args:
            step: Read only this step, and its evaluations.
            after: Start after the episode with this id.
            skip: Files to leave out, as named by `file_name`.
        """
        for name, index, line in self._select(step, after, skip):
            decode_line = partial(self._decoded, name, index, line)
            if head := _head_of(line) or next(decode_line(), None):
                yield EpisodeLine(head, decode_line)

    def _select(self, step: int | None, after: str | None, skip: Container[str]) -> Iterator[tuple[str, int, bytes]]:
        """Yield lines, each with its file's name and its index."""
        after_name, _, after_line = (after or "step-0:-1").partition(":")
        try:
            start_key = _sort_key(after_name)
            start_line = int(after_line) + 1
        except (ValueError, IndexError):
            raise InputError(f'"{after}" is not an episode\'s id') from None
        for name in self.names():
            key = _sort_key(name)
            if key < start_key or step not in (None, step_of(name)) or name in skip:
                continue
            first_line = start_line if key == start_key else 0
            for index, line in islice(self._lines(name), first_line, None):
                yield name, index, line

    def group(self, name: str, number: int) -> list[dict[str, Any]]:
        """The episodes of one group in the file `name`. Other groups' lines are skipped without being parsed."""
        line_start = re.compile(rb'\{"format": \d+, "group": %d,' % number)
        lines = ((index, line) for index, line in self._lines(name) if line_start.match(line))
        return [episode for index, line in lines for episode in self._decoded(name, index, line)]

    def group_of(self, id: str) -> list[dict[str, Any]]:
        """All the episodes of the group that an episode is in. The list is empty if the id is unknown."""
        match = _EPISODE_ID.fullmatch(id)
        if not match:
            return []
        name = match[1]
        index = int(match[2])
        for _, line in islice(self._lines(name), index, index + 1):
            for episode in self._decoded(name, index, line):
                return self.group(name, episode["group"])
        return []

    def names(self) -> list[str]:
        """The names of the episode files, in the order in which they were written."""
        matches = map(_FILE_NAME.fullmatch, glob.iglob("*", root_dir=self._folder))  # noqa: PTH207 (paths are slow)
        return sorted((match[1] for match in matches if match), key=_sort_key)

    def strays(self) -> list[Path]:
        """What else is in the folder, such as a user's copy of a file."""
        return [path for path in entries(self._folder) if not (_FILE_NAME.fullmatch(path.name) or is_partial(path))]

    def damage(self, expected: Mapping[str, int | None]) -> dict[Path, str]:
        """What is wrong with any of these files, given how many episodes each should hold, if that is known."""
        problems = {name: self._read_errors.get(name) or self._truncation(name, expected[name]) for name in expected}
        return {self._path(name): problem for name, problem in problems.items() if problem}

    def files_after(self, step: int) -> list[Path]:
        return [self._path(name) for name in self.names() if step_of(name) > step]

    def forget_after(self, step: int) -> None:
        """Delete the episodes of later steps, and any half-written files."""
        for file in (*self.files_after(step), *filter(is_partial, entries(self._folder))):
            file.unlink()

    def _lines(self, name: str) -> Iterator[tuple[int, bytes]]:
        """Yield a file's lines, each with its index."""
        count = 0
        try:
            with suppress(FileNotFoundError), self._path(name).open("rb") as file:
                for count, line in enumerate(file, 1):
                    yield count - 1, line
                self._line_counts[name] = count
        except OSError as error:
            self._read_errors[name] = f"cannot be read ({error.strerror})"

    def _decoded(self, name: str, index: int, line: bytes) -> Iterator[dict[str, Any]]:
        """Yield the episode on a line, unless the line is damaged."""
        try:
            row = decode(line, self._path(name))
        except Damaged:
            row = {}
        if row.keys() >= FORMAT_1_KEYS and all(call.keys() >= {"name", "error"} for call in row["calls"]):
            yield {"id": f"{name}:{index}", "step": step_of(name)} | row | _format_2_defaults(row)
        else:
            self._read_errors.setdefault(name, f"is damaged in line {index + 1}")

    def _truncation(self, name: str, expected: int | None) -> str | None:
        """Say if a file is missing or cut short, without reading much of it."""
        try:
            with self._path(name).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                is_small = size <= _MAX_COUNTED_BYTES
                file.seek(0 if is_small else size - 1)
                ending = file.read()
        except FileNotFoundError:
            return MISSING
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        if not ending.endswith(b"\n"):
            return "is cut short"
        count = ending.count(b"\n") if is_small else self._line_counts.get(name)
        if count and expected and count < expected:
            return f"has {count} of its {expected} episodes"
        return None

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.jsonl"


def file_name(step: int, evaluation: int | None = None) -> str:
    """The name, without its suffix, of the file for a step's episodes or for one of its evaluations."""
    return f"step-{step:06}" if evaluation is None else f"eval-{step:06}-{evaluation}"


def evaluation_files(reports: Iterable[Report]) -> dict[str, Report]:
    """Those of a run's reports that have episodes, by the name of their file. A step's files are numbered in order."""
    files = {}
    counts: Counter[int] = Counter()
    for report in reports:
        step = report.step or 0
        if report.episodes:
            files[file_name(step, counts[step])] = report
        counts[step] += 1
    return files


def is_evaluation(name: str) -> bool:
    """Whether a file's name, or an episode's id, is that of an evaluation."""
    return name.startswith("eval-")


def _head_of(line: bytes) -> dict[str, Any] | None:
    """The fields that are written before `error`, or None if the line does not begin as episodes do."""
    with suppress(ValueError):
        head = json.loads(line[: line.index(b', "error": ')].decode() + "}")
        if head.keys() >= {"env", "outcome", "reward"} and head.get("format") in range(1, FORMAT + 1):
            return dict(head)
    return None


def _format_2_defaults(row: Mapping[str, Any]) -> dict[str, Any]:
    """Default values for the keys that an episode of format 1 lacks."""
    return {key: default for key, default in FORMAT_2_DEFAULTS.items() if key not in row}


def _sort_key(name: str) -> tuple[int, ...]:
    """A file's step and, for an evaluation, its index. Evaluations thus sort after the step's own episodes."""
    parts = name.split("-")
    return int(parts[1]), *map(int, parts[2:])


def step_of(name: str) -> int:
    """The step in a file's name."""
    return _sort_key(name)[0]


def step_of_episode(id: str) -> int | None:
    """The step in an episode's id, or None if the text is not an id."""
    match = _EPISODE_ID.fullmatch(id)
    return step_of(match[1]) if match else None
