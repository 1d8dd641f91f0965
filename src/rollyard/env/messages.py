"""Validation and normalisation of the messages that an author supplies, in prompts, examples and demonstrations."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

from rollyard.chat.messages import join_parts
from rollyard.chat.tool_calls import (
    InvalidCall,
    function_call,
    normalise_call,
    parse_arguments,
    tool_call,
)
from rollyard.errors import InputError
from rollyard.records import Message, ToolCall

_ROLES = ("system", "user", "assistant", "tool")


def checked_messages(messages: Any, where: str) -> list[Message]:
    """Validate messages, and normalise them: content is text, arguments are JSON text, and calls and results have ids.

    `where` names the messages' source in errors.
    """
    if not isinstance(messages, list | tuple):
        raise InputError(f"{where} must be a list of messages, not {type(messages).__name__}")
    checked: list[Message] = []
    unanswered_ids: list[str] = []
    for number, given in enumerate(messages, 1):
        location = f"{where}, message {number}"
        role = str(given.get("role")).strip().lower() if isinstance(given, Mapping) else ""
        if role not in (*_ROLES, "developer"):
            raise InputError(f'{location}: needs a "role" ({", ".join(_ROLES)}) and a "content"; found {given!r:.80}')
        message = {key: value for key, value in given.items() if value is not None}
        message["role"] = role.replace("developer", "system")
        if message.get("tool_calls"):
            message.setdefault("content", "")
        message["content"] = _checked_content(message.get("content"), location)
        if isinstance(message.get("reasoning"), str):  # vLLM's and OpenRouter's name
            message.setdefault("reasoning_content", message.pop("reasoning"))
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                raise InputError(f'{location}: "tool_calls" must be a list, not {calls!r:.80}')
            message["tool_calls"] = [
                _checked_call(call, f"shown{number:02}{index:02}", location) for index, call in enumerate(calls)
            ]
            unanswered_ids = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered_ids:
            message.setdefault("tool_call_id", unanswered_ids.pop(0))
        if "tool_call_id" in message:
            message["tool_call_id"] = str(message["tool_call_id"])
        checked.append(cast(Message, message))
    return checked


def _checked_content(content: Any, where: str) -> str:
    """A message's text, given as a string or as a list of OpenAI's text parts."""
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        return join_parts(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f'{where}: "content" must be text, not {content!r:.80}')
    return content


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _checked_call(given: Any, default_id: str, where: str) -> ToolCall:
    """Normalise a tool call that an author wrote. Unlike a model's call, a malformed one raises."""
    with suppress(AttributeError, TypeError, ValueError, InvalidCall):
        call = normalise_call(given, default_id)
        if name := call["function"]["name"]:
            return tool_call(call["id"], function_call(name, parse_arguments(call["function"]["arguments"])))
    raise InputError(f'{where}: a tool call needs a "name", and "arguments" that are a JSON object')
