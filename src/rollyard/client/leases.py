"""Leasing a session of a deployed environment, for a program that plays the episodes itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from rollyard.control import versions
from rollyard.control.lease_connection import LeaseConnection, LeaseRequest
from rollyard.control.names import MAX_LEASE_TTL, MIN_LEASE_TTL, version_name
from rollyard.control.operation import ControlPlane
from rollyard.errors import InputError, Unavailable
from rollyard.protocols.openenv.frames import FrameError, WireObservation, action_from_message, decode_response, frame
from rollyard.protocols.openenv.remote_session import parse_as
from rollyard.records import Message, Missing, Outcome, ToolSchema


@dataclass(frozen=True)
class LeaseObservation:
    """What a lease's `reset` or `step` returns."""

    messages: list[Message]
    """After a reset, the initial messages; after a step, the environment's answer."""
    reward: float | None
    """The episode's reward, without any group rewards. None until the episode is done, and if it was dropped."""
    done: bool
    outcome: Outcome | None
    tools: list[ToolSchema]
    rewards: dict[str, float | None]
    """Each reward function's value, once the episode is done."""
    error: str | None


class AsyncLease:
    """A leased session of a deployed version. Entering the `with` block pins the version and takes the lease."""

    def __init__(self, control: ControlPlane, env: str, args: Mapping[str, Any], ttl: float) -> None:
        if not MIN_LEASE_TTL <= ttl <= MAX_LEASE_TTL:
            raise InputError(f"ttl must be from {MIN_LEASE_TTL} to {MAX_LEASE_TTL} seconds, not {ttl}")
        self.env = env
        self._control = control
        self._args = args
        self._ttl = ttl
        self._connection: LeaseConnection | None = None
        self._tools: list[ToolSchema] = []

    @property
    def id(self) -> str | None:
        return self._connection.id if self._connection else None

    async def __aenter__(self) -> Self:
        name = version_name(self.env)
        if name.version is None:
            latest = await self._control.call(versions.get_version, *name)
            self.env = str(latest)
        else:
            self.env = str(name)
        request = LeaseRequest(self.env, None, self._args, {}, ttl=self._ttl)
        self._connection = LeaseConnection(self._control, request)
        try:
            await self._connection.open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            await connection.close()

    async def reset(
        self, task: int | None = None, seed: int | None = None, *, held_out: bool = False
    ) -> LeaseObservation:
        """Start an episode. If the instance has died or the lease has expired, a new lease is taken."""
        connection = self._require_connection()
        response = await connection.connect_and_send(frame("reset", {"task": task, "seed": seed, "held_out": held_out}))
        return self._parse_observation(response)

    async def step(self, reply: str | Mapping[str, Any]) -> LeaseObservation:
        """Send the model's reply: its text, or an assistant message with `tool_calls`.

        The reply is never resent. If the environment fails or its answer is lost, this raises `Unavailable`:
        call `reset` to continue.
        """
        action: Mapping[str, Any]
        if isinstance(reply, str):
            action = {"message": reply}
        elif "message" in reply:  # already in the protocol's shape
            action = reply
        else:
            action = action_from_message({**reply})
        response = await self._require_connection().send(frame("step", {**action}))
        return self._parse_observation(response)

    def _require_connection(self) -> LeaseConnection:
        if not self._connection:
            raise InputError("a lease is held only inside its `with` block")
        return self._connection

    def _parse_observation(self, response: bytes) -> LeaseObservation:
        try:
            data = decode_response(response)
        except FrameError as error:
            if error.code == "VALIDATION_ERROR":
                raise InputError(str(error)) from None
            raise Unavailable(str(error)) from None
        observation = parse_as(WireObservation, data["observation"])
        if observation.limits:  # only the answer to a reset has the limits and the tools
            self._tools = observation.tools
        rewards = {
            name: None if isinstance(reward.value, Missing) else reward.value
            for name, reward in observation.grades.items()
        }
        return LeaseObservation(
            messages=observation.messages,
            reward=data["reward"],
            done=data["done"],
            outcome=observation.outcome,
            tools=self._tools,
            rewards=rewards,
            error=observation.error,
        )
