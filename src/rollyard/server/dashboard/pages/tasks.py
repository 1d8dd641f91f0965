"""The pages that go through a run task by task: which always or never succeed, and each before and after training."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, get_args

from rollyard.control import reports
from rollyard.control.operation import Number, threaded
from rollyard.errors import NotFound
from rollyard.records import LIVE_STATES, Run
from rollyard.rl.summaries import reports_by_env
from rollyard.rl.task_results import Attempts, training_attempts
from rollyard.server.dashboard.pages.episodes import TaskSplit, damage_at
from rollyard.server.dashboard.pages.request import PageRequest, View
from rollyard.server.dashboard.pages.run_header import run_view
from rollyard.store.files import Damaged
from rollyard.store.runs import RunFolder

Success = Literal["never", "sometimes", "always", "unscored"]


async def list_tasks(request: PageRequest) -> View:
    """List the training tasks over all steps, or the latest evaluation's, by how often they have succeeded."""
    run, folder = await request.find_run()
    sources = get_args(TaskSplit) if run.method == "rl" else ("held-out",)
    chosen = request.param("source", TaskSplit)
    source = chosen if chosen in sources else sources[0]
    evaluations = reports.evaluations_of(run)
    latest = [each for each in evaluations if each.report.step == evaluations[-1].report.step]
    if source == "training":
        attempts = await threaded(training_attempts)(folder, run.step)
    else:
        attempts = [result.attempts for each in latest for result in await threaded(each.results)()]
    by_success = await _by_success(attempts)
    success = request.param("success", Success) or next((key for key in by_success if by_success[key]), "never")
    page = request.page_of(by_success[success])
    return await run_view(
        request,
        "tasks",
        run,
        sources=sources,
        source=source,
        evaluated_step=latest[0].report.step if latest else None,
        counts={key: len(tasks) for key, tasks in by_success.items()},
        success=success,
        tasks=page.items,
        next_page_url=request.next_page_url(page),
    )


@threaded
def _by_success(attempts: Sequence[Attempts]) -> dict[str, list[Attempts]]:
    """The tasks by how often they have earned full reward. The least successful and most tried come first."""
    by_success: dict[str, list[Attempts]] = {key: [] for key in get_args(Success)}
    for task in sorted(attempts, key=lambda task: (task.successes / (task.scored or 1), -task.scored, task.task)):
        if not task.scored:
            by_success["unscored"].append(task)
        elif not task.successes:
            by_success["never"].append(task)
        else:
            by_success["always" if task.successes == task.scored else "sometimes"].append(task)
    return by_success


async def show_before_and_after(request: PageRequest) -> View:
    """Show one held-out task, in a column for the first evaluation and a column for the latest."""
    run, folder = await request.find_run()
    evaluations = reports.evaluations_of(run)
    envs = list(reports_by_env(each.report for each in evaluations))
    env = request.param("env") or next(iter(envs), None)
    task = request.param("task", Number) or 0
    of_env = [each for each in evaluations if each.report.env == env]
    if envs and not of_env:
        raise NotFound(f'{run.id} was not evaluated on "{env}"')
    if not of_env:
        return await run_view(request, "task", run, columns=[], not_evaluated=await why_not_evaluated(run, folder))

    first_and_latest = [of_env[0], of_env[-1]] if len(of_env) > 1 else of_env
    columns = [(each.report, await threaded(folder.episodes.group)(each.file, task)) for each in first_and_latest]
    damaged = [damage for each in first_and_latest for damage in await damage_at(run, folder, each.report.step)]
    if not any(group for _, group in columns):
        raise NotFound("; ".join([f"there is no held-out task {task}", *damaged]))
    first_report, first_group = columns[0]
    return await run_view(
        request,
        "task",
        run,
        columns=columns,
        envs=envs,
        env=env,
        task=task,
        task_count=first_report.episodes // max(1, len(first_group)),
        comparison=(await reports.before_and_after(request.control, run)).get(env or ""),
        damaged=damaged,
    )


@threaded
def why_not_evaluated(run: Run, folder: RunFolder) -> str:
    """Why a run has no evaluation on an environment, or nothing if it has one."""
    if reports.evaluations_of(run):
        return ""
    held_out = folder.held_out()
    if not run.envs and not held_out:
        return "It has no environment to be evaluated on."
    if held_out == [] or (held_out is None and run.state == "completed"):
        return "Its environment has no eval_tasks."
    if run.state not in LIVE_STATES:
        return f"It {run.state} before it had finished an evaluation."
    if held_out is None:
        return "It has not started yet."
    with suppress(Damaged):
        settings = folder.settings()
        if settings.eval.base_model:
            return "Its first evaluation is under way."
        first_step = min(settings.eval.every or run.max_steps, run.max_steps)
        return f"With eval.base_model = false, the first evaluation comes after step {first_step}."
    return "Its settings are damaged."
