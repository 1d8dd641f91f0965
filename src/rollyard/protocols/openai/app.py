"""The HTTP server of both the agent proxy and `rollyard serve`: chat completions, Responses and Anthropic's Messages.

Each API's request is translated into a `ChatRequest`, and the reply is written back in that API's format.
"""

import json
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from rollyard.base.http_server import BodyLimit
from rollyard.errors import RollyardError, one_line
from rollyard.protocols.anthropic import writer as anthropic
from rollyard.protocols.anthropic.requests import MessagesRequest
from rollyard.protocols.anthropic.threads import with_thread
from rollyard.protocols.openai.chat_writer import ChatWriter
from rollyard.protocols.openai.generation import ChatModel, Generation, ResponseWriter, generate_choices
from rollyard.protocols.openai.requests import ApiError, ChatRequest, read_body
from rollyard.protocols.openai.responses_requests import ResponsesRequest
from rollyard.protocols.openai.responses_writer import ResponsesWriter

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 16 << 20
_VERSION_PATHS = ("/v1", "/v1/v1")
"""Anthropic's clients add /v1 to their base URL, which for OpenAI's clients ends in /v1 already."""


def build_app(authenticate: Callable[[Request, str], ChatModel], prefix: str = "") -> ASGIApp:
    """Build the app that serves the three APIs and /v1/models, under the path `prefix`.

    `authenticate` takes a request and its API key, and returns the model to answer it or raises `ApiError`.
    """
    started = int(time.time())

    def model_for(request: Request) -> ChatModel:
        """Authenticate with either API's header. A client that has both kinds of key sends both."""
        _scheme, _, bearer_key = request.headers.get("authorization", "").partition(" ")
        if "x-api-key" in request.headers:
            with suppress(ApiError):
                return authenticate(request, request.headers["x-api-key"].strip())
        return authenticate(request, bearer_key.strip())

    async def models(request: Request) -> Response:
        model = model_for(request)
        name = request.path_params.get("name")
        if name not in (None, model.name):
            raise ApiError(f'there is no model "{name}"', "model_not_found", status=404, param="model")
        if _is_anthropic(request):
            card = anthropic.model_card(model.name, started)
            return _json_response(card if name else anthropic.model_listing(card))
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "rollyard"}
        return _json_response(card if name else {"object": "list", "data": [card]})

    async def chat_completions(request: Request) -> Response:
        model = model_for(request)
        chat_request = read_body(ChatRequest, await request.body())
        return await _answer(request, model, chat_request, ChatWriter(chat_request, model.name))

    async def responses(request: Request) -> Response:
        model = model_for(request)
        body = read_body(ResponsesRequest, await request.body())
        history = body.history(model.responses)
        return await _answer(request, model, body.as_chat_request(history), ResponsesWriter(body, history, model))

    async def count_responses_tokens(request: Request) -> Response:
        model = model_for(request)
        body = read_body(ResponsesRequest, await request.body())
        count = model.count_tokens(body.as_chat_request(body.history(model.responses)))
        return _json_response({"object": "response.input_tokens", "input_tokens": count})

    async def messages(request: Request) -> Response:
        model = model_for(request)
        body = with_thread(read_body(MessagesRequest, await request.body()), model.responses)
        return await _answer(request, model, body.as_chat_request(), anthropic.MessagesWriter(body, model))

    async def count_messages_tokens(request: Request) -> Response:
        model = model_for(request)
        body = with_thread(read_body(MessagesRequest, await request.body()), model.responses)
        return _json_response({"input_tokens": model.count_tokens(body.as_chat_request())})

    endpoints = [
        ("POST", "/chat/completions", chat_completions),
        ("POST", "/responses", responses),
        ("POST", "/responses/input_tokens", count_responses_tokens),
        ("POST", "/messages", messages),
        ("POST", "/messages/count_tokens", count_messages_tokens),
        ("GET", "/models", models),
        ("GET", "/models/{name:path}", models),
    ]
    routes = [
        Route(prefix + version + path, endpoint, methods=[method])
        for version in _VERSION_PATHS
        for method, path, endpoint in endpoints
    ]
    handlers = dict.fromkeys((RollyardError, HTTPException, Exception), _error_response)
    return BodyLimit(Starlette(routes=routes, exception_handlers=handlers), lambda _: _MAX_REQUEST_BYTES)


async def _answer(http_request: Request, model: ChatModel, request: ChatRequest, writer: ResponseWriter) -> Response:
    # The body has been read, so the next thing to receive is the disconnect.
    updates = generate_choices(model, request, wait_for_disconnect=http_request.receive)
    first = await anext(updates)  # before a stream starts, so that an early error still gets its HTTP status
    if request.stream:
        return StreamingResponse(_stream(first, updates, writer), media_type="text/event-stream")
    others = [update async for update in updates]
    return _json_response(writer.body(sorted([first, *others], key=lambda update: update.choice)))


async def _stream(
    first: Generation, updates: AsyncGenerator[Generation, None], writer: ResponseWriter
) -> AsyncIterator[str]:
    """The server-sent events of the first update, and of those after it."""
    update: Generation | None = first
    try:
        async with aclosing(updates):
            while update:
                if events := "".join(writer.events(update)):
                    yield events
                update = await anext(updates, None)
    except Exception as error:
        yield writer.error_event(_as_api_error(error))


def _is_anthropic(request: Request) -> bool:
    return "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]


def _as_api_error(error: Exception) -> ApiError:
    """Convert any exception to an error response. An unexpected one is also logged."""
    if isinstance(error, HTTPException):
        message = error.detail
        if error.status_code == 404:
            message += ": this server has /v1/chat/completions, /v1/responses, /v1/messages and /v1/models"
        return ApiError(message, status=error.status_code)
    if not isinstance(error, RollyardError):
        log.warning("A request failed: %s", one_line(error))
    return error if isinstance(error, ApiError) else ApiError(one_line(error), status=500)


async def _error_response(request: Request, error: Exception) -> Response:
    api_error = _as_api_error(error)
    body = anthropic.error_body(api_error) if _is_anthropic(request) else api_error.body
    return _json_response(body, api_error.status)


def _json_response(body: object, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
