"""One connection to an MCP server, through the official SDK."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from rollyard.env.tools.mcp_http import answers_request, is_unreadable_response, status_failure
from rollyard.errors import Unavailable, one_line

T = TypeVar("T")

_MAX_TOOL_PAGES = 1000
_HEALTH_CHECK_SECONDS = 5
_CONNECT_TIMEOUT_SECONDS = 10
_STDERR_TAIL_BYTES = 2000
_MAX_EVENT_BYTES = 32 << 20


@dataclass(frozen=True)
class McpAddress:
    """How to reach an MCP server: a command to start, or a URL."""

    command: list[str]
    cwd: Path
    env: dict[str, str]
    url: str | None
    token: str | None

    def __str__(self) -> str:
        """The command, or the URL without any credentials or query."""
        if self.url:
            return str(httpx2.URL(self.url).copy_with(userinfo=b"", query=None))
        return " ".join(self.command)


class McpConnection:
    """A connection to one MCP server. It starts connecting as soon as it is made.

    It runs in its own asyncio task, because the SDK's client must be entered and exited in the same task.
    """

    def __init__(
        self,
        address: McpAddress,
        timeout: float,
        start_semaphore: anyio.Semaphore,
        on_tools_changed: Callable[[], None],
        dir_placeholder: str | None = None,
    ) -> None:
        """Start connecting, for at most `timeout` seconds once `start_semaphore` is acquired.

        With a `dir_placeholder`, the server gets a new folder, whose path replaces that text in the command.
        """
        self._address = address
        self._on_tools_changed = on_tools_changed
        self._dir_placeholder = dir_placeholder
        self.folder = Path(tempfile.mkdtemp(prefix="rollyard-mcp-")).resolve() if dir_placeholder else None
        self.failure: str | None = None
        """Why the connection is unusable, or None. The first reason is kept."""
        self._handshake_failure: str | None = None
        """The error status of the latest request while connecting. The SDK may follow one with an older handshake."""
        self._client: Client | None = None
        self._connect_finished = anyio.Event()
        self._lifetime = anyio.CancelScope()
        self._task = asyncio.create_task(self._run(timeout, start_semaphore))

    async def ready(self) -> Client:
        """Wait until connected. Raises `Unavailable` if the connection has failed."""
        await self._connect_finished.wait()
        if self.failure or not self._client:
            raise Unavailable(f"the MCP server ({self._address}) {self.failure}")
        return self._client

    async def list_tools(self) -> list[types.Tool]:
        """The tools of every page, each once. The listing ends where a page has no cursor, or only repeats others."""
        tools: dict[str, types.Tool] = {}
        cursors: set[str] = set()
        cursor = None
        for _ in range(_MAX_TOOL_PAGES):
            page = await self._list_tools_page(cursor)
            is_repeat = page.next_cursor in cursors and all(tool.name in tools for tool in page.tools)
            tools.update((tool.name, tool) for tool in page.tools)
            cursor = page.next_cursor
            if cursor is None or is_repeat:
                return list(tools.values())
            cursors.add(cursor)
        raise Unavailable(f"the MCP server ({self._address}) lists tools without end")

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        return await self._request(lambda client: client.call_tool(name, arguments))

    async def check_health(self) -> None:
        """Tell a hung server from a slow call: raise `Unavailable` if a cheap request gets no answer."""
        with anyio.move_on_after(_HEALTH_CHECK_SECONDS) as deadline, suppress(MCPError):
            await self._request(lambda client: client.list_tools())
        if deadline.cancelled_caught:
            self.failure = self.failure or "has stopped answering"
        await self.ready()

    async def close(self) -> None:
        self.failure = self.failure or "is closed"
        self._lifetime.cancel()
        with anyio.CancelScope(shield=True):
            await self._task
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    async def _list_tools_page(self, cursor: str | None) -> types.ListToolsResult:
        try:
            return await self._request(lambda client: client.list_tools(cursor=cursor))
        except MCPError:
            if cursor == "":  # a valid cursor, but some servers mean by it that there are no more pages
                return types.ListToolsResult(tools=[])
            raise

    async def _request(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Send a request. An error that the server answers with raises `MCPError`; any other fails the connection."""
        client = await self.ready()
        try:
            return await request(client)
        except Exception as error:
            is_lost = isinstance(error, ConnectionClosedError | SessionNotFoundError) or self.failure
            if isinstance(error, MCPError) and not (is_lost or is_unreadable_response(error)):
                raise
            self.failure = self.failure or f"failed: {one_line(error)}"
            raise Unavailable(f"the MCP server ({self._address}) {self.failure}") from None

    async def _run(self, timeout: float, start_semaphore: anyio.Semaphore) -> None:
        """Connect, and keep the connection open until it fails or is closed."""
        with tempfile.TemporaryFile("w+") as stderr, self._lifetime:
            try:
                async with AsyncExitStack() as stack:
                    deadline = stack.enter_context(anyio.CancelScope())
                    async with start_semaphore:  # servers that all start at once would all be slow
                        deadline.deadline = anyio.current_time() + timeout
                        client = Client(
                            self._transport(stderr),
                            validate_tool_results=False,
                            message_handler=self._on_message,
                            cache=None,
                        )
                        self._client = await stack.enter_async_context(client)
                        deadline.deadline = float("inf")
                    self._connect_finished.set()
                    await anyio.sleep_forever()
                self.failure = f"did not start in {timeout:g} s{_stderr_tail(stderr)}"
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                cause = self._handshake_failure or f"failed: {one_line(error)}{_stderr_tail(stderr)}"
                self.failure = self.failure or cause
        self._connect_finished.set()

    async def _check_http_status(self, response: httpx2.Response) -> None:
        """Fail the connection on an error status that no arguments caused. The SDK would blame the tool."""
        if not await answers_request(response):
            return
        failure = await status_failure(response)
        if self._client:
            self.failure = self.failure or failure
        else:
            self._handshake_failure = failure

    async def _on_message(self, message: types.ServerNotification | Exception) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_tools_changed()

    @asynccontextmanager
    async def _transport(self, stderr: IO[str]) -> AsyncIterator[Any]:
        address = self._address
        if address.url:
            headers = {"Authorization": f"Bearer {address.token}"} if address.token else {}
            options: dict[str, Any] = {
                "timeout": httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
                "limits": httpx2.Limits(max_connections=None),
            }
            async with (
                httpx2.AsyncClient(
                    headers=headers, event_hooks={"response": [self._check_http_status]}, **options
                ) as http,
                streamable_http_client(
                    address.url, http_client=http, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
                ) as streams,
            ):
                yield streams
        else:
            command = address.command
            if self._dir_placeholder:
                command = [part.replace(self._dir_placeholder, str(self.folder)) for part in command]
            program, *args = command
            server = StdioServerParameters(command=program, args=args, env=address.env, cwd=address.cwd)
            async with stdio_client(server, stderr) as streams:  # type: ignore[arg-type]
                yield streams


def _stderr_tail(stderr: IO[str]) -> str:
    """The end of what the server wrote to stderr, after a line break. Empty if it wrote nothing."""
    size = os.fstat(stderr.fileno()).st_size
    tail = os.pread(stderr.fileno(), _STDERR_TAIL_BYTES, max(0, size - _STDERR_TAIL_BYTES))
    text = tail.decode(errors="replace").strip()
    return f"\n{text}" if text else ""
