"""Reading the small text files that users write, with errors that name the file and the line."""

import tomllib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollyard.errors import InputError

ENCODING = "utf-8-sig"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the ways in which opening and decoding a file can fail into an `InputError`."""
    try:
        yield
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it again with the UTF-8 encoding") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding=ENCODING)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
