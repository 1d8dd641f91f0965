"""A run's stored episodes: one JSON Lines file per step and per evaluation, with one line per episode.

An episode's id is its file's name and its line's index, such as `step-000012:3`.
"""

import glob
import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from rollyard.base.prefixes import common_prefix_length
from rollyard.errors import InputError
from rollyard.records import EpisodeRecord, Group, Missing, RewardValue, Turn
from rollyard.store.files import Damaged, decode, encode, entries, is_partial, write_text
from rollyard.store.integrity import MISSING

_EPISODE_ID = re.compile(r"(step-\d{6,9}|eval-\d{6,9}-\d{1,9}):(\d{1,9})")
_FILE_NAME = re.compile(r"(step-[0-9]{6,9}|eval-[0-9]{6,9}-[0-9]{1,9})\.jsonl")
_MAX_COUNTED_BYTES = 64 << 10
"""A larger file is checked by its last byte alone, since a cut is unlikely to fall on a line break."""
_KEYS = {
    *("group", "env", "task", "seed", "outcome", "reward", "error", "retries", "seconds", "grades", "calls"),
    *("messages", "preamble", "turns", "advantage", "fate"),
}
"""The keys that every release has stored. A line that lacks one is damaged."""


class Episodes:
    """The folder that holds one run's episodes. Reading skips what is damaged, and `damage` then names it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._met_damage: dict[str, str] = {}
        """What reading has found wrong, by file."""
        self._line_counts: dict[str, int] = {}
        """The number of lines in each file that was read to its end."""

    def add(self, step: int, groups: Sequence[Group], *, evaluation: int | None = None) -> None:
        """Write the episodes of a step. For an evaluation, `evaluation` is the index of the held-out environment."""
        name = file_name(step, evaluation)
        rows = ({"group": number} | stored(episode) for number, group in enumerate(groups) for episode in group)
        self._folder.mkdir(exist_ok=True)
        write_text(self._path(name), "".join(map(encode, rows)))

    def read(
        self, *, step: int | None = None, after: str | None = None, skip: Container[str] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yield the episodes in the order in which they ran, each with its `id` and `step`.

        Args:
            step: Read only this step, and its evaluations.
            after: Start after the episode with this id.
            skip: Files to leave out, as named by `file_name`.
        """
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
                yield from self._decoded(name, index, line)

    def group(self, name: str, number: int) -> list[dict[str, Any]]:
        """The episodes of one group in the file `name`. Other groups' lines are skipped without being parsed."""
        line_prefix = encode({"group": number}).removesuffix("}\n").encode() + b","
        lines = ((index, line) for index, line in self._lines(name) if line.startswith(line_prefix))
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
        problems = {name: self._met_damage.get(name) or self._shortfall(name, expected[name]) for name in expected}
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
            self._met_damage[name] = f"cannot be read ({error.strerror})"

    def _decoded(self, name: str, index: int, line: bytes) -> Iterator[dict[str, Any]]:
        """Yield the episode on a line, unless the line is damaged."""
        try:
            row = decode(line, self._path(name))
        except Damaged:
            row = {}
        if row.keys() >= _KEYS and all(call.keys() >= {"name", "error"} for call in row["calls"]):
            yield {"id": f"{name}:{index}", "step": step_of(name)} | row
        else:
            self._met_damage.setdefault(name, f"is damaged in line {index + 1}")

    def _shortfall(self, name: str, expected: int | None) -> str | None:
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


def stored(episode: EpisodeRecord) -> dict[str, Any]:
    """An episode in the form in which it is stored as JSON."""
    stored_keys = {"preamble_length": "preamble"}
    return {stored_keys.get(name, name): value for name, value in vars(episode).items()} | {
        "grades": {name: _stored_reward(reward) for name, reward in episode.grades.items()},
        "calls": [vars(call) for call in episode.calls],
        "turns": list(_stored_turns(episode.turns)),
    }


def _stored_reward(reward: RewardValue) -> dict[str, Any]:
    row = dict(vars(reward))
    if isinstance(reward.value, Missing):
        row["value"] = None
        row["why"] = reward.value.why
    return row


def _stored_turns(turns: Sequence[Turn]) -> Iterator[dict[str, Any]]:
    """Yield the turns in their compact, stored form.

    A context is stored as the length of the prefix that it shares with the previous turn (`kept`), and the rest
    (`added`). Policy versions are run-length encoded.
    """
    previous: list[int] = []
    for turn in turns:
        row: dict[str, Any] = {"sampled_tokens": turn.usage.sampled_tokens, "cut": turn.cut}
        if tokens := turn.tokens:
            kept = common_prefix_length(previous, tokens.context)
            row["kept"] = kept
            row["added"] = tokens.context[kept:]
            row["sampled"] = tokens.sampled
            row["logprobs"] = [round(logprob, 6) for logprob in tokens.logprobs]
            row["versions"] = [[version, len(list(repeats))] for version, repeats in groupby(tokens.versions)]
            previous = [*tokens.context, *tokens.sampled]
        yield row
