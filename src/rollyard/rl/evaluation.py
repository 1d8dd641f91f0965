"""Evaluation: playing held-out tasks, and summarising the episodes in a report."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rollyard.config import Settings
from rollyard.records import Group, Report, TaskSetInfo
from rollyard.rl.callbacks import Callback
from rollyard.rl.estimates import interval, pass_all, pass_at
from rollyard.rl.metrics import summarise
from rollyard.rl.rollout.episode import GroupSpec, RolloutRunner, TaskSetT
from rollyard.rl.rollout.groups import derive_seed, play_groups

_DEFAULT_NUM_TASKS = 64
"""How many tasks to evaluate on if they are endless and `eval.num_tasks` is not set."""


def task_count(tasks: TaskSetInfo, settings: Settings) -> int:
    """How many tasks an evaluation plays."""
    limits = [limit for limit in (tasks.size, settings.eval.num_tasks) if limit]
    return min(limits, default=_DEFAULT_NUM_TASKS)


async def play_tasks(
    runner: RolloutRunner[TaskSetT],
    tasks: TaskSetT,
    settings: Settings,
    callback: Callback,
    *,
    finished: Sequence[Group] = (),
    on_group: Callable[[Group], None] = lambda _: None,
) -> list[Group]:
    """Play a group for each evaluation task but those that are `finished` already. Returns all, in the tasks' order.

    The seeds depend only on the settings, so two evaluations of one run differ only in the weights.
    """
    indices = sorted(set(range(task_count(tasks, settings))) - {group[0].task for group in finished})
    specs = [GroupSpec(tasks, task, derive_seed(settings.seed, "eval", task)) for task in indices]
    size = settings.eval.group_size

    callback.phase(f"Evaluating on {tasks.name}", len(specs) * size)
    played = await play_groups(
        runner, specs, size, callback.episode, on_group=lambda group: on_group(with_fates(group))
    )
    return sorted([*finished, *map(with_fates, played)], key=lambda group: group[0].task)


def with_fates(group: Group) -> Group:
    return Group(replace(episode, fate="dropped" if episode.reward is None else "evaluated") for episode in group)


def report_of(groups: Sequence[Group], env: str | None, step: int | None = None) -> Report:
    """The report of an evaluation's groups."""
    episodes = [episode for group in groups for episode in group]
    return replace(
        summarise(episodes, env=env, step=step),
        interval=interval(groups),
        pass_at=pass_at(groups),
        pass_all=pass_all(groups),
    )
