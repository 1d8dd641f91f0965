"""The lists of runs and evaluations, and the overview, log and settings of one."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args
from urllib.parse import urlencode

import tomli_w

from rollyard.checks.diagnosis import time_spent
from rollyard.config import RolloutSettings
from rollyard.control import reports, results, runs
from rollyard.control.operation import Number, threaded
from rollyard.control.results import Offset
from rollyard.records import Run, State
from rollyard.rl.subsets import values_of_field
from rollyard.rl.summaries import all_keys, checkpoint_score_label
from rollyard.server.dashboard import curves
from rollyard.server.dashboard.histograms import histogram
from rollyard.server.dashboard.pages.request import PAGE_SIZE, PageRequest, View, view
from rollyard.server.dashboard.pages.run_header import run_view
from rollyard.server.dashboard.pages.tasks import why_not_evaluated
from rollyard.store import logs
from rollyard.store.files import Damaged
from rollyard.store.runs import RunFolder

_MAX_LOG_LINES = 500
_MAX_FIELD_VALUES = 50
"""A field with more values than this is no category, and the overview does not offer means by it."""
_SAMPLED_ROWS = 1000


async def list_runs(request: PageRequest) -> View:
    return await _list(request, evaluations=False)


async def list_evaluations(request: PageRequest) -> View:
    return await _list(request, evaluations=True)


async def _list(request: PageRequest, *, evaluations: bool) -> View:
    filters = {name: request.param(name) for name in ("search", "name", "env")}
    filters["state"] = request.param("state", State)
    cursor = request.param("cursor", Number)
    page = await request.control.call(
        runs.list_runs, **filters, cursor=cursor, limit=PAGE_SIZE, evaluations=evaluations
    )
    return view(
        "runs",
        runs=page.items,
        next_page_url=request.next_page_url(page),
        filters=filters,
        states=get_args(State),
        evaluations=evaluations,
    )


async def show_run(request: PageRequest) -> View:
    run, folder = await request.find_run()
    diagnoses = await request.control.call(results.diagnose_run, run.id)
    if run.method == "eval":
        return await run_view(request, "evaluation", run, diagnoses=diagnoses, **await _evaluation(request, run))
    steps = await threaded(folder.metrics)()
    return await run_view(
        request,
        "run",
        run,
        last_step=steps[-1] if steps else None,
        episode_count=sum(step.get("episodes", 0) for step in steps),
        seconds_by_phase=time_spent(steps),
        diagnoses=diagnoses,
        comparisons=await reports.before_and_after(request.control, run),
        not_evaluated=await why_not_evaluated(run, folder),
        charts=await threaded(curves.run_charts)(run, steps),
    )


async def _evaluation(request: PageRequest, run: Run) -> dict[str, object]:
    """The values for the overview of an evaluation that stands alone."""
    if not run.evals:
        return {"report": None}
    [evaluation] = reports.evaluations_of(run)
    task_results = await threaded(evaluation.results)()
    by = request.param("by")
    report = await request.control.call(reports.get_report, run.id, by=by) if by else evaluation.report
    rewards = [reward for result in task_results for reward in result.rewards]
    rows = [result.row for result in task_results[:_SAMPLED_ROWS] if result.row]
    return {"report": report, "bins": histogram(rewards), "fields": _categories(rows), "by": by}


def _categories(rows: Sequence[dict[str, Any]]) -> list[str]:
    """The fields of tasks that sort them into a few subsets. Those of a nested object are named `outer.inner`."""
    names = []
    for name in all_keys(rows):
        inner_names = all_keys(row[name] for row in rows if isinstance(row.get(name), dict))
        names += [f"{name}.{inner}" for inner in inner_names] or [name]
    value_counts = {name: len({value for row in rows for value in values_of_field(row, name)}) for name in names}
    return [name for name, count in value_counts.items() if 1 < count < min(len(rows), _MAX_FIELD_VALUES)]


async def show_settings(request: PageRequest) -> View:
    run, folder = await request.find_run()
    checkpoints = await request.control.call(results.list_checkpoints, run.id)
    try:
        settings = await _settings_text(run, folder)
        prompt = await request.control.call(results.read_system_prompt, run.id)
    except Damaged as error:
        settings = str(error)
        prompt = ""
    score_label = checkpoint_score_label(run, [checkpoint.step for checkpoint in checkpoints])
    return await run_view(
        request, "settings", run, settings=settings, prompt=prompt, checkpoints=checkpoints, score_label=score_label
    )


@threaded
def _settings_text(run: Run, folder: RunFolder) -> str:
    values = folder.settings().as_values()
    return tomli_w.dumps(without_training_keys(values) if run.method == "eval" else values)


def without_training_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that bear on an evaluation."""
    return {key: value for key, value in settings.items() if key in RolloutSettings.model_fields or key == "eval"}


async def show_log(request: PageRequest) -> View:
    """Show the end of the log. The page refreshes from the same offset, so lines are added and none slides away."""
    run, folder = await request.find_run()
    search = request.param("search")
    start = request.param("start", Offset)
    page = None if start is None else await request.control.call(results.read_logs, run.id, start, search=search)
    if not page or page.more:
        start = await _start_of_tail(folder, search)
        page = await request.control.call(results.read_logs, run.id, start, search=search)
    lines = list(page.lines)
    while page.more:  # a search's matches may be far apart
        page = await request.control.call(results.read_logs, run.id, page.offset, search=search)
        lines += page.lines
    refresh_url = "?" + urlencode({"search": search or "", "start": start})
    return await run_view(request, "log", run, lines=lines, is_whole=not start, search=search, refresh_url=refresh_url)


@threaded
def _start_of_tail(folder: RunFolder, search: str | None) -> int:
    return logs.tail_offset(folder.log, _MAX_LOG_LINES, search) if folder.log.is_file() else 0


async def stop_run(request: PageRequest) -> str:
    run = await request.control.call(runs.stop_run, request.param("run"))
    return f"/runs/{run.id}"


async def resume_run(request: PageRequest) -> str:
    run = await request.control.call(runs.resume_run, request.param("run"), request.param("max_steps", runs.Steps))
    return f"/runs/{run.id}"
