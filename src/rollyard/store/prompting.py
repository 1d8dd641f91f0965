"""How a model was prompted in training, and how an exported folder records that."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import TypeAdapter, ValidationError

from rollyard.config import ToolFormat
from rollyard.errors import InputError
from rollyard.records import Message
from rollyard.store.adapters import CHAT_TEMPLATE, NAMED_CHAT_TEMPLATES, read_chat_template
from rollyard.store.files import read_json, write_json

FILE = "rollyard.json"
DETECTION_VERSION = 2
"""The version of the list of formats that "auto" chooses from. It is stored beside a tool format."""
_VERSION_KEY = "tool_formats"
_AUTO_OF_OLDER_VERSIONS: dict[int, ToolFormat] = {1: "auto_v1"}
_SET_FOR_EACH_CALL = ("messages", "tools", "add_generation_prompt")
"""Template variables on which a run's settings have no effect."""


@dataclass(frozen=True)
class Prompting:
    """The settings that go with a run's weights: those that decide how the model is prompted."""

    system_prompt: str | None = None
    """The text of `system_prompt_file`."""
    template: Mapping[str, Any] = field(default_factory=dict)
    tool_format: ToolFormat = "auto"
    show_examples: bool = True

    @staticmethod
    def of_settings(values: Mapping[str, Any], system_prompt: str | None) -> "Prompting":
        """The part of a run's settings, given as JSON values, that goes with its weights."""
        sampling = values.get("sampling", {})
        return Prompting(
            system_prompt,
            sampling.get("template", {}),
            sampling.get("tool_format", "auto"),
            values.get("show_examples", True),
        )

    def as_stored(self) -> dict[str, Any]:
        """The keys that a checkpoint's record gets."""
        return {"prompting": asdict(self), _VERSION_KEY: DETECTION_VERSION}

    @staticmethod
    def from_stored(record: Mapping[str, Any]) -> "Prompting":
        """The inverse of `as_stored`. The first release stored nothing."""
        stored = Prompting(**record.get("prompting") or {})
        return replace(stored, tool_format=upgraded_tool_format(stored.tool_format, record.get(_VERSION_KEY)))


def upgraded_tool_format(stored: ToolFormat, detection_version: int | None) -> ToolFormat:
    """The setting that means today what `stored` meant when it was saved. A record with no version is of version 1."""
    if stored != "auto":
        return stored
    return _AUTO_OF_OLDER_VERSIONS.get(detection_version or 1, "auto")


@dataclass(frozen=True)
class ExportRecord:
    """What an exported folder's chat template cannot hold."""

    system_prompt: str | None = None
    tool_format: ToolFormat = "auto"
    preamble: list[Message] = field(default_factory=list)
    """The messages that came before every task."""
    show_examples: bool = True


def write_export(folder: Path, prompting: Prompting, preamble: list[Message]) -> None:
    """Add to a checkpoint's copy how it was prompted. The variables become its chat template's defaults."""
    if prompting.template:
        _write_chat_templates(folder, prompting.template)
    record = ExportRecord(prompting.system_prompt, prompting.tool_format, preamble, prompting.show_examples)
    write_json(folder / FILE, vars(record) | {_VERSION_KEY: DETECTION_VERSION})


def read_export(folder: Path) -> ExportRecord:
    """The record in an exported folder. It is empty for any other model."""
    if not folder.is_absolute():
        return ExportRecord()
    if not (folder / FILE).is_file():
        return _read_model_card(folder / "README.md")
    stored = read_json(folder / FILE)
    try:
        record = TypeAdapter(ExportRecord).validate_python(stored)
        detection_version = TypeAdapter(int).validate_python(stored.get(_VERSION_KEY, 1))
    except ValidationError:
        raise InputError(f"{folder / FILE} is damaged: export the run again") from None
    return replace(record, tool_format=upgraded_tool_format(record.tool_format, detection_version))


def _read_model_card(card: Path) -> ExportRecord:
    """The tool format of an export of the first release, which has it only among the settings in its model card."""
    text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
    settings = text.rpartition("## Settings")[2]
    match = re.search(r'^tool_format = "(\w+)"$', settings, re.MULTILINE)
    if "tags: [rollyard]" not in text or not match or match[1] not in get_args(ToolFormat):
        return ExportRecord()
    tool_format = cast(ToolFormat, match[1])
    is_of_first_release = "\nmethod = " not in settings  # a later export may have lost its record
    return ExportRecord(tool_format=upgraded_tool_format(tool_format, 1) if is_of_first_release else tool_format)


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
