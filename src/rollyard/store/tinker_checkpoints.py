"""What Tinker's clients have saved. `tinker://RUN/KIND/NAME` is the folder `tinker/RUN/KIND/NAME` of Rollyard's home.

Each folder holds a peft adapter and a record of it. It is written under another name, and renamed once complete.
"""

import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rollyard.errors import InputError, NotFound
from rollyard.store import files

Kind: TypeAlias = Literal["weights", "sampler_weights", "external_weights"]
"""`weights` have the optimiser's state too."""

_RECORD = "checkpoint.json"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.:=+,@-]{0,127}"
_PATH = re.compile(rf"tinker://({_NAME}/(?:weights|sampler_weights|external_weights)/{_NAME})")
_ABANDONED_SECONDS = 24 * 3600
_MAX_TTL_SECONDS = 10 * 366 * 24 * 3600


@dataclass(frozen=True)
class AdapterShape:
    """A LoRA adapter's rank, and the parts of the model that it is on."""

    rank: int
    train_attn: bool
    train_mlp: bool
    train_unembed: bool


@dataclass(frozen=True, kw_only=True)
class TinkerCheckpoint:
    """The record of one saved adapter."""

    path: str
    base_model: str
    shape: AdapterShape
    created: str
    expires: str | None = None
    metadata: dict[str, str] | None = None
    run_metadata: dict[str, str] | None = None
    """That of the training client that saved it."""

    @property
    def run(self) -> str:
        return self.path.split("/")[2]

    @property
    def kind(self) -> str:
        return self.path.split("/")[3]


def is_tinker_record(record: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's JSON record is a `TinkerCheckpoint`, and not the progress of a run."""
    return "base_model" in record


def path_of(run: str, kind: Kind, name: str | None) -> str:
    """A checkpoint's tinker:// path. Raises unless the name is one that a folder can have."""
    if not re.fullmatch(_NAME, name or ""):
        raise InputError(f"a checkpoint's name must have 1 to 128 letters, digits or _.:=+,@-, not {name!r:.200}")
    return f"tinker://{run}/{kind}/{name}"


def expiry_after(seconds: int | None) -> str | None:
    """When a checkpoint with this time to live expires. None is never."""
    if seconds is None:
        return None
    if not 0 < seconds <= _MAX_TTL_SECONDS:
        raise InputError(f"ttl_seconds must be above 0 and at most ten years, not {seconds}")
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat(timespec="seconds")


class TinkerCheckpoints:
    """The checkpoints below one folder. One that has expired is deleted when it is next looked at."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, path: str) -> Path:
        match = _PATH.fullmatch(path)
        if not match:
            raise InputError(f"{path!r:.200} is not of the form tinker://RUN/weights/NAME")
        return self._root / match[1]

    def get(self, path: str) -> TinkerCheckpoint:
        self._recover(self.folder(path))
        try:
            fields = files.read_json(self.folder(path) / _RECORD)
        except FileNotFoundError:
            raise NotFound(f"there is no checkpoint {path} on this server") from None
        fields.update(path=path, shape=AdapterShape(**fields["shape"]))
        checkpoint = TinkerCheckpoint(**fields)
        if checkpoint.expires and checkpoint.expires <= files.now():
            self.delete(path)
            raise NotFound(f"the checkpoint {path} expired at {checkpoint.expires}")
        return checkpoint

    def has(self, path: str) -> bool:
        with suppress(NotFound):
            return bool(self.get(path))
        return False

    def all(self) -> list[TinkerCheckpoint]:
        """Every checkpoint that can be read, newest first."""
        found = []
        for record in self._root.glob(f"*/*/*/{_RECORD}"):
            with suppress(InputError, files.Damaged):
                found.append(self.get(f"tinker://{record.parent.relative_to(self._root)}"))
        return sorted(found, key=lambda checkpoint: (checkpoint.created, checkpoint.path), reverse=True)

    def files_of(self, path: str) -> list[Path]:
        """A checkpoint's files, without its record."""
        return [file for file in files.entries(self.folder(path)) if file.name != _RECORD]

    @contextmanager
    def staging(self, checkpoint: TinkerCheckpoint) -> Iterator[Path]:
        """Yield a folder to fill. If the block succeeds, it becomes the checkpoint, in place of any of that name."""
        folder = self.folder(checkpoint.path)
        partial = _hidden_name(folder)
        try:
            partial.mkdir(parents=True)
            yield partial
            files.write_json(partial / _RECORD, asdict(checkpoint))
            for path in (*partial.iterdir(), partial):
                files.flush(path)
            if folder.exists():
                shutil.rmtree(_replaced_name(folder), ignore_errors=True)
                folder.rename(_replaced_name(folder))
            partial.rename(folder)
            files.flush(folder.parent)
            shutil.rmtree(_replaced_name(folder), ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def set_expiry(self, path: str, expires: str | None) -> None:
        files.write_json(self.folder(path) / _RECORD, asdict(replace(self.get(path), expires=expires)))

    def delete(self, path: str) -> None:
        folder = self.folder(path)
        shutil.rmtree(_replaced_name(folder), ignore_errors=True)
        shutil.rmtree(folder.rename(_hidden_name(folder)))  # renamed, so that half of it is never taken for whole

    def delete_expired(self) -> None:
        """Delete the checkpoints that have expired, and the half-written ones that a killed server has left."""
        self.all()
        for partial in self._root.glob("*/*/.*.partial"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(partial)

    def _recover(self, folder: Path) -> None:
        """Put a checkpoint back, if the server died between moving it away and moving its replacement in."""
        if not folder.exists() and _replaced_name(folder).exists():
            _replaced_name(folder).rename(folder)


def _hidden_name(folder: Path) -> Path:
    return folder.with_name(f".{secrets.token_hex(4)}.partial")


def _replaced_name(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")
