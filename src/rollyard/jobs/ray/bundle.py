"""Sending environments and models to other nodes. Files go through Ray, so no shared file system is needed."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import ray

from rollyard.base.path_options import with_moved_paths
from rollyard.config import Settings
from rollyard.control import versions
from rollyard.control.names import as_version
from rollyard.control.operation import Caller, threaded
from rollyard.env.folder import Manifest, read_manifest
from rollyard.errors import InputError
from rollyard.jobs.ray.actors import Actor
from rollyard.store import bundles

Files: TypeAlias = dict[str, bytes]
"""A folder's contents, by relative path."""
PathMoves: TypeAlias = Mapping[str, str]
"""A map from folders on one machine to their copies on another."""

_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def read_files(folder: Path) -> Files:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_files(files: Files, folder: Path) -> Path:
    """Write the files into `folder`, and return it."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def temp_folder(stack: AsyncExitStack) -> Path:
    """Create a temporary folder that is deleted when the stack closes."""
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollyard-", ignore_cleanup_errors=True)))


@dataclass(frozen=True)
class EnvironmentBundle:
    """A run's environments, as archives in Ray's object store. A folder's has the files that `deploy` would send."""

    folders: dict[str, Any]
    """For each folder's path on the driver, the object ref of its archive."""
    versions: list[tuple[versions.Version, Any]]
    """Each deployed version, with the object ref of its archive."""
    secrets: dict[str, str]
    """The environment variables that the manifests list as secrets."""

    async def unpack_folders(self, root: Path) -> PathMoves:
        """Unpack the folders under `root`, and set the secrets in this process. Returns where each folder went."""
        moves = {folder: str(root / str(number) / Path(folder).name) for number, folder in enumerate(self.folders)}
        for folder, archive_ref in self.folders.items():
            Path(moves[folder]).parent.mkdir()
            await threaded(bundles.unpack)(await archive_ref, Path(moves[folder]))
        os.environ.update(self.secrets)
        return moves


def bundle_environments(settings: Settings, caller: Caller) -> EnvironmentBundle:
    """Put the run's folders and deployed versions in the object store. An environment at a URL needs no files."""
    bundle = EnvironmentBundle(folders={}, versions=[], secrets={})
    for id in dict.fromkeys(settings.env_ids):
        if version_name := as_version(id):
            version = versions.find(caller, version_name)
            archive = bundles.pack_all(versions.folder_of(version.digest))
            bundle.versions.append((version, ray.put(archive)))
            bundle.secrets.update(versions.secret_variables(caller, version.project, Manifest(**version.manifest)))
        elif Path(id).is_absolute():
            bundle.folders[id] = ray.put(bundles.pack(Path(id), {}))
            secret_names = read_manifest(Path(id)).secrets
            bundle.secrets.update({name: os.environ[name] for name in secret_names if name in os.environ})
        elif "://" not in id:
            raise InputError(
                "an Environment object cannot go to a cluster: put it in a folder, as `rollyard init` does"
            )
    return bundle


def relocate_settings(settings: Settings, moves: PathMoves) -> Settings:
    """Point the environments' ids and args, and the tools' options, at the copies of the moved folders."""
    refs = [ref.model_copy(update={"args": with_moved_paths(ref.args, moves)}) for ref in settings.env]
    tools = {name: with_moved_paths(options, moves) for name, options in settings.tools.items()}
    return settings.model_copy(update={"env": refs, "tools": tools}).with_envs(moves)


async def fetch_model(model: str, coordinator: Actor, stack: AsyncExitStack, *, weights: bool = True) -> str | None:
    """Copy a model's folder from the driver's machine, if this machine does not have it.

    Returns the copy's path, or None if nothing was copied. Without `weights`, the weight files are left out.
    """
    if not Path(model).is_absolute() or await threaded(Path(model, "config.json").exists)():
        return None
    copy = temp_folder(stack)
    file_sizes = await coordinator.call("model_file_sizes")
    for name, size in file_sizes.items():
        if not weights and name.endswith(_WEIGHT_SUFFIXES):
            continue
        with (copy / name).open("wb") as file:
            while file.tell() < size:
                chunk = await coordinator.call("read_model_file", name, file.tell())
                if not chunk:
                    break
                file.write(chunk)
    return str(copy) if any(copy.iterdir()) else None


async def fetch_start_tokenizer(coordinator: Actor, stack: AsyncExitStack) -> Path:
    """Copy the tokenizer of the weights that the run starts from into a folder. It is empty if there is none."""
    return await threaded(write_files)(await coordinator.call("start_tokenizer_files"), temp_folder(stack))
