"""Playing a Rollyard environment that runs in another process: a leased instance, or `rollyard host`."""

from collections.abc import Callable, Sequence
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
    GroupGrades,
    WaitingRequests,
    WireObservation,
    action_from_message,
    decode_response,
    frame,
)
from rollyard.records import (
    EpisodeResult,
    EpisodeSnapshot,
    InitialObservation,
    Limits,
    Message,
    Observation,
    Outcome,
    PolicyRequest,
    RewardValue,
    Usage,
)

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
    sends_rows: bool = True

    def session(self) -> "RemoteSession":
        return RemoteSession(self)

    async def score_group(
        self, task: int, seed: int, episodes: Sequence[EpisodeSnapshot]
    ) -> list[dict[str, RewardValue]]:
        request = frame("score_group", {"task": task, "seed": seed, "held_out": self.held_out, "episodes": episodes})
        try:
            values = parse_as(GroupGrades, await _ask_once(self.new_connection(), request)).grades
        except FrameError as error:
            raise Unavailable(str(error)) from None
        if len(values) != len(episodes):
            raise Unavailable(f"the environment scored {len(values)} of a group's {len(episodes)} episodes")
        return values


class RemoteSession:
    """The `Session` that sends each of its calls as a frame, to be answered by a `SessionHandler`."""

    def __init__(self, task_set: RemoteTaskSet) -> None:
        self._task_set = task_set
        self._connection = task_set.new_connection()
        self._last_observation = WireObservation([])
        self._usage: Usage | None = None
        """The token counts of the latest reply, which are sent with it."""

    async def reset(self, task: int, seed: int, system_prompt: str | None = None) -> InitialObservation:
        reset = {"task": task, "seed": seed, "held_out": self._task_set.held_out, "system_prompt": system_prompt}
        if self._task_set.sends_rows:
            reset["with_row"] = True
        rules = self._task_set.settings.model_dump(include={"limits", "rewards"}, exclude_none=True)
        observation = self._read_observation(await self._connection.connect_and_send(frame("reset", reset | rules)))
        limits = observation.limits or Limits()
        is_done = observation.ended_by is not None
        return InitialObservation(
            observation.messages,
            observation.tools,
            limits,
            observation.preamble,
            observation.ask,
            is_done,
            observation.simulated_user_from,
            observation.row,
        )

    def record_usage(self, reply: Message, usage: Usage | None) -> None:
        self._usage = usage

    async def step(self, reply: Message, usage: Usage | None = None) -> Observation:
        action = action_from_message(reply) | {"usage": usage}
        observation = self._read_observation(await self._connection.send(frame("step", action)))
        return Observation(observation.messages, observation.ended_by, observation.ask)

    async def waiting_requests(self) -> list[PolicyRequest]:
        try:
            return parse_as(WaitingRequests, decode_response(await self._connection.send(frame("waiting")))).requests
        except FrameError as error:
            if error.code == "UNKNOWN_TYPE":  # the environment runs on an older Rollyard
                return []
            raise Unavailable(str(error)) from None

    async def finish(self, outcome: Outcome, truncated_reply: Message | None = None) -> EpisodeResult:
        observation = self._last_observation
        if not observation.ended_by:  # if the environment ended the episode, it has sent the rewards already
            cut = action_from_message(truncated_reply) | {"usage": self._usage} if truncated_reply else None
            data = {"outcome": outcome, "cut": cut}
            observation = self._read_observation(await self._connection.send(frame("finish", data)))
        return EpisodeResult(
            observation.ended_by or outcome,
            observation.grades,
            observation.calls,
            observation.snapshot,
            observation.reply,
            observation.constraint,
            observation.changed_fields,
            observation.turn_rewards,
        )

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
        return parse_as(Description, await _ask_once(connection, frame("describe", {"scores_groups": True})))
    except FrameError as error:
        if error.code == "UNKNOWN_TYPE":
            return None
        raise


async def _ask_once(connection: Connection, request: bytes) -> object:
    """Send a frame that belongs to no episode, and close the connection. Returns the response's data."""
    try:
        return decode_response(await connection.connect_and_send(request))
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
