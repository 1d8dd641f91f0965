"""The client through which an environment asks a second model: a judge, or a simulated user."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rollyard.base.deadlines import paused
from rollyard.base.event_loop import is_on_shared_loop, on_shared_loop
from rollyard.chat.reasoning import split_reasoning
from rollyard.env.outcomes import as_finite_number
from rollyard.errors import InputError, read_secret
from rollyard.records import Message, Missing

if TYPE_CHECKING:
    from rollyard.chat.completions import ChatCompletion

T = TypeVar("T")

_REQUEST_TIMEOUT_SECONDS = 120
_CONTEXT_OVERFLOW_ERROR = re.compile(
    r"context[ _](length|size|window)|maximum model length|prompt is too long|request too large"
    r"|exceeds the maximum number of tokens|`inputs` tokens|answered 413",
    re.IGNORECASE,
)
_USE_MAX_COMPLETION_TOKENS_ERROR = re.compile("unsupported.*max_completion_tokens", re.IGNORECASE)
_SPECIAL_TOKEN_START = re.compile(
    r"<(?=[|\uff5c]|\w+\|>|/?s>|bos>|eos>|(?:start|end)_of_\w+>|/?think>)|\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_\w+)\])"
)
"""The first character of a token with which the common chat templates mark turns, roles and reasoning."""


class ModelClient:
    """Asks one model at an OpenAI-compatible URL. All of a process's callers share its slots.

    The arguments are those of `judge`. `owner` is the public function that was given them, for error messages.
    """

    def __init__(
        self,
        owner: str,
        *,
        model: str,
        base_url: str,
        api_key_env: str | None,
        max_concurrency: int,
        temperature: float | None,
        max_tokens: int | None,
    ) -> None:
        from rollyard.base.http_client import JsonClient, checked_url

        checked_url(str(base_url))
        max_concurrency = _checked_count(max_concurrency, f"{owner}: max_concurrency")
        self._fields: dict[str, Any] = {"model": model}
        if temperature is not None:
            self._fields["temperature"] = _checked_temperature(temperature, owner)
        self._max_tokens = None if max_tokens is None else _checked_count(max_tokens, f"{owner}: max_tokens")
        self._max_tokens_field = "max_tokens"
        key = read_secret(api_key_env, f"the key for {owner}") if api_key_env else None
        self._make_client = partial(
            JsonClient, base_url, token=key, timeout=_REQUEST_TIMEOUT_SECONDS, max_concurrency=max_concurrency
        )
        self._clients: dict[int, JsonClient] = {}
        """By process id: a forked child cannot use its parent's connections."""

    async def complete(self, messages: Sequence[Message]) -> "ChatCompletion":
        """The model's reply, whose text is without reasoning. Raises `Unavailable` if the server gives none."""
        completion = await on_client_loop(partial(self._post, messages))
        _, text = split_reasoning(completion.text, is_unfinished=completion.finish == "length")
        return replace(completion, text=text)

    async def _post(self, messages: Sequence[Message]) -> "ChatCompletion":
        from rollyard.base.http_client import RequestRejected
        from rollyard.chat.completions import read_chat_completion

        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._make_client()
        body = self._fields | {"messages": list(messages)}
        if self._max_tokens:
            body[self._max_tokens_field] = self._max_tokens
        try:
            completion: ChatCompletion = await self._clients[os.getpid()].post(
                "chat/completions", body, read=read_chat_completion
            )
        except RequestRejected as error:
            if "max_tokens" in body and _USE_MAX_COMPLETION_TOKENS_ERROR.search(str(error)):
                self._max_tokens_field = "max_completion_tokens"  # OpenAI's reasoning models take only the newer name
                return await self._post(messages)
            raise
        return completion


async def on_client_loop(job: Callable[[], Awaitable[T]]) -> T:
    """Await a job on the process-wide event loop, where the clients live. Its time counts against no deadline."""
    with paused():  # each request has a timeout, and waiting for a slot or for a rate limit must have none
        return await (job() if is_on_shared_loop() else on_shared_loop(job))


def is_context_overflow(error: Exception) -> bool:
    """Whether a server's error says that the request is too long."""
    return bool(_CONTEXT_OVERFLOW_ERROR.search(str(error)))


def escape_special_tokens(text: str) -> str:
    """Text that another model's server will read as text, and not as the end of a turn or the start of another.

    Most servers tokenize `<|im_end|>` in a message as the special token. A space after its first character stops that.
    """
    text = text.encode(errors="replace").decode()  # a lone surrogate cannot be sent
    return _SPECIAL_TOKEN_START.sub(r"\g<0> ", text)


def _checked_count(value: object, what: str) -> int:
    number = as_finite_number(value)
    if isinstance(value, bool) or isinstance(number, Missing) or number < 1 or not number.is_integer():
        raise InputError(f"{what} must be a whole number above 0, not {value!r:.80}")
    return int(number)


def _checked_temperature(value: object, owner: str) -> float:
    number = as_finite_number(value)
    if isinstance(number, Missing) or number < 0:
        raise InputError(f"{owner}: temperature must be a number, 0 or above, not {value!r:.80}")
    return number
