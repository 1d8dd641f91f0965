"""Operations that read a stored evaluation: one that stands alone, or one of a training run's.

A reference to one is its id or name; or RUN, RUN@STEP or RUN@best. RUN means the run's latest evaluation, and RUN@0 the
one before training.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from rollyard.config import LimitOverrides, RewardRules
from rollyard.control import results, run_index
from rollyard.control.names import checkpoint_name
from rollyard.control.operation import Caller, ControlPlane, Text, operation, threaded
from rollyard.errors import InputError, NotFound
from rollyard.records import Report, Run
from rollyard.rl.comparison import Comparison, Side, compare
from rollyard.rl.subsets import subsets
from rollyard.rl.summaries import reports_by_env
from rollyard.rl.task_results import TaskResult, evaluation_results
from rollyard.store.episodes import evaluation_files
from rollyard.store.files import Damaged
from rollyard.store.runs import RunFolder


@dataclass(frozen=True)
class StoredEvaluation:
    """An evaluation's report, with its run and the name of the file that holds its episodes."""

    run: Run
    report: Report
    file: str

    @property
    def reference(self) -> str:
        return self.run.id if self.run.method == "eval" else f"{self.run.id}@{self.report.step}"

    def results(self) -> Sequence[TaskResult]:
        """How each task went, in the tasks' order."""
        return _results(self.run.id, self.file, RunFolder(self.run.id).episodes.stamp(self.file))


@operation("GET", "/runs/{run}/report")
@threaded
def get_report(caller: Caller, run: Text, env: Text | None = None, by: Text | None = None) -> Report:
    """Get the report of an evaluation, or of RUN's latest or RUN@STEP's. `by` adds means by a field of the tasks."""
    [evaluation] = _select_env([find_evaluations(caller, run)], env)
    if not by:
        return evaluation.report
    return replace(evaluation.report, by={by: subsets(evaluation.results(), by)})


@operation("GET", "/comparison")
@threaded
def compare_evaluations(
    caller: Caller, a: Text, b: Text, env: Text | None = None, reward: Text | None = None
) -> Comparison:
    """Compare two evaluations, paired by task. Each is an evaluation, a RUN for its latest one, or RUN@STEP.

    `env` chooses among a run's environments. `reward` names one reward function, to compare in place of the total.
    """
    first, second = _select_env([find_evaluations(caller, a), find_evaluations(caller, b)], env)
    if first.reference == second.reference:
        raise InputError(f"both are {first.reference}: for a run before and after training, compare RUN@0 RUN")
    sides = [Side(each.reference, each.report.env, each.results()) for each in (first, second)]
    for side in sides:
        if not side.results:
            raise NotFound(f"the episodes of {side.label} are missing or damaged, so it cannot be compared")
    comparison = compare(sides[0], sides[1], reward)
    notes = [*_notes("A", a, first), *_notes("B", b, second), *_notes_on_settings(first, second), *comparison.notes]
    if bare_name(first.report.env) != bare_name(second.report.env):
        notes.append(f"The environments differ: A is on {first.report.env}, and B on {second.report.env}")
    return replace(comparison, notes=notes)


async def before_and_after(control: ControlPlane, run: Run) -> dict[str, Comparison]:
    """A run's latest evaluation compared with the one before training, for each environment that has both."""
    comparisons = {}
    for env, reports in reports_by_env(report for report in run.evals if report.episodes).items():
        if env and len(reports) > 1 and reports[0].step == 0:
            with suppress(InputError):  # no task was scored in both, or their episodes are lost
                latest = f"{run.id}@{reports[-1].step}"
                comparisons[env] = await control.call(compare_evaluations, f"{run.id}@0", latest, env)
    return comparisons


def evaluations_of(run: Run) -> list[StoredEvaluation]:
    """A run's evaluations on environments, oldest first."""
    return [StoredEvaluation(run, report, file) for file, report in evaluation_files(run.evals).items()]


def find_evaluations(caller: Caller, reference: str) -> list[StoredEvaluation]:
    """The evaluations that a reference names: one for each environment."""
    name, step_name = checkpoint_name(reference)
    folder = run_index.find(caller, name)
    evaluations = evaluations_of(folder.current())
    if not evaluations:
        raise NotFound(f"{folder.id} has no evaluation on an environment: `rollyard eval ENV --model RUN` makes one")
    steps = sorted({evaluation.report.step or 0 for evaluation in evaluations})
    if step_name == "last":
        step_name = str(steps[-1])
    elif step_name == "best":
        step_name = str(results.resolve_step(folder, step_name))
    found = [evaluation for evaluation in evaluations if str(evaluation.report.step or 0) == step_name]
    if not found:
        raise NotFound(f'{folder.id} has no evaluation at step "{step_name}", but at: {", ".join(map(str, steps))}')
    return found


def bare_name(env: str | None) -> str:
    """An environment's name without its project and version, which a folder and its deployed versions share."""
    return (env or "").rpartition("/")[2].partition("@")[0]


def _select_env(sides: Sequence[Sequence[StoredEvaluation]], env: str | None) -> list[StoredEvaluation]:
    """From each side, the evaluation on `env`. Without `env`, only one environment may be possible."""
    if not env and all(len(side) == 1 for side in sides):
        return [side[0] for side in sides]
    if not env:
        shared = set.intersection(*({bare_name(each.report.env) for each in side} for side in sides))
        if len(shared) != 1:
            names = sorted({each.report.env or "" for side in sides for each in side})
            raise InputError(f"choose one of the environments, with --env: {', '.join(names)}")
        [env] = shared
    chosen = []
    for side in sides:
        exact = [each for each in side if each.report.env == env]
        matches = exact or [each for each in side if bare_name(each.report.env) == bare_name(env)]
        if len(matches) != 1:
            listed = ", ".join(each.report.env or "" for each in side)
            raise InputError(f'"{env}" is not one of the environments of {side[0].reference}: {listed}')
        chosen.append(matches[0])
    return chosen


def _notes(letter: str, reference: str, evaluation: StoredEvaluation) -> Iterator[str]:
    """Say if an evaluation is unfinished, is older than its run's weights, or has lost episodes."""
    run = evaluation.run
    report = evaluation.report
    if run.method == "eval":
        if run.step < run.max_steps:
            yield f"{letter} has finished only {run.step} of its {run.max_steps} tasks"
    elif "@" not in reference and report.step != run.step:
        when = f"after step {report.step}" if report.step else "before training"
        yield f"{letter} has reached step {run.step}, but was last evaluated {when}"
    readable = sum(len(result.rewards) + result.dropped for result in evaluation.results())
    if readable < report.episodes:
        yield f"{letter} has lost {report.episodes - readable} of its {report.episodes} episodes to a damaged file"


def _notes_on_settings(a: StoredEvaluation, b: StoredEvaluation) -> list[str]:
    """Name the settings, other than the model and its prompt, that differ and can change the rewards."""
    try:
        one, other = (RunFolder(each.run.id).settings() for each in (a, b))
    except Damaged:
        return []
    keys = [
        ("sampling", "temperature"),
        ("sampling", "max_tokens"),
        *(("limits", key) for key in LimitOverrides.model_fields),
        *(("rewards", key) for key in RewardRules.model_fields),
    ]
    notes = []
    for table, key in keys:
        value_a, value_b = (getattr(getattr(settings, table), key) for settings in (one, other))
        if value_a != value_b:
            shown_a, shown_b = ("not set" if value is None else value for value in (value_a, value_b))
            notes.append(f"The setting {table}.{key} is {shown_a} in A, and {shown_b} in B")
    return notes


@lru_cache(maxsize=16)
def _results(run_id: str, file: str, stamp: tuple[Path, int, int] | None) -> Sequence[TaskResult]:
    """The cache holds until `stamp`, which has the file's path, size and time, changes."""
    if not stamp:
        return []
    _, size, _ = stamp
    return sorted(evaluation_results(RunFolder(run_id), file, size), key=lambda each: each.attempts.task)
