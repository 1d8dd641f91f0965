"""Using any OpenEnv server as an environment's world.

The server's tools become the model's tools. If it lists none, its action becomes a single tool, `act`.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from rollyard.env.openenv import OpenEnv
from rollyard.env.text import as_text
from rollyard.env.tools.interface import EPISODE_LANE, ToolContext, ToolFailure, ToolFunction, Toolset
from rollyard.env.tools.mcp_content import result_text
from rollyard.errors import Unavailable, one_line
from rollyard.protocols.openenv.actions import ActionSender, Data, ServerEpisode, SessionEnded, example_actions
from rollyard.protocols.openenv.connections import ConnectionPool
from rollyard.protocols.openenv.frames import FrameError, decode_response, frame
from rollyard.records import Episode, Step

log = logging.getLogger(__name__)

_ACTION_TOOL_NAME = "act"
_HOW_TO_ACT = f'Act by calling the tool "{_ACTION_TOOL_NAME}". A reply without a tool call ends the episode.'


async def build_world(server: OpenEnv, timeout: float) -> tuple[type, Toolset]:
    """Return a world class, and the tools through which the model acts on the server."""
    pool = ConnectionPool(server, timeout)
    # An action that timed out may still take effect, and earn a reward that would never be seen. So `enforces_timeout`
    # turns off the usual tool timeout, which the episode would survive.
    tool_function = partial(ToolFunction, lane=EPISODE_LANE, enforces_timeout=True)
    if tools := await _list_tools(pool):
        episodes = _Episodes(server, pool, [_tool_action(tools[0]["name"], {})], how_to_act=None)
        functions = []
        for tool in tools:
            run = partial(episodes.act, tool["name"])
            functions.append(tool_function(tool["name"], tool.get("description") or "", tool["input_schema"], run))
    else:
        schema = await _fetch_action_schema(pool)
        description = schema.pop("description", "Act in the environment.")
        episodes = _Episodes(server, pool, example_actions(schema), how_to_act=_HOW_TO_ACT)
        functions = [tool_function(_ACTION_TOOL_NAME, description, schema, partial(episodes.act, None))]

    class World:
        """Shows the model the server's first observation, and ends the episode at a reply with no tool call."""

        async def reset(self, episode: Episode) -> Step:
            return episodes.first_step(episode)

        async def step(self, reply: str) -> Step:
            return Step(reward=server.quit_reward, done=True)

    return World, Toolset(functions, begin=episodes.begin, end=episodes.end)


class _Episodes:
    """The episodes that are running on a server, each over a connection of its own."""

    def __init__(self, server: OpenEnv, pool: ConnectionPool, examples: list[Data], how_to_act: str | None) -> None:
        self._server = server
        self._pool = pool
        self._sender = ActionSender(pool, examples)
        self._how_to_act = how_to_act
        self._running: dict[Episode, ServerEpisode] = {}
        self._has_warned = False

    async def begin(self, context: ToolContext) -> None:
        """Connect, and reset the server's environment.

        This is not in `World.reset`, which has a timeout: the wait for a full server must have none.
        """
        episode = context.episode
        keywords = episode.task.get("reset") or {}
        if not isinstance(keywords, Mapping):
            raise Unavailable(f'the task\'s "reset" must be an object of keywords, not {keywords!r:.80}')
        connection = self._pool.new_connection()
        context.stack.push_async_callback(connection.close)
        self._running[episode] = await self._sender.reset(connection, {"seed": episode.rng.getrandbits(31), **keywords})
        context.stack.callback(self._running.pop, episode)

    def first_step(self, episode: Episode) -> Step:
        """The server's first observation, and how to act. Its reward counts only if it ends the episode."""
        response = self._running[episode].first_response
        step = self._as_step(response)
        parts = []
        if step.message:
            parts.append(as_text(step.message))
        elif not episode.task.get("prompt"):
            self._warn_of_hidden_metadata(response)
            parts.append("Begin.")
        if step.done:
            return replace(step, message="\n\n".join(parts))
        if self._how_to_act:
            parts.append(self._how_to_act)
        return Step("\n\n".join(parts))

    async def act(
        self, tool_name: str | None, context: ToolContext, arguments: dict[str, Any], timeout: float
    ) -> Step | ToolFailure:
        """Call one of the server's tools. With no `tool_name`, send the arguments as the action itself."""
        action = _tool_action(tool_name, arguments) if tool_name else arguments
        try:
            response = await self._sender.send(self._running[context.episode], action)
        except SessionEnded as error:
            return ToolFailure(f"Error: {error}", Step(reward=self._server.quit_reward, done=True))
        step = self._as_step(response)
        return _tool_result(step) if tool_name else step

    async def end(self, context: ToolContext) -> None:
        await self._sender.confirm_server_works(self._running[context.episode])

    def _as_step(self, response: Data) -> Step:
        """A response as a `Step`, whose message is the observation with only the metadata that the model may see."""
        observation = response.get("observation")
        if isinstance(observation, dict):
            observation = {key: value for key, value in observation.items() if key != "metadata"}
            if shown := self._shown_metadata(response):
                observation["metadata"] = shown
        reward = 0 if response.get("reward") is None else response["reward"]
        return Step(observation, reward, bool(response.get("done")))

    def _shown_metadata(self, response: Data) -> Data:
        keys = self._server.show_metadata
        if isinstance(keys, bool):
            return _metadata(response) if keys else {}
        return {key: value for key, value in _metadata(response).items() if key in keys}

    def _warn_of_hidden_metadata(self, response: Data) -> None:
        """Warn once if a first observation, of which the model sees nothing, has metadata."""
        metadata = _metadata(response)
        if metadata and not self._has_warned:
            self._has_warned = True
            log.warning(
                "The task has no prompt, and the first observation of %s has only metadata (%s), which the model does "
                "not see. Give the task a prompt, or name the keys to show in OpenEnv(url, show_metadata=[...])",
                self._pool.url,
                ", ".join(metadata),
            )


def _metadata(response: Data) -> Data:
    """A response's metadata, which a server may send inside the observation or beside it."""
    for holder in (response.get("observation"), response):
        if isinstance(holder, dict) and isinstance(holder.get("metadata"), dict) and holder["metadata"]:
            return dict(holder["metadata"])
    return {}


def _tool_action(name: str, arguments: Data) -> Data:
    return {"type": "call_tool", "tool_name": name, "arguments": arguments}


def _tool_result(step: Step) -> Step | ToolFailure:
    """Unwrap the observation of a `call_tool` action, into the tool's result or its failure."""
    observation = step.message if isinstance(step.message, dict) else {}
    if error := observation.get("error"):
        details = error if isinstance(error, dict) else {"message": error}
        if details.get("error_type") == "transport_error":
            raise Unavailable(f"the OpenEnv server cannot reach its tool: {details.get('message')}")
        return ToolFailure(f"Error: {details.get('message')}", step)
    if "result" not in observation:
        return step
    result = observation["result"]
    if isinstance(result, dict) and isinstance(result.get("content"), list):  # an MCP result
        blocks = [block for block in result["content"] if isinstance(block, dict)]
        text = result_text(blocks, result.get("structured_content", result.get("structuredContent")))
        if result.get("is_error") or result.get("isError"):
            return ToolFailure(f"Error: {text}", step)
        result = text
    if "metadata" in observation:
        result = f"{as_text(result)}\n{as_text({'metadata': observation['metadata']})}"
    return replace(step, message=result)


async def _list_tools(pool: ConnectionPool) -> list[dict[str, Any]]:
    """The tools that the server lists, or none if it does not know the `list_tools` action."""
    connection = pool.new_connection()
    try:
        await connection.connect_and_send(frame("reset", {"seed": 0}))
        response = await connection.send(frame("step", {"type": "list_tools"}))
        tools = decode_response(response)["observation"]["tools"]
        return [tool for tool in tools if tool["name"] and tool["input_schema"]]
    except (FrameError, LookupError, TypeError):
        return []
    finally:
        await connection.close()


async def _fetch_action_schema(pool: ConnectionPool) -> dict[str, Any]:
    """The JSON schema of the server's action, without its title and its `metadata` property."""
    try:
        async with httpx.AsyncClient(headers=pool.headers, timeout=pool.timeout) as http:
            response = await http.get(f"{pool.url}/schema")
            schema = {**response.raise_for_status().json()["action"]}
        properties = {name: value for name, value in schema.get("properties", {}).items() if name != "metadata"}
    except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unavailable(f"{pool.url} lists no tools, and gives no action schema ({one_line(error)})") from None
    schema.pop("title", None)
    return schema | {"properties": properties}
