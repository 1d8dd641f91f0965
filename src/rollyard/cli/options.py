"""The options that several commands share."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from rollyard.config import Table

Output = Annotated[
    Literal["table", "json"], Parameter(name=["--output", "-o"], help="A table for people, or JSON for programs.")
]
Config = Annotated[
    Path | None, Parameter(name=["--config", "-c"], help="A settings file. Default: the environment's train.toml.")
]
Force = Annotated[bool, Parameter(negative=())]


def overrides(flags: Table | None) -> dict[str, Any]:
    """Only the settings that were given as flags."""
    given = flags.model_dump(exclude_unset=True) if flags else {}
    if template := given.get("sampling", {}).get("template"):
        given["sampling"]["template"] = _typed(template)
    if tools := given.get("tools"):
        given["tools"] = {name: _typed(options) for name, options in tools.items()}
    return given


def _typed(value: Any) -> Any:
    """In a table with no schema, a flag's value means what it would in the file: false is a bool, not a word."""
    if isinstance(value, dict):
        return {key.replace("-", "_"): _typed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    try:
        return tomllib.loads(f"value = {value.lower() if value.lower() in ('true', 'false') else value}")["value"]
    except tomllib.TOMLDecodeError:
        return value
