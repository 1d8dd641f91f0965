"""Finding and reading Harbor's task folders."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

from pydantic import ValidationError

from rollyard.base.textfiles import read_text, read_toml
from rollyard.env.harbor.task_toml import TaskToml
from rollyard.errors import InputError, Unavailable

_MAX_CONTEXT_BYTES = 64 << 20
"""The max size of a folder that an image is built from. It travels in one message, with its sandbox's spec."""

_CANARY = re.compile(r"(?i)<!--.*canary.*-->|#.*canary.*")
_HOST_VARIABLE = re.compile(r"\$\{(?P<name>[^}:]+)(:-(?P<default>.*))?\}")


@dataclass(frozen=True)
class HarborTask:
    """One task's folder, which has been checked to be complete and supported."""

    folder: Path
    instruction: str
    toml: TaskToml

    @property
    def tests_are_in_image(self) -> bool:
        """Whether a separate verifier has an image of its own, which holds /tests already."""
        verifier = self.toml.verifier
        has_image = bool(verifier.environment and verifier.environment.docker_image)
        return verifier.is_separate and (has_image or (self.folder / "tests/Dockerfile").is_file())


def find_task_folders(root: Path) -> list[Path]:
    """The folders at or below `root` that have a `task.toml`, in order. Raises `InputError` if there is none."""
    found = []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if "task.toml" in files:
            found.append(Path(folder))
            subfolders.clear()
    if not found:
        raise InputError(f"{root} holds no Harbor task: no folder there has a task.toml")
    return found


def read_task(folder: Path) -> HarborTask:
    """Read a task. Raises `InputError` if it is incomplete, or needs something that is not supported."""
    if link := next(_links_that_leave(folder), None):
        raise InputError(f"{link} is a link to something outside its task")
    try:
        toml = TaskToml.model_validate(read_toml(folder / "task.toml"))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{folder / 'task.toml'}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    if unsupported := [*toml.unsupported(), *_unsupported_in(folder, toml)]:
        raise InputError(f"{folder} needs what is not supported: {'; '.join(unsupported)}")

    task = HarborTask(folder, _without_canary(read_text(folder / "instruction.md")), toml)
    if not task.instruction.strip():
        raise InputError(f"{folder / 'instruction.md'} is empty")
    if not (toml.environment.docker_image or (folder / "environment/Dockerfile").is_file()):
        raise InputError(f"{folder} has neither an environment/Dockerfile nor a docker_image in its task.toml")
    if not (task.tests_are_in_image or (folder / "tests/test.sh").is_file()):
        raise InputError(f"{folder} has no tests/test.sh")
    return task


@contextmanager
def reading_task_files() -> Iterator[None]:
    """Raise `Unavailable` for an `OSError`. The files are on this machine, so the error is not the model's doing."""
    try:
        yield
    except OSError as error:
        raise Unavailable(f"the task's files cannot be read: {error}") from None


def with_defaults(variables: Mapping[str, str]) -> dict[str, str]:
    """A task's variables, with each `${NAME:-default}` as its default. A task never reads this machine's variables."""
    return {
        name: (reference["default"] or "") if (reference := _HOST_VARIABLE.fullmatch(value)) else value
        for name, value in variables.items()
    }


def _unsupported_in(folder: Path, toml: TaskToml) -> Iterator[str]:
    if any((folder / part / "docker-compose.yaml").exists() for part in ("environment", "tests")):
        yield "Docker Compose"
    tables = (toml.environment, toml.verifier_container, toml.verifier, toml.solution)
    for value in {value for table in tables for value in table.env.values()}:
        reference = _HOST_VARIABLE.fullmatch(value)
        if reference and reference["default"] is None:
            yield f"the variable {reference['name']} of this machine"
    contexts = [] if toml.environment.docker_image else [folder / "environment"]
    if toml.verifier.is_separate and (folder / "tests/Dockerfile").is_file():
        contexts.append(folder / "tests")
    for context in contexts:
        if sum(path.lstat().st_size for path in context.rglob("*")) > _MAX_CONTEXT_BYTES:
            yield f"more than {_MAX_CONTEXT_BYTES >> 20} MiB in {context.name}/ (build it, and set docker_image)"


def _links_that_leave(folder: Path) -> Iterator[Path]:
    """The links that would make Rollyard read another file of this machine. Those in environment/ stay links."""
    root = folder.resolve()
    for path in folder.rglob("*"):
        is_in_environment = folder / "environment" in path.parents
        if path.is_symlink() and not is_in_environment and not Path(os.path.realpath(path)).is_relative_to(root):
            yield path


def _without_canary(instruction: str) -> str:
    """The instruction without its leading canary comments, which mark a benchmark's text and are not for the model."""
    lines = dropwhile(lambda line: _CANARY.fullmatch(line.strip()), instruction.split("\n"))
    return "\n".join(dropwhile(lambda line: not line.strip(), lines))
