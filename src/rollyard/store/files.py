"""Stored files: each is written whole or not at all, and says what format it has."""

import json
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rollyard.errors import RollyardError

FORMAT = 1


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part, even after a power cut."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """To the disk; of a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def encode(row: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **row}) + "\n"


def decode(text: bytes, source: Path) -> dict[str, Any]:
    try:
        row: dict[str, Any] = json.loads(text)
        is_newer = row.pop("format") > FORMAT
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RollyardError(f"{source} is damaged") from None
    if is_newer:
        raise RollyardError(f"{source} was written by a newer Rollyard: upgrade to read it")
    return row


def write_json(path: Path, row: Mapping[str, Any]) -> None:
    write_text(path, encode(row))


def read_json(path: Path) -> dict[str, Any]:
    return decode(path.read_bytes(), path)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """What follows the last line break is still being written, or was when its writer died."""
    return [decode(line, path) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def append_line(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(encode(row).encode())
    flush(path)
