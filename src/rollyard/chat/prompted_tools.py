"""Prompted tools: schemas, calls and results as plain message text, for chat templates that would omit them."""

from collections.abc import Sequence
from typing import Any

from rollyard.chat.replies import ReplySyntax
from rollyard.chat.writers import as_json
from rollyard.records import ToolSchema

TemplateMessage = dict[str, Any]
"""A message as chat templates take it: like a `Message`, but with each call's arguments as a dict."""


def with_prompted_results(messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
    """The same conversation with the results of tools in user messages."""
    converted: list[TemplateMessage] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            if previous_role == "tool":  # consecutive results share one user message
                result = f"{converted.pop()['content']}\n{result}"
            converted.append({"role": "user", "content": result})
        else:
            converted.append(message)
        previous_role = message["role"]
    return converted


def with_prompted_schemas(
    messages: Sequence[TemplateMessage], tools: Sequence[ToolSchema], syntax: ReplySyntax
) -> list[TemplateMessage]:
    """The same conversation with the tools' schemas, and an example of a call, in the system message."""
    if not tools:
        return list(messages)
    schemas = "\n".join(as_json(tool["function"]) for tool in tools)
    system_prompt = f"You can use these tools:\n{schemas}"
    if not syntax.calls_are_messages:  # the example would be a message within a message
        system_prompt += f"\nTo use one, write:\n{syntax.calls.write('NAME', {'KEY': 'VALUE'})}"
    if messages and messages[0]["role"] == "system":
        system_prompt = f"{messages[0]['content']}\n\n{system_prompt}"
        messages = messages[1:]
    return [{"role": "system", "content": system_prompt}, *messages]
