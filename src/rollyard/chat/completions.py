"""Reading the response of another model's server, in OpenAI's format: whether its reply finished, and what it says.

The policy behind `--base-url`, the judge and the vLLM sampler all read responses here. Pass a reader to
`JsonClient.post`, so that a reply that the server did not finish is retried like an error status.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from rollyard.base.http_client import ErrorInBody
from rollyard.chat.messages import join_parts
from rollyard.chat.tool_calls import function_call
from rollyard.records import FunctionCall

FinishKind: TypeAlias = Literal["stop", "length", "filtered"]
"""How a reply ended, if that was the model's doing.

- `stop`: the model ended it.
- `length`: the model wrote on until a limit cut it off.
- `filtered`: the server withheld some or all of it, because of what the model wrote.
"""

_REASONS: dict[FinishKind, tuple[str, ...]] = {
    "stop": (
        *("stop", "tool_calls", "function_call"),  # OpenAI, and most others
        *("eos", "eos_token", "stop_sequence"),  # Together, TGI
        *("end_turn", "tool_use", "complete", "tool_call"),  # Anthropic and Cohere, through gateways
    ),
    "length": (
        "length",
        "repetition",  # vLLM
        "model_length",  # Mistral
        *("max_tokens", "model_context_window_exceeded"),  # Gemini, Anthropic
    ),
    "filtered": (
        *("content_filter", "content_filtered", "refusal", "sensitive", "guardrail_intervened"),
        *("safety", "recitation", "blocklist", "prohibited_content", "spii", "language"),  # Gemini
        *("function_call_filter", "malformed_function_call", "unexpected_tool_call", "too_many_tool_calls"),  # Gemini
    ),
}
"""The values of `finish_reason` that stand for each `FinishKind`. Any other is the server's failure, as are `error`,
`abort`, DeepSeek's `insufficient_system_resource` and Ollama's `load`."""


@dataclass(frozen=True)
class ChatCompletion:
    """A reply that a model has written, with the token counts that its server reports."""

    finish: FinishKind
    text: str
    """The content or the refusal. It may start with reasoning that the server has not separated."""
    reasoning: str | None
    calls: list[FunctionCall]
    prompt_tokens: int
    sampled_tokens: int


def finished_choice(response: Any) -> tuple[dict[str, Any], FinishKind | None]:
    """A response's first choice, and how it ended: None if the server does not say.

    Raises `ErrorInBody` if the response has no choice, holds an error, or was ended by the server's own failure.
    """
    _raise_if_error(response)
    match response:
        case {"choices": [dict(choice), *_]}:
            pass
        case _:
            raise ErrorInBody(f"the answer is not a completion: {response!r:.200}")
    if _finish_for(choice.get("native_finish_reason")) == "filtered":  # OpenRouter calls a malformed call an "error"
        return choice, "filtered"
    _raise_if_error(choice)
    reason = choice.get("finish_reason")
    finish = _finish_for(reason)
    if reason and not finish:
        raise ErrorInBody(f"the server did not finish its reply (finish_reason is {reason!r:.80})")
    return choice, finish


def read_chat_completion(response: Any) -> ChatCompletion:
    """Read a response from /v1/chat/completions. Raises `ErrorInBody` unless it holds a reply that the model ended."""
    choice, finish = finished_choice(response)
    try:
        # A reply that was cut off or withheld may have no message at all.
        message = (choice.get("message") or {}) if finish in ("length", "filtered") else choice["message"]
        text, reasoning = _text_and_reasoning(message)
        calls = _function_calls(message)
        usage = response.get("usage") or {}
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        sampled_tokens = int(usage.get("completion_tokens") or 0)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise ErrorInBody(f"the answer is not a chat completion: {response!r:.200}") from None
    if finish is None and not (text or calls or sampled_tokens):
        raise ErrorInBody("the server did not finish its reply (it is empty, and has no finish_reason)")
    return ChatCompletion(finish or "stop", text, reasoning, calls, prompt_tokens, sampled_tokens)


def _finish_for(reason: object) -> FinishKind | None:
    name = str(reason).partition(":")[0].lower()  # Gemini sends "function_call_filter: MALFORMED_FUNCTION_CALL"
    return next((finish for finish, names in _REASONS.items() if name in names), None)


def _raise_if_error(holder: Any) -> None:
    """Raise if a response or choice has an `error`. OpenRouter sends one in a 200, with the true status in `code`."""
    match holder:
        case {"error": {"code": int(status)} as error} if 400 <= status < 600:
            raise ErrorInBody(f"the answer holds an error: {error!r:.400}", status)
        case {"error": error} if error:
            raise ErrorInBody(f"the answer holds an error: {error!r:.400}")


def _text_and_reasoning(message: Any) -> tuple[str, str | None]:
    """A message's text, and any reasoning that the server has separated from it."""
    content = message.get("content") or message.get("refusal") or ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if isinstance(content, list):  # Mistral gives reasoning as parts of the type "thinking"
        thoughts = (_text_of(part.get("thinking") or "") for part in content if isinstance(part, dict))
        reasoning = reasoning or join_parts(thoughts)
    return _text_of(content), _text_of(reasoning) or None


def _text_of(content: Any) -> str:
    """The text in a string, a content part or a list of parts. Raises `TypeError` for anything else."""
    match content:
        case str():
            return content
        case list():
            return join_parts(map(_text_of, content))
        case {"type": "thinking" | "reasoning"}:
            return ""
        case dict():
            return _text_of(content.get("text") or content.get("refusal") or "")
    raise TypeError("the content is not text")


def _function_calls(message: Any) -> list[FunctionCall]:
    """A message's tool calls. TGI may give the arguments as an object, and older servers give a `function_call`."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    if not functions and message.get("function_call"):
        functions = [message["function_call"]]
    return [function_call(function["name"], function.get("arguments") or "{}") for function in functions]
