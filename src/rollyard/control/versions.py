"""Operations that deploy environments, and list and delete their versions.

A version is a row in the database and a folder of files. The folder is named by the digest of its content, so versions
with the same content share one.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import anyio
import sqlalchemy as sa

from rollyard.base.home import ensure_home, home
from rollyard.base.locks import Lock, lock, try_lock
from rollyard.config import Timeouts
from rollyard.control import run_index
from rollyard.control.instances import isolation, packages
from rollyard.control.instances.instance import InstanceSpec
from rollyard.control.instances.lease_registry import scan_pools
from rollyard.control.instances.pool import current_pool
from rollyard.control.names import MAX_LEASE_TTL, Project, VersionName, checked_project
from rollyard.control.operation import Caller, Limit, Number, Page, Text, operation, paginate, threaded
from rollyard.env.folder import MANIFEST, Manifest, read_manifest
from rollyard.errors import Conflict, InputError, NotFound, Unavailable, suggest
from rollyard.protocols.openenv.frames import FrameError, decode_response, frame
from rollyard.records import LIVE_STATES
from rollyard.store import bundles
from rollyard.store.database import transaction, versions
from rollyard.store.files import flush, now

_NOT_DELETED = versions.c.deleted.is_(None)
_MAX_NAMES_SUGGESTED = 20
_MAX_RUNS_NAMED = 5


@dataclass(frozen=True)
class Version:
    """An immutable, numbered copy of an environment's folder."""

    project: str
    name: str
    version: int
    digest: str
    created: str
    manifest: dict[str, Any]
    packages: list[str]
    """The exact package versions that the manifest's dependencies resolved to."""

    def __str__(self) -> str:
        return f"{self.project}/{self.name}@{self.version}"


@dataclass(frozen=True)
class Deployed(Version):
    """The version that a deploy resulted in."""

    changed: bool
    """False if the latest version had this content already."""


_version_cache: dict[tuple[Path, VersionName], Version] = {}
"""The versions that `find` has read, by Rollyard home and numbered name."""


@operation("POST", "/environments/{project}")
async def deploy(caller: Caller, project: Project, bundle: bytes) -> Deployed:
    """Deploy a zip file of an environment's folder as its next version. It must start and reset in a sandbox."""
    caller.require(checked_project(project), write=True)
    async with _scratch_folder() as scratch:
        folder = scratch / "files"
        digest = await threaded(bundles.unpack)(bundle, folder)
        manifest = read_manifest(folder, shown=Path())
        if manifest.image and "$" in manifest.image:
            raise InputError(f"{MANIFEST}: the variables in image must be filled in before it is sent")
        if unchanged := await threaded(_unchanged_latest)(project, manifest.name, digest):
            return unchanged
        pins = await threaded(_pin_dependencies)(manifest)
        spec = instance_spec(caller, VersionName(project, manifest.name, None), folder, manifest, pins)
        await _check_starts_and_resets(spec)
        return await threaded(_add_version)(project, manifest, digest, pins, folder)


@operation("GET", "/environments")
@threaded
def list_environments(
    caller: Caller, project: Text | None = None, cursor: Text | None = None, limit: Limit = 100
) -> Page[Version]:
    """List the latest version of each environment."""
    other = versions.alias()
    has_newer_version = sa.exists().where(
        other.c.project == versions.c.project,
        other.c.name == versions.c.name,
        other.c.version > versions.c.version,
        other.c.deleted.is_(None),
    )
    sort_key = (versions.c.project, versions.c.name)
    cursor_project, _, cursor_name = (cursor or "").partition("/")
    is_after_cursor = sa.tuple_(*sort_key) > (cursor_project, cursor_name)
    query = versions.select().where(_NOT_DELETED, ~has_newer_version, is_after_cursor)
    if project:
        caller.require(project)
    projects = [project] if project else caller.projects
    if projects:
        query = query.where(versions.c.project.in_(projects))
    with transaction() as database:
        rows = database.execute(query.order_by(*sort_key).limit(limit + 1)).all()
    return paginate(map(_version_from_row, rows), limit, lambda version: f"{version.project}/{version.name}")


@operation("GET", "/environments/{project}/{name}/versions")
@threaded
def list_versions(
    caller: Caller, project: Text, name: Text, cursor: Number | None = None, limit: Limit = 100
) -> Page[Version]:
    """List an environment's versions, newest first."""
    find(caller, VersionName(project, name, None))  # raises if it is unknown, or the caller may not see it
    query = _select_versions(project, name).where(_NOT_DELETED)
    if cursor:
        query = query.where(versions.c.version < cursor)
    with transaction() as database:
        rows = database.execute(query.limit(limit + 1)).all()
        return paginate(map(_version_from_row, rows), limit, lambda version: version.version)


@operation("GET", "/environments/{project}/{name}")
@threaded
def get_version(caller: Caller, project: Text, name: Text, version: Number | None = None) -> Version:
    """Get one version of an environment, by default the latest."""
    return find(caller, VersionName(project, name, version))


@operation("DELETE", "/environments/{project}/{name}")
async def delete_versions(
    caller: Caller, project: Text, name: Text, version: Number | None = None, force: bool = False
) -> list[Version]:
    """Delete one version, or all. `force` is needed for a version that is leased or that a run refers to."""
    caller.require(project, write=True)
    leased_here = {lease.env for lease in current_pool().leases()}
    deleted = await threaded(_delete)(caller, VersionName(project, name, version), leased_here, force)
    labels = {str(deleted_version) for deleted_version in deleted}
    await current_pool().retire(lambda spec: spec.label in labels)
    await threaded(remove_partial_folders)()
    return deleted


def find(caller: Caller, wanted: VersionName) -> Version:
    """Read a version from the database. If there is none, the error suggests what may have been meant."""
    caller.require(wanted.project)
    query = _select_versions(wanted.project, wanted.name)
    with transaction() as database:
        query = query.where(_NOT_DELETED if wanted.version is None else versions.c.version == wanted.version)
        if row := database.execute(query.limit(1)).first():
            if row.deleted:
                raise NotFound(f"{wanted} was deleted on {row.deleted[:10]}")
            version = _version_from_row(row)
            _version_cache[home(), wanted._replace(version=row.version)] = version
            return version
        names_in_project = sa.select(versions.c.name).where(versions.c.project == wanted.project, _NOT_DELETED)
        names = list(database.scalars(names_in_project.distinct().limit(_MAX_NAMES_SUGGESTED)))
    if wanted.name in names:
        raise NotFound(f"there is no {wanted}: `rollyard envs show {wanted._replace(version=None)}` lists the versions")
    remedy = suggest(wanted.name, names) if names else "`rollyard deploy` makes one"
    raise NotFound(f"there is no deployed environment {wanted}; {remedy}")


def reword_for_possible_folder(wanted: VersionName, error: NotFound) -> NotFound:
    """Reword the error for an unknown `project/name`, which could also be a mistyped path to a folder."""
    return NotFound(f"{wanted} is not a folder, and {error}") if wanted.version is None else error


def find_cached(wanted: VersionName) -> Version | None:
    """Look up a numbered version that `find` has already read, without the database.

    A numbered version never changes, so the cached copy is valid for as long as its files exist.
    """
    version = _version_cache.get((home(), wanted))
    return version if version and folder_of(version.digest).exists() else None


def folder_of(digest: str) -> Path:
    """The folder that holds the files with this digest."""
    return home() / "versions" / digest


def instance_spec(
    caller: Caller,
    name: VersionName,
    folder: Path,
    manifest: Manifest,
    pins: list[str],
    *,
    args: Mapping[str, Any] | None = None,
    tools: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> InstanceSpec:
    """Build the spec of an instance that serves a version, reading its secrets from environment variables."""
    return InstanceSpec(
        label=str(name),
        folder=folder,
        manifest=manifest,
        pins=pins,
        secrets={secret: _read_secret(caller, name.project, secret) for secret in manifest.secrets},
        args=args or {},
        tools=tools or {},
        timeout=timeout or Timeouts().environment,
    )


def secret_variables(caller: Caller, project: str, manifest: Manifest) -> dict[str, str]:
    """The environment variables that give a version its secrets in another process."""
    return {_secret_variable(project, name): _read_secret(caller, project, name) for name in manifest.secrets}


def import_version(version: Version, bundle: bytes) -> None:
    """Copy a version from another Rollyard home into this one, under the same number."""
    folder = folder_of(version.digest)
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        bundles.unpack(bundle, folder)
    with transaction() as database:
        database.execute(versions.insert().values(asdict(version)))


def remove_partial_folders() -> None:
    """Remove the `*.partial` folders that deleted versions and interrupted deploys leave, unless they are in use.

    Whoever uses such a folder holds its lock. That matters because an instance that lost its files would keep running,
    and its episodes would be scored.
    """
    for folder in home().glob("versions/*.partial"):
        with _lock_store():
            folder_lock = try_lock(folder) if folder.is_dir() else None
        if folder_lock:
            with folder_lock:
                shutil.rmtree(folder, ignore_errors=True)


def _lock_store() -> Lock:
    """Wait for the lock that guards adding and removing version folders."""
    return lock(home() / "versions" / "lock")


@asynccontextmanager
async def _scratch_folder() -> AsyncIterator[Path]:
    """A temporary folder in the version store. It is locked while in use, so that it is not removed as partial."""

    def create() -> tuple[Path, Lock]:
        store = ensure_home() / "versions"
        store.mkdir(exist_ok=True)
        with _lock_store():
            folder = Path(tempfile.mkdtemp(dir=store, suffix=".partial"))
            return folder, lock(folder)

    folder, folder_lock = await threaded(create)()
    try:
        yield folder
    finally:
        folder_lock.close()
        with anyio.CancelScope(shield=True):
            await threaded(remove_partial_folders)()


def _read_secret(caller: Caller, project: str, name: str) -> str:
    """Read a secret from the project's own variable or, except on a server, from the variable of that name.

    On a server, a manifest must not reach just any variable, such as the database's URL or another project's key.
    """
    project_variable = _secret_variable(project, name)
    value = os.environ.get(project_variable)
    if not value and not caller.on_server:
        value = os.environ.get(name)
    if value:
        return value
    if caller.on_server:
        remedy = f"start the server with the variable {project_variable}"
    else:
        remedy = f"set the variable {name}"
    raise InputError(f"the environment needs the secret {name}: {remedy}")


def _secret_variable(project: str, name: str) -> str:
    return f"ROLLYARD_SECRET_{project.upper().replace('-', '_')}__{name}"


def _pin_dependencies(manifest: Manifest) -> list[str]:
    python = isolation.choose_runtime(manifest).python
    return packages.resolve(manifest.dependencies, python) if manifest.dependencies else []


async def _check_starts_and_resets(spec: InstanceSpec) -> None:
    """Start a trial instance and reset it once. Raises `InputError` if either fails."""
    pool = current_pool()
    lease_id = secrets.token_hex(8)
    try:
        while True:
            lease = await pool.acquire(lease_id, spec, holder="deploy", ttl=MAX_LEASE_TTL, wait=60)
            if lease.state == "active":
                break
        response = await pool.send_frame(lease_id, frame("reset", {"task": 0, "seed": 0}))
        decode_response(response)  # raises if the response is an error
    except Unavailable as error:
        raise InputError(str(error)) from None
    except FrameError as error:
        raise InputError(f"{spec.label} starts, but does not reset: {error}") from None
    finally:
        await pool.retire(lambda other: other is spec)


def _unchanged_latest(project: str, name: str, digest: str) -> Deployed | None:
    """The environment's latest version if it has this content already, and otherwise None."""
    with transaction() as database:
        row = database.execute(_select_versions(project, name).where(_NOT_DELETED).limit(1)).first()
    if row and row.digest == digest and folder_of(digest).exists():
        return Deployed(**asdict(_version_from_row(row)), changed=False)
    return None


def _add_version(project: str, manifest: Manifest, digest: str, pins: list[str], folder: Path) -> Deployed:
    """Move an unpacked folder into the store, and record it as the environment's next version.

    The files come first, so that a crash can leave files without a version, but never a version without files.
    """
    with _lock_store():
        if not folder_of(digest).exists():
            for path in folder.rglob("*"):
                if not path.is_symlink():  # a repository's link may lead nowhere, or out of the folder
                    flush(path)
            folder.rename(folder_of(digest))
        if unchanged := _unchanged_latest(project, manifest.name, digest):
            return unchanged
        with transaction() as database:
            last = database.execute(_select_versions(project, manifest.name).limit(1)).first()
            number = last.version + 1 if last else 1
            version = Version(project, manifest.name, number, digest, now(), manifest.model_dump(mode="json"), pins)
            database.execute(versions.insert().values(asdict(version)))
    return Deployed(**asdict(version), changed=True)


def _delete(caller: Caller, wanted: VersionName, leased_here: set[str], force: bool) -> list[Version]:
    """Mark versions as deleted. `remove_partial_folders` later removes the folders that no other version shares."""
    find(caller, wanted)  # raises if it is unknown
    conditions = [versions.c.project == wanted.project, versions.c.name == wanted.name, _NOT_DELETED]
    if wanted.version is not None:
        conditions.append(versions.c.version == wanted.version)
    with _lock_store():
        with transaction() as database:
            to_delete = [_version_from_row(row) for row in database.execute(versions.select().where(*conditions))]
        _check_unused(wanted, {str(version) for version in to_delete}, leased_here, force)
        with transaction() as database:
            database.execute(versions.update().where(*conditions).values(deleted=now()))
            remaining_digests = set(database.scalars(sa.select(versions.c.digest).where(_NOT_DELETED)))
        _version_cache.clear()
        for digest in {version.digest for version in to_delete} - remaining_digests:
            if folder_of(digest).exists():
                folder_of(digest).rename(folder_of(f"{secrets.token_hex(8)}.partial"))
    return to_delete


def _check_unused(wanted: VersionName, labels: set[str], leased_here: set[str], force: bool) -> None:
    """Raise `Conflict` if a live run uses any of the versions or, without `force`, if an ended run or a lease does.

    `labels` are the versions to delete, and `leased_here` the versions that this process has leases on.
    """
    run_states = run_index.runs_using(labels)
    live_runs = [id for id, state in run_states.items() if state in LIVE_STATES]
    if live_runs:
        raise Conflict(f"{wanted} is being trained on: first stop {', '.join(live_runs)}")
    if force:
        return
    if run_states:
        run_ids = ", ".join(list(run_states)[:_MAX_RUNS_NAMED])
        raise Conflict(f"{wanted} is what {run_ids} trained on: pass --force to delete it all the same")
    published = {lease.env for leases in scan_pools().values() for lease in leases}
    if labels & (leased_here | published):
        raise Conflict(f"{wanted} is leased: pass --force to delete it all the same")


def _select_versions(project: str, name: str) -> sa.Select[Any]:
    """A query for an environment's versions, newest first, including deleted ones."""
    return (
        versions.select()
        .where(versions.c.project == project, versions.c.name == name)
        .order_by(versions.c.version.desc())
    )


def _version_from_row(row: sa.Row[Any]) -> Version:
    return Version(row.project, row.name, row.version, row.digest, row.created, row.manifest, row.packages)
