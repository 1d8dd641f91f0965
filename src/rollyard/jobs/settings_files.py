"""Reading a settings file, applying overrides to it, and making the paths in both absolute."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollyard.base.path_options import absolute, with_absolute_paths
from rollyard.base.textfiles import read_toml
from rollyard.base.validation import validate
from rollyard.config import ADAPTER_CONFIG, FROM_PYTHON, Settings


def load_settings(file: Path | None, overrides: Mapping[str, Any]) -> Settings:
    """Read a settings file, if one is given, and apply overrides to it.

    Paths are made absolute: the file's relative to its folder, and the overrides' relative to the working directory.
    """
    file_values: dict[str, Any] = {}
    if file:
        file_settings = validate(Settings, read_toml(file), file)
        file_values = _values_with_absolute_paths(file_settings, file.parent)
    override_values = _values_with_absolute_paths(validate(Settings, overrides), Path())
    values = _deep_merge(file_values, override_values)
    return validate(Settings, values).with_dependent_defaults()


def _values_with_absolute_paths(settings: Settings, base: Path) -> dict[str, Any]:
    """The values that were set explicitly, with every path in them resolved against `base`."""
    values = settings.model_dump(exclude_unset=True)
    if settings.system_prompt_file:
        values["system_prompt_file"] = absolute(settings.system_prompt_file, base)
    if settings.sft.data:
        values["sft"]["data"] = absolute(settings.sft.data, base)
    if settings.tensorboard.log_dir:
        values["tensorboard"]["log_dir"] = absolute(settings.tensorboard.log_dir, base)
    for key, name in settings.own_functions.items():
        file, _, function = name.rpartition(":")
        if file != FROM_PYTHON:
            values[key] = f"{absolute(file, base)}:{function}"
    start = settings.checkpoints.start_from
    if start and not _may_name_run(start, base):
        values["checkpoints"]["start_from"] = str(absolute(start, base))
    if settings.tools:
        values["tools"] = {name: with_absolute_paths(options, base) for name, options in settings.tools.items()}
    if "model" in values and not _may_name_run(settings.model, base):
        values["model"] = _resolve_if_folder(settings.model, base)
    teacher = settings.teacher
    if teacher.model and not teacher.url and not _may_name_run(teacher.model, base):
        values["teacher"]["model"] = _resolve_if_folder(teacher.model, base)
    if settings.eval.env:
        values["eval"]["env"] = [_resolve_if_folder(env_id, base) for env_id in settings.eval.env]
    for env in values.get("env", ()):
        env["id"] = _resolve_if_folder(env["id"], base)
        if Path(env["id"]).is_absolute():
            env["args"] = with_absolute_paths(env.get("args", {}), base)
    return values


def _may_name_run(name: str, base: Path) -> bool:
    """Whether a name for weights may be a run's.

    A run is often named after its environment's folder, so a bare name means a folder only if that holds weights.
    """
    if "/" in name or name.startswith((".", "~")):
        return False
    configs = (base / name / file for file in ("config.json", ADAPTER_CONFIG))
    return not any(map(os.path.isfile, configs))  # which never raises


def _resolve_if_folder(name: str, base: Path) -> str:
    """The absolute path of a name that means a folder. Any other name is returned as it is.

    Other names, such as Hugging Face ids, look like relative paths. So a folder must exist, or start with a dot.
    """
    path = base / Path(name).expanduser()
    is_folder = os.path.isdir(path) or name.startswith(".")  # noqa: PTH112 (it never raises)
    return str(path.resolve()) if is_folder else name


def _deep_merge(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with `overrides` applied. Nested dicts are merged key by key."""
    merged = dict(values)
    for key, value in overrides.items():
        both_are_dicts = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _deep_merge(merged[key], value) if both_are_dicts else value
    return merged
