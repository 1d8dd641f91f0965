"""The HTTP server for OpenAI's chat completions, used by both the agent proxy and `rollyard serve`."""

import asyncio
import json
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from rollyard.base.http_server import BodyLimit
from rollyard.chat.reasoning import split_reasoning
from rollyard.errors import RollyardError, one_line
from rollyard.protocols.openai.requests import ApiError, ChatRequest, read_request
from rollyard.records import Message, Usage

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 16 << 20


class ChatModel(Protocol):
    """What answers the server's requests: a served policy, or an agent's session."""

    @property
    def name(self) -> str:
        """The model's name in responses and in /v1/models."""

    async def complete(
        self, request: ChatRequest, choice: int, on_partial: Callable[[Message], None] | None
    ) -> tuple[Message, Usage]:
        """Generate one of the request's `n` choices. `on_partial` may be called with the message so far, to stream.

        The message includes any prefill.
        """


class _ChoiceUpdate(NamedTuple):
    """One choice's message so far."""

    choice: int
    message: Message
    usage: Usage | None = None
    """Set only in a choice's final update."""


def build_app(authenticate: Callable[[Request, str], ChatModel], prefix: str = "") -> ASGIApp:
    """Build the app that serves /v1/chat/completions and /v1/models, under the path `prefix`.

    `authenticate` takes a request and its API key, and returns the model to answer it or raises `ApiError`.
    """
    started = int(time.time())

    def model_for(request: Request) -> ChatModel:
        _scheme, _, key = request.headers.get("authorization", "").partition(" ")
        return authenticate(request, key.strip())

    async def models(request: Request) -> Response:
        card = {"id": model_for(request).name, "object": "model", "created": started, "owned_by": "rollyard"}
        name = request.path_params.get("name")
        if name not in (None, card["id"]):
            raise ApiError(f'there is no model "{name}"', "model_not_found", status=404, param="model")
        return _json_response(card if name else {"object": "list", "data": [card]})

    async def completions(request: Request) -> Response:
        model = model_for(request)
        chat_request = read_request(await request.body())
        common_fields = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}
        updates = _generate_choices(model, chat_request, request)
        first = await anext(updates)  # before a stream starts, so that an early error still gets its HTTP status
        if chat_request.stream:
            events = _server_sent_events(common_fields, first, updates, chat_request)
            return StreamingResponse(events, media_type="text/event-stream")
        others = [update async for update in updates]
        finished = sorted([first, *others], key=lambda update: update.choice)
        choices = [_choice_json(update, message=_message_json(update.message)) for update in finished]
        completion = {"object": "chat.completion", "choices": choices, "usage": _usage_json(finished)}
        return _json_response(common_fields | completion)

    routes = [
        Route(f"{prefix}/v1/chat/completions", completions, methods=["POST"]),
        Route(f"{prefix}/v1/models", models),
        Route(f"{prefix}/v1/models/{{name:path}}", models),
    ]
    handlers: dict[Any, Any] = dict.fromkeys((RollyardError, HTTPException, Exception), _error_response)
    return BodyLimit(Starlette(routes=routes, exception_handlers=handlers), lambda _: _MAX_REQUEST_BYTES)


async def _generate_choices(
    model: ChatModel, chat_request: ChatRequest, http_request: Request
) -> AsyncGenerator[_ChoiceUpdate, None]:
    """Generate the request's choices concurrently, and yield their updates. They are cancelled if the client leaves."""
    queue: asyncio.Queue[_ChoiceUpdate | Exception] = asyncio.Queue()
    prefill = chat_request.prefill()

    async def generate(choice: int) -> None:
        def on_partial(message: Message) -> None:
            queue.put_nowait(_ChoiceUpdate(choice, _without_prefill(message, prefill)))

        try:
            message, usage = await model.complete(chat_request, choice, on_partial if chat_request.stream else None)
            queue.put_nowait(_ChoiceUpdate(choice, _without_prefill(message, prefill), usage))
        except Exception as error:
            queue.put_nowait(error)

    async def watch_for_disconnect() -> None:
        await http_request.receive()  # the body has been read, so the next event is the disconnect
        queue.put_nowait(ApiError("the client has gone"))

    num_unfinished = chat_request.n or 1
    tasks = [asyncio.create_task(generate(choice)) for choice in range(num_unfinished)]
    tasks.append(asyncio.create_task(watch_for_disconnect()))
    try:
        while num_unfinished:
            update = await queue.get()
            if isinstance(update, Exception):
                raise update
            if update.usage is not None:
                num_unfinished -= 1
            yield update
    finally:
        for task in tasks:
            task.cancel()


def _without_prefill(reply: Message, prefill: Message | None) -> Message:
    """What the model has added to a prefill. As with vLLM, the client gets only that."""
    if not prefill:
        return reply
    inline_reasoning, text = split_reasoning(prefill["content"], was_cut=True)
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


async def _server_sent_events(
    common_fields: dict[str, Any],
    first: _ChoiceUpdate,
    updates: AsyncGenerator[_ChoiceUpdate, None],
    chat_request: ChatRequest,
) -> AsyncIterator[str]:
    """Encode the first update, and those after it, as the events of a streamed completion."""

    def chunk(*choices: dict[str, Any], **extra_fields: Any) -> str:
        body = common_fields | {"object": "chat.completion.chunk", "choices": choices} | extra_fields
        return f"data: {json.dumps(body)}\n\n"

    sent_by_choice: defaultdict[int, dict[str, str]] = defaultdict(dict)
    finished: list[_ChoiceUpdate] = []
    update: _ChoiceUpdate | None = first
    try:
        async with aclosing(updates):
            while update:
                if delta := _take_delta(update.message, sent_by_choice[update.choice]):
                    yield chunk(_choice_json(update._replace(usage=None), delta=delta))
                if update.usage:
                    finished.append(update)
                    yield chunk(_choice_json(update, delta={}))
                update = await anext(updates, None)
    except Exception as error:
        yield f"data: {json.dumps(_as_api_error(error).body)}\n\n"
        return
    if chat_request.stream_options and chat_request.stream_options.include_usage:
        yield chunk(usage=_usage_json(finished))
    yield "data: [DONE]\n\n"


def _take_delta(message: Message, sent: dict[str, str]) -> dict[str, Any]:
    """Return the part of a message that has not been streamed yet, and record its text in `sent`, by field."""
    delta: dict[str, Any] = {}
    for key in ("role", "reasoning_content", "content"):
        text = str(message.get(key) or "")
        sent_text = sent.get(key, "")
        if not text.startswith(sent_text):  # a reply loses its leading space once it turns out to hold a tool call
            sent_text = sent_text.lstrip()
        if new_text := text.removeprefix(sent_text):
            delta[key] = new_text
            sent[key] = text
    calls = [{"index": index, **call} for index, call in enumerate(message.get("tool_calls", ()))]
    if calls:
        delta["tool_calls"] = calls
    return delta


def _choice_json(update: _ChoiceUpdate, **content: Any) -> dict[str, Any]:
    return {"index": update.choice, **content, "logprobs": None, "finish_reason": _finish_reason(update)}


def _finish_reason(update: _ChoiceUpdate) -> str | None:
    if not update.usage:
        return None
    if update.usage.is_capped:
        return "length"
    return "tool_calls" if update.message.get("tool_calls") else "stop"


def _message_json(message: Message) -> dict[str, Any]:
    empty_content = None if message.get("tool_calls") else ""
    return {**message, "content": message["content"] or empty_content, "refusal": None}


def _usage_json(finished: list[_ChoiceUpdate]) -> dict[str, int]:
    usages = [update.usage for update in finished if update.usage]
    prompt = usages[0].prompt_tokens
    completion = sum(usage.sampled_tokens for usage in usages)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _as_api_error(error: Exception) -> ApiError:
    """Convert any exception to OpenAI's error format. An unexpected one is also logged."""
    if isinstance(error, HTTPException):
        message = error.detail
        if error.status_code == 404:
            message += ": this server has /v1/chat/completions and /v1/models"
        return ApiError(message, status=error.status_code)
    if not isinstance(error, RollyardError):
        log.warning("A request failed: %s", one_line(error))
    return error if isinstance(error, ApiError) else ApiError(one_line(error), status=500)


async def _error_response(request: Request, error: Exception) -> Response:
    api_error = _as_api_error(error)
    return _json_response(api_error.body, api_error.status)


def _json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
