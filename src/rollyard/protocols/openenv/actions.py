"""Sending actions to an OpenEnv server, and telling a bad action from a server that fails on all of them.

Whatever an environment raises, its server answers `EXECUTION_ERROR`. The model is told and goes on, or it could dodge
its score with a bad action. So that an outage is not scored, an episode whose last action failed counts only if the
server still accepts some other action.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rollyard.base.example_arguments import example_arguments
from rollyard.chat.tool_calls import InvalidCall
from rollyard.errors import Unavailable
from rollyard.protocols.openenv.connections import ConnectionPool
from rollyard.protocols.openenv.frames import Connection, FrameError, decode_response, frame

Data: TypeAlias = Mapping[str, Any]
"""The data of a frame."""

_NUM_EXAMPLES = 4


class SessionEnded(InvalidCall):
    """The server refused an action, and closed the session over it."""


@dataclass
class ServerEpisode:
    """One episode on the server."""

    connection: Connection
    reset_keywords: Data
    first_response: Data
    has_acted: bool = False
    """Whether the server has accepted any of its actions."""
    error: str | None = None
    """What the environment raised, if it has accepted none of this episode's actions since."""
    accepted_before_error: int = 0
    """How many actions the server had accepted by then, over all episodes."""


class ActionSender:
    """Plays episodes on one server, and keeps track of whether it works."""

    def __init__(self, pool: ConnectionPool, examples: Sequence[Data]) -> None:
        """`examples` are made-up actions, with which to test a server that has failed."""
        self._pool = pool
        self._examples = examples
        self._num_accepted = 0
        self._known_good: tuple[Data, Data] | None = None
        """The keywords of a recent reset, and the first action that the server accepted after it."""

    async def reset(self, connection: Connection, keywords: Data) -> ServerEpisode:
        try:
            response = decode_response(await connection.connect_and_send(frame("reset", keywords)))
        except FrameError as error:
            raise Unavailable(f"{self._pool.url} could not reset: {error}") from None
        return ServerEpisode(connection, keywords, response)

    async def send(self, episode: ServerEpisode, action: Data) -> Data:
        """Send an action, and return the response. An action that the server refuses raises `InvalidCall`."""
        try:
            response = decode_response(await episode.connection.send(frame("step", action)))
        except FrameError as error:
            raise await self._classify(error, episode) from None
        self._num_accepted += 1
        if not episode.has_acted:
            self._known_good = (episode.reset_keywords, action)
        episode.has_acted = True
        episode.error = None
        return response

    async def confirm_server_works(self, episode: ServerEpisode) -> None:
        """After an episode's last turn, raise `Unavailable` if its last action failed and other actions fail too."""
        if episode.error is None:
            return
        await episode.connection.close()  # the server may have room for only one session
        trials = [(episode.reset_keywords, action) for action in self._examples]
        if self._known_good:
            trials.insert(0, self._known_good)
        for keywords, action in trials:
            if self._num_accepted == episode.accepted_before_error:
                await self._try_in_new_session(keywords, action)
        if self._num_accepted == episode.accepted_before_error:
            raise Unavailable(f"{self._pool.url} fails on every action that was tried: {episode.error}")

    async def _try_in_new_session(self, keywords: Data, action: Data) -> None:
        connection = self._pool.new_connection()
        try:
            await self.send(await self.reset(connection, keywords), action)
        except InvalidCall:
            pass
        finally:
            await connection.close()

    async def _classify(self, error: FrameError, episode: ServerEpisode) -> InvalidCall | Unavailable:
        """The exception for an error frame: `InvalidCall` if the action is at fault, `Unavailable` if the server is."""
        if error.code == "VALIDATION_ERROR":
            return InvalidCall(str(error))
        # OpenEnv 0.10 cannot encode the error that an action's own validator raises, and closes the session.
        if error.code == "SESSION_ERROR" and "Unable to serialize unknown type" in str(error):
            return SessionEnded("the action is not valid, and the episode has ended")
        if error.code != "EXECUTION_ERROR" or not await _is_open(episode.connection):
            return Unavailable(f"the OpenEnv server failed: {error}")
        episode.error = str(error)
        episode.accepted_before_error = self._num_accepted
        return InvalidCall(f"the action failed: {error}")


async def _is_open(connection: Connection) -> bool:
    try:
        await connection.send(frame("state"))
    except Unavailable:
        return False
    return True


def example_actions(schema: Data) -> list[Data]:
    """A few different actions that are likely to fit an action's JSON Schema."""
    return [*example_arguments(schema)[:_NUM_EXAMPLES]]
