"""Operations that create, list, stop, resume and delete runs."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import sqlalchemy as sa
from pydantic import Field

from rollyard.base.home import ensure_home
from rollyard.base.locks import Lock
from rollyard.base.textfiles import read_text
from rollyard.base.validation import validate
from rollyard.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS, IN_MEMORY, Cluster, Settings
from rollyard.control import results, run_index, supervision
from rollyard.control.names import checkpoint_name, with_project
from rollyard.control.operation import Caller, Limit, Number, Page, Text, operation, paginate, threaded
from rollyard.errors import Conflict, InputError, RollyardError
from rollyard.records import LIVE_STATES, Run, State
from rollyard.store.adapters import tokenizer_files
from rollyard.store.damage import damaged_files, verify_resumable
from rollyard.store.database import run_envs, runs, transaction
from rollyard.store.files import now
from rollyard.store.runs import RECORD_DAMAGED, RunFolder
from rollyard.store.verification import OPTIMIZER, PROGRESS, inspect_checkpoint, write_progress

if TYPE_CHECKING:
    from rollyard.sft.formats import Demonstration

log = logging.getLogger(__name__)

MAX_DEMONSTRATIONS_BYTES = 128 << 20
"""The max size, in bytes, of the demonstrations that can be sent to a server."""
_LOCK_RELEASE_WAIT_SECONDS = 15
_KEYS_OF_0_1 = {
    *("checkpoints", "clip", "cluster", "device", "dtype", "env", "eval", "group_size", "groups_per_batch"),
    *("kl_coefficient", "learning_rate", "limits", "lora_rank", "loss", "max_staleness", "max_steps"),
    *("micro_batch_tokens", "model", "name", "num_tasks", "patience", "refill", "remove_constant_reward_groups"),
    *("rewards", "sampling", "seed", "system_prompt_file", "timeouts", "tools", "wandb"),
}
"""The settings that a client of version 0.1 knows."""

Steps = Annotated[int, Field(gt=0, lt=1 << 31)]


@operation("POST", "/runs")
@threaded
def submit_run(caller: Caller, settings: dict[str, Any], system_prompt: str | None = None) -> Run:
    """Start a run in a process of its own. On a server it queues for a slot. `settings` has the keys of train.toml."""
    given = validate(Settings, settings).with_dependent_defaults()
    folder, lock = create(caller, given, system_prompt)
    return _start_or_queue(caller, folder, lock)


@operation("POST", "/runs/sft")
@threaded
def submit_sft_run(
    caller: Caller, settings: dict[str, Any], demonstrations: list[dict[str, Any]], system_prompt: str | None = None
) -> Run:
    """Start a supervised run. `demonstrations` are rows in the format of the sft.data file.

    Errors name a row by its `place` field if it has one, and otherwise by its number.
    """
    from rollyard.sft.formats import parse_row

    given = validate(Settings, settings | {"method": "sft"}).with_dependent_defaults()
    file = given.sft.data or Path("demonstrations")
    given = given.model_copy(update={"sft": given.sft.model_copy(update={"data": file})})
    rows = (
        parse_row(row, str(row.get("place", f"row {number}")), file) for number, row in enumerate(demonstrations, 1)
    )
    folder, lock = create(caller, given, system_prompt, rows)
    return _start_or_queue(caller, folder, lock)


@operation("POST", "/settings")
@threaded
def resolve_settings(caller: Caller, settings: dict[str, Any]) -> dict[str, Any]:
    """Get the settings that a run would have, without starting it. Environment folders are left as they are.

    A key that is newer than version 0.1, whose clients refuse unknown keys, is left out if it has its default.
    """
    from rollyard.control import admission

    given = validate(Settings, settings).with_dependent_defaults()
    client_folders = [id for id in given.env_ids if caller.on_server and id.startswith("/")]
    values = admission.admit(caller, given, undeployed=client_folders).settings.as_values()
    defaults = Settings().as_values()
    return {key: value for key, value in values.items() if key in _KEYS_OF_0_1 or value != defaults.get(key)}


@operation("POST", "/runs/{run}/resume")
@threaded
def resume_run(caller: Caller, run: Text, max_steps: Steps | None = None, cluster: dict[str, Any] | None = None) -> Run:
    """Resume a run in its own process, from its last checkpoint or from the one that `run` names as RUN@STEP.

    `cluster` has keys of [cluster] to change.
    """
    folder, lock = reopen(caller, run, max_steps, cluster)
    return _start_or_queue(caller, folder, lock)


@operation("GET", "/runs")
@threaded
def list_runs(
    caller: Caller,
    state: State | None = None,
    project: Text | None = None,
    env: Text | None = None,
    model: Text | None = None,
    name: Text | None = None,
    cursor: Number | None = None,
    limit: Limit = 100,
    search: Text | None = None,
    evaluations: bool = False,
) -> Page[Run]:
    """List training runs or, with `evaluations`, the evaluations that stand alone. The newest come first.

    `env` is a version, an environment, a folder or a URL. `model` and `name` match any part, ignoring case, and so
    does `search`, of the id, the name, the model or an environment.
    """
    current_state = run_index.current_state()
    conditions = [run_index.visible_to(caller), runs.c.is_evaluation == evaluations]
    if search:
        conditions.append(_mentions(search))
    if state:
        conditions.append(current_state == state)
    if project:
        conditions.append(runs.c.project == project)
    if model:
        conditions.append(runs.c.model.icontains(model, autoescape=True))
    if name:
        conditions.append(runs.c.name.icontains(name, autoescape=True))
    if cursor:
        conditions.append(runs.c.number < cursor)
    if env:
        conditions.append(_uses_env(env))
    with transaction() as database:
        rows = database.execute(runs.select().where(*conditions).order_by(runs.c.number.desc()).limit(limit + 1)).all()
    page = paginate(rows, limit, lambda row: row.number)
    return Page([run_index.read_run(row) for row in page.items], page.next)


@operation("GET", "/runs/{run}")
@threaded
def get_run(caller: Caller, run: Text) -> Run:
    """Get a run by its id, a prefix of its id, or its name."""
    folder = run_index.find(caller, run)
    with transaction() as database:
        row = database.execute(runs.select().where(runs.c.id == folder.id)).one()
        return run_index.read_run(row)


@operation("PUT", "/runs/{run}/stop")
@threaded
def stop_run(caller: Caller, run: Text) -> Run:
    """Ask a run to checkpoint and stop. Its state stays `running` until it has done so."""
    folder = run_index.find(caller, run, write=True)
    if folder.current().state in LIVE_STATES:
        folder.stop_request.touch()
        _stop_if_queued(folder)
    return folder.current()


@operation("DELETE", "/runs/{run}")
@threaded
def delete_run(caller: Caller, run: Text) -> str:
    """Delete a run that has ended, with its checkpoints. Returns its id."""
    folder = run_index.find(caller, run, write=True)
    folder.path.mkdir(parents=True, exist_ok=True)
    with _lock_ended_run(folder, "stop it first"):
        discard(folder)
    return folder.id


def create(
    caller: Caller,
    settings: Settings,
    system_prompt: str | None,
    demonstrations: "Iterable[Demonstration] | None" = None,
) -> tuple[RunFolder, Lock]:
    """Create a queued run. Returns its folder and its lock: no server can start the run until the lock is released."""
    from rollyard.control import admission  # imported late: listing runs needs none of its dependencies
    from rollyard.sft.dataset import write_dataset

    if settings.method == "sft" and demonstrations is None:
        raise InputError("sft.data would be a file on the server: send its rows to /v1/runs/sft")
    admitted = admission.admit(caller, settings)
    settings = admitted.settings
    folder = new_folder()
    lock = folder.claim()
    assert lock
    try:
        folder.log.touch()
        if demonstrations is not None:
            settings = write_dataset(folder.demonstrations, demonstrations, settings)
        folder.save_settings(settings, system_prompt)
        if admitted.start_weights:
            _copy_weights(admitted.start_weights, folder.initial_weights)
        if admitted.teacher_weights:
            _copy_weights(admitted.teacher_weights, folder.teacher_weights)
        run = Run(
            id=folder.id,
            name=settings.name,
            state="queued",
            project=admitted.project,
            model=settings.model,
            created=now(),
            folder="",
            method=settings.method,
            envs=[ref.id for ref in settings.env],
            max_steps=settings.max_steps,
        )
        folder.save(run)
        folder.record_inputs()
        run_index.add(run, settings.env_ids)
    except BaseException:
        shutil.rmtree(folder.path)
        lock.close()
        raise
    return folder, lock


def new_folder() -> RunFolder:
    """Make the empty folder of a run with a new id."""
    folder = RunFolder(f"{time.strftime('%y%m%d')}-{secrets.token_hex(4)}")
    (ensure_home() / "runs" / folder.id).mkdir(parents=True)
    return folder


def reopen(
    caller: Caller, reference: str, max_steps: int | None, cluster: dict[str, Any] | None
) -> tuple[RunFolder, Lock]:
    """Queue an ended run again. Returns its folder and its lock, as `create` does.

    `reference` is RUN, or RUN@STEP to go back to an earlier checkpoint. RUN@0 goes back to the start.
    """
    from rollyard.control import admission

    name, step_name = checkpoint_name(reference)
    folder = run_index.find(caller, name, write=True)
    lock = _lock_ended_run(folder, "there is nothing to resume")
    try:
        run = folder.read()
        if run.method == "eval":
            raise InputError(f"{run.id} is an evaluation: repeat its `rollyard eval` command, with --resume {run.id}")
        settings = folder.settings()
        last_step = max(folder.expected_checkpoints(), default=0)
        named_steps = {"0": 0, "last": last_step}
        step = named_steps[step_name] if step_name in named_steps else results.resolve_step(folder, step_name)
        settings = _with_overrides(settings, max_steps, cluster)
        settings.check_trainable()
        verify_resumable(folder, settings, step)
        if settings.max_steps < step or (run.state == "completed" and settings.max_steps == step == last_step):
            raise InputError(f"run {run.id} has reached step {step}: pass a higher --max-steps to extend it")
        admission.check_resumable(caller, settings)
        system_prompt = read_text(settings.system_prompt_file) if settings.system_prompt_file else None
        folder.save_settings(settings, system_prompt)
        folder.stop_request.unlink(missing_ok=True)
        for damage in damaged_files(folder, run, folder.metrics()):
            _warn(folder, damage)
        if run.reason == RECORD_DAMAGED:
            folder.save(replace(run, reason=None))
        if unranked := sorted(folder.unranked_checkpoints()):
            listed = ", ".join(map(str, unranked))
            _warn(folder, f"These checkpoints have lost their scores, so they stay, and @best may miss them: {listed}")
        folder.record_inputs()
        if step < last_step:
            _warn(folder, f"What came after step {step} is set aside in {folder.set_aside_after(step)}")
            run = folder.save(replace(folder.read(), state="stopped", reason=f"Taken back to step {step}"))
        folder.save(replace(run, state="queued", reason=None, max_steps=settings.max_steps))
        try:
            with transaction() as database:
                database.execute(runs.update().where(runs.c.id == run.id).values(state="queued", queued=time.time()))
        except BaseException:
            folder.save(run)
            raise
    except BaseException:
        lock.close()
        raise
    return folder, lock


def discard(folder: RunFolder) -> None:
    """Delete a run's folder, and then its rows in the index.

    The order matters after a crash: a row without files can be deleted again, but files without a row cannot be found.
    """
    shutil.rmtree(folder.path)
    with transaction() as database:
        database.execute(run_envs.delete().where(run_envs.c.run == folder.id))
        database.execute(runs.delete().where(runs.c.id == folder.id))


def _warn(folder: RunFolder, text: str) -> None:
    """Warn whoever resumes a run: in this process, and in the run's log, which a server's client follows."""
    log.warning("%s", text)
    folder.add_to_log(f"Warning: {text}")


def _uses_env(env: str) -> sa.ColumnElement[bool]:
    """An SQL condition for the runs that use an environment. A name without a number matches all its versions."""
    if env != IN_MEMORY:
        env = with_project(env)
    is_match = sa.or_(run_envs.c.env == env, run_envs.c.env.startswith(f"{env}@", autoescape=True))
    return runs.c.id.in_(sa.select(run_envs.c.run).where(is_match))


def _mentions(text: str) -> sa.ColumnElement[bool]:
    """An SQL condition for the runs that have the text in their id, name or model, or in an environment's id."""
    by_env = sa.select(run_envs.c.run).where(run_envs.c.env.icontains(text, autoescape=True))
    own = (column.icontains(text, autoescape=True) for column in (runs.c.id, runs.c.name, runs.c.model))
    return sa.or_(*own, runs.c.id.in_(by_env))


def _with_overrides(settings: Settings, max_steps: int | None, cluster_changes: dict[str, Any] | None) -> Settings:
    """Apply the changes that a resume may make. An empty cluster address resets all of [cluster] to its defaults."""
    cluster = validate(Cluster, settings.cluster.model_dump() | (cluster_changes or {}), "cluster")
    if cluster.address == "":
        cluster = Cluster()
    return settings.model_copy(update={"max_steps": max_steps or settings.max_steps, "cluster": cluster})


def _start_or_queue(caller: Caller, folder: RunFolder, lock: Lock) -> Run:
    """Start a queued run's process or, on a server, release its lock so that the server starts it in a free slot."""
    with lock:
        if not caller.on_server:
            supervision.start(folder, lock, on_server=False)
        return folder.read()


def _stop_if_queued(folder: RunFolder) -> None:
    """End a run that is still queued, and so has no process to see a stop request."""
    if folder.read().state != "queued":
        return
    if lock := folder.claim(wait=1):
        with lock:
            if folder.read().state == "queued":
                folder.end("stopped", "Stopped while it was queued")


def _lock_ended_run(folder: RunFolder, remedy: str) -> Lock:
    """Take the lock of a run that has ended. Raises `Conflict`, with `remedy`, if the run is queued or running.

    A process releases its lock a moment after its run has ended, so this waits for the lock.
    """

    def state_from(read: Callable[[], Run]) -> str:
        with suppress(FileNotFoundError, RollyardError, ValueError):  # a damaged run is not live
            return read().state
        return "failed"

    has_ended = state_from(folder.current) not in LIVE_STATES
    lock = folder.claim(wait=_LOCK_RELEASE_WAIT_SECONDS) if has_ended else None
    if lock:
        if state_from(folder.read) != "queued":  # we hold the lock, so it is not running, whatever its state says
            return lock
        lock.close()
    raise Conflict(f"run {folder.id} is queued or running: {remedy}")


def _copy_weights(source: Path, target: Path) -> None:
    """Give a run its own copy of the weights that it starts from, or of its teacher's.

    Another run's checkpoint never changes, so it is hard-linked, and the links outlast that run. A user's own folder
    is copied.
    """
    if source.is_relative_to(ensure_home()):
        for name in set(inspect_checkpoint(source, thorough=False).files) - {OPTIMIZER, PROGRESS}:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(source / name, target / name)
    else:
        for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, *tokenizer_files(source)):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
    write_progress(target, {})


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
