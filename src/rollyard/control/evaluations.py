"""Operations that store an evaluation which stands alone.

It is played by its client, wherever that is, and kept as a run whose method is "eval". The client sends the groups as
they finish, and its report so far every few seconds, which also shows that it is alive.
"""

import json
import shutil
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from rollyard.base.validation import validate
from rollyard.config import Settings
from rollyard.control import run_index, runs
from rollyard.control.operation import Caller, Number, Text, operation, threaded
from rollyard.control.results import Offset
from rollyard.errors import Conflict, InputError, one_line
from rollyard.records import Report, Run
from rollyard.rl.task_results import append_task_results
from rollyard.store.episode_format import SentEpisode
from rollyard.store.episodes import file_name
from rollyard.store.files import Damaged, now
from rollyard.store.runs import RECORD_DAMAGED, RunFolder

EPISODES_FILE = file_name(0, 0)
MAX_EPISODES_BYTES = 128 << 20
"""The most that one request may add, and so the max size of a group."""


@dataclass(frozen=True)
class EvaluationStatus:
    """What the client of an evaluation needs to know in order to go on."""

    offset: int
    """Where the next episodes belong."""
    is_stop_requested: bool


@operation("POST", "/evaluations")
@threaded
def create_evaluation(
    caller: Caller, settings: dict[str, Any], tasks: runs.Steps, system_prompt: str | None = None
) -> Run:
    """Begin to store an evaluation of this many tasks. Its settings are only kept, and never acted on."""
    from rollyard.control import admission

    given = validate(Settings, settings)
    if len(given.env) != 1 or not (given.model + "".join(given.env_ids)).isprintable():
        raise InputError("an evaluation's settings must name its model, and one environment")
    project = admission.choose_project(caller, given)
    caller.require(project, write=True)
    folder = runs.new_folder()
    run = Run(
        id=folder.id,
        name=given.name,
        state="running",
        project=project,
        model=given.model,
        created=now(),
        folder="",
        method="eval",
        envs=[given.env[0].id],
        max_steps=tasks,
    )
    try:
        folder.log.touch()
        folder.save_settings(given, system_prompt)
        folder.save(run)
        folder.record_inputs()
        run_index.add(run, run.envs)
    except BaseException:
        shutil.rmtree(folder.path)
        raise
    return folder.read()


@operation("PUT", "/evaluations/{id}/episodes")
@threaded
def add_episodes(caller: Caller, id: Text, offset: Offset, episodes: bytes) -> EvaluationStatus:
    """Store whole groups of episodes, given as JSON Lines, at the `offset` of the last status."""
    folder = _find_running(caller, id)
    try:
        rows = [json.loads(line) for line in episodes.splitlines()]
        for row in rows:
            SentEpisode.model_validate(row)
    except (ValueError, RecursionError) as error:
        raise InputError(f"that is not a list of episodes: {one_line(error):.300}") from None
    if offset > folder.episode_bytes():
        raise Conflict(f"evaluation {folder.id} has fewer episodes than that offset says")
    ordered = [{key: row[key] for key in SentEpisode.model_fields} for row in rows]  # lines are found by their start
    end = folder.episodes.extend(EPISODES_FILE, offset, ordered)
    append_task_results(folder, ordered, start=offset, end=end)
    folder.record_episode_bytes(end)
    return _status(folder)


@operation("PUT", "/evaluations/{id}")
@threaded
def update_evaluation(
    caller: Caller,
    id: Text,
    report: dict[str, Any],
    tasks: Number,
    state: Literal["running", "completed", "stopped", "failed"] = "running",
    reason: Text | None = None,
) -> EvaluationStatus:
    """Store the report of the `tasks` that are finished. Any state but `running` ends the evaluation."""
    folder = _find(caller, id)
    try:
        checked = replace(TypeAdapter(Report).validate_python(report), id=folder.id, step=None)
    except ValidationError as error:
        raise InputError(f"that is not a report: {one_line(error):.300}") from None
    recorded = folder.read().state
    if recorded == "running":
        folder.update(step=tasks, evals=[checked] if checked.episodes else [])
        if state != "running":
            folder.end(state, reason)
        run_index.set_state(folder.id, state)
    elif recorded != state:  # otherwise the request has been repeated
        raise Conflict(f"evaluation {folder.id} has ended")
    return _status(folder)


@operation("POST", "/evaluations/{id}/resume")
@threaded
def resume_evaluation(caller: Caller, id: Text) -> EvaluationStatus:
    """Mark an evaluation that was interrupted as running again, so that its other tasks can be added."""
    folder = _find(caller, id)
    run = folder.current()
    if run.state in ("running", "completed"):
        raise Conflict(f"evaluation {folder.id} is {run.state}: there is nothing to resume")
    if run.reason == RECORD_DAMAGED:  # only the record says how much of the episodes' file to keep
        raise Damaged(f"{folder.record} is missing or damaged, so the evaluation cannot be resumed: start a new one")
    folder.episodes.extend(EPISODES_FILE, folder.episode_bytes(), [])  # drops what a killed writer left
    folder.stop_request.unlink(missing_ok=True)
    folder.update(state="running", reason=None)
    run_index.set_state(folder.id, "running")
    return _status(folder)


def _find(caller: Caller, id: str) -> RunFolder:
    folder = run_index.find(caller, id, write=True)
    if folder.read().method != "eval":
        raise InputError(f"{folder.id} is a training run, not an evaluation")
    return folder


def _find_running(caller: Caller, id: str) -> RunFolder:
    folder = _find(caller, id)
    if folder.read().state != "running":
        raise Conflict(f"evaluation {folder.id} has ended")
    return folder


def _status(folder: RunFolder) -> EvaluationStatus:
    return EvaluationStatus(folder.episode_bytes(), folder.stop_request.exists())
