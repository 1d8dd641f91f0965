"""The episode loop: reset the environment, alternate the policy's replies with its observations, then score."""

import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

import anyio
import tenacity

from rollyard.base.retrying import retry
from rollyard.chat.messages import ends_with_prefill
from rollyard.config import RewardRules
from rollyard.env.outcomes import final_reward
from rollyard.errors import Unavailable
from rollyard.records import (
    ContextOverflow,
    EpisodeRecord,
    EpisodeResult,
    InitialObservation,
    Message,
    Outcome,
    Policy,
    PolicyRequest,
    Session,
    TaskList,
    TaskSet,
    Turn,
)

T = TypeVar("T")
TaskListT = TypeVar("TaskListT", bound=TaskList)


@dataclass(frozen=True)
class GroupSpec(Generic[TaskListT]):
    """What the episodes of a group have in common: the task, and the environment's seed."""

    tasks: TaskListT
    task: int
    """An index into `tasks`."""
    seed: int


class RolloutRunner(Protocol[TaskListT]):
    """Plays episodes, in this process (`LocalRolloutRunner`) or on a cluster's workers."""

    async def play(self, spec: GroupSpec[TaskListT], seed: int) -> EpisodeRecord:
        """Play one episode of a group. `seed` is the policy's seed for sampling."""

    async def initial_observation(self, tasks: TaskListT, task: int) -> InitialObservation:
        """The initial observation of a task, without playing an episode."""


@dataclass
class _Transcript:
    """The parts of an `EpisodeRecord` that grow while the episode is played."""

    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    preamble_length: int = 0
    environment_seconds: float = 0

    async def timed(self, environment_call: Awaitable[T]) -> T:
        """Await a call to the environment, and add its duration to `environment_seconds`."""
        started_at = time.monotonic()
        try:
            return await environment_call
        finally:
            self.environment_seconds += time.monotonic() - started_at


class _RetryEpisode(Exception):
    """The environment failed during an episode, and another attempt may succeed."""


class _PromptTooLong(Unavailable):
    """The first prompt leaves no room for a reply. That is not the policy's fault, and a retry cannot help."""


@dataclass(frozen=True)
class LocalRolloutRunner:
    """Plays episodes in this process, for both training and evaluation."""

    policy: Policy
    rules: RewardRules
    system_prompt: str | None = None
    """If given, it replaces the environment's system prompt."""
    retry_delays: tuple[float, ...] = (0.2, 1.0)
    """The seconds to wait before each retry of an episode whose environment failed."""

    async def play(self, spec: GroupSpec[TaskSet], seed: int) -> EpisodeRecord:
        """Play one episode, and retry it if the environment fails.

        A retry samples with the same seed: fresh samples would favour the replies that a faulty environment survives.
        """
        records: list[EpisodeRecord] = []

        async def attempt() -> None:
            record, should_retry = await self._play_once(spec, seed)
            records.append(record)
            if should_retry:
                raise _RetryEpisode

        delays = [tenacity.wait_fixed(seconds) for seconds in self.retry_delays or [0]]
        max_attempts = len(self.retry_delays) + 1
        with suppress(_RetryEpisode):
            await retry(attempt, on=_RetryEpisode, attempts=max_attempts, wait=tenacity.wait_chain(*delays))
        return replace(records[-1], retries=len(records) - 1)

    async def initial_observation(self, tasks: TaskSet, task: int) -> InitialObservation:
        return await initial_observation_of(tasks, task, self.system_prompt)

    async def _play_once(self, spec: GroupSpec[TaskSet], seed: int) -> tuple[EpisodeRecord, bool]:
        """Reset, take turns, and score. Returns the episode, and whether it failed in a way that is worth a retry."""
        session = spec.tasks.session()
        transcript = _Transcript()
        failure: Unavailable | None = None
        try:
            initial = await transcript.timed(session.reset(spec.task, spec.seed, self.system_prompt))
            outcome = await self._take_turns(session, initial, transcript, seed)
            truncated_reply = next((turn.message for turn in transcript.turns if turn.cut), None)
            result = await transcript.timed(session.finish(outcome, truncated_reply))
        except Unavailable as error:
            result = EpisodeResult("environment_failure")
            failure = error
        finally:
            with anyio.CancelScope(shield=True):
                await session.close()

        record = self._record(spec, transcript, result)
        if failure is None:
            return record, False
        if isinstance(failure, _PromptTooLong):
            return replace(record, error=f"task {spec.task}: {failure}"), False
        return replace(record, error=str(failure)), True

    async def _take_turns(
        self, session: Session, initial: InitialObservation, transcript: _Transcript, seed: int
    ) -> Outcome:
        """Alternate replies and observations until the environment ends the episode, or a limit does."""
        policy_session = self.policy.session(seed)
        transcript.messages = list(initial.messages)
        transcript.preamble_length = initial.preamble_length
        if initial.done:
            return "completed"
        limits = initial.limits
        tokens_left = limits.sampled_tokens
        request = first_request(initial)

        for _ in range(limits.turns):
            if tokens_left is not None and tokens_left <= 0:
                return "token_limit"

            # The policy replies.
            turn = await policy_session.reply(request, max_context=limits.tokens, tokens_left=tokens_left)
            if isinstance(turn, ContextOverflow):
                if not transcript.turns:
                    raise _PromptTooLong(f"the prompt leaves no room for a reply: {turn.why}")
                return "token_limit"
            transcript.turns.append(turn)
            if request.continues:  # the reply includes the words that it was given to start with
                transcript.messages.pop()
            transcript.messages.append(turn.message)
            if turn.cut:
                return "token_limit"

            # The environment acts on the reply.
            observation = await transcript.timed(session.step(turn.message, turn.usage))
            transcript.messages += observation.messages
            if observation.outcome:
                return observation.outcome

            request = observation.ask or PolicyRequest(transcript.messages, initial.tools)
            if tokens_left is not None:
                tokens_left -= turn.usage.sampled_tokens
        return "turn_limit"

    def _record(self, spec: GroupSpec[TaskSet], transcript: _Transcript, result: EpisodeResult) -> EpisodeRecord:
        """The finished episode, with the reward that the rules give its result."""
        final = final_reward(result.outcome, result.grades, self.rules)
        return EpisodeRecord(
            env=spec.tasks.name,
            task=spec.task,
            seed=spec.seed,
            outcome=final.outcome,
            reward=final.reward,
            error=final.error,
            seconds=transcript.environment_seconds,
            grades=result.grades,
            calls=result.calls,
            messages=transcript.messages,
            preamble_length=transcript.preamble_length,
            turns=transcript.turns,
        )


def first_request(initial: InitialObservation) -> PolicyRequest:
    """An episode's first request to the policy."""
    prompt = initial.messages[initial.preamble_length :]
    return initial.ask or PolicyRequest(initial.messages, initial.tools, continues=ends_with_prefill(prompt))


async def initial_observation_of(tasks: TaskSet, task: int, system_prompt: str | None) -> InitialObservation:
    """Reset a session only to see how the task begins. The task's index serves as the seed."""
    session = tasks.session()
    try:
        return await session.reset(task, task, system_prompt)
    finally:
        with anyio.CancelScope(shield=True):
            await session.close()
