"""The server's side of a remote session, used by `rollyard host` and by every instance of a deployed version."""

import json
import random
import uuid
from dataclasses import replace
from typing import Any

import anyio

from rollyard.base.validation import validate
from rollyard.config import Settings
from rollyard.env.inspection import inspect
from rollyard.env.outcomes import final_reward
from rollyard.env.sandbox.routing import BROKER
from rollyard.env.session import LocalSession, LocalTaskSet
from rollyard.errors import InputError, Unavailable, with_author_frames
from rollyard.protocols.local import LocalEnvironment
from rollyard.protocols.openenv.frames import (
    Action,
    Description,
    Finish,
    GroupGrades,
    Reset,
    ScoreGroup,
    SessionState,
    WaitingRequests,
    WireObservation,
    error_frame,
    frame,
)
from rollyard.records import Finding, Message, Outcome

_RANDOM_BITS = 31
"""The size of a default seed, and of a default index into endless tasks."""
_OLD_CLIENT = Finding(
    "load",
    "error",
    "the environment has group rewards, which this client would leave out",
    "the client is an older Rollyard than the environment's",
    "Upgrade Rollyard",
)


class SessionHandler:
    """Answers one client's frames, by playing its episodes in a `LocalSession`.

    A client may know nothing of limits or rewards, so the handler counts the turns and computes the final reward.
    """

    def __init__(self, environment: LocalEnvironment, system_prompt: str | None = None) -> None:
        self._system_prompt = system_prompt
        self._environment = environment
        self._session: LocalSession | None = None
        self._reward_rules = environment.training.settings.rewards
        self._state = SessionState()
        self._max_turns = 0
        self._num_tool_calls = 0
        self._sends_row = False
        self._result_of_reset: bytes | None = None
        """The last frame of an episode that ended in its reset. It answers a client that steps all the same."""

    async def answer(self, text: str | bytes) -> bytes | None:
        """Return the response to a frame, or None if it is a `close` frame. A failure becomes an error frame."""
        try:
            request = json.loads(text)
            kind = request.get("type")
            data = request.get("data") or {}
        except (ValueError, AttributeError, RecursionError):
            return error_frame("INVALID_JSON", 'a frame must be a JSON object, such as {"type": "reset", "data": {}}')
        if broker := self._environment.training.toolbox.broker:
            BROKER.set(broker)  # for every frame, since over HTTP each has its own task, with its own context variables
        try:
            return await self._dispatch(kind, data)
        except InputError as error:
            return error_frame("VALIDATION_ERROR", str(error))
        except Exception as error:
            await self.close()
            message = str(error) if isinstance(error, Unavailable) else with_author_frames(error)
            return error_frame("EXECUTION_ERROR", message)

    async def close(self) -> None:
        """Close the current episode, if there is one. The handler can still start another."""
        session, self._session = self._session, None
        if session:
            with anyio.CancelScope(shield=True):
                await session.close()

    async def _dispatch(self, kind: object, data: Any) -> bytes | None:
        match kind:
            case "reset":
                return await self._reset(validate(Reset, data, "reset"))
            case "step" | "finish" if self._result_of_reset:
                return self._result_of_reset
            case "step":
                return await self._step(validate(Action, data, "step"))
            case "finish":
                finish = validate(Finish, data, "finish")
                truncated_reply = self._read_action(finish.cut) if finish.cut else None
                return _observation_frame(*await self._end_episode([], finish.outcome, truncated_reply))
            case "waiting":
                return frame("waiting", WaitingRequests(await self._current_session().waiting_requests()))
            case "score_group":
                return await self._score_group(validate(ScoreGroup, data, "score_group"))
            case "state":
                return frame("state", self._state)
            case "describe":
                client_scores_groups = isinstance(data, dict) and bool(data.get("scores_groups"))
                return frame("description", await self._describe(client_scores_groups=client_scores_groups))
            case "close":
                return None
        return error_frame("UNKNOWN_TYPE", f"there is no frame type {kind!r:.40}: send reset, step, state or close")

    async def _describe(self, *, client_scores_groups: bool) -> Description:
        training = self._environment.training
        held_out = self._environment.held_out
        findings = await inspect(training, held_out)
        if training.environment.group_rewards and not client_scores_groups:
            findings.append(_OLD_CLIENT)
        return Description(
            name=training.name,
            tasks=training.size,
            eval_tasks=held_out.size if held_out else 0,
            tool_names=sorted(self._environment.tool_names),
            findings=findings,
            sends_rows=True,
        )

    def _task_set(self, task: int | None, *, held_out: bool) -> LocalTaskSet:
        """The training or the held-out tasks. Raises `InputError` if there are none, or `task` is not among them."""
        tasks = self._environment.held_out if held_out else self._environment.training
        if not tasks:
            raise InputError("this environment has no eval_tasks")
        if tasks.size and task is not None and task >= tasks.size:
            raise InputError(f"there is no task {task}: they are numbered from 0 to {tasks.size - 1}")
        return tasks

    async def _score_group(self, request: ScoreGroup) -> bytes:
        tasks = self._task_set(request.task, held_out=request.held_out)
        values = await tasks.score_group(request.task, request.seed, request.episodes)
        return frame("group_grades", GroupGrades(values))

    async def _reset(self, reset: Reset) -> bytes:
        tasks = self._task_set(reset.task, held_out=reset.held_out)
        seed = random.getrandbits(_RANDOM_BITS) if reset.seed is None else reset.seed
        task = reset.task
        if task is None:
            task = random.Random(seed).randrange(tasks.size or 2**_RANDOM_BITS)
        await self.close()
        self._result_of_reset = None

        settings = _with_client_overrides(tasks.settings, reset)
        self._session = replace(tasks, settings=settings).session()
        initial = await self._session.reset(task, seed, reset.system_prompt or self._system_prompt)
        self._reward_rules = settings.rewards
        self._sends_row = reset.with_row
        self._max_turns = initial.limits.turns
        self._num_tool_calls = 0
        self._state = SessionState(reset.episode_id or str(uuid.uuid4()))
        observation = WireObservation([])
        reward = None
        if initial.done:
            observation, reward = await self._end_episode([], "completed")
            self._result_of_reset = _observation_frame(observation, reward)
        observation = replace(
            observation,
            messages=initial.messages,
            tools=initial.tools,
            limits=initial.limits,
            preamble=initial.preamble_length,
            ask=initial.agent_request,
            simulated_user_from=initial.simulated_user_from,
            row=initial.task_fields if reset.with_row else None,
        )
        return _observation_frame(observation, reward)

    def _read_action(self, action: Action) -> Message:
        """An action as the policy's reply. Its tokens are counted into the episode."""
        reply = action.as_message(self._num_tool_calls)
        self._current_session().record_usage(reply, action.usage)
        return reply

    async def _step(self, action: Action) -> bytes:
        observation = await self._current_session().step(self._read_action(action), action.usage)
        self._num_tool_calls += len(action.tool_calls or ())
        self._state.step_count += 1
        if observation.outcome or self._state.step_count >= self._max_turns:
            outcome = observation.outcome or "turn_limit"
            return _observation_frame(*await self._end_episode(observation.messages, outcome))
        # This is the commonest frame, so it leaves out the fields that only a reset or an episode's end fills.
        fields: dict[str, Any] = {"messages": observation.messages, "outcome": None}
        if observation.agent_request:
            fields["ask"] = observation.agent_request
        return frame("observation", {"observation": fields, "reward": None, "done": False})

    async def _end_episode(
        self, messages: list[Message], outcome: Outcome, truncated_reply: Message | None = None
    ) -> tuple[WireObservation, float | None]:
        """Run the rewards and close the session. Returns the episode's last observation, and its reward."""
        result = await self._current_session().finish(outcome, truncated_reply)
        await self.close()
        final = final_reward(result.outcome, result.reward_values, self._reward_rules)
        observation = WireObservation(
            messages,
            outcome=final.outcome,
            error=final.error,
            ended_by=result.outcome,
            grades=result.reward_values,
            calls=result.calls,
            snapshot=result.snapshot,
            reply=result.reply,
            constraint=result.constraint,
            turn_rewards=result.turn_rewards,
            changed_fields=result.changed_fields if self._sends_row else {},
        )
        return observation, final.reward

    def _current_session(self) -> LocalSession:
        if not self._session:
            raise InputError("no episode is under way: reset first")
        return self._session


def _with_client_overrides(settings: Settings, reset: Reset) -> Settings:
    """The settings, with any limits and reward rules that the client sent in its `reset` frame."""
    limit_overrides = reset.limits.model_dump(exclude_none=True) if reset.limits else {}
    limits = settings.limits.model_copy(update=limit_overrides)
    return settings.model_copy(update={"limits": limits, "rewards": reset.rewards or settings.rewards})


def _observation_frame(observation: WireObservation, reward: float | None) -> bytes:
    is_done = observation.outcome is not None
    return frame("observation", {"observation": observation, "reward": reward, "done": is_done})
