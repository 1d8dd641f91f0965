"""An MCP server's tools as a `Toolset`, backed by one server that all episodes share, or by one per episode."""

import logging
import os
import re
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import anyio
from mcp import types
from mcp.shared.exceptions import MCPError

from rollyard.base.concurrency import gather
from rollyard.chat.tool_calls import InvalidCall
from rollyard.env.boundary.calls import guarded
from rollyard.env.tools.interface import ToolContext, ToolFunction, Toolset
from rollyard.env.tools.mcp import DIR_PLACEHOLDER, MCP
from rollyard.env.tools.mcp_connection import McpAddress, McpConnection
from rollyard.env.tools.mcp_content import result_text
from rollyard.errors import InputError, read_secret, suggest

log = logging.getLogger(__name__)

_SPARE_SERVERS = 4
_MAX_SERVERS = 64
"""The limit on per-episode servers in use, each of which takes about 70 MB. Further episodes wait."""


class _SharedServer:
    """One server for all episodes. It is replaced after it fails."""

    def __init__(self, connect: Callable[[], McpConnection]) -> None:
        self._connect = connect
        self.connection = connect()

    async def begin(self, context: ToolContext) -> None:
        """Give an episode the server. If that dies, its state is lost, so the episode is retried from the start."""
        if self.connection.failure:
            failed = self.connection
            self.connection = self._connect()
            await failed.close()
        context.tool_state[self] = self.connection

    async def close(self) -> None:
        await self.connection.close()


class _PerEpisodeServers:
    """One server per episode, with a few spares started ahead of need.

    A beginning episode takes the oldest spare and starts a replacement. Only its first call waits for the server.
    """

    def __init__(self, connect: Callable[[], McpConnection], spec: MCP) -> None:
        self._connect = connect
        self._spec = spec
        self._spare = deque(connect() for _ in range(_SPARE_SERVERS))
        self._server_slots = anyio.Semaphore(_MAX_SERVERS)
        self.connection = self._spare[0]
        """The connection over which the tools are listed."""

    async def begin(self, context: ToolContext) -> None:
        await context.stack.enter_async_context(self._server_slots)
        self._spare.append(self._connect())
        connection = self._spare.popleft()
        context.tool_state[self] = connection
        context.stack.push_async_callback(connection.close)
        if connection.folder:
            self._spec.episode_folders[context.episode] = connection.folder

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await gather(connection.close for connection in self._spare)


async def open_toolset(spec: MCP, timeout: float) -> Toolset:
    """Connect to an MCP server, and wrap its tools. `timeout` applies to starting a server and to listing the tools."""
    token = spec.token_env and read_secret(spec.token_env, "the MCP server's token")
    address = McpAddress(spec.command, spec.cwd, spec.env, spec.url, token)
    start_semaphore = anyio.Semaphore(os.cpu_count() or 1)

    @cache  # so that it warns once
    def warn_of_changed_tools() -> None:
        log.warning("An MCP server has changed its tools. The model keeps those that it listed at the start")

    dir_placeholder = DIR_PLACEHOLDER if spec.per_episode else None
    connect = partial(McpConnection, address, timeout, start_semaphore, warn_of_changed_tools, dir_placeholder)
    pool = _PerEpisodeServers(connect, spec) if spec.per_episode else _SharedServer(connect)

    async def prepare(context: ToolContext) -> None:
        await context.tool_state[pool].ready()

    def as_tool_function(tool: types.Tool) -> ToolFunction:
        async def run(context: ToolContext, arguments: dict[str, Any], timeout: float) -> str:
            with anyio.move_on_after(timeout):
                return await _call_tool(context.tool_state[pool], tool.name, arguments)
            if not spec.per_episode:  # another episode may have hung the shared server
                await context.tool_state[pool].check_health()
            raise InvalidCall(f"{name} did not return in {timeout:.3g} s")

        parameters = {key: value for key, value in tool.input_schema.items() if key not in ("$schema", "title")}
        name = re.sub(r"[^A-Za-z0-9_-]", "_", tool.name)[:64]  # MCP allows dots and longer names; chat APIs do not
        lane = pool if spec.per_episode else None
        return ToolFunction(
            name,
            tool.description or "",
            {"properties": {}} | parameters,
            run,
            lane=lane,
            prepare=prepare,
            enforces_timeout=True,
        )

    try:
        client = await pool.connection.ready()
        if client.instructions:
            log.info(
                "An MCP server has instructions, which the model sees only if you put them in system_prompt:\n%s",
                client.instructions,
            )
        tools = {tool.name: tool for tool in await guarded("listing its tools", timeout, pool.connection.list_tools)}
        wanted = list(tools) if spec.tools is None else spec.tools
        if unknown := [name for name in wanted if name not in tools]:
            raise InputError(f'the server has no tool "{unknown[0]}": {suggest(unknown[0], tools)}')
        return Toolset([as_tool_function(tools[name]) for name in wanted], pool.begin, pool.close)
    except BaseException:
        await pool.close()
        raise


async def _call_tool(connection: McpConnection, name: str, arguments: dict[str, Any]) -> str:
    try:
        result = await connection.call_tool(name, arguments)
    except MCPError as error:
        raise InvalidCall(str(error)) from None
    text = result_text([block.model_dump(mode="json") for block in result.content], result.structured_content)
    if connection.folder:  # a random path would keep a group's episodes from sharing prefixes, or being reproducible
        text = text.replace(str(connection.folder), ".")
    if result.is_error:
        raise InvalidCall(text.removeprefix("Error: ") or "the tool failed")
    return text
