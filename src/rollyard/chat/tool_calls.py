"""Tool calls: converting them to OpenAI's shape, and parsing their arguments."""

import json
from collections.abc import Mapping
from typing import Any

import pydantic_core

from rollyard.base.json_schemas import keyword, required_names
from rollyard.errors import suggest
from rollyard.records import FunctionCall, ToolCall


class InvalidCall(Exception):
    """A mistake in a tool call. The message is shown to the model, so that it can correct the call."""


def call_id(number: int) -> str:
    """The id of an episode's nth call. It has nine letters and digits, the only form that Mistral's servers accept."""
    return f"call{number:05}"


def function_call(name: object, arguments: object) -> FunctionCall:
    """Build a `FunctionCall`. A malformed one passes through, so that the model can be told of its mistake."""
    return {
        "name": name if isinstance(name, str) else "",
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
    }


def tool_call(id: str, function: FunctionCall) -> ToolCall:
    return {"id": id, "type": "function", "function": function}


def describe_call(call: ToolCall) -> str:
    """A call as a transcript shows it. One that could not be parsed has no name."""
    function = call["function"]
    return f"{function['name']}({function['arguments']})" if function["name"] else "(a malformed tool call)"


def normalise_call(call: Mapping[str, Any], default_id: str) -> ToolCall:
    """Convert a call to OpenAI's shape.

    The call may be in that shape already, or be just a name and arguments. The arguments may be JSON text or a dict.
    """
    function = call["function"] if isinstance(call.get("function"), Mapping) else call
    id = str(call.get("id") or default_id)
    return tool_call(id, function_call(function.get("name"), function.get("arguments", {})))


def parse_arguments(text: str) -> dict[str, Any]:
    """A call's arguments. Raises `InvalidCall` if the text is not a JSON object."""
    try:
        arguments = json.loads(text.strip() or "{}", strict=False)  # models put real line breaks inside strings
        # Reject deep nesting or a lone surrogate here, or it would fail when the episode is stored.
        pydantic_core.from_json(json.dumps(arguments))
    except (ValueError, RecursionError) as error:
        raise InvalidCall(f"the call is not valid JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(arguments, dict):
        raise InvalidCall('arguments must be a JSON object, such as {"name": "value"}')
    return arguments


def arguments_or_empty(text: str) -> dict[str, Any]:
    """A call's arguments, or an empty dict if they are malformed."""
    try:
        return parse_arguments(text)
    except InvalidCall:
        return {}


def call_problem(call: FunctionCall, schemas: Mapping[str, dict[str, Any]]) -> str | None:
    """Describe a call's unknown tool, unknown parameter or missing parameter, if it has one.

    `schemas` has the JSON schema of each tool's parameters, by the tool's name.
    """
    name = call["name"]
    arguments = arguments_or_empty(call["arguments"])
    if name not in schemas:
        return f'there is no tool "{name}"; {suggest(name, schemas)}'
    schema = schemas[name]
    properties = keyword(schema, "properties", dict)
    if properties and not schema.get("additionalProperties"):
        for key in arguments:
            if key not in properties:
                return f'"{name}" has no parameter "{key}"; {suggest(key, properties)}'
    for key in required_names(schema):
        if key not in arguments:
            return f'"{name}" needs "{key}"'
    return None
