"""Checks a run's settings before the run is created or resumed, and pins its environments to numbered versions.

On a server, the settings may not name any of the server's own files.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollyard.base.path_options import path_options
from rollyard.config import ADAPTER_CONFIG, FROM_PYTHON, IN_MEMORY, Settings
from rollyard.control import results, run_index, versions
from rollyard.control.names import DEFAULT_PROJECT, as_version, checkpoint_name
from rollyard.control.operation import Caller
from rollyard.env.folder import read_manifest
from rollyard.env.openenv import OpenEnv
from rollyard.errors import InputError, NotFound
from rollyard.store.adapters import adapter_settings
from rollyard.store.files import Damaged
from rollyard.store.runs import RunFolder
from rollyard.store.verification import TO_LOAD, verify_folder

_HUGGING_FACE_ID = r"(\w[\w.-]*/)?\w[\w.-]*"


@dataclass(frozen=True)
class Admitted:
    """A new run that has passed the checks: its final settings, and the project that it belongs to."""

    settings: Settings
    project: str
    start_weights: Path | None
    """The folder of the weights that `start_from` names."""
    teacher_weights: Path | None
    """The folder of the teacher, if that is a run's checkpoint."""


def admit(caller: Caller, settings: Settings, *, undeployed: Collection[str] = ()) -> Admitted:
    """Check that the caller may create a run with these settings, and resolve its versions and starting weights.

    `undeployed` lists the environment folders of a dry run, which a real run would have deployed. They pass unchecked.
    """
    if settings.method == "rl" and not settings.env:
        raise InputError("no environment: name one, or list it under [[env]]")
    settings.check_trainable()
    if caller.on_server and settings.system_prompt_file:
        raise InputError("system_prompt_file would be a file on the server: send its text as system_prompt")
    _check_log_dir(caller, settings)
    settings = settings.with_envs({id: _pin_env(caller, id) for id in settings.env_ids if id not in undeployed})
    if caller.on_server:
        _check_paths([*settings.tools.values(), *(ref.args for ref in settings.env)])
    settings, start_weights = resolve_start_from(caller, settings)
    settings, teacher_weights = resolve_teacher(caller, settings)
    _check_model(caller, settings.model)
    _check_addresses(caller, settings)
    _check_functions(caller, settings)
    project = choose_project(caller, settings)
    caller.require(project, write=True)
    return Admitted(settings, project, start_weights, teacher_weights)


def check_resumable(caller: Caller, settings: Settings) -> None:
    """Check that the caller may resume a run with these settings.

    The checks are repeated because the run may have been created on the server's own machine, or with other rights.
    """
    for id in settings.env_ids:
        if id == IN_MEMORY:
            raise InputError("this run's environment was a Python object, which is gone: train anew, with start_from")
        _pin_env(caller, id)
    for key, name in settings.own_functions.items():
        if name.startswith(FROM_PYTHON):
            raise InputError(f"this run's {key} was a Python object, which is gone: train anew, with start_from")
    _check_model(caller, settings.model)
    _check_addresses(caller, settings)
    _check_functions(caller, settings)
    _check_log_dir(caller, settings)
    teacher = settings.teacher
    if teacher.model and not (teacher.url or teacher.is_checkpoint):
        _check_model(caller, teacher.model)


def resolve_start_from(caller: Caller, settings: Settings) -> tuple[Settings, Path | None]:
    """Resolve `checkpoints.start_from`, which names an adapter's folder or another run's checkpoint.

    Returns the settings, with the model and LoRA shape inherited from that source, and the folder of its weights.
    """
    start_from = settings.checkpoints.start_from
    if not start_from:
        return settings, None
    if "/" in start_from:
        if caller.on_server:
            raise InputError(
                f'checkpoints.start_from = "{start_from}" would be a folder on the server: name one of its runs'
            )
        weights = Path(start_from)
        verify_folder(weights)
        source = f"the adapter in {start_from}"
        inherited = adapter_settings(weights)
        if "model" in settings.model_fields_set:  # the adapter may know its model by a path on another machine
            inherited.pop("model", None)
    else:
        run_reference, step_name = checkpoint_name(start_from)
        folder = _find_start(caller, run_reference)
        step = _verified_step(folder, step_name)
        start_from = f"{folder.id}@{step}"
        weights = folder.checkpoints.path(step)
        source = f"run {folder.id}"
        inherited = _model_settings(folder, weights)
    _check_matches_inherited(settings, inherited, source)
    checkpoints = settings.checkpoints.model_copy(update={"start_from": start_from})
    settings = settings.model_copy(update=inherited | {"checkpoints": checkpoints})
    return settings.with_dependent_defaults(), weights


def resolve_teacher(caller: Caller, settings: Settings) -> tuple[Settings, Path | None]:
    """If the teacher is a run, pin it to a checkpoint, and return that folder too. Any other must be allowed."""
    name = settings.teacher.model
    if not name or settings.teacher.url:
        return settings, None
    run_reference, step_name = checkpoint_name(name)
    try:
        folder = None if "/" in name else run_index.find(caller, run_reference)
    except NotFound:
        if "@" in name:
            raise
        folder = None  # a few Hugging Face ids have no slash
    if not folder or folder.read().method == "eval":
        _check_model(caller, name)
        return settings, None
    step = _verified_step(folder, step_name)
    _check_model(caller, folder.read().model)
    teacher = settings.teacher.model_copy(update={"model": f"{folder.id}@{step}"})
    return settings.model_copy(update={"teacher": teacher}), folder.checkpoints.path(step)


def _find_start(caller: Caller, reference: str) -> RunFolder:
    """The run that `start_from` names. An error names that setting, which may be in a file that the user forgot."""
    try:
        return run_index.find(caller, reference)
    except NotFound as error:
        raise NotFound(f"checkpoints.start_from names a run that must be trained first, and {error}") from None
    except InputError as error:
        raise InputError(f"checkpoints.start_from: {error}") from None


def _verified_step(folder: RunFolder, step_name: str) -> int:
    """The step of the checkpoint that `step_name` means. Raises if its weights or its tokenizer are damaged."""
    step = results.resolve_step(folder, step_name)
    folder.verify_checkpoint(step, TO_LOAD, thorough=True)
    return step


def _model_settings(folder: RunFolder, weights: Path) -> dict[str, Any]:
    """A run's model and LoRA shape: from its settings or, if those are damaged, from one of its checkpoints."""
    try:
        return folder.settings().model_dump(include={"model", "lora_rank", "lora_alpha", "lora_targets"})
    except Damaged:
        shape = adapter_settings(weights) if (weights / ADAPTER_CONFIG).is_file() else {"lora_rank": 0}
        return shape | {"model": folder.read().model}


def _check_matches_inherited(settings: Settings, inherited: Mapping[str, Any], source: str) -> None:
    """Raise if a setting that the user gave differs from the one inherited from `start_from`."""
    for key in sorted(inherited.keys() & settings.model_fields_set):
        given = getattr(settings, key)
        required = inherited[key]
        differs = (set(given) != set(required)) if key == "lora_targets" else (given != required)
        if differs:
            raise InputError(f"checkpoints.start_from: {source} has {key} = {required!r}, so this run must too")


def _pin_env(caller: Caller, id: str) -> str:
    """Check that the caller may train on an environment. Returns its id, with a version number if it is deployed."""
    if wanted := as_version(id):
        caller.require(wanted.project, write=True)
        try:
            return str(versions.find(caller, wanted))
        except NotFound as error:
            raise versions.reword_for_possible_folder(wanted, error) from None
    is_url = "://" in id
    if is_url:
        OpenEnv(id)  # raises if the URL holds a password, before anything has stored it
    if caller.on_server:
        raise InputError(
            f'a server trains only on deployed versions, and "{id}" is not one. '
            "To reach an OpenEnv server from there, deploy an environment with world=OpenEnv(url) and network = true"
        )
    if id != IN_MEMORY and not is_url:
        read_manifest(Path(id))
    return id


def choose_project(caller: Caller, settings: Settings) -> str:
    """The project of the run's first deployed environment or, without one, the first that the caller may use."""
    for ref in settings.env:
        if version := as_version(ref.id):
            return version.project
    return DEFAULT_PROJECT if caller.can_read(DEFAULT_PROJECT) else caller.projects[0]


def _check_paths(option_sets: Iterable[Mapping[str, Any]]) -> None:
    """Raise if a tool option or an environment argument names a file outside the environment's folder.

    An instance could not read such a file anyway. This reports it before the run has waited in the queue.
    """
    for options in option_sets:
        for key, path in path_options(options).items():
            if path.is_absolute() or ".." in path.parts:
                raise InputError(f"{key} = \"{path}\": a server's run can read only files in its environment's folder")


def _check_functions(caller: Caller, settings: Settings) -> None:
    """On a server, raise if the settings name a function of the user's, such as a custom loss."""
    for key, name in settings.own_functions.items():
        if caller.on_server:
            raise InputError(f'{key} = "{name}" would run with the server\'s rights, so it takes only built-in ones')


def _check_log_dir(caller: Caller, settings: Settings) -> None:
    if caller.on_server and settings.tensorboard.log_dir:
        raise InputError("tensorboard.log_dir would be a folder on the server: set tensorboard.enabled in its place")


def _check_addresses(caller: Caller, settings: Settings) -> None:
    """On a server, raise if the settings name a cluster or a vLLM server that the operator has not allowed."""
    addresses = {
        "cluster.address": settings.cluster.address,
        "sampling.url": settings.sampling.url,
        "teacher.url": settings.teacher.url,
    }
    for key, address in addresses.items():
        if caller.on_server and address and address not in caller.addresses:
            raise InputError(f'{key} = "{address}": the server must be started with --allow {address}')


def _check_model(caller: Caller, model: str) -> None:
    """Raise unless the model is on the operator's list. A server without a list takes any Hugging Face id."""
    if caller.models:
        if model not in caller.models:
            raise InputError(f'this server does not train "{model}", only: {", ".join(caller.models)}')
    elif caller.on_server and not re.fullmatch(_HUGGING_FACE_ID, model):
        raise InputError(f'model = "{model}" would be a folder on the server: give a Hugging Face id')
