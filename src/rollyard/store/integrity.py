"""Checking that a stored file is whole: by its size and checksum if those were recorded, or else by its format."""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

MISSING = "is missing"
CORRUPT = "is cut short or corrupt"
_GENERATION_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")
"""A tag that transformers adds to Jinja."""


class Fingerprint(TypedDict):
    """What is recorded of a file when it is written, to check it by later."""

    size: int
    sha256: str


def fingerprint(file: Path) -> Fingerprint:
    with file.open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256")
    return Fingerprint(size=file.stat().st_size, sha256=digest.hexdigest())


def damage_of(file: Path, recorded: Fingerprint | None, *, thorough: bool) -> str | None:
    """What is wrong with a file, in words that follow its name, or None if it is whole.

    Only a `thorough` check reads all of a large file, and so finds changed bytes.
    """
    try:
        if not file.is_file():
            return MISSING
        size = file.stat().st_size
        if recorded is None:
            return _format_damage(file, thorough=thorough) if size else "is empty"
        if size != recorded["size"]:
            return f"has {size:,} bytes in place of {recorded['size']:,}"
        if thorough and fingerprint(file) != recorded:
            return "has changed since it was written"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None


def _format_damage(file: Path, *, thorough: bool) -> str | None:
    """Check a file as far as the format that its suffix names allows."""
    checks: dict[str, Callable[[Path], bool]] = {
        ".json": _is_json,
        ".jinja": _is_template,
        ".safetensors": _is_safetensors,
        ".pt": _passes_zip_checksums if thorough else zipfile.is_zipfile,
    }
    check = checks.get(file.suffix)
    return None if check is None or check(file) else CORRUPT


def _is_json(file: Path) -> bool:
    try:
        return isinstance(json.loads(file.read_bytes()), dict)
    except ValueError:
        return False


def _is_template(file: Path) -> bool:
    import jinja2

    try:
        source = _GENERATION_TAG.sub("", file.read_text(encoding="utf-8"))
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except (UnicodeError, jinja2.TemplateSyntaxError):
        return False
    return True


def _is_safetensors(file: Path) -> bool:
    """Whether the header can be read, and accounts for every byte of the file."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "numpy"):
            return True
    except SafetensorError:
        return False


def _passes_zip_checksums(file: Path) -> bool:
    """Whether each member of a zip archive, which is what `torch.save` writes, matches its CRC."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError):
        return False
