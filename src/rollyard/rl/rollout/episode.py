"""The episode loop: reset the environment, alternate the policy's replies with its observations, then score."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any, Generic, Protocol, TypeVar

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
    PolicySession,
    Session,
    TaskSet,
    TaskSetInfo,
    ToolSchema,
    Turn,
)
from rollyard.rl.rollout.concurrent_requests import ConcurrentReplies

T = TypeVar("T")
TaskSetT = TypeVar("TaskSetT", bound=TaskSetInfo)


@dataclass(frozen=True)
class GroupSpec(Generic[TaskSetT]):
    """What the episodes of a group have in common: the task, and the environment's seed."""

    tasks: TaskSetT
    task: int
    """An index into `tasks`."""
    seed: int


class RolloutRunner(Protocol[TaskSetT]):
    """Plays episodes, in this process (`LocalRolloutRunner`) or on a cluster's workers."""

    async def play(self, spec: GroupSpec[TaskSetT], seed: int) -> EpisodeRecord:
        """Play one episode of a group. `seed` is the policy's seed for sampling."""

    async def score_group(self, spec: GroupSpec[TaskSetT], episodes: Sequence[EpisodeRecord]) -> list[EpisodeRecord]:
        """Add the group rewards to a group's episodes. `episodes` is not empty, and each has a `snapshot`."""

    async def initial_observation(self, tasks: TaskSetT, task: int) -> InitialObservation:
        """The initial observation of a task, without playing an episode."""


@dataclass
class _Transcript:
    """The parts of an `EpisodeRecord` that grow while the episode is played."""

    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    preamble_length: int = 0
    simulated_user_from: int | None = None
    environment_seconds: float = 0
    task_fields: dict[str, Any] | None = None
    tools: list[ToolSchema] | None = None
    hidden_examples: Sequence[Message] = ()
    is_by_agent: bool = False
    has_rewritten_history: bool = False

    def begin(self, initial: InitialObservation) -> None:
        self.messages = list(initial.messages)
        self.preamble_length = initial.preamble_length
        self.simulated_user_from = initial.simulated_user_from
        self.task_fields = initial.task_fields
        self.tools = initial.tools
        self.hidden_examples = initial.hidden_examples
        self.is_by_agent = initial.agent_request is not None

    def add(self, request: PolicyRequest, turn: Turn) -> None:
        """Add the policy's reply to a request."""
        tools = self.tools or []
        if request.tools is not tools:  # an agent may offer other tools in each request
            self.tools = [*tools, *(tool for tool in request.tools if tool not in tools)]
        if len(request.messages) != len(self.messages):
            self.has_rewritten_history = True
        if request.continues:  # the reply includes the words that it was given to start with
            self.messages.pop()
        self.turns.append(replace(turn, position=len(self.messages)))
        self.messages.append(turn.message)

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
    show_examples: bool = True

    async def play(self, spec: GroupSpec[TaskSet], seed: int) -> EpisodeRecord:
        """Play one episode, and retry it if the environment fails.

        A retry samples with the same seed: fresh samples would favour the replies that a faulty environment survives.
        """
        records: list[EpisodeRecord] = []

        async def attempt() -> None:
            record, should_retry = await self._play_once(spec, self.policy.session(seed))
            records.append(record)
            if should_retry:
                raise _RetryEpisode

        with suppress(_RetryEpisode):
            await self._retry(attempt, on=_RetryEpisode)
        return replace(records[-1], retries=len(records) - 1)

    async def score_group(self, spec: GroupSpec[TaskSet], episodes: Sequence[EpisodeRecord]) -> list[EpisodeRecord]:
        """Add the group rewards to the episodes. If the environment fails, only the scoring is retried."""
        started_at = time.monotonic()
        snapshots = [episode.snapshot for episode in episodes if episode.snapshot]
        failure = None
        try:
            values = await self._retry(partial(spec.tasks.score_group, spec.task, spec.seed, snapshots), on=Unavailable)
        except Unavailable as error:
            values = [{} for _ in episodes]
            failure = f"the group could not be scored: {error}"
        seconds = time.monotonic() - started_at

        scored = []
        for episode, group_values in zip(episodes, values, strict=True):
            reward_values = episode.reward_values | group_values
            final = final_reward("environment_failure" if failure else episode.outcome, reward_values, self.rules)
            scored.append(
                replace(
                    episode,
                    outcome=final.outcome,
                    reward=final.reward,
                    error=failure or final.error,
                    seconds=episode.seconds + seconds,
                    reward_values=reward_values,
                    snapshot=None,
                )
            )
        return scored

    async def initial_observation(self, tasks: TaskSet, task: int) -> InitialObservation:
        initial = await initial_observation_of(tasks, task, self.system_prompt)
        return as_shown(initial, show_examples=self.show_examples)

    async def _retry(self, attempt: Callable[[], Awaitable[T]], *, on: type[Exception]) -> T:
        """Call `attempt`, and again after each of `retry_delays` while it raises `on`."""
        delays = [tenacity.wait_fixed(seconds) for seconds in self.retry_delays or [0]]
        return await retry(attempt, on=on, attempts=len(self.retry_delays) + 1, wait=tenacity.wait_chain(*delays))

    async def _play_once(self, spec: GroupSpec[TaskSet], policy_session: PolicySession) -> tuple[EpisodeRecord, bool]:
        """Reset, take turns, and score. Returns the episode, and whether it failed in a way that is worth a retry."""
        session = spec.tasks.session()
        transcript = _Transcript()
        failure: Unavailable | None = None
        try:
            initial = await transcript.timed(session.reset(spec.task, spec.seed, self.system_prompt))
            initial = as_shown(initial, show_examples=self.show_examples)
            async with ConcurrentReplies(session) as replies:
                outcome = await self._take_turns(session, replies, initial, transcript, policy_session)
            truncated_reply = next((turn.message for turn in transcript.turns if turn.is_truncated), None)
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
        self,
        session: Session,
        replies: ConcurrentReplies,
        initial: InitialObservation,
        transcript: _Transcript,
        policy_session: PolicySession,
    ) -> Outcome:
        """Alternate replies and observations until the environment ends the episode, or a limit does."""
        transcript.begin(initial)
        if initial.done:
            return "completed"
        limits = initial.limits
        tokens_left = limits.sampled_tokens
        request = first_request(initial)
        # Only an agent can have several requests open. With `limits.sampled_tokens` they are answered one at a time,
        # since each needs to know the remaining budget.
        is_concurrent = initial.agent_request is not None and tokens_left is None

        for turns_left in range(limits.turns, 0, -1):
            if tokens_left is not None and tokens_left <= 0:
                return "token_limit"

            # The policy replies.
            sample = partial(policy_session.reply, max_context=limits.tokens, tokens_left=tokens_left)
            turn = await replies.reply(request, sample, max_concurrent=turns_left if is_concurrent else 1)
            if isinstance(turn, ContextOverflow):
                if not transcript.turns:
                    raise _PromptTooLong(f"the prompt leaves no room for a reply: {turn.why}")
                return "token_limit"
            transcript.add(request, turn)
            session.record_usage(turn.message, turn.usage)
            if turn.is_truncated:
                return "token_limit"

            # The environment acts on the reply.
            observation = await transcript.timed(session.step(turn.message, turn.usage))
            transcript.messages += observation.messages
            if observation.outcome:
                return observation.outcome

            request = observation.agent_request or PolicyRequest(transcript.messages, initial.tools)
            if tokens_left is not None:
                tokens_left -= turn.usage.sampled_tokens
        return "turn_limit"

    def _record(self, spec: GroupSpec[TaskSet], transcript: _Transcript, result: EpisodeResult) -> EpisodeRecord:
        """The finished episode, with the reward that the rules give its result."""
        final = final_reward(result.outcome, result.reward_values, self.rules)
        turn_rewards = chain(result.turn_rewards, repeat(0))
        return EpisodeRecord(
            env=spec.tasks.name,
            task=spec.task,
            seed=spec.seed,
            outcome=final.outcome,
            reward=final.reward,
            error=final.error,
            seconds=transcript.environment_seconds,
            reward_values=result.reward_values,
            calls=result.calls,
            messages=transcript.messages,
            preamble_length=transcript.preamble_length,
            turns=[replace(turn, reward=reward) for turn, reward in zip(transcript.turns, turn_rewards, strict=False)],
            hidden_examples=transcript.hidden_examples,
            simulated_user_from=transcript.simulated_user_from,
            snapshot=result.snapshot,
            task_fields=transcript.task_fields,
            tools=transcript.tools,
            reply=result.reply,
            constraint=result.constraint,
            session_outcome=result.outcome,
            changed_fields=result.changed_fields or None,
            by_agent=transcript.is_by_agent,
            rewrote_history=transcript.has_rewritten_history,
        )


def first_request(initial: InitialObservation) -> PolicyRequest:
    """An episode's first request to the policy."""
    prompt = initial.messages[initial.preamble_length :]
    return initial.agent_request or PolicyRequest(initial.messages, initial.tools, continues=ends_with_prefill(prompt))


async def initial_observation_of(tasks: TaskSet, task: int, system_prompt: str | None) -> InitialObservation:
    """Reset a session only to see how the task begins. The task's index serves as the seed."""
    session = tasks.session()
    try:
        return await session.reset(task, task, system_prompt)
    finally:
        with anyio.CancelScope(shield=True):
            await session.close()


def as_shown(initial: InitialObservation, *, show_examples: bool) -> InitialObservation:
    """The observation as the policy sees it.

    Without `show_examples`, the few-shot examples move to `hidden_examples`. An agent's own prompt is never changed.
    """
    if show_examples or initial.agent_request:
        return initial
    preamble = initial.messages[: initial.preamble_length]
    system = [message for message in preamble[:1] if message["role"] == "system"]
    examples = preamble[len(system) :]
    user_from = initial.simulated_user_from
    return replace(
        initial,
        messages=[*system, *initial.messages[len(preamble) :]],
        preamble_length=len(system),
        simulated_user_from=None if user_from is None else user_from - len(examples),
        hidden_examples=examples,
    )
