"""A run's checkpoints. Each is a folder, which is written under a temporary name and renamed once complete."""

import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollyard.store.files import entries, flush
from rollyard.store.verification import Inspection, inspect_checkpoint, read_progress, write_progress

_NAME = re.compile(r"step-([0-9]{6}|[1-9][0-9]{6,9})")
_SPARE_NAME = re.compile(rf"{_NAME.pattern}\.kept-[0-9a-f]{{4}}")


class Checkpoints:
    """The checkpoints of one run, by step. Nothing else in their folder is ever used or deleted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, whole or not, in ascending order."""
        steps = (_step_of(path) for path in entries(self._folder))
        return sorted(step for step in steps if step)

    def last(self) -> Path | None:
        """The folder of the latest checkpoint. Unlike `steps`, this reads no earlier one."""
        latest_first = sorted(entries(self._folder), key=lambda path: (len(path.name), path.name), reverse=True)
        return next(filter(_step_of, latest_first), None)

    def has(self, step: int) -> bool:
        return _step_of(self.path(step)) == step

    def strays(self) -> list[Path]:
        """What else is in the folder, such as a user's copy of a checkpoint."""
        others = (path for path in entries(self._folder) if not (_step_of(path) or _is_partial(path)))
        others = (path for path in others if not _SPARE_NAME.fullmatch(path.name))
        return [path for path in others if path.exists()]  # a live run may have just pruned it

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06}"

    def progress(self, step: int) -> dict[str, Any]:
        """The training progress that was saved with a checkpoint. Empty if that is damaged."""
        return read_progress(self.path(step))

    def inspect(self, step: int, *, thorough: bool = False, thorough_for: Collection[str] = ()) -> Inspection:
        return inspect_checkpoint(self.path(step), thorough=thorough, thorough_for=thorough_for)

    @contextmanager
    def staging(self, step: int) -> Iterator[Path]:
        """Yield a temporary folder to fill. It is deleted after the block, unless the block calls `commit`."""
        partial = self._partial(step)
        try:
            partial.mkdir(parents=True)
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def commit(self, step: int, progress: Mapping[str, Any]) -> None:
        """Make the folder from `staging` the checkpoint of `step`. This reads all its files, for their checksums."""
        partial = self._partial(step)
        write_progress(partial, progress)
        for path in (*partial.rglob("*"), partial):
            flush(path)
        if self.path(step).exists():  # a user's copy has the name
            self.path(step).rename(self._spare_path(step))
        partial.rename(self.path(step))
        flush(self._folder)

    def is_writing(self) -> bool:
        return any(map(_is_partial, entries(self._folder)))

    def keep_only(self, steps: Collection[int]) -> None:
        """Delete all other checkpoints, and any partial ones. Files that a user put inside a checkpoint are kept.

        Each is renamed first, so that a half-deleted checkpoint never looks complete.
        """
        for partial in filter(_is_partial, entries(self._folder)):
            shutil.rmtree(partial)
        for step in self.steps():
            if step not in steps:
                self._rescue_strays(step)
                partial = self.path(step).rename(self._partial(step))
                if partial.is_symlink():  # to a checkpoint that a user moved to another disk
                    partial.unlink()
                else:
                    shutil.rmtree(partial)

    def _rescue_strays(self, step: int) -> None:
        """Move a user's files out of a checkpoint. Hidden ones, such as .DS_Store, are the system's and stay."""
        spare = self._spare_path(step)
        for name in self.inspect(step).strays:
            if not name.startswith("."):
                (spare / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.path(step) / name, spare / name)

    def _partial(self, step: int) -> Path:
        return self.path(step).with_suffix(".partial")

    def _spare_path(self, step: int) -> Path:
        return self.path(step).with_suffix(f".kept-{secrets.token_hex(2)}")


def _step_of(path: Path) -> int | None:
    """The step whose checkpoint is at `path`. None for anything else, even a copy under another step's name."""
    match = _NAME.fullmatch(path.name)
    if not (match and path.is_dir()):
        return None
    step = int(match[1])
    return step if read_progress(path).get("step", step) == step else None


def _is_partial(path: Path) -> bool:
    return path.suffix == ".partial" and bool(_NAME.fullmatch(path.stem))
