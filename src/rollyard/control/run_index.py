"""Finding runs. The table is an index of their folders, so a run's process never needs the database to go on."""

import difflib
from collections.abc import Collection

import sqlalchemy as sa

from rollyard.control.operation import Caller
from rollyard.errors import InputError, NotFound, RollyardError
from rollyard.records import Run
from rollyard.store.database import run_envs, runs, transaction
from rollyard.store.runs import RunFolder

LIVE = ("queued", "running")


def visible(caller: Caller) -> sa.ColumnElement[bool]:
    return runs.c.project.in_(caller.projects) if caller.projects else sa.true()


def find(caller: Caller, reference: str, *, write: bool = False) -> RunFolder:
    """By id, by name, or by the start of an id."""
    if not (reference and reference.isprintable()):
        raise NotFound(f"there is no run {reference!r}")
    with transaction() as database:
        for rule in (
            runs.c.id == reference,
            runs.c.name == reference,
            runs.c.id.startswith(reference, autoescape=True),
        ):
            found = database.execute(runs.select().where(visible(caller), rule).order_by(runs.c.number).limit(20)).all()
            if found:
                break
        else:
            named = sa.select(runs.c.name).where(visible(caller), runs.c.name.is_not(None))
            names = database.scalars(named.order_by(runs.c.number.desc()).limit(200)).all()
            nearest = difflib.get_close_matches(reference, names, n=1)
            remedy = f'did you mean "{nearest[0]}"?' if nearest else "`rollyard runs list` shows them"
            raise NotFound(f'there is no run "{reference}": {remedy}')
    if len(found) > 1:
        raise InputError(f'"{reference}" could be any of these, oldest first: {", ".join(row.id for row in found)}')
    caller.require(found[0].project, write=write)
    return RunFolder(found[0].id)


def current(row: sa.Row[tuple[object, ...]]) -> Run:
    """A run whose folder is missing or damaged must not hide the others, and can still be deleted."""
    folder = RunFolder(row.id)
    try:
        return folder.current()
    except (FileNotFoundError, RollyardError, ValueError) as error:
        known = {"id": row.id, "name": row.name, "project": row.project, "model": row.model, "folder": str(folder.path)}
        return Run(**known, state="failed", created="", reason=f"Its folder cannot be read: {error}")


def refresh() -> list[Run]:
    """Update the index from the runs that it has as live. Returns those that are, oldest in the queue first."""
    with transaction() as database:
        rows = database.execute(runs.select().where(runs.c.state.in_(LIVE)).order_by(runs.c.queued)).all()
    found = [current(row) for row in rows]
    for row, run in zip(rows, found, strict=True):
        if run.state != row.state:
            with transaction() as database:  # unless it has been resumed since we looked
                database.execute(
                    runs.update().where(runs.c.id == run.id, runs.c.queued == row.queued).values(state=run.state)
                )
    return [run for run in found if run.state in LIVE]


def runs_on(envs: Collection[str]) -> dict[str, str]:
    """The states, by id, of the runs that refer to any of these."""
    refresh()
    with transaction() as database:
        query = sa.select(runs.c.id, runs.c.state).join(run_envs).where(run_envs.c.env.in_(envs))
        return {row.id: row.state for row in database.execute(query)}
