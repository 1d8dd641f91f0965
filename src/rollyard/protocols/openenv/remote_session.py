"""Playing a Rollyard environment that runs in another process: a leased instance, or `rollyard host`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import anyio
from pydantic import TypeAdapter, ValidationError

from rollyard.config import Settings
from rollyard.errors import Unavailable, one_line
from rollyard.protocols.openenv.frames import (
    Connection,
    Description,
    FrameError,
    WireObservation,
    action_from_message,
    decode_response,
    frame,
)
from rollyard.records import EpisodeResult, InitialObservation, Limits, Message, Observation, Outcome, Usage

T = TypeVar("T")


@dataclass(frozen=True)
class RemoteTaskSet:
    """The `TaskSet` of a Rollyard environment in another process. Each session has a connection of its own."""

    name: str
    size: int | None
    held_out: bool
    """True for the environment's `eval_tasks`, and False for its training tasks."""
    new_connection: Callable[[], Connection]
    settings: Settings

    def session(self) -> "RemoteSession":
        return RemoteSession(self)


class RemoteSession:
    """The `Session` that sends each of its calls as a frame, to be answered by a `SessionHandler`."""

    def __init__(self, task_set: RemoteTaskSet) -> None:
        self._task_set = task_set
        self._connection = task_set.new_connection()
        self._last_observation = WireObservation([])

    async def reset(self, task: int, seed: int, system_prompt: str | None = None) -> InitialObservation:
        reset = {"task": task, "seed": seed, "held_out": self._task_set.held_out, "system_prompt": system_prompt}
        rules = self._task_set.settings.model_dump(include={"limits", "rewards"}, exclude_none=True)
        observation = self._read_observation(await self._connection.connect_and_send(frame("reset", reset | rules)))
        limits = observation.limits or Limits()
        is_done = observation.ended_by is not None
        return InitialObservation(
            observation.messages, observation.tools, limits, observation.preamble, observation.ask, is_done
        )

    async def step(self, reply: Message, usage: Usage | None = None) -> Observation:
        action = action_from_message(reply)
        if self._last_observation.ask:  # only an agent needs the token counts
            action["usage"] = usage
        observation = self._read_observation(await self._connection.send(frame("step", action)))
        return Observation(observation.messages, observation.ended_by, observation.ask)

    async def finish(self, outcome: Outcome, truncated_reply: Message | None = None) -> EpisodeResult:
        observation = self._last_observation
        if not observation.ended_by:  # if the environment ended the episode, it has sent the rewards already
            data = {"outcome": outcome, "cut": action_from_message(truncated_reply) if truncated_reply else None}
            observation = self._read_observation(await self._connection.send(frame("finish", data)))
        return EpisodeResult(observation.ended_by or outcome, observation.grades, observation.calls)

    async def close(self) -> None:
        await self._connection.close()

    def _read_observation(self, response: bytes) -> WireObservation:
        """Decode a response's observation, and keep it as the last one. An error frame raises `Unavailable`."""
        try:
            self._last_observation = parse_as(WireObservation, decode_response(response).get("observation"))
        except FrameError as error:
            raise Unavailable(str(error)) from None
        return self._last_observation


async def describe(connection: Connection) -> Description | None:
    """Get a server's description, and close the connection. Returns None if the server is not Rollyard's."""
    try:
        response = await connection.connect_and_send(frame("describe"))
        return parse_as(Description, decode_response(response))
    except FrameError as error:
        if error.code == "UNKNOWN_TYPE":
            return None
        raise
    finally:
        with anyio.CancelScope(shield=True):
            await connection.close()


def parse_as(kind: type[T], data: object) -> T:
    """Validate a response's data as an instance of `kind`. Invalid data raises `Unavailable`."""
    try:
        value: T = _type_adapter(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as error:
        raise Unavailable(f"the environment's answer makes no sense: {one_line(error):.300}") from None
    return value


@cache
def _type_adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
