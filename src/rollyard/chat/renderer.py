"""Applying a chat template to messages, in the shape that the template takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from rollyard.chat.prompted_tools import TemplateMessage
from rollyard.chat.writers import as_json
from rollyard.records import ToolSchema

RENDERING_ERRORS = (TemplateError, TypeError, ValueError)
"""What a template raises for messages or variables that it cannot take."""


@dataclass(frozen=True)
class Renderer:
    """A transformers tokenizer's chat template, with its variables."""

    tokenizer: Any
    variables: Mapping[str, Any]
    takes_parts: bool = False
    """Whether a message's content must be a list of parts, as for SmolVLM."""
    takes_json_arguments: bool = False
    """Whether a call's arguments must be JSON text, as for DeepSeek-V3."""

    def apply(self, messages: Sequence[TemplateMessage], tools: Sequence[ToolSchema], *, prompt: bool) -> str:
        """The rendered text. Raises one of `RENDERING_ERRORS` if the template rejects the messages."""
        options = {**self.variables, "tools": list(tools) or None, "add_generation_prompt": prompt, "tokenize": False}
        return str(self.tokenizer.apply_chat_template([self._reshape(message) for message in messages], **options))

    def attempt(self, *messages: TemplateMessage, tools: Sequence[ToolSchema] = (), prompt: bool = False) -> str:
        """The rendered text, or "" if the template rejects the messages."""
        try:
            return self.apply(messages, tools, prompt=prompt)
        except RENDERING_ERRORS:
            return ""

    def _reshape(self, message: TemplateMessage) -> TemplateMessage:
        if self.takes_parts and "content" in message:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self.takes_json_arguments and "tool_calls" in message:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
        return message


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": as_json(function["arguments"])}}
