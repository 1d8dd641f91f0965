"""The one shape of an assistant message, whoever wrote it."""

from collections.abc import Sequence

from rollyard.chat.calls import WrittenCall
from rollyard.records import Message


def assistant_message(
    text: str, reasoning: str | None = None, calls: Sequence[WrittenCall] = (), *, first_id: int = 0
) -> Message:
    """Calls are numbered from `first_id`, so that ids are unique within an episode."""
    message: Message = {"role": "assistant", "content": text.strip() if calls else text}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    if calls:
        # Nine letters and digits, the only form that Mistral's servers accept.
        message["tool_calls"] = [
            {"id": f"call{first_id + index:05}", "type": "function", "function": call._asdict()}
            for index, call in enumerate(calls)
        ]
    return message
