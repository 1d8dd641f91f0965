"""An environment's folder: its manifest, and the Python object that the manifest names."""

import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from rollyard.config import Table, validate
from rollyard.environment.environment import Environment
from rollyard.errors import InputError, suggest, with_author_frames
from rollyard.textfiles import read_toml

MANIFEST = "environment.toml"

_imported: list[Path] = []


def checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ValueError(f'"{name}" cannot name an environment: use up to 64 letters, digits, dots, - and _')
    return name


class Manifest(Table):
    name: Annotated[str, AfterValidator(checked_name)]
    entry: str = "environment:env"


def read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; `rollyard init NAME` makes an environment")
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not an environment: it has no {MANIFEST}; `rollyard init NAME` makes one")
    return validate(Manifest, read_toml(folder / MANIFEST), folder / MANIFEST)


def load_entry(folder: Path, entry: str, args: Mapping[str, Any]) -> Environment:
    where = f'{folder / MANIFEST}: entry "{entry}"'
    module_name, _, attribute = entry.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)):
        raise InputError(f'{where} must have the form "module:name", such as "environment:env"')
    _import_from(folder.resolve())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(f"{where}: there is no {module_name.replace('.', '/')}.py in that folder") from None
        raise InputError(with_author_frames(error)) from None

    if not hasattr(module, attribute):
        made = [name for name, value in vars(module).items() if isinstance(value, Environment)]
        raise InputError(
            f'{where}: the module has no "{attribute}"' + (f"; {suggest(attribute, made)}" if made else "")
        )
    target = getattr(module, attribute)
    if callable(target):
        try:
            inspect.signature(target).bind(**args)
        except TypeError as error:
            raise InputError(f"{where} does not take these args: {error}") from None
        try:
            target = target(**args)
        except (Exception, SystemExit) as error:
            raise InputError(with_author_frames(error)) from None
    elif args:
        raise InputError(f"{where} is not a function, so it takes no args")
    if not isinstance(target, Environment):
        raise InputError(f"{where} gives {type(target).__name__}, not an Environment")
    return target


def _import_from(folder: Path) -> None:
    """Put the folder first on the import path.

    Every environment calls its module `environment`, and many have a `helpers`, so what earlier folders brought in
    must leave the module cache. Their objects live on.
    """
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], vars(module).get("__file__") if inspect.ismodule(module) else None
        homes = [*_imported, folder]
        if (
            file
            and top != "rollyard"
            and any(file.startswith((f"{home / top}.py", f"{home / top / '_'}"[:-1])) for home in homes)
        ):
            del sys.modules[name]
    _imported.append(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()
