"""Moving system messages to where a chat template takes them."""

from collections.abc import Sequence
from itertools import takewhile

from rollyard.chat.prompted_tools import TemplateMessage


def join_leading_system(messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
    """Make one message of the system messages that a conversation starts with."""
    leading = list(takewhile(_is_system, messages))
    if len(leading) < 2:
        return list(messages)
    content = "\n\n".join(message["content"] for message in leading if message["content"])
    return [{"role": "system", "content": content}, *messages[len(leading) :]]


def move_system_first(messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
    """Put every system message before the other messages."""
    return sorted(messages, key=lambda message: not _is_system(message))


def fold_system(messages: Sequence[TemplateMessage]) -> list[TemplateMessage]:
    """Move the system message into the first user message, for templates that have no system role."""
    if len(messages) < 2 or not _is_system(messages[0]):
        return list(messages)
    system, first, *rest = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _is_system(message: TemplateMessage) -> bool:
    return bool(message["role"] == "system")
