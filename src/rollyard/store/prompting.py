"""How a model was prompted in training, and how an exported folder records that."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rollyard.config import ToolFormat
from rollyard.errors import InputError
from rollyard.records import Message
from rollyard.store.adapters import CHAT_TEMPLATE, NAMED_CHAT_TEMPLATES, read_chat_template
from rollyard.store.files import read_json, write_json

FILE = "rollyard.json"
_SET_FOR_EACH_CALL = ("messages", "tools", "add_generation_prompt")
"""Template variables on which a run's settings have no effect."""


@dataclass(frozen=True)
class Prompting:
    """The settings that go with a run's weights: those that decide how the model is prompted."""

    system_prompt: str | None = None
    """The text of `system_prompt_file`."""
    template: Mapping[str, Any] = field(default_factory=dict)
    tool_format: ToolFormat = "auto"

    @staticmethod
    def of_settings(values: Mapping[str, Any], system_prompt: str | None) -> "Prompting":
        """The part of a run's settings, given as JSON values, that goes with its weights."""
        sampling = values.get("sampling", {})
        return Prompting(system_prompt, sampling.get("template", {}), sampling.get("tool_format", "auto"))


@dataclass(frozen=True)
class ExportRecord:
    """What an exported folder's chat template cannot hold."""

    system_prompt: str | None = None
    tool_format: ToolFormat = "auto"
    preamble: list[Message] = field(default_factory=list)
    """The messages that came before every task."""


def write_export(folder: Path, prompting: Prompting, preamble: list[Message]) -> None:
    """Add to a checkpoint's copy how it was prompted. The variables become its chat template's defaults."""
    if prompting.template:
        _write_chat_templates(folder, prompting.template)
    write_json(folder / FILE, vars(ExportRecord(prompting.system_prompt, prompting.tool_format, preamble)))


def read_export(folder: Path) -> ExportRecord:
    """The record in an exported folder. It is empty for any other model."""
    if not (folder.is_absolute() and (folder / FILE).is_file()):
        return ExportRecord()
    try:
        return TypeAdapter(ExportRecord).validate_python(read_json(folder / FILE))
    except ValidationError:
        raise InputError(f"{folder / FILE} is damaged: export the run again") from None


def _write_chat_templates(folder: Path, variables: Mapping[str, Any]) -> None:
    """Rewrite a folder's chat templates so that, given no arguments, they render as they do with `variables`."""
    saved = read_chat_template(folder)
    templates = saved if isinstance(saved, dict) else {"default": saved or ""}
    variables = {name: value for name, value in variables.items() if name not in _SET_FOR_EACH_CALL}
    if chosen := variables.pop("chat_template", None):  # transformers takes this as a template's name, or its text
        templates = dict.fromkeys(["default", *templates], templates.get(chosen, chosen))
    defaults = "".join(_jinja_default(name, value) for name, value in variables.items() if name.isidentifier())
    for name, template in templates.items():
        file = CHAT_TEMPLATE if name == "default" else f"{NAMED_CHAT_TEMPLATES}/{name}.jinja"
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(defaults + template, encoding="utf-8")


def _jinja_default(name: str, value: Any) -> str:
    """A line of Jinja that gives a variable a default. It renders as nothing: transformers drops a tag's line break."""
    assignment = f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}"
    if name.endswith("_token"):  # transformers always defines the special tokens
        return f"{assignment}\n"
    return f"{{% if {name} is not defined or {name} is none %}}{assignment}{{% endif %}}\n"
