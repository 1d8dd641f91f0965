"""How versions and checkpoints are written down."""

import re
from typing import Annotated, NamedTuple

from pydantic import Field

from rollyard.errors import InputError

DEFAULT_PROJECT = "default"
TTL = 60
"""Seconds of silence after which a lease expires, unless it asks for another time."""
_PROJECT = r"[a-z0-9]+(?:-[a-z0-9]+)*"

Project = Annotated[str, Field(pattern=f"^{_PROJECT}$", max_length=64)]


class VersionName(NamedTuple):
    project: str
    name: str
    version: int | None
    """None for the latest."""

    def __str__(self) -> str:
        return f"{self.project}/{self.name}" + ("" if self.version is None else f"@{self.version}")


def as_version(text: str) -> VersionName | None:
    found = re.fullmatch(rf"({_PROJECT})/(\w[\w.-]*)(?:@([0-9]{{1,9}}))?", text)
    return VersionName(found[1], found[2], int(found[3]) if found[3] else None) if found else None


def with_project(text: str) -> str:
    """A name alone means one in the default project."""
    return text if "/" in text else f"{DEFAULT_PROJECT}/{text}"


def version_name(text: str) -> VersionName:
    if found := as_version(with_project(text)):
        return found
    raise InputError(f'"{text}" does not name a deployed environment: write project/name, or project/name@3')


def checked_project(project: str) -> str:
    if len(project) > 64 or not re.fullmatch(_PROJECT, project):
        raise InputError(f'"{project}" cannot name a project: use up to 64 lower-case letters and digits, joined by -')
    return project


def checkpoint_name(text: str) -> tuple[str, str]:
    """A run, and a step: its number, "best" or "last"."""
    run, _, step = text.partition("@")
    return run, step or "last"
