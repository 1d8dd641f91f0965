"""Comparing two evaluations, task by task.

Tasks differ from each other far more than two models do on one task. Pairing takes that variation out, so a
difference can be clear although the two evaluations' own intervals overlap.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from rollyard.env.task_fields import NOT_STORED
from rollyard.env.tasks import Task
from rollyard.errors import InputError, suggest
from rollyard.rl.task_results import TaskResult, digest

_MIN_TASKS_FOR_TEST = 4
_CONFIDENCE = 0.95

_Pair = tuple[TaskResult, TaskResult]


@dataclass(frozen=True)
class TaskChange:
    """A task on which two evaluations' mean rewards differ."""

    task: int
    """Its index in B."""
    prompt: str
    a: float
    b: float
    episode_a: str
    """The id of one of its episodes in A."""
    episode_b: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Two evaluations, A and B, on the tasks that both have scored. Each task counts once."""

    a: str
    """The id of an evaluation, or RUN@STEP."""
    b: str
    env: str | None
    tasks: int
    reward_a: float
    reward_b: float
    difference: float
    """B's mean minus A's."""
    interval: tuple[float, float] | None
    """The 95% confidence interval of `difference`. None, as is `p_value`, if there are too few tasks."""
    p_value: float | None
    """The chance of a difference as large as this, in either direction, if A and B were equally good."""
    won: list[TaskChange]
    """The tasks on which B is ahead, the largest change first."""
    lost: list[TaskChange]
    notes: list[str]
    """The ways in which the two evaluations are not alike."""


class Side(NamedTuple):
    """One of the evaluations that are compared."""

    label: str
    env: str | None
    results: Sequence[TaskResult]


class PairedTest(NamedTuple):
    interval: tuple[float, float]
    p_value: float


def compare(a: Side, b: Side, reward: str | None = None) -> Comparison:
    """Compare the total reward, or the reward function of that name. Raises `InputError` if no task is in both."""
    for side in (a, b):
        names = {name for result in side.results for name in result.weights}
        if reward is not None and reward not in names:
            raise InputError(f'{side.label} has no reward "{reward}": {suggest(reward, sorted(names))}')

    def values(result: TaskResult) -> list[float]:
        return result.rewards if reward is None else result.by_function.get(reward, [])

    shared = _pair(a.results, b.results)
    if not shared:
        raise InputError(f"{a.label} and {b.label} have no task in common, so they cannot be compared")
    pairs = [(one, other) for one, other in shared if values(one) and values(other)]
    if not pairs:
        raise InputError(f"{a.label} and {b.label} have no task that both have scored: see their errors")

    changes = [_change(one, other, fmean(values(one)), fmean(values(other))) for one, other in pairs]
    test = paired_test([change.a for change in changes], [change.b for change in changes])
    unequal = [change for change in changes if not math.isclose(change.a, change.b, rel_tol=1e-12, abs_tol=1e-12)]
    unequal.sort(key=lambda change: (-abs(change.b - change.a), change.task))
    return Comparison(
        a=a.label,
        b=b.label,
        env=b.env,
        tasks=len(pairs),
        reward_a=fmean(change.a for change in changes),
        reward_b=fmean(change.b for change in changes),
        difference=math.fsum(change.b - change.a for change in unequal) / len(changes),
        interval=test.interval if test else None,
        p_value=test.p_value if test else None,
        won=[change for change in unequal if change.b > change.a],
        lost=[change for change in unequal if change.b < change.a],
        notes=list(_notes(a, b, shared, scored=len(pairs), is_total=reward is None)),
    )


def paired_test(a: Sequence[float], b: Sequence[float]) -> PairedTest | None:
    """Student's paired t-test of each task's two rewards, with two made-up tasks added: one won, and one lost.

    Without them, a sample in which few tasks changed would claim a precision that it does not have. They change by as
    much as any task did, or by twice the rewards' standard deviation if that is more. For rewards of 0 or 1, this is
    the adjustment of Bonett and Price (2012).
    """
    from scipy.stats import ttest_1samp  # which is slow to import

    if len(a) < _MIN_TASKS_FOR_TEST:
        return None
    differences = np.subtract(b, a)
    change = max(np.abs(differences).max(), 2 * np.std([*a, *b])) if np.ptp([*a, *b]) else 1
    result = ttest_1samp([*differences, change, -change], popmean=0)
    low, high = result.confidence_interval(_CONFIDENCE)
    return PairedTest((float(low), float(high)), float(result.pvalue))


def _change(one: TaskResult, other: TaskResult, mean_a: float, mean_b: float) -> TaskChange:
    attempts = other.attempts
    return TaskChange(attempts.task, attempts.prompt, mean_a, mean_b, one.attempts.episode, attempts.episode)


def _pair(a: Sequence[TaskResult], b: Sequence[TaskResult]) -> list[_Pair]:
    """The tasks that are in both: those with the same fields, and of the rest, those with the same prompt."""
    if not all(any(result.row is not None for result in side) for side in (a, b)):
        return _match(a, b, lambda result: result.opening)
    pairs = _match(a, b, lambda result: digest([result.row, _prompt(result)]))
    if len(pairs) == min(len(a), len(b)):
        return pairs
    paired = {id(result) for pair in pairs for result in pair}
    a_by_prompt = _by_unique_prompt(a)
    for prompt, other in _by_unique_prompt(b).items():
        if prompt in a_by_prompt and id(other) not in paired:
            pairs.append((a_by_prompt[prompt], other))
    return pairs


def _by_unique_prompt(results: Sequence[TaskResult]) -> dict[str, TaskResult]:
    """The tasks whose prompt no other task has, by the hash of that prompt."""
    by_prompt = defaultdict(list)
    for result in results:
        if prompt := _prompt(result):
            by_prompt[digest(prompt)].append(result)
    return {prompt: tasks[0] for prompt, tasks in by_prompt.items() if len(tasks) == 1}


def _match(a: Sequence[TaskResult], b: Sequence[TaskResult], content_of: Callable[[TaskResult], str]) -> list[_Pair]:
    """Pair the tasks that have the same content. Where several have, they must also have the same index."""
    contents_a = [content_of(result) for result in a]
    contents_b = [content_of(result) for result in b]
    repeated = {content for side in (contents_a, contents_b) for content, count in Counter(side).items() if count > 1}

    def key(result: TaskResult, content: str) -> Hashable:
        return (content, result.attempts.task) if content in repeated else content

    a_by_key = {key(result, content): result for result, content in zip(a, contents_a, strict=True)}
    matches = ((a_by_key.get(key(result, content)), result) for result, content in zip(b, contents_b, strict=True))
    return [(one, other) for one, other in matches if one]


def _prompt(result: TaskResult) -> object:
    """A task's `prompt` field or, if that was too large to store, the hash of its first user message."""
    prompt = Task(result.row or {}).get("prompt")
    return result.opening if prompt == NOT_STORED else prompt


def _notes(a: Side, b: Side, shared: Sequence[_Pair], *, scored: int, is_total: bool) -> Iterator[str]:
    if len(shared) < max(len(a.results), len(b.results)):
        yield (
            f"The tasks differ: A has {len(a.results)} and B has {len(b.results)}. "
            f"Only the {len(shared)} that they share are compared"
        )
    edited = sum(one.row is not None and other.row is not None and one.row != other.row for one, other in shared)
    if edited:
        yield f"{edited} of the tasks have the same prompt in both, but differ in another field"
    if any(one.seed != other.seed and one.attempts.task == other.attempts.task for one, other in shared):
        yield "The seeds differ, so a world that draws random numbers did not begin alike in both"
    weights_a, weights_b = (_weights(side) for side in (a, b))
    if is_total and weights_a != weights_b:
        yield f"The rewards differ: A adds up {weights_a}, and B {weights_b}. One that both have can be compared alone"
    dropped_a, dropped_b = (sum(result.dropped for result in side.results) for side in (a, b))
    if dropped_a or dropped_b:
        yield f"Dropped episodes are in no mean: {dropped_a} in A, and {dropped_b} in B"
    if scored < len(shared):
        yield f"{len(shared) - scored} of the tasks have no score in one of the two, and are left out"


def _weights(side: Side) -> str:
    """The reward functions that count, with their weights, in words."""
    weights = {name: weight for result in side.results for name, weight in result.weights.items() if weight}
    return ", ".join(name if weights[name] == 1 else f"{name} x {weights[name]:g}" for name in sorted(weights))
