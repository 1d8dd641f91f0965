"""An HTTP client for JSON APIs, which retries transient failures and waits out rate limits."""

import json
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import anyio
import httpx

from rollyard.base.retrying import Backoff, RateLimited, RateLimitWaiter, TransientError, retry
from rollyard.errors import InputError, Unavailable, one_line

_MAX_ATTEMPTS = 5
_MAX_RETRY_AFTER_SECONDS = 60
_MAX_RATE_LIMIT_WAIT_SECONDS = 300
_MAX_CONNECT_SECONDS = 10
_TRANSIENT_STATUSES = (408, 409, 429)  # besides every 5xx
_BACKOFF = Backoff(0.4, 4)
# "Exceeded your current quota" tells nothing: Gemini says that of its limits per minute too.
_PERMANENT_LIMIT = re.compile("insufficient_quota|request too large", re.IGNORECASE)
_DAILY_LIMIT = re.compile("per.?day", re.IGNORECASE)
_MINUTE_LIMIT = re.compile("per.?min", re.IGNORECASE)


class RequestRejected(Unavailable):
    """The server answered with an error status that a retry would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def checked_url(url: str) -> httpx.URL:
    """Parse an HTTP or HTTPS URL, or raise `InputError`."""
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    raise InputError(f'"{url}" is not a URL: it must start with http:// or https://')


def retry_after(response: httpx.Response) -> float | None:
    """The seconds that a response asks its client to wait, or None if it names no time or one that has passed.

    `Retry-After` holds seconds or a date. OpenAI and Azure also send `retry-after-ms`, which is more exact.
    """
    for name, units_per_second in (("retry-after-ms", 1000), ("Retry-After", 1)):
        header = response.headers.get(name, "")
        if re.fullmatch(r"\d+(\.\d+)?", header):
            return float(header) / units_per_second
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(response.headers.get("Retry-After", ""))
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
        if seconds > 0:
            return seconds
    return None


class ErrorInBody(Unavailable):
    """A response with a success status holds a failure. `status` is the error status that it stands for."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class JsonClient:
    """Exchanges JSON with one server, with retries and a limit on concurrent requests."""

    def __init__(self, url: str, *, token: str | None, timeout: float, max_concurrency: int) -> None:
        self._url = checked_url(url)
        connect_seconds = min(_MAX_CONNECT_SECONDS, timeout)
        self._max_request_seconds = connect_seconds + timeout
        """httpx times each read alone, and some servers send whitespace for as long as they keep a request waiting."""
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {token.strip()}"} if token else {},
            timeout=httpx.Timeout(timeout, connect=connect_seconds),
            limits=httpx.Limits(max_connections=None),
        )
        self._slots = anyio.Semaphore(max_concurrency)
        self._rate_limit = RateLimitWaiter()
        self.has_answered = False
        """Whether the server has ever sent a response, with any status."""

    async def post(
        self, path: str, body: Any, *, is_json: bool = True, read: Callable[[Any], Any] | None = None
    ) -> Any:
        """Post `body`, and return the response: parsed if `is_json`, otherwise as text.

        Args:
            path: Relative to the client's URL. It may be empty.
            read: Converts the response to the result. If it raises `ErrorInBody`, that counts as an error status.
        """
        return await self._retried(partial(self._request, "POST", path, body, is_json=is_json, read=read))

    async def get(self, path: str) -> Any:
        """Get `path`, which is relative to the client's URL, and return the parsed response."""
        return await self._retried(partial(self._request, "GET", path, None, is_json=True, read=None))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _retried(self, attempt: Callable[[], Awaitable[Any]]) -> Any:
        async with self._slots:
            return await self._rate_limit.run(partial(retry, attempt, attempts=_MAX_ATTEMPTS, wait=_BACKOFF))

    async def _request(
        self, method: str, path: str, body: Any, *, is_json: bool, read: Callable[[Any], Any] | None
    ) -> Any:
        url = self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{path}") if path else self._url
        safe_url = url.copy_with(userinfo=b"", query=None)  # for messages, which must not show credentials
        try:
            # httpx's own encoding fails on a lone surrogate, which a model's text may hold.
            content = None if body is None else json.dumps(body)
            with anyio.fail_after(self._max_request_seconds):
                response = await self._http.request(
                    method, url, content=content, headers={"Content-Type": "application/json"}
                )
        except (httpx.RequestError, TimeoutError) as error:
            raise TransientError(f"no answer from {safe_url} ({one_line(error)})") from None
        self.has_answered = True
        excerpt = " ".join(response.text[:400].split())
        summary = f"{safe_url} answered {response.status_code}: {excerpt}"
        if not response.is_success:
            raise _failure(response.status_code, summary, response)
        try:
            answer = response.json() if is_json else response.text
        except ValueError:
            raise TransientError(f"{summary}, which is not JSON") from None
        try:
            return read(answer) if read else answer
        except ErrorInBody as error:
            raise _failure(error.status, f"{safe_url}: {error}", response) from None


def _failure(status: int, summary: str, response: httpx.Response) -> Unavailable:
    """The error for a failed request. Its class says whether and how the request is retried."""
    wait = retry_after(response)
    if status == 429 and _is_lasting_limit(response.text, wait):
        return Unavailable(f"{summary}; waiting would not lift this limit soon: check the account's quota")
    if status == 429 and wait != 0:  # a server that asks for no wait has no window to wait out
        return RateLimited(summary, wait)
    if status in _TRANSIENT_STATUSES or status >= 500:
        return TransientError(summary, wait and min(wait, _MAX_RETRY_AFTER_SECONDS))
    return RequestRejected(summary, status)


def _is_lasting_limit(body: str, wait: float | None) -> bool:
    """Whether a 429 is for a limit that outlasts any sensible wait: no credit, a daily quota, or one request's size."""
    if _PERMANENT_LIMIT.search(body):
        return True
    if wait is not None:
        return wait > _MAX_RATE_LIMIT_WAIT_SECONDS
    return bool(_DAILY_LIMIT.search(body)) and not _MINUTE_LIMIT.search(body)
