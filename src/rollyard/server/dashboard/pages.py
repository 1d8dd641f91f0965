"""The dashboard's pages: a handler for each route, which gathers the values for its template."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args
from urllib.parse import urlencode

from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request

from rollyard.checks.diagnosis import time_spent
from rollyard.control import leases, results, run_index, runs, searches, versions
from rollyard.control.operation import Caller, LocalBackend, Number, Page, Text, threaded
from rollyard.control.search_charts import search_charts
from rollyard.errors import InputError, NotFound
from rollyard.records import Fate, Outcome, Report, Run, State
from rollyard.server.dashboard import curves, tokens
from rollyard.store.damage import ALL_STEPS, episode_damage
from rollyard.store.episodes import file_name
from rollyard.store.files import Damaged
from rollyard.store.runs import RunFolder

_PAGE_SIZE = 50
_MAX_COMPARED_RUNS = 8
_MAX_GROUP_EPISODES = 32
_MAX_LOG_LINES = 500
_MAX_LEASES = 200
_MAX_RECENT_RUNS = 10


@dataclass(frozen=True)
class PageRequest:
    """An authenticated request for a page."""

    http: Request
    caller: Caller
    form: Mapping[str, str]

    @property
    def backend(self) -> LocalBackend:
        """Runs operations with the rights of the signed-in token."""
        return LocalBackend(self.caller)

    def param(self, name: str, annotation: Any = Text) -> Any:
        """Read a parameter from the path, the form or the query, as the given type. A missing or empty one is None."""
        text = self.http.path_params.get(name) or self.form.get(name) or self.http.query_params.get(name)
        if not text:
            return None
        try:
            return TypeAdapter(annotation).validate_python(text)
        except ValidationError as error:
            raise InputError(f"{name}: {error.errors()[0]['msg']}") from None

    def next_page_url(self, page: Page[Any]) -> str | None:
        """The link to the next page of a list, with the same filters, or None on the last page."""
        if not page.next:
            return None
        return "?" + urlencode({**self.http.query_params, "cursor": page.next})

    @threaded
    def find_run(self, name: str | None = None) -> tuple[Run, RunFolder]:
        """Find the run of this name or id, by default the one in the `run` parameter."""
        folder = run_index.find(self.caller, name or self.param("run"))
        return folder.current(), folder


class View(NamedTuple):
    """A template's file name, and the values to render it with."""

    template: str
    values: dict[str, Any]


PageHandler = Callable[[PageRequest], Awaitable[View | str]]
"""Returns a view to render, or a URL to redirect to."""


def _view(template: str, **values: Any) -> View:
    return View(f"{template}.html", values)


async def list_runs(request: PageRequest) -> View:
    filters = {"state": request.param("state", State), "name": request.param("name")}
    cursor = request.param("cursor", Number)
    page = await request.backend.call(runs.list_runs, **filters, cursor=cursor, limit=_PAGE_SIZE)
    return _view(
        "runs", runs=page.items, next_page_url=request.next_page_url(page), filters=filters, states=get_args(State)
    )


async def show_run(request: PageRequest) -> View:
    run, folder = await request.find_run()
    steps = await threaded(folder.metrics)()
    return _view(
        "run",
        run=run,
        last_step=steps[-1] if steps else None,
        episode_count=sum(step.get("episodes", 0) for step in steps),
        seconds_by_phase=time_spent(steps),
        diagnoses=await request.backend.call(results.diagnose_run, run.id),
        charts=await threaded(curves.run_charts)(run, steps),
    )


async def show_settings(request: PageRequest) -> View:
    run, folder = await request.find_run()
    checkpoints = await request.backend.call(results.list_checkpoints, run.id)
    try:
        settings = (await threaded(folder.settings)()).as_toml()
    except Damaged as error:
        settings = str(error)
    return _view("settings", run=run, settings=settings, checkpoints=checkpoints)


async def show_log(request: PageRequest) -> View:
    run, _ = await request.find_run()
    search = request.param("search")
    page = await request.backend.call(results.read_logs, run.id, tail=_MAX_LOG_LINES, search=search)
    return _view("log", run=run, lines=page.lines, max_lines=_MAX_LOG_LINES, search=search)


async def stop_run(request: PageRequest) -> str:
    run = await request.backend.call(runs.stop_run, request.param("run"))
    return f"/runs/{run.id}"


async def resume_run(request: PageRequest) -> str:
    run = await request.backend.call(runs.resume_run, request.param("run"), request.param("max_steps", runs.Steps))
    return f"/runs/{run.id}"


async def compare_runs(request: PageRequest) -> View:
    """Show several runs on the same charts, with the settings in which they differ."""
    names = list(dict.fromkeys(name for name in request.http.query_params.getlist("run") if name))
    if not 2 <= len(names) <= _MAX_COMPARED_RUNS:
        raise InputError(f"tick from 2 to {_MAX_COMPARED_RUNS} runs to compare")
    runs_and_folders = [await request.find_run(name) for name in names]
    compared = [run for run, _ in runs_and_folders]
    settings = [await request.backend.call(results.read_settings, run.id) for run in compared]
    runs_and_steps = [(run, await threaded(folder.metrics)()) for run, folder in runs_and_folders]
    charts = await threaded(curves.comparison_charts)(runs_and_steps)
    return _view(
        "compare", runs=compared, charts=charts, differences=_differences(settings), run_label=curves.run_label
    )


async def list_episodes(request: PageRequest) -> View:
    run, _ = await request.find_run()
    filter_types = {"step": Number, "outcome": Outcome, "fate": Fate, "min_reward": float, "max_reward": float}
    filters = {name: request.param(name, annotation) for name, annotation in filter_types.items()}
    cursor = request.param("cursor")
    page = await request.backend.call(results.list_episodes, run.id, **filters, cursor=cursor, limit=_PAGE_SIZE)
    return _view(
        "episodes",
        run=run,
        episodes=page.items,
        damaged=page.damaged,
        next_page_url=request.next_page_url(page),
        filters=filters,
        outcomes=get_args(Outcome),
        fates=get_args(Fate),
    )


async def show_group(request: PageRequest) -> View:
    """Show an episode beside the others of its group. Of a large group, show a slice that includes the episode."""
    run, _, group, episode = await _find_episode(request)
    start = max(0, group.index(episode) + 1 - _MAX_GROUP_EPISODES)
    shown = group[start : start + _MAX_GROUP_EPISODES]
    return _view("group", run=run, group=shown, group_size=len(group), episode=episode)


async def show_tokens(request: PageRequest) -> View:
    run, folder, _, episode = await _find_episode(request)
    lazy_turns = tokens.turn_views(episode, folder.tokenizer)
    turns = await threaded(list)(lazy_turns)  # so that the decoding happens off the event loop
    return _view("tokens", run=run, episode=episode, turns=turns)


async def show_task(request: PageRequest) -> View:
    """Show one held-out task, in a column for the first evaluation and a column for the latest."""
    run, folder = await request.find_run()
    envs = list(dict.fromkeys(report.env for report in run.evals if report.episodes))
    env = request.param("env") or next(iter(envs), None)
    task = request.param("task", Number) or 0
    reports = [report for report in run.evals if report.env == env and report.episodes]
    if not reports:
        return _view("task", run=run, columns=[])

    first_and_latest = [reports[0], reports[-1]] if len(reports) > 1 else reports
    columns = []
    for report in first_and_latest:
        group = await threaded(folder.episodes.group)(_evaluation_file(run, report), task)
        columns.append((report, group))
    damaged = [damage for report in first_and_latest for damage in await _episode_damage(run, folder, report.step)]
    if not any(group for _, group in columns):
        raise NotFound("; ".join([f"there is no held-out task {task}", *damaged]))
    first_report, first_group = columns[0]
    task_count = first_report.episodes // max(1, len(first_group))
    return _view(
        "task", run=run, columns=columns, envs=envs, env=env, task=task, task_count=task_count, damaged=damaged
    )


async def list_environments(request: PageRequest) -> View:
    page = await request.backend.call(versions.list_environments, cursor=request.param("cursor"), limit=_PAGE_SIZE)
    lease_page = await request.backend.call(leases.list_leases, limit=_MAX_LEASES)
    return _view("environments", environments=page.items, next_page_url=request.next_page_url(page), leases=lease_page)


async def show_environment(request: PageRequest) -> View:
    project = request.param("project")
    name = request.param("name")
    page = await request.backend.call(
        versions.list_versions, project, name, request.param("cursor", Number), _PAGE_SIZE
    )
    recent_runs = await request.backend.call(runs.list_runs, env=f"{project}/{name}", limit=_MAX_RECENT_RUNS)
    return _view(
        "environment",
        name=f"{project}/{name}",
        versions=page.items,
        next_page_url=request.next_page_url(page),
        runs=recent_runs.items,
    )


async def list_searches(request: PageRequest) -> View:
    page = await request.backend.call(searches.list_searches, request.param("cursor"), _PAGE_SIZE)
    return _view("searches", searches=page.items, next_page_url=request.next_page_url(page))


async def show_search(request: PageRequest) -> View:
    search = await request.backend.call(searches.get_search, request.param("id"))
    return _view("search", search=search, charts=search_charts(search) if search.best else [])


async def _find_episode(request: PageRequest) -> tuple[Run, RunFolder, list[dict[str, Any]], dict[str, Any]]:
    """Return the run, its folder, the group and the episode that the request's path names."""
    run, folder = await request.find_run()
    episode_id = request.param("episode")
    group = await threaded(folder.episodes.group_of)(episode_id)
    for episode in group:
        if episode["id"] == episode_id:
            return run, folder, group, episode
    damaged = [damage for damage in await _episode_damage(run, folder) if episode_id.partition(":")[0] in damage]
    raise NotFound("; ".join([f'run {run.id} has no episode "{episode_id}"', *damaged]))


@threaded
def _episode_damage(run: Run, folder: RunFolder, step: int | None = None) -> list[str]:
    return episode_damage(folder, run, folder.metrics(), ALL_STEPS if step is None else [step])


def _evaluation_file(run: Run, report: Report) -> str:
    """The name of the file with a report's episodes, which is numbered by the report's place among its step's."""
    envs_at_step = [other.env for other in run.evals if other.step == report.step]
    return file_name(report.step or 0, envs_at_step.index(report.env))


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


ROUTES: list[tuple[str, str, PageHandler]] = [
    ("GET", "/", list_runs),
    ("GET", "/compare", compare_runs),
    ("GET", "/runs/{run}", show_run),
    ("GET", "/runs/{run}/settings", show_settings),
    ("GET", "/runs/{run}/log", show_log),
    ("GET", "/runs/{run}/held-out", show_task),
    ("GET", "/runs/{run}/episodes", list_episodes),
    ("GET", "/runs/{run}/episodes/{episode}", show_group),
    ("GET", "/runs/{run}/episodes/{episode}/tokens", show_tokens),
    ("POST", "/runs/{run}/stop", stop_run),
    ("POST", "/runs/{run}/resume", resume_run),
    ("GET", "/environments", list_environments),
    ("GET", "/environments/{project}/{name}", show_environment),
    ("GET", "/searches", list_searches),
    ("GET", "/searches/{id}", show_search),
]
