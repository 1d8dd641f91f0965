"""The options and helpers that several commands share."""

import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, validators

from rollyard.base.validation import StrictModel
from rollyard.cli.terminal import err, plain
from rollyard.errors import InputError, RollyardError

if TYPE_CHECKING:
    from rollyard.client.blocking import Client

Output = Annotated[
    Literal["table", "json"], Parameter(name=["--output", "-o"], help="A table for people, or JSON for programs.")
]
Config = Annotated[
    Path | None, Parameter(name=["--config", "-c"], help="A settings file. Default: the environment's train.toml.")
]
ModelOption = Annotated[str | None, Parameter(name="-m", help="Short for --model.")]
Force = Annotated[bool, Parameter(negative=())]
Detach = Annotated[bool, Parameter(negative=(), help="Print the run's id and return. It goes on in the background.")]
Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535), help="The port; 0 takes a free one.")]


def client() -> "Client":
    """Create a client for ROLLYARD_URL, or else for this machine. The SDK is imported only when needed."""
    from rollyard.client.blocking import Client

    return Client()


def confirm(question: str, force: bool) -> None:
    """Ask a yes-or-no question, unless `force`, and raise unless the answer is yes."""
    if force:
        return
    err.print(plain(f"{question} [y/N] "), end="")
    answer = sys.stdin.readline()
    if not answer:
        raise InputError("there is nobody to answer: pass --force")
    if answer.strip().lower() not in ("y", "yes"):
        raise RollyardError("not confirmed, so nothing was done")


def overrides_from_flags(flags: StrictModel | None, model: str | None = None) -> dict[str, Any]:
    """Return only the settings that were given as flags, as nested dicts. `model` is the value of `-m`."""
    overrides = flags.model_dump(exclude_unset=True) if flags else {}
    if template := overrides.get("sampling", {}).get("template"):
        overrides["sampling"]["template"] = _parse_as_toml(template)
    if tools := overrides.get("tools"):
        overrides["tools"] = {name: _parse_as_toml(options) for name, options in tools.items()}
    if model is not None:
        overrides["model"] = model
    return overrides


def _parse_as_toml(value: Any) -> Any:
    """Give a flag's text the type that it would have in a settings file: `false` is a bool, not a string.

    This is for the settings that have no schema to convert them. Text that is not a TOML value stays text.
    """
    if isinstance(value, dict):
        return {key.replace("-", "_"): _parse_as_toml(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    literal = value.lower() if value.lower() in ("true", "false") else value
    try:
        return tomllib.loads(f"value = {literal}")["value"]
    except tomllib.TOMLDecodeError:
        return value
