"""The operation that deletes the cached venvs that nothing needs."""

import logging
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from rollyard.base.venvs import Python, remove_unused
from rollyard.control.instances import isolation, packages
from rollyard.control.operation import Caller, operation, threaded
from rollyard.env.folder import Manifest
from rollyard.errors import RollyardError
from rollyard.store.database import transaction, versions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruned:
    """What was deleted from the cache."""

    venvs: int


@operation("DELETE", "/venvs")
@threaded
def prune_venvs(caller: Caller) -> Pruned:
    """Delete the cached venvs that no version needs and no instance is using."""
    caller.require_administrator("delete venvs, which projects share")
    return Pruned(remove_unused(keep=_needed_venvs()))


def _needed_venvs() -> set[Path]:
    """The venvs that an instance of any version would use on this machine."""
    query = sa.select(versions.c.manifest, versions.c.packages).where(versions.c.deleted.is_(None))
    with transaction() as database:
        rows = database.execute(query).all()
    pythons: dict[str | None, Python | None] = {}  # by image, since finding one starts a sandbox
    needed: set[Path] = set()
    for row in rows:
        manifest = Manifest(**row.manifest)
        if manifest.image not in pythons:
            pythons[manifest.image] = _python_of(manifest)
        if python := pythons[manifest.image]:
            requirements = packages.venv_requirements(manifest.dependencies, row.packages)
            needed.update(packages.venv_folder(wanted, python) for wanted in requirements.values())
    return needed


def _python_of(manifest: Manifest) -> Python | None:
    """The Python that a version's instances would have, or None if they cannot start on this machine."""
    try:
        return isolation.choose_runtime(manifest).python
    except RollyardError as error:
        log.warning("No venv is kept for %s, which cannot start here: %s", manifest.name, error)
        return None
