"""The pages that compare runs and evaluations: their curves and settings, and then task by task."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from rollyard.control import reports, results
from rollyard.control.names import checkpoint_name
from rollyard.control.operation import threaded
from rollyard.errors import InputError
from rollyard.records import Run
from rollyard.rl.comparison import Comparison
from rollyard.rl.summaries import RunScore, run_scores
from rollyard.server.dashboard import curves
from rollyard.server.dashboard.pages.episodes import find_episode
from rollyard.server.dashboard.pages.request import PageRequest, View, view
from rollyard.server.dashboard.pages.runs import without_training_keys

_MAX_COMPARED_RUNS = 8


async def compare_runs(request: PageRequest) -> View:
    """Show several runs on the same charts, with their scores and the settings in which they differ. Oldest first."""
    names = list(dict.fromkeys(name for name in request.http.query_params.getlist("run") if name))
    if not 2 <= len(names) <= _MAX_COMPARED_RUNS:
        raise InputError(f"tick from 2 to {_MAX_COMPARED_RUNS} runs to compare")
    runs_and_folders = [await request.find_run(name) for name in reversed(names)]  # a list has the newest first
    runs_and_folders.sort(key=lambda pair: pair[0].created)
    compared = [run for run, _ in runs_and_folders]
    settings = [await _settings(request, run) for run in compared]
    if any(run.method == "eval" for run in compared):
        settings = [without_training_keys(values) | {"system prompt": values["system prompt"]} for values in settings]
    runs_and_steps = [(run, await threaded(folder.metrics)()) for run, folder in runs_and_folders]
    trained = [(run, steps) for run, steps in runs_and_steps if run.method != "eval"]
    scores = _scores_by_env(compared)
    return view(
        "compare",
        runs=compared,
        scores=scores,
        comparisons=await _paired(request, compared, scores),
        charts=await threaded(curves.comparison_charts)(trained),
        differences=_differences(settings),
    )


async def compare_tasks(request: PageRequest) -> View:
    """Show the tasks that B has won and lost against A."""
    chosen = {name: request.param(name) for name in ("a", "b", "env", "reward")}
    if not (chosen["a"] and chosen["b"]):
        return view("compare_tasks", chosen=chosen, comparison=None, problem=None)
    try:
        comparison = await request.control.call(reports.compare_evaluations, **chosen)
    except InputError as error:
        return view("compare_tasks", chosen=chosen, comparison=None, problem=str(error))
    shown = request.param("show", Literal["won", "lost"]) or ("lost" if comparison.lost else "won")
    page = request.page_of(getattr(comparison, shown))
    return view(
        "compare_tasks",
        chosen=chosen,
        comparison=comparison,
        problem=None,
        labels=[await _label(request, reference) for reference in (comparison.a, comparison.b)],
        shown=shown,
        changes=page.items,
        next_page_url=request.next_page_url(page),
    )


async def compare_episodes(request: PageRequest) -> View:
    """Show one task's episodes in two evaluations, side by side."""
    columns = []
    for side in "ab":
        reference = request.param(side)
        episode = request.param(f"episode_{side}")
        if not (reference and episode):
            raise InputError("choose a task from a comparison")
        run, _, group, _ = await find_episode(request, checkpoint_name(reference)[0], episode)
        columns.append((await _label(request, reference), run, group))
    return view("compare_task", columns=columns, a=request.param("a"), b=request.param("b"))


async def _label(request: PageRequest, reference: str) -> str:
    """What to call an evaluation, given its id or RUN@STEP."""
    name, step = checkpoint_name(reference)
    run, _ = await request.find_run(name)
    if run.method == "eval" or not step.isdecimal():
        return curves.run_label(run)
    return f"{curves.run_label(run)} after step {step}" if int(step) else f"{curves.run_label(run)} before training"


async def _settings(request: PageRequest, run: Run) -> dict[str, Any]:
    """A run's settings, with the text of its system prompt in place of the path of its own copy."""
    settings = await request.control.call(results.read_settings, run.id)
    settings.pop("system_prompt_file", None)
    return settings | {"system prompt": await request.control.call(results.read_system_prompt, run.id) or None}


def _scores_by_env(runs: Sequence[Run]) -> dict[str, list[RunScore | None]]:
    """Each run's score, for each environment that any of them has. A folder and its versions count as one."""
    table: dict[str, list[RunScore | None]] = {}
    for index, run in enumerate(runs):
        scores = run_scores(run)
        bare_names = [reports.bare_name(score.env) for score in scores]
        for score, bare_name in zip(scores, bare_names, strict=True):
            name = bare_name if bare_names.count(bare_name) == 1 else score.env or ""
            table.setdefault(name, [None] * len(runs))[index] = score
    return table


async def _paired(
    request: PageRequest, runs: Sequence[Run], scores: Mapping[str, Sequence[RunScore | None]]
) -> list[tuple[Run, str, Comparison | str]]:
    """Each later run against the first, on each environment that both have: the comparison, or why there is none."""
    found: list[tuple[Run, str, Comparison | str]] = []
    for env, (baseline, *others) in scores.items():
        for run, score in zip(runs[1:], others, strict=True):
            if env and baseline and score:
                try:
                    comparison = await request.control.call(reports.compare_evaluations, runs[0].id, run.id, env)
                    found.append((run, env, comparison))
                except InputError as error:
                    found.append((run, env, str(error)))
    return found


def _differences(settings_of_runs: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each run's value for every setting on which the runs differ, except their names."""
    flattened = [dict(_flatten(settings)) for settings in settings_of_runs]
    keys = {key for settings in flattened for key in settings} - {"name"}
    differences = {}
    for key in sorted(keys):
        values = [settings.get(key) for settings in flattened]
        if len({json.dumps(value) for value in values}) > 1:
            differences[key] = values
    return differences


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings under dotted keys, such as `eval.every`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
