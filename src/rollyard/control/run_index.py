"""Finding runs in the database.

The `runs` table is only an index of the runs' folders, so a run's process never needs the database to continue.
"""

import difflib
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import sqlalchemy as sa

from rollyard.control.operation import Caller
from rollyard.errors import InputError, NotFound, RollyardError, Unavailable
from rollyard.records import LIVE_STATES, Run, State
from rollyard.store.database import run_envs, runs, transaction
from rollyard.store.runs import RunFolder

"""The states of a run that has not ended."""

_MAX_MATCHES_LISTED = 20
_MAX_NAMES_COMPARED = 200


def visible_to(caller: Caller) -> sa.ColumnElement[bool]:
    """An SQL condition for the runs that the caller may see."""
    return runs.c.project.in_(caller.projects) if caller.projects else sa.true()


def find(caller: Caller, reference: str, *, write: bool = False) -> RunFolder:
    """Find a run by its id, its name or a prefix of its id, tried in that order."""
    if not (reference and reference.isprintable()):
        raise NotFound(f"there is no run {reference!r}")
    conditions = (runs.c.id == reference, runs.c.name == reference, runs.c.id.startswith(reference, autoescape=True))
    with transaction() as database:
        for condition in conditions:
            query = runs.select().where(visible_to(caller), condition).order_by(runs.c.is_evaluation, runs.c.number)
            rows = database.execute(query.limit(_MAX_MATCHES_LISTED)).all()
            if rows:
                break
        else:
            raise _no_such_run(database, caller, reference)
    if not write:  # an evaluation never hides a run from a reader, but nothing is stopped or deleted on a guess
        rows = [row for row in rows if not row.is_evaluation] or rows
    if len(rows) > 1:
        ids = ", ".join(row.id for row in sorted(rows, key=lambda row: row.number))
        raise InputError(
            f'"{reference}" could be any of these, oldest first: {ids}. Use an id, or `rollyard runs delete` the others'
        )
    caller.require(rows[0].project, write=write)
    return RunFolder(rows[0].id, _as_indexed(rows[0]))


def add(run: Run, env_ids: Iterable[str]) -> None:
    """Index a new run."""
    values = {"id": run.id, "name": run.name, "project": run.project, "model": run.model, "state": run.state}
    with transaction() as database:
        database.execute(runs.insert().values(**values, queued=time.time(), is_evaluation=run.method == "eval"))
        for env in set(env_ids):
            database.execute(run_envs.insert().values(run=run.id, env=env))


def set_state(id: str, state: State) -> None:
    with transaction() as database:
        database.execute(runs.update().where(runs.c.id == id, runs.c.state != state).values(state=state))


def read_run(row: sa.Row[tuple[object, ...]]) -> Run:
    """Read the current state of an indexed run from its folder.

    A folder that cannot be read gives a failed run, so that it does not hide the other runs and can still be deleted.
    """
    indexed = _as_indexed(row)
    folder = RunFolder(row.id, indexed)
    try:
        return folder.current()
    except (FileNotFoundError, PermissionError, RollyardError) as error:
        return replace(indexed, state="failed", folder=str(folder.path), reason=f"Its folder cannot be read: {error}")


def refresh() -> list[Run]:
    """Update each live run's indexed state from its folder. Returns the live training runs, in queue order."""
    return [run for run in _read_indexed_as_live().values() if run.state in LIVE_STATES and run.method != "eval"]


def current_state() -> sa.ColumnElement[str]:
    """An SQL expression for each run's state, which is right even if the index cannot be updated."""
    states = {id: run.state for id, run in _read_indexed_as_live().items()}
    return sa.case(states, value=runs.c.id, else_=runs.c.state) if states else runs.c.state


def runs_using(envs: Collection[str]) -> dict[str, str]:
    """The state, by run id, of each training run that refers to any of these environments."""
    query = sa.select(runs.c.id, current_state().label("state")).join(run_envs).where(run_envs.c.env.in_(envs))
    with transaction() as database:
        return {row.id: row.state for row in database.execute(query.where(~runs.c.is_evaluation))}


def _read_indexed_as_live() -> Mapping[str, Run]:
    """Read the runs that the index has as live, by id and in queue order, and update their states there."""
    with transaction() as database:
        rows = database.execute(runs.select().where(runs.c.state.in_(LIVE_STATES)).order_by(runs.c.queued)).all()
    current_runs = {row.id: read_run(row) for row in rows}
    with suppress(Unavailable):  # on a full or read-only disk, the next reader finds the same in the folders
        for row in rows:
            state = current_runs[row.id].state
            if state != row.state:
                not_resumed_since = runs.c.queued == row.queued
                with transaction() as database:
                    database.execute(runs.update().where(runs.c.id == row.id, not_resumed_since).values(state=state))
    return current_runs


def _as_indexed(row: sa.Row[tuple[object, ...]]) -> Run:
    """What the index knows of a run. The time at which it was last queued stands for its creation."""
    queued = datetime.fromtimestamp(row.queued, UTC).isoformat(timespec="seconds")
    return Run(
        id=row.id,
        name=row.name,
        state=row.state,
        project=row.project,
        model=row.model,
        created=queued,
        folder="",
        method="eval" if row.is_evaluation else "rl",
    )


def _no_such_run(database: sa.Connection, caller: Caller, reference: str) -> NotFound:
    """The error for an unknown run, which suggests the most similar name among recent runs."""
    query = sa.select(runs.c.name).where(visible_to(caller), runs.c.name.is_not(None)).order_by(runs.c.number.desc())
    names = database.scalars(query.limit(_MAX_NAMES_COMPARED)).all()
    nearest = difflib.get_close_matches(reference, names, n=1)
    remedy = f'did you mean "{nearest[0]}"?' if nearest else "`rollyard runs list` shows them"
    return NotFound(f'there is no run "{reference}": {remedy}')
