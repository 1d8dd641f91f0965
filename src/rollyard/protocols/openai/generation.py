"""What the server's APIs share: the model that answers a request, and its replies as they grow."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from rollyard.chat.reasoning import split_reasoning
from rollyard.protocols.openai.requests import ApiError, ChatRequest
from rollyard.protocols.openai.response_store import ResponseStore
from rollyard.records import Message, Usage


@dataclass(frozen=True)
class TokenLogprob:
    """A token's bytes and log-probability, with the likeliest tokens at its position."""

    token: bytes
    logprob: float
    top: Sequence["TokenLogprob"] = ()


@dataclass(frozen=True)
class Generation:
    """The reply to a request, finished or not."""

    message: Message
    usage: Usage
    is_finished: bool = True
    logprobs: Sequence[TokenLogprob] | None = None
    """One for each token so far, if the request asks for them and the model reports them."""
    stop_string: str | None = None
    """The request's stop string that ended the reply, if the model reports that."""
    choice: int = 0
    """Which of the request's `n` choices this is."""


class ChatModel(Protocol):
    """What answers the server's requests: a served policy, or an agent's session."""

    @property
    def name(self) -> str:
        """The model's name in responses and in /v1/models."""

    @property
    def responses(self) -> ResponseStore:
        """The conversations that the server holds for this model's clients."""

    async def complete(
        self, request: ChatRequest, choice: int, on_partial: Callable[[Generation], None] | None
    ) -> Generation:
        """Generate one of the request's `n` choices. `on_partial` may be called with the reply so far, to stream.

        The message includes any prefill.
        """

    def count_tokens(self, request: ChatRequest) -> int:
        """The length of the request's prompt."""


class ResponseWriter(Protocol):
    """Writes the response to one request in the format of one API, as a body or as server-sent events."""

    def body(self, choices: Sequence[Generation]) -> dict[str, Any]:
        """The whole response, given the finished choices in order."""

    def events(self, update: Generation) -> Iterable[str]:
        """The events for what is new in a choice. After the last choice has finished, they end the stream."""

    def error_event(self, error: ApiError) -> str:
        """The event that ends a stream that has failed."""


async def generate_choices(
    model: ChatModel, request: ChatRequest, wait_for_disconnect: Callable[[], Awaitable[object]]
) -> AsyncGenerator[Generation, None]:
    """Generate the request's choices concurrently, and yield their updates. They are cancelled if the client leaves."""
    queue: asyncio.Queue[Generation | Exception] = asyncio.Queue()
    prefill = request.prefill()

    async def generate(choice: int) -> None:
        def report(update: Generation) -> None:
            queue.put_nowait(replace(update, message=_without_prefill(update.message, prefill), choice=choice))

        try:
            report(await model.complete(request, choice, report if request.stream else None))
        except Exception as error:
            queue.put_nowait(error)

    async def watch_for_disconnect() -> None:
        await wait_for_disconnect()
        queue.put_nowait(ApiError("the client has gone"))

    num_unfinished = request.n or 1
    tasks = [asyncio.create_task(generate(choice)) for choice in range(num_unfinished)]
    tasks.append(asyncio.create_task(watch_for_disconnect()))
    try:
        while num_unfinished:
            update = await queue.get()
            if isinstance(update, Exception):
                raise update
            if update.is_finished:
                num_unfinished -= 1
            yield update
    finally:
        for task in tasks:
            task.cancel()


def _without_prefill(reply: Message, prefill: Message | None) -> Message:
    """What the model has added to a prefill. As with vLLM, the client gets only that."""
    if not prefill:
        return reply
    inline_reasoning, text = split_reasoning(prefill["content"], is_unfinished=True)
    added = reply.copy()
    added["content"] = _text_after(text, reply["content"])
    if "reasoning_content" in reply:
        reasoning = prefill.get("reasoning_content") or inline_reasoning or ""
        added["reasoning_content"] = _text_after(reasoning, reply["reasoning_content"])
    return added


def _text_after(start: str, text: str) -> str:
    """The text that follows `start`. Parsing may have stripped white space, or held back the end of the text."""
    if text.startswith(start):
        return text.removeprefix(start)
    if start.lstrip().startswith(text.strip()):
        return ""
    if text.lstrip().startswith(start.lstrip()):
        return text.lstrip().removeprefix(start.lstrip())
    return text.lstrip().removeprefix(start.strip())
