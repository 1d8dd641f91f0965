"""Verifying a checkpoint's folder before it is used.

Its `checkpoint.json` records the size and checksum of every other file. That of the first release does not, so such a
checkpoint is checked by the names that transformers and peft give their files, and by each file's format.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rollyard.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rollyard.store.adapters import CHAT_TEMPLATE, TOKENIZER_CONFIG, is_tokenizer_file, tokenizer_files
from rollyard.store.files import Damaged, now, read_json, write_json
from rollyard.store.integrity import CORRUPT, MISSING, Fingerprint, damage_of, fingerprint

PROGRESS = "checkpoint.json"
OPTIMIZER = "optimizer.pt"

Part = Literal["weights", "tokenizer", "training state"]
TO_LOAD: tuple[Part, ...] = ("weights", "tokenizer")
"""The parts that it takes to export, evaluate, serve or start from a checkpoint."""
TO_RESUME: tuple[Part, ...] = ("weights", "training state")

_SHARD_INDEX = "model.safetensors.index.json"
_WEIGHTS_NAME = re.compile(
    r"(adapter_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|\w+\.py"
)


@dataclass(frozen=True)
class Inspection:
    """What a checkpoint's folder holds. Files are named by their paths within it."""

    progress: dict[str, Any]
    """The content of `checkpoint.json`. Empty if that is damaged."""
    files: list[str]
    """The checkpoint's own files that are there."""
    damage: dict[str, str]
    """What is wrong with each file that is missing or damaged."""
    strays: list[str]
    """The files that are no part of the checkpoint."""


def write_progress(folder: Path, progress: Mapping[str, Any]) -> None:
    """Write a finished checkpoint's `checkpoint.json`, with a checksum of every file and of its own content."""
    files = {name: fingerprint(folder / name) for name in _file_names(folder)}
    record = {"created": now(), **progress, "files": files}
    if ADAPTER_CONFIG in files:
        record["adapter_sha256"] = _adapter_checksum(folder)
    write_json(folder / PROGRESS, record | {"sha256": _checksum(record)})


def read_progress(folder: Path) -> dict[str, Any]:
    """The content of a checkpoint's `checkpoint.json`. Empty if that is missing or damaged."""
    try:
        record = read_json(folder / PROGRESS)
    except (OSError, Damaged):
        return {}
    has_checksums = "files" in record or "sha256" in record
    if has_checksums and record.pop("sha256", None) != _checksum(record):
        return {}
    return record


def inspect_checkpoint(folder: Path, *, thorough: bool, thorough_for: Collection[str] = ()) -> Inspection:
    """Check every file of a checkpoint. `thorough` reads all their bytes, and `thorough_for` those of some files."""
    present = _file_names(folder)
    progress = read_progress(folder)
    expected: dict[str, Fingerprint | None] = progress.get("files") or dict.fromkeys(_usual_files(folder, present))
    damage = {}
    for name, recorded in expected.items():
        if problem := damage_of(folder / name, recorded, thorough=thorough or name in thorough_for):
            damage[name] = problem
    if ADAPTER_CONFIG in damage and progress.get("adapter_sha256") == _adapter_checksum(folder):
        del damage[ADAPTER_CONFIG]
    if not progress:
        damage[PROGRESS] = CORRUPT if PROGRESS in present else MISSING
    own = {*expected, PROGRESS}
    files = [name for name in present if name in own]
    strays = [name for name in present if name not in own]
    return Inspection(progress, files, damage, strays)


def damage_to(parts: Collection[Part], damage: Mapping[str, str]) -> dict[str, str]:
    """The damage that lies in these parts of a checkpoint."""
    return {name: problem for name, problem in damage.items() if part_of(name) in parts}


def describe(damage: Mapping[str, str]) -> str:
    return "; ".join(f"{name} {problem}" for name, problem in damage.items())


def refusal(
    run_id: str, step: int, damage: Mapping[str, str], whole_steps: Iterable[int], *, resuming: bool = False
) -> Damaged:
    """The error for a checkpoint that cannot be used. It offers the nearest whole one, an earlier one if possible."""
    message = f"the checkpoint of step {step} of run {run_id} is damaged: {describe(damage)}."
    other = min(set(whole_steps) - {step}, key=lambda whole: (whole > step, abs(whole - step)), default=0)
    if other:
        message += f" That of step {other} is whole:"
    else:
        message += " The run has no other that is whole"
    if not resuming:
        return Damaged(f"{message} use {run_id}@{other}" if other else message)
    command = f"`rollyard runs resume {run_id}@{other}`"
    message += f" {command} goes on from there" if other else f": {command} begins it again"
    message += ", and sets aside all that came after."
    if not damage_to(TO_LOAD, damage):
        message += f" The weights of step {step} are whole, so `runs export` and start_from can take {run_id}@{step}"
    return Damaged(message.removesuffix("."))


def verify_folder(folder: Path) -> None:
    """Raise if a folder that a user named is a checkpoint with damaged weights or tokenizer. Other folders pass.

    A copy may leave out the whole tokenizer or, if it has no checksums, any of its files.
    """
    progress = read_progress(folder)
    if not progress:
        return
    damage = damage_to(TO_LOAD, inspect_checkpoint(folder, thorough=True).damage)
    if "files" not in progress or not tokenizer_files(folder):
        damage = {name: problem for name, problem in damage.items() if problem != MISSING or part_of(name) == "weights"}
    if damage:
        raise Damaged(
            f"the checkpoint in {folder} is damaged: {describe(damage)}. "
            "`rollyard runs checkpoints` lists its run's others"
        )


def part_of(name: str) -> Part:
    """The part of a checkpoint that a file belongs to."""
    if name in (OPTIMIZER, PROGRESS):
        return "training state"
    return "tokenizer" if is_tokenizer_file(name) else "weights"


def _usual_files(folder: Path, present: Collection[str]) -> list[str]:
    """The files that a checkpoint should have, judged without a record of them."""
    names = {name for name in present if _WEIGHTS_NAME.fullmatch(name) or is_tokenizer_file(name)}
    is_whole_model = any(name == "config.json" or name.startswith("model") for name in names)
    if not is_whole_model:
        names |= {ADAPTER_CONFIG, ADAPTER_WEIGHTS}
    elif any(name.startswith(("model-", _SHARD_INDEX)) for name in names):
        shards = _json_or_empty(folder / _SHARD_INDEX).get("weight_map", {}).values()
        names |= {"config.json", _SHARD_INDEX, *shards}
    else:
        names |= {"config.json", "model.safetensors"}
    names |= {OPTIMIZER, "tokenizer.json", TOKENIZER_CONFIG}
    if "chat_template" not in _json_or_empty(folder / TOKENIZER_CONFIG):
        names.add(CHAT_TEMPLATE)
    return sorted(names)


def _json_or_empty(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return {**json.loads(file.read_bytes())}
    return {}


def _file_names(folder: Path) -> list[str]:
    with suppress(FileNotFoundError):  # a live run may be pruning it
        return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return []


def _adapter_checksum(folder: Path) -> str:
    """A checksum of an adapter's config without the place of its base model, which a user edits after moving that."""
    config = _json_or_empty(folder / ADAPTER_CONFIG)
    config.pop("base_model_name_or_path", None)
    return _checksum(dict(sorted(config.items())))


def _checksum(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record).encode()).hexdigest()
