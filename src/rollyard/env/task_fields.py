"""A task's fields as JSON, in which form they are stored with each of its episodes, and the way back to the task."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from rollyard.env.tasks import Task, Tasks, prompt_messages
from rollyard.errors import InputError
from rollyard.records import EpisodeRecord

NOT_STORED = "(not stored)"
"""Stands in for a field that is too large, or that holds something that has no plain form."""
_MAX_FIELD_CHARACTERS = 64_000


def fields_of(task: Mapping[Any, Any]) -> dict[str, Any]:
    """The task as JSON values. It is the same in every process, so that tasks can be compared."""
    return {str(name): _field_value(value) for name, value in task.items()}


class TaskFinder:
    """Finds the task that a stored episode played, among an environment's tasks as they now are.

    In this order, it is: a task with the same fields; the only one with the same prompt, so that a corrected answer
    counts; or else one made of the stored fields. Tasks that a function makes up are taken only if their fields are
    the same.
    """

    def __init__(self, tasks: Tasks, listed: Sequence[Task]) -> None:
        """`listed` has all the tasks, or none if they are endless."""
        self._tasks = tasks
        self._by_fields: dict[str, Task] = {}
        self._by_prompt: dict[str, list[Task]] = defaultdict(list)
        for task in listed:
            fields = Task(fields_of(task))
            self._by_fields[_as_key(fields)] = task
            if fields.get("prompt"):
                self._by_prompt[_as_key(fields["prompt"])].append(task)

    async def find(self, episode: EpisodeRecord, timeout: float) -> Task:
        """The task that the episode played. `timeout` is for the task function, whose failure raises `Unavailable`.

        Raises `InputError` if the task is gone, and not all its fields were stored.
        """
        if self._tasks.size is None or episode.task < self._tasks.size:
            same_index = await self._tasks.get_within(timeout, episode.task, episode.seed)
            if episode.task_fields is None and _was_shown(same_index, episode):
                return same_index
            if fields_of(same_index) == episode.task_fields:
                return same_index
        if episode.task_fields is not None:
            is_whole = NOT_STORED not in episode.task_fields.values()
            if is_whole and _as_key(episode.task_fields) in self._by_fields:
                return self._by_fields[_as_key(episode.task_fields)]
            same_prompt = self._by_prompt.get(_as_key(Task(episode.task_fields).get("prompt")), [])
            if len(same_prompt) == 1:
                return same_prompt[0]
            if is_whole:
                return Task(episode.task_fields)
        raise InputError(f"task {episode.task} is not the one that was played, and not all its fields were stored")


def _as_key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _was_shown(task: Task, episode: EpisodeRecord) -> bool:
    """Whether a task's prompt is in an episode's messages, which are all that the first release stored of it."""
    shown = "\n".join(message["content"] for message in episode.messages)
    return all(message["content"] in shown for message in prompt_messages(task) if message["role"] == "user")


def _field_value(value: Any) -> Any:
    if value is None or type(value) is bool or (type(value) is float and math.isfinite(value)):
        return value
    try:
        text = json.dumps(value, default=_plain_form, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return NOT_STORED
    return json.loads(text) if len(text) <= _MAX_FIELD_CHARACTERS else NOT_STORED


def _plain_form(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, date | time | Decimal | PurePath):
        return str(value)
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise TypeError
