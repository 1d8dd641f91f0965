"""The operation that deletes the cached venvs that nothing needs."""

from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from rollyard.control.instances import isolation, packages
from rollyard.control.instances.packages import Python
from rollyard.control.operation import Caller, operation, threaded
from rollyard.env.folder import Manifest
from rollyard.errors import Forbidden
from rollyard.store.database import transaction, versions


@dataclass(frozen=True)
class Pruned:
    """What was deleted from the cache."""

    venvs: int


@operation("DELETE", "/venvs")
@threaded
def prune_venvs(caller: Caller) -> Pruned:
    """Delete the cached venvs that no version needs and no instance is using."""
    if caller.projects or not caller.write:
        raise Forbidden("only a token that can write to every project can delete venvs, which projects share")
    return Pruned(packages.remove_venvs(keep=_needed_venvs()))


def _needed_venvs() -> set[Path]:
    """The venvs that an instance of any version would use on this machine."""
    query = sa.select(versions.c.manifest, versions.c.packages).where(versions.c.deleted.is_(None))
    with transaction() as database:
        rows = database.execute(query).all()
    pythons: dict[str | None, Python] = {}  # by image, since finding one starts a sandbox
    needed = set()
    for row in rows:
        manifest = Manifest(**row.manifest)
        if manifest.image not in pythons:
            pythons[manifest.image] = isolation.choose_runtime(manifest).python
        for wanted in packages.venv_requirements(manifest.dependencies, row.packages).values():
            needed.add(packages.venv_folder(wanted, pythons[manifest.image]))
    return needed
