"""An environment's tasks, from a file, a sequence or a function."""

import asyncio
import copy
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import anyio

from rollyard.base.concurrency import WorkerThread
from rollyard.base.rows import read_rows
from rollyard.env.boundary.calls import call, guarded
from rollyard.env.messages import checked_messages
from rollyard.errors import InputError
from rollyard.records import MAX_CONCURRENT_EPISODES, Message

TaskSource: TypeAlias = str | os.PathLike[str] | Sequence[Mapping[str, Any]] | Callable[[int], Any]

# Limits on what `Tasks.first` asks of a task function.
_MAX_PREVIEW_TASKS = 32
_MAX_PREVIEW_SECONDS = 2


class Task(dict[str, Any]):
    """One task: a row of the author's data. Spreadsheets capitalise their headers, so "answer" also finds "Answer"."""

    def __missing__(self, key: str) -> Any:
        matches = [value for name, value in self.items() if _normalised(name) == str(key).casefold()]
        if len(matches) != 1:
            raise KeyError(key)
        return matches[0]

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


def is_prompt_field(name: object) -> bool:
    """Whether `task["prompt"]` finds a field of this name."""
    return _normalised(name) == "prompt"


def _normalised(field_name: object) -> str:
    return str(field_name).strip().casefold()


@dataclass
class _SharedTask:
    """A generated task that the episodes of one group share. The first to take the lock generates it."""

    task: Task | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Tasks:
    """An environment's tasks, by index.

    The rows of a file or a sequence are validated up front. Those of a function are validated as they are generated.
    """

    def __init__(self, source: TaskSource, *, keyword: str, folder: Path, needs_prompt: bool) -> None:
        """Load and validate the tasks. `keyword` names the argument in errors. A relative path starts at `folder`."""
        self._keyword = keyword
        self._needs_prompt = needs_prompt
        source = _rows_of_table(source)
        self._source: Any = source
        self._recent: dict[tuple[asyncio.AbstractEventLoop, int, int], _SharedTask] = {}
        self._thread = WorkerThread()
        """The one thread that reads a dataset, which may not be safe for several."""
        weakref.finalize(self, self._thread.close)
        self.size: int | None = None
        """The number of tasks, or None if a function generates them."""
        source_name = keyword
        if isinstance(source, str | os.PathLike):
            path = folder / Path(source).expanduser()
            rows = read_rows(path, "prompt") if needs_prompt else read_rows(path)
            self._source = [self._checked(row, f"{path} {where}") for where, row in rows]
            self.size = len(self._source)
            source_name = str(path)
        elif hasattr(source, "__getitem__") and hasattr(source, "__len__") and not isinstance(source, Mapping):
            self.size = len(source)
            for index in range(self.size):
                self._checked(source[index], f"{keyword}[{index}]")
        elif not callable(source):
            raise InputError(
                f"{keyword} must be a path, a list of dicts or a function of an index, not {type(source).__name__}"
            )
        if self.size == 0:
            raise InputError(f"{source_name} holds no tasks")

    async def get(self, index: int, seed: int = 0) -> Task:
        """A deep copy of the task, so that an episode's changes to it cannot reach another episode.

        The episodes of a group have one `seed`. They share one call of a task function, which may not be pure.
        """
        if isinstance(self._source, list | tuple):
            return self._checked_copy(index, self._source[index])
        key = (asyncio.get_running_loop(), index, seed)
        shared = self._recent.setdefault(key, _SharedTask())
        if len(self._recent) > MAX_CONCURRENT_EPISODES:
            del self._recent[next(iter(self._recent))]
        async with shared.lock:
            if shared.task is None:
                shared.task = await self.generate(index)
        return self._checked_copy(index, shared.task)

    async def get_within(self, timeout: float, index: int, seed: int) -> Task:
        """Like `get`, but raises `Unavailable` if the task function fails, or takes over `timeout` seconds."""
        return await guarded("the task function", timeout, partial(self.get, index, seed))

    async def generate(self, index: int) -> Task:
        """Ask the source for a task, without sharing the result."""
        if self.size is None:
            return await call(self._source, index, read=partial(self._checked_copy, index))
        return await call(self._source.__getitem__, index, read=partial(self._checked_copy, index), thread=self._thread)

    async def first(self, count: int) -> list[Task]:
        """Up to `count` tasks from the start, for inspection. They are not deep copies.

        A task function is asked for only a few.
        """
        if self.size is not None:
            return [Task(self._source[index]) for index in range(min(count, self.size))]
        tasks = []
        # A task that fails to generate is reported by the episode that plays it.
        with anyio.move_on_after(_MAX_PREVIEW_SECONDS), suppress(Exception):
            for index in range(min(count, _MAX_PREVIEW_TASKS)):
                tasks.append(await self.generate(index))
        return tasks

    def _checked_copy(self, index: int, row: Any) -> Task:
        return copy.deepcopy(self._checked(row, f"{self._keyword}({index})"))

    def _checked(self, row: Any, where: str) -> Task:
        if type(row) is dict:  # a fast path for the usual row, whose prompt is a string
            prompt = row.get("prompt")
            if type(prompt) is str and prompt.strip():
                return Task(row)
        if not isinstance(row, Mapping):
            raise InputError(f'{where}: a task must be an object, such as {{"prompt": "..."}}, not {row!r:.60}')
        task = Task(row)
        if not prompt_messages(task, where) and self._needs_prompt:
            if any(map(is_prompt_field, task)):
                raise InputError(f'{where}: "prompt" is empty')
            found = ", ".join(f'"{name}"' for name in task) or "no fields"
            raise InputError(f'{where}: no "prompt" field (found {found:.200})')
        return task


def _rows_of_table(source: Any) -> Any:
    """The rows of a pandas, polars or Arrow table, whose `[0]` would look for a column. Anything else is unchanged."""
    if hasattr(source, "iloc"):
        if source.ndim == 1:  # a Series of dicts, whose `[0]` would look for a label
            return source.tolist()
        named_levels = [name for name in source.index.names if name is not None and name not in source.columns]
        table = source.reset_index(named_levels) if named_levels else source
        if not table.columns.is_unique:
            raise InputError(f'the DataFrame has two columns named "{table.columns[table.columns.duplicated()][0]}"')
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        return [{name: _without_arrays(value) for name, value in row.items()} for row in rows]
    if hasattr(source, "to_dicts"):
        return source.to_dicts()
    return source.to_pylist() if hasattr(source, "to_pylist") else source


def _without_arrays(value: Any) -> Any:
    """A cell with lists in place of the NumPy arrays that pandas makes of a Parquet file's lists."""
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if getattr(value, "ndim", 0):
        return [_without_arrays(item) for item in value.tolist()]
    return value


def prompt_messages(task: Task, where: str = "task") -> list[Message]:
    """A task's prompt as messages. Empty if it has no prompt, or a blank one."""
    prompt = task.get("prompt")
    if prompt is None or isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if prompt and prompt.strip() else []
    if not isinstance(prompt, list | tuple):
        raise InputError(f'{where}: "prompt" must be text or a list of messages, not {prompt!r:.60}')
    return checked_messages(prompt, f'{where}: "prompt"')
