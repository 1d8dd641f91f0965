"""An evaluation's means by a field of its tasks, such as their category."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rollyard.env.tasks import Task
from rollyard.records import Subset
from rollyard.rl.estimates import interval_of_rewards
from rollyard.rl.task_results import TaskResult

NO_VALUE = "(none)"
"""The name of the subset of tasks that lack the field."""


def subsets(results: Sequence[TaskResult], field: str) -> dict[str, Subset]:
    """The means of the tasks that have each value of a field."""
    by_value = defaultdict(list)
    for result in results:
        for value in values_of_field(result.row, field):
            by_value[value].append(result)
    return {value: _subset(by_value[value]) for value in sorted(by_value, key=_natural_order)}


def values_of_field(row: dict[str, Any] | None, name: str) -> list[str]:
    """The subsets that a task is in, by one field. A list, such as one of tags, puts it in one for each item."""
    value = Task(row or {}).get(name)
    if value is None and row and "." in name:
        outer, _, inner = name.partition(".")
        nested = Task(row).get(outer)
        return values_of_field(nested if isinstance(nested, dict) else None, inner)
    items = value if isinstance(value, list) else [value]
    texts = (item.strip() if isinstance(item, str) else json.dumps(item) for item in items if item is not None)
    return list(dict.fromkeys(filter(None, texts))) or [NO_VALUE]


def _subset(results: Sequence[TaskResult]) -> Subset:
    rewards = [reward for result in results for reward in result.rewards]
    by_function: dict[str, list[float]] = defaultdict(list)
    for result in results:
        for name, values in result.by_function.items():
            by_function[name] += values
    return Subset(
        tasks=len(results),
        reward=fmean(rewards) if rewards else None,
        interval=interval_of_rewards([result.rewards for result in results]),
        rewards={name: fmean(values) for name, values in by_function.items()},
    )


def _natural_order(value: str) -> tuple[bool, float, str]:
    """Whole numbers by their size, then other texts, and the tasks with no value last."""
    return value == NO_VALUE, len(value) if value.isdecimal() else math.inf, value
