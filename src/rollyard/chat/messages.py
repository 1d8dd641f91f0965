"""Building messages in one canonical form, and comparing them."""

import json
from collections.abc import Hashable, Iterable, Sequence

from rollyard.chat.tool_calls import arguments_or_empty, call_id, tool_call
from rollyard.records import FunctionCall, Message


def assistant_message(
    text: str, reasoning: str | None = None, calls: Sequence[FunctionCall] = (), *, first_id: int = 0
) -> Message:
    """An assistant message. Calls are numbered from `first_id`, so that their ids are unique within an episode."""
    message: Message = {"role": "assistant", "content": text.strip() if calls else text}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [tool_call(call_id(number), call) for number, call in enumerate(calls, first_id)]
    return message


def join_parts(texts: Iterable[str]) -> str:
    """The text of a message that is given in parts. As in vLLM, each part that is not empty starts a new line."""
    return "\n".join(text for text in texts if text)


def fingerprint(message: Message) -> Hashable:
    """A key for comparing messages, made of the parts that survive a client's storing and resending them."""
    text = message.get("content") or ""
    calls = tuple(_call_fingerprint(call["function"]) for call in message.get("tool_calls", ()))
    if message["role"] == "assistant":
        text = text.strip()
    return message["role"], text, calls


def _call_fingerprint(function: FunctionCall) -> tuple[str, str]:
    return function["name"], json.dumps(arguments_or_empty(function["arguments"]), sort_keys=True)


def ends_with_prefill(prompt: Sequence[Message]) -> bool:
    """Whether a task's prompt ends with the first words of the assistant's reply, which the model is to continue."""
    return bool(prompt) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
