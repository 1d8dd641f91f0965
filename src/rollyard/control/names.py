"""Parsing and checking the names of projects, versions (`project/name@3`) and checkpoints (`run@step`)."""

import re
from typing import Annotated, NamedTuple

from pydantic import Field

from rollyard.errors import InputError

DEFAULT_PROJECT = "default"
DEFAULT_LEASE_TTL = 60
"""A lease's default time to live: the seconds without a frame or a heartbeat after which it expires."""
MIN_LEASE_TTL = 1
MAX_LEASE_TTL = 3600
_PROJECT_PATTERN = r"[a-z0-9]+(?:-[a-z0-9]+)*"
_MAX_PROJECT_LENGTH = 64

Project = Annotated[str, Field(pattern=f"^{_PROJECT_PATTERN}$", max_length=_MAX_PROJECT_LENGTH)]


class VersionName(NamedTuple):
    """The name of a deployed environment, with or without a version number."""

    project: str
    name: str
    version: int | None
    """None for the latest."""

    def __str__(self) -> str:
        if self.version is None:
            return f"{self.project}/{self.name}"
        return f"{self.project}/{self.name}@{self.version}"


def as_version(text: str) -> VersionName | None:
    """Parse `project/name` or `project/name@3`. Returns None for any other text."""
    match = re.fullmatch(rf"({_PROJECT_PATTERN})/(\w[\w.-]*)(?:@([0-9]{{1,9}}))?", text)
    if not match:
        return None
    project, name, number = match.groups()
    return VersionName(project, name, int(number) if number else None)


def with_project(text: str) -> str:
    """Prefix a name with the default project, unless it has a project already."""
    return text if "/" in text else f"{DEFAULT_PROJECT}/{text}"


def version_name(text: str) -> VersionName:
    """Parse the name of a deployed environment, in which the project is optional. Raises if it is not one."""
    if parsed := as_version(with_project(text)):
        return parsed
    raise InputError(f'"{text}" does not name a deployed environment: write project/name, or project/name@3')


def checked_project(project: str) -> str:
    """Return the project's name, or raise if it is not a valid one."""
    if len(project) > _MAX_PROJECT_LENGTH or not re.fullmatch(_PROJECT_PATTERN, project):
        raise InputError(
            f'"{project}" cannot name a project: '
            f"use up to {_MAX_PROJECT_LENGTH} lower-case letters and digits, joined by -"
        )
    return project


def checkpoint_name(text: str) -> tuple[str, str]:
    """Split `run@step` into the run and the step, which is a number, "best" or (by default) "last"."""
    run, _, step = text.partition("@")
    return run, step or "last"
