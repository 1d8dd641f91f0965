"""The HTTP client of a Rollyard server."""

import inspect
import json
import logging
import ssl
from functools import cache, cached_property, partial
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import TypeAdapter

from rollyard.base.http_client import checked_url, retry_after
from rollyard.base.retrying import Backoff, TransientError, retry
from rollyard.control.operation import Operation, P, T
from rollyard.errors import BY_CODE, InputError, RollyardError, Unauthorized, Unavailable, one_line

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 300
"""How long to keep retrying a server that has answered before."""
_BACKOFF = Backoff(0.15, 3)
_CONNECT_TIMEOUT_SECONDS = 10
_REQUEST_TIMEOUT_SECONDS = 90
_POST_TIMEOUT_SECONDS = 3600
"""A deploy may install packages, and a step may call slow tools. The server has its own timeouts for those."""


class _ServerBusy(TransientError):
    """A response that says to try again later."""

    def __init__(self, message: str, response: httpx.Response) -> None:
        super().__init__(message, retry_after(response) or None)
        self.response = response


class RemoteControlPlane:
    """A `ControlPlane` that runs operations on a server, by sending a request to each one's route."""

    def __init__(self, url: str, token: str | None) -> None:
        bare_url = checked_url(url).copy_with(userinfo=b"", query=None)
        self.url = str(bare_url).rstrip("/").removesuffix("/v1")
        token = (token or "").strip()
        if not token:
            raise Unauthorized(
                f"{self.url} needs a token: set ROLLYARD_TOKEN to one from `rollyard tokens create` there"
            )
        if not (token.isascii() and token.isprintable()):
            raise InputError("ROLLYARD_TOKEN holds characters that no token has")
        self._headers = {"Authorization": f"Bearer {token}"}
        self._has_answered = False
        self._warned = False
        # Each request in flight gets its own client, because httpx's pool slows with the square of its connections.
        self._idle_clients: list[httpx.AsyncClient] = []

    async def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        arguments = dict(inspect.Signature(operation.parameters).bind(*args, **kwargs).arguments)
        path, other_arguments = _fill_path(operation.path, arguments)
        request = self._encode_request(other_arguments, as_json=operation.has_json_body)
        response = await self._send_with_retries(operation.method, self.url + path, request)
        if not response.is_success:
            raise self._error_from(response)
        try:
            body = response.content if operation.returns is bytes else response.json()
            result: T = _type_adapter(operation.returns).validate_python(body)
        except ValueError:
            raise RollyardError(f"{self.url} does not answer as a Rollyard server does") from None
        return result

    async def aclose(self) -> None:
        while self._idle_clients:
            await self._idle_clients.pop().aclose()

    def _encode_request(self, arguments: dict[str, Any], *, as_json: bool) -> dict[str, Any]:
        """Build httpx's keyword arguments: either a JSON body, or a query string with any `bytes` as the body."""
        if as_json:
            return {
                "headers": self._headers | {"Content-Type": "application/json"},
                "content": json.dumps(arguments, default=str),
            }
        return {
            "headers": self._headers,
            "content": next((value for value in arguments.values() if isinstance(value, bytes)), None),
            "params": {name: value for name, value in arguments.items() if not isinstance(value, bytes | None)},
        }

    async def _send_with_retries(self, method: str, url: str, request: dict[str, Any]) -> httpx.Response:
        """Send a request, retrying while the server is down or busy. Returns the last response, even an error."""
        try:
            response = await retry(
                partial(self._attempt, method, url, request),
                seconds=_MAX_RETRY_SECONDS,
                wait=_BACKOFF,
                before_retry=self._warn_once,
            )
        except _ServerBusy as busy:
            return busy.response
        self._warned = False
        return response

    async def _attempt(self, method: str, url: str, request: dict[str, Any]) -> httpx.Response:
        """Send a request once, and raise `TransientError` if it failed and can be retried.

        A POST can be retried only if the server has certainly not acted on it.
        """
        is_idempotent = method != "POST"
        try:
            response = await self._send(method, url, request)
        except httpx.RequestError as error:
            message = f"no answer from the server at {self.url} ({one_line(error)})"
            was_not_sent = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            if self._has_answered and (is_idempotent or was_not_sent):
                raise TransientError(message) from None
            raise Unavailable(message) from None
        self._has_answered = True
        # Only a GET is retried on 503. For a lease, 503 means that the instance cannot start: a retry would not help.
        gateway_errors = (502, 503, 504) if method == "GET" else (502, 504)
        if response.status_code == 429 or (is_idempotent and response.status_code in gateway_errors):
            raise _ServerBusy(str(self._error_from(response)), response)
        return response

    def _warn_once(self, error: BaseException | None) -> None:
        if not self._warned:
            self._warned = True
            log.warning("%s; trying again for up to %d s", error, _MAX_RETRY_SECONDS)

    async def _send(self, method: str, url: str, request: dict[str, Any]) -> httpx.Response:
        seconds = _POST_TIMEOUT_SECONDS if method == "POST" else _REQUEST_TIMEOUT_SECONDS
        timeout = httpx.Timeout(seconds, connect=_CONNECT_TIMEOUT_SECONDS)
        client = self._idle_clients.pop() if self._idle_clients else httpx.AsyncClient(verify=self._ssl_context)
        try:
            return await client.request(method, url, timeout=timeout, **request)
        finally:
            self._idle_clients.append(client)

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    def _error_from(self, response: httpx.Response) -> RollyardError:
        """The error that a failed response describes, or a general one if the body is not in Rollyard's format."""
        try:
            error = response.json()["error"]
            error_type = BY_CODE.get(error["code"], RollyardError)
            return error_type(error["message"])
        except (ValueError, LookupError, TypeError):
            is_transient = response.is_server_error or response.status_code == 429
            error_type = Unavailable if is_transient else RollyardError
            excerpt = " ".join(response.text[:200].split())
            return error_type(f"{self.url} answered {response.status_code}: {excerpt}")


def _fill_path(template: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Fill the `{name}` placeholders of a route. Returns the path, and the arguments that are not part of it."""
    path = template
    other_arguments = {}
    for name, value in arguments.items():
        placeholder = f"{{{name}}}"
        if placeholder not in template:
            other_arguments[name] = value
            continue
        segment = str(value)
        if segment in ("", ".", "..") or "/" in segment:
            raise InputError(f'there is no {name} "{segment}"')
        path = path.replace(placeholder, quote(segment, safe="", errors="replace"))
    return path, other_arguments


@cache
def _type_adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
