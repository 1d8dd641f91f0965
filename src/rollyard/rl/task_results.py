"""How each task went: a summary of its group of episodes, for comparisons and for lists of tasks."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from rollyard.env.main_rewards import has_full_reward
from rollyard.env.task_fields import NOT_STORED
from rollyard.env.tasks import Task
from rollyard.records import Group
from rollyard.rl.estimates import values_by_reward
from rollyard.store.episode_format import restored
from rollyard.store.episodes import file_name
from rollyard.store.files import append_line, read_lines
from rollyard.store.runs import RunFolder

_EXCERPT_CHARACTERS = 160


class Attempts(NamedTuple):
    """The scored episodes of one task: in one group, or over all the steps of a run."""

    env: str
    task: int
    episode: str
    """The id of one of the latest episodes."""
    prompt: str
    """The start of what the model was asked."""
    scored: int
    successes: int
    """How many episodes earned full reward."""
    total_reward: float


@dataclass(frozen=True)
class TaskResult:
    """One task of an evaluation."""

    attempts: Attempts
    seed: int
    row: dict[str, Any] | None
    opening: str
    """A hash of the first user message. It identifies the task if its row or its prompt was not stored."""
    rewards: list[float]
    by_function: dict[str, list[float]]
    """The values of each reward function, in the episodes that were not dropped."""
    weights: dict[str, float]
    dropped: int


def groups_in(episodes: Iterable[Mapping[str, Any]]) -> Iterator[tuple[str, Group]]:
    """The groups of one file's stored episodes, each with the id of its first episode."""
    for _, members in groupby(episodes, key=lambda episode: episode["group"]):
        rows = list(members)
        with suppress(LookupError, TypeError):  # a damaged line may still be valid JSON
            yield rows[0]["id"], Group(map(restored, rows))


def task_result(first_id: str, group: Group) -> TaskResult:
    return TaskResult(
        attempts=_attempts(first_id, group),
        seed=group[0].seed,
        row=_row(group),
        opening=digest(_opening(group)),
        rewards=group.rewards,
        by_function=values_by_reward(group),
        weights={
            name: reward_value.weight for episode in group for name, reward_value in episode.reward_values.items()
        },
        dropped=len(group) - len(group.rewards),
    )


def digest(value: Any) -> str:
    """A hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def append_group_summaries(folder: RunFolder, step: int, groups: Sequence[Group]) -> None:
    """Store the summary of a step's groups, which are the first in its file of episodes."""
    rows = []
    line = 0
    for group in groups:
        rows.append(_attempts(f"{file_name(step)}:{line}", group))
        line += len(group)
    append_line(folder.groups_file, {"step": step, "groups": rows})


def append_task_results(folder: RunFolder, episodes: Sequence[Mapping[str, Any]], *, start: int, end: int) -> None:
    """Store the results of the episodes that an evaluation has added to its file, between these byte offsets."""
    results = [task_result("", group) for _, group in groups_in({"id": "", **episode} for episode in episodes)]
    append_line(folder.groups_file, {"start": start, "end": end, "results": [vars(result) for result in results]})


def evaluation_results(folder: RunFolder, name: str, size: int) -> list[TaskResult]:
    """The results in an evaluation's file of `size` bytes. Its episodes are read only if they are not summarised."""
    rows = read_lines(folder.groups_file, skip_damaged=True) if folder.read().method == "eval" else []
    by_start = {row.get("start"): row for row in rows}  # a later line replaces an earlier one, as its episodes did
    results = []
    offset = 0
    line = 0
    with suppress(KeyError, TypeError):
        while offset < size:
            row = by_start.pop(offset)
            for values in row["results"]:
                attempts = Attempts(*values["attempts"])._replace(episode=f"{name}:{line}")
                results.append(TaskResult(**values | {"attempts": attempts}))
                line += attempts.scored + values["dropped"]
            offset = row["end"]
    if offset != size:
        return [task_result(first_id, group) for first_id, group in groups_in(folder.episodes.of_file(name))]
    return results


def training_attempts(folder: RunFolder, last_step: int) -> list[Attempts]:
    """The attempts at each task over a run's steps. A step with no summary, as in format 1, has its episodes read."""
    # A resumed run repeats steps, and then the later line counts.
    summaries = {row.get("step"): row.get("groups") for row in read_lines(folder.groups_file, skip_damaged=True)}
    totals: dict[tuple[str, int], Attempts] = {}
    for step in range(1, last_step + 1):
        if summaries.get(step) is None:
            groups = groups_in(folder.episodes.of_file(file_name(step)))
            of_step = [_attempts(first_id, group) for first_id, group in groups if group[0].fate != "stale"]
        else:
            of_step = [Attempts(*values) for values in summaries[step] or ()]
        for latest in of_step:
            earlier = totals.get((latest.env, latest.task))
            totals[latest.env, latest.task] = _joined(earlier, latest) if earlier else latest
    return list(totals.values())


def _joined(earlier: Attempts, latest: Attempts) -> Attempts:
    return latest._replace(
        scored=earlier.scored + latest.scored,
        successes=earlier.successes + latest.successes,
        total_reward=earlier.total_reward + latest.total_reward,
    )


def _attempts(first_id: str, group: Group) -> Attempts:
    prompt = Task(_row(group) or {}).get("prompt")
    text = prompt if isinstance(prompt, str) and prompt.strip() not in ("", NOT_STORED) else _opening(group)
    return Attempts(
        env=group[0].env,
        task=group[0].task,
        episode=first_id,
        prompt=text[:_EXCERPT_CHARACTERS],
        scored=len(group.rewards),
        successes=sum(map(has_full_reward, group)),
        total_reward=sum(group.rewards),
    )


def _opening(group: Group) -> str:
    """The first user message after the preamble, from any episode that got so far."""
    messages = (message for episode in group for message in episode.messages[episode.preamble_length :])
    return next((message["content"] or "" for message in messages if message["role"] == "user"), "")


def _row(group: Group) -> dict[str, Any] | None:
    """The fields of a group's task. An episode that failed in its reset does not know them."""
    return next((episode.task_fields for episode in group if episode.task_fields is not None), None)
