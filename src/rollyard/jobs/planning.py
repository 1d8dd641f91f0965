"""Resolving a user's arguments into a `Job`: which environments to use, and with which settings."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollyard.base.path_options import with_moved_paths
from rollyard.base.textfiles import read_text
from rollyard.config import BUILT_IN_FUNCTIONS, FROM_PYTHON, IN_MEMORY, EnvRef, Settings
from rollyard.control.deploy_record import FILE as DEPLOY_RECORD_FILE
from rollyard.control.deploy_record import read_record
from rollyard.control.names import as_version
from rollyard.env.environment import EnvArgument, Environment
from rollyard.env.folder import MANIFEST
from rollyard.errors import InputError
from rollyard.jobs.settings_files import load_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Resolved settings, together with the Python objects that settings cannot hold."""

    settings: Settings
    env_objects: Mapping[int, Environment] = field(default_factory=dict)
    """The environments that were given as objects, by their index in `settings.env`."""
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The loss and advantage functions that were given as objects, by the name of their setting."""
    settings_from_overrides: Settings | None = None
    """What the flags or keywords alone say. Set only if the folder's train.toml was picked up without `-c`.

    An evaluation uses it to tell which of a checkpoint's prompt settings the user has overridden.
    """


def plan(envs: Sequence[EnvArgument], config: Path | None, overrides: Mapping[str, Any], *, server: str = "") -> Job:
    """Resolve a user's environments, settings file and overrides into a job.

    `envs` replace the file's environments, but keep the weight and args that the file gives them.
    A version that was deployed from the current folder takes its settings from that folder's train.toml.
    """
    functions = {key: overrides[key] for key in BUILT_IN_FUNCTIONS if callable(overrides.get(key))}
    overrides = {**overrides, **{key: _function_label(function) for key, function in functions.items()}}
    ids = [_env_id(env) for env in envs]
    cwd = Path.cwd().resolve()
    if not ids:
        ids = _default_env_ids(cwd, config, overrides, server)

    deployed_version = _version_deployed_from(cwd, ids, server)
    if deployed_version:
        ids = [str(cwd)]  # the version takes the folder's place again at the end

    env_config = None if config else _train_toml_of(ids)
    if env_config:
        config = env_config
        log.info("Using the settings in %s", config)
    settings = load_settings(config, overrides)

    refs: list[EnvRef] = []
    env_objects: dict[int, Environment] = {}
    for index, id in enumerate(ids):
        if id == IN_MEMORY:
            env = envs[index]
            if isinstance(env, Environment):
                env_objects[len(refs)] = env
        names = [id, deployed_version] if deployed_version else [id]
        listed = [ref for ref in settings.env if any(_matches(ref.id, name) for name in names)]
        if listed:
            refs += [ref.model_copy(update={"id": id}) for ref in listed]
        else:
            refs.append(EnvRef(id=id))
        if env_config and settings.env and not listed:
            raise InputError(
                f'{config}: no [[env]] there names this folder, so the args would be ignored; write id = "."'
            )
    refs = refs or settings.env
    if not refs:
        _check_job_without_env(settings, config)

    settings = settings.model_copy(update={"env": refs})
    settings.as_toml()  # raises if the settings cannot be stored, which is better found before the model loads
    if deployed_version:
        settings = with_deployed_version(settings, cwd, deployed_version)
    from_overrides = load_settings(None, overrides) if env_config else None
    return Job(settings, env_objects, functions, from_overrides)


def with_deployed_version(settings: Settings, folder: Path, version: str) -> Settings:
    """Replace an environment's folder with its deployed version, and make paths into the folder relative to it."""
    moves = {str(folder): "."}
    refs = [
        ref.model_copy(update={"args": with_moved_paths(ref.args, moves)}) if ref.id == str(folder) else ref
        for ref in settings.env
    ]
    tools = {name: with_moved_paths(options, moves) for name, options in settings.tools.items()}
    return settings.model_copy(update={"env": refs, "tools": tools}).with_envs({str(folder): version})


def with_eval_size(overrides: Mapping[str, Any], num_tasks: int | None, group_size: int | None) -> dict[str, Any]:
    """Add a standalone evaluation's `num_tasks` and `group_size` to the overrides, as keys of [eval]."""
    eval_overrides = {**overrides.get("eval", {})}
    if num_tasks is not None:
        eval_overrides["num_tasks"] = num_tasks
    if group_size is not None:
        eval_overrides["group_size"] = group_size
    return {**overrides, "eval": eval_overrides}


def system_prompt(settings: Settings) -> str | None:
    """The text of `system_prompt_file`, or None if that is not set."""
    if not settings.system_prompt_file:
        return None
    text = read_text(settings.system_prompt_file).strip()
    if not text:
        raise InputError(f"{settings.system_prompt_file}: system_prompt_file is empty")
    return text


def _default_env_ids(cwd: Path, config: Path | None, overrides: Mapping[str, Any], server: str) -> list[str]:
    """The environments to use when the user names none: the version last deployed from the current folder.

    The list is empty if that is not an environment's folder, or if the settings list other environments.
    """
    if not (cwd / MANIFEST).is_file():
        return []
    if any(ref.id != str(cwd) for ref in load_settings(config, overrides).env):
        return []
    record = read_record(cwd, server)
    if not record:
        if config or overrides.get("env"):
            return []
        raise InputError(
            "this folder has not been deployed: `rollyard deploy` it, or pass `.` to use the folder itself"
        )

    from rollyard.store import bundles  # an image that only hosts an environment lacks this module's dependencies

    log.info("Using %s, the version last deployed from this folder", record.version)
    if edited_file := bundles.newer_than(cwd, cwd / DEPLOY_RECORD_FILE):
        log.warning("%s has been edited since then: `rollyard deploy` first, to use that", edited_file)
    return [record.version]


def _version_deployed_from(folder: Path, ids: Sequence[str], server: str) -> str | None:
    """The only id in `ids`, if it names any version of the environment that was deployed from `folder`."""
    requested = as_version(ids[0]) if len(ids) == 1 else None
    record = read_record(folder, server)
    if not (requested and record):
        return None
    deployed = as_version(record.version)
    if deployed and requested[:2] == deployed[:2]:  # the same project and name
        return ids[0]
    return None


def _train_toml_of(ids: Sequence[str]) -> Path | None:
    """The environment's own train.toml, if `ids` is a single folder that has one."""
    if len(ids) != 1 or not Path(ids[0]).is_absolute():
        return None
    path = Path(ids[0], "train.toml")
    return path if path.is_file() else None


def _check_job_without_env(settings: Settings, config: Path | None) -> None:
    """Raise unless the job is SFT, which needs no environment. Warn if one beside `config` seems to be forgotten."""
    if settings.method != "sft":
        raise InputError(
            "no environment: name a folder, a version or a URL, or list it under [[env]] in the file given with -c"
        )
    if config and config.with_name(MANIFEST).is_file():
        log.warning("No environment is named, so the rows do not get the prompt or tools of the one beside %s", config)


def _function_label(function: Callable[..., Any]) -> str:
    """The text that the settings hold in place of a function that was given as an object."""
    name = getattr(function, "__name__", "")
    return f"{FROM_PYTHON}:{name if name.isidentifier() else 'function'}"


def _env_id(env: EnvArgument) -> str:
    """An environment's id in the settings: `IN_MEMORY`, a URL, a version's name, or a folder's absolute path.

    A name that could be either a version or an existing folder means the folder.
    """
    if isinstance(env, Environment):
        return IN_MEMORY
    if isinstance(env, str) and "://" in env:
        return env
    if isinstance(env, str) and as_version(env) and not Path(env).exists():
        return env
    return os.path.realpath(os.path.expanduser(env))  # noqa: PTH111 (it leaves an unknown ~name alone)


def _matches(listed_id: str, given_id: str) -> bool:
    """Whether an [[env]] entry applies to a given environment. An entry with no @number applies to every version."""
    if given_id == IN_MEMORY:
        return False
    if listed_id == given_id:
        return True
    return bool(as_version(given_id)) and listed_id == given_id.partition("@")[0]
