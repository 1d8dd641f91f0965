"""The `Session` that runs an environment's tools, world, constraints and rewards in this process."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from rollyard.base.deadlines import Deadline
from rollyard.chat.messages import ends_with_prefill
from rollyard.config import Settings
from rollyard.env.boundary.calls import (
    AuthorError,
    call,
    call_method,
    guarded,
    has_method,
    is_failure_to_connect,
    name_of,
    raised_by,
    state_thread,
    timed_out,
    unavailable_on_error,
)
from rollyard.env.environment import WORLD_REWARD, Environment
from rollyard.env.group_rewards import compute_group_rewards
from rollyard.env.outcomes import as_reward, rule_for
from rollyard.env.rewards import Reward, compute_reward, failure_value, numbers_of
from rollyard.env.sandbox.routing import BROKER
from rollyard.env.sandbox.sandbox import Sandbox
from rollyard.env.steps import read_constraint, read_reset, read_step
from rollyard.env.task_fields import fields_of
from rollyard.env.tasks import Task, Tasks, prompt_messages
from rollyard.env.tools.executor import ToolExecutor
from rollyard.env.tools.interface import ToolContext
from rollyard.env.tools.toolbox import Toolbox
from rollyard.env.user import UserSession
from rollyard.errors import RollyardError, Unavailable, message_of
from rollyard.records import (
    Call,
    EpisodeResult,
    EpisodeSnapshot,
    InitialObservation,
    Message,
    Missing,
    Observation,
    Outcome,
    PolicyRequest,
    RewardValue,
    Step,
    ToolCall,
    Usage,
)

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 4
"""For estimating the length of a reply whose tokens nothing has counted."""


@dataclass(eq=False)
class LiveEpisode:
    """The `Episode` that an author's code is given."""

    sandbox: Sandbox
    task: Task = field(default_factory=Task)
    rng: Random = field(default_factory=Random)
    messages: list[Message] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    reply: str = ""
    world: Any = None
    sampled_tokens_by_turn: list[int] = field(default_factory=list)

    @property
    def sampled_tokens(self) -> int:
        return sum(self.sampled_tokens_by_turn)


@dataclass(frozen=True)
class LocalTaskSet:
    """The training or held-out tasks of an environment in this process, with all that their sessions share."""

    name: str
    size: int | None
    tasks: Tasks
    environment: Environment
    world: Callable[[], Any] | None
    toolbox: Toolbox
    settings: Settings

    def session(self) -> "LocalSession":
        return LocalSession(self)

    async def score_group(
        self, task: int, seed: int, episodes: Sequence[EpisodeSnapshot]
    ) -> list[dict[str, RewardValue]]:
        BROKER.set(self.toolbox.broker)  # for any sandbox that a group reward makes
        timeout = self.settings.timeouts.environment
        row = await self.task(task, seed)
        return await compute_group_rewards(self.environment.group_rewards, row, seed, episodes, timeout)

    async def task(self, index: int, seed: int) -> Task:
        """A copy of the task that the group with this seed plays. Raises `Unavailable` if it cannot be made."""
        return await self.tasks.get_within(self.settings.timeouts.environment, index, seed)


class LocalSession:
    """One episode of an environment in this process. See `Session` for the methods' contract."""

    def __init__(self, source: LocalTaskSet) -> None:
        self._task_set = source
        self._env = source.environment
        self._limits = replace(self._env.limits, **source.settings.limits.model_dump(exclude_none=True))
        self._timeout = source.settings.timeouts.environment
        BROKER.set(source.toolbox.broker)  # applies to this episode's asyncio task, and to its worker threads
        self._episode = LiveEpisode(Sandbox())  # a sandbox costs nothing until it is used
        self._worker = state_thread(self._timeout)
        self._tool_context = ToolContext(self._episode, self._worker)
        self._executor = ToolExecutor(source.toolbox, self._tool_context, self._limits.tool_calls)
        self._seconds_left = self._limits.seconds or math.inf
        self._step_rewards: list[float | Missing] = []
        self._turn_rewards: list[float] = []
        self._calls: list[Call] = []
        self._world_takes_replies = False
        self._user: UserSession | None = None
        self._task_fields: dict[str, Any] = {}
        self._broken_constraint: str | None = None
        self._has_prefill = False
        """Whether the episode's last message is the start of the next reply."""

    async def reset(self, task: int, seed: int, system_prompt: str | None = None) -> InitialObservation:
        episode = self._episode
        episode.task = await self._task_set.task(task, seed)
        self._task_fields = fields_of(episode.task)  # before the author's code can change it
        episode.rng = Random(seed)
        system, prompt = self._system_and_prompt(system_prompt)
        episode.messages = copy.deepcopy([*system, *prompt])

        await self._make_sandbox()
        await self._task_set.toolbox.begin(self._tool_context)
        await self._make_world()
        first_step = await self._reset_world()
        if first_step.message:
            _append_user_text(prompt, first_step.message)
            episode.messages = copy.deepcopy([*system, *prompt])
        preamble = [*system, *self._env.examples]
        simulated_user_from = None
        if first_step.done:
            self._step_rewards.append(first_step.reward)
        elif self._env.user:
            self._user = self._env.user.session(episode.task, seed)
            simulated_user_from = len(preamble) + len(prompt)
            if not prompt:
                prompt.append({"role": "user", "content": await self._user.open()})
                episode.messages = copy.deepcopy([*system, *prompt])
        elif not (prompt or self._env.agent):
            raise Unavailable("the task has no prompt, and world.reset returned no message")
        self._has_prefill = ends_with_prefill(prompt) and not self._env.agent

        schemas = [function.schema for function in self._task_set.toolbox.functions.values()]
        return InitialObservation(
            [*preamble, *prompt],
            schemas,
            self._limits,
            len(preamble),
            done=first_step.done,
            simulated_user_from=simulated_user_from,
            task_fields=self._task_fields,
        )

    def record_usage(self, reply: Message, usage: Usage | None) -> None:
        self._episode.sampled_tokens_by_turn.append(token_count(reply, usage))

    async def step(self, reply: Message, usage: Usage | None = None) -> Observation:
        self._turn_rewards.append(0)
        if not await self._record_reply(reply):
            return Observation([], "constraint_failure")
        if reply.get("tool_calls"):
            messages, steps = await self._call_tools(reply["tool_calls"])
        elif self._world_takes_replies:
            try:
                messages, steps = await self._step_world()
            except Unavailable as error:
                if self._is_policys_fault(error.__cause__):
                    return Observation([], "constraint_failure")
                raise
        elif self._user:
            return await self._ask_user(self._user)
        else:
            return Observation([], "completed")
        self._episode.messages += (message.copy() for message in messages)
        rewards = [as_reward(step.reward) for step in steps]
        self._step_rewards += rewards
        self._turn_rewards[-1] = math.fsum(reward for reward in rewards if isinstance(reward, float))
        if any(step.done for step in steps):
            return Observation(messages, "completed")
        return Observation(messages, "time_limit" if self._seconds_left <= 0 else None)

    async def waiting_requests(self) -> list[PolicyRequest]:
        return []

    async def finish(self, outcome: Outcome, truncated_reply: Message | None = None) -> EpisodeResult:
        if truncated_reply and not await self._record_reply(truncated_reply):
            outcome = "constraint_failure"
        await self._task_set.toolbox.end(self._tool_context)
        snapshot = self._snapshot() if self._env.group_rewards else None  # before a reward can change the episode
        reply = self._episode.reply
        before = self._task_fields
        after = fields_of(self._episode.task)
        changed_fields = {name: value for name, value in after.items() if name not in before or value != before[name]}
        reward_values = {}
        errors = {}
        for reward in self._env.rewards:
            reward_values[reward.name], errors[reward.name] = await self._compute_reward(reward, outcome)
        if self._step_rewards or self._world_takes_replies:
            reward_values[WORLD_REWARD] = RewardValue(self._total_step_reward())
        failed = [name for name in reward_values if isinstance(reward_values[name].value, Missing)]
        if self._is_scored(outcome) and any(self._is_policys_fault(errors.get(name)) for name in failed):
            outcome = "constraint_failure"
        result = EpisodeResult(
            outcome,
            reward_values,
            self._calls,
            reply=reply,
            constraint=self._broken_constraint,
            changed_fields=changed_fields,
            turn_rewards=self._turn_rewards,
        )
        if not snapshot or failed or not self._is_scored(outcome):
            return result
        return replace(result, snapshot=replace(snapshot, rewards=numbers_of(reward_values)))

    async def close(self) -> None:
        try:
            await self._tool_context.stack.aclose()
        except Unavailable as error:  # the rewards are already computed, and a failed cleanup does not change them
            log.warning("%s", error)
        finally:
            self._worker.close()

    def _snapshot(self) -> EpisodeSnapshot:
        """The episode as it is now, without its rewards."""
        episode = self._episode
        messages = copy.deepcopy(episode.messages)
        return EpisodeSnapshot(messages, episode.reply, self._calls, list(episode.sampled_tokens_by_turn), rewards={})

    def _system_and_prompt(self, override: str | None) -> tuple[list[Message], list[Message]]:
        """The episode's system message, as a list of one or none, and the rest of the task's prompt.

        The environment's system prompt and the task's own are joined into one message. `override` replaces both.
        """
        prompt = prompt_messages(self._episode.task)
        parts = [self._env.system_prompt]
        if prompt and prompt[0]["role"] == "system":
            parts.append(prompt.pop(0)["content"])
        text = override or "\n\n".join(part for part in parts if part)
        system: list[Message] = [{"role": "system", "content": text}] if text else []
        return system, prompt

    async def _make_sandbox(self) -> None:
        """Give the episode the environment's own sandbox, if it defines one. Either sandbox closes with the session."""
        episode = self._episode
        if self._env.sandbox:
            make = partial(call, self._env.sandbox, episode.task, thread=self._worker)
            sandbox = await guarded("the sandbox function", self._timeout, make)
            if not isinstance(sandbox, Sandbox):
                raise Unavailable(f"the sandbox function returned a {type(sandbox).__name__}, not a Sandbox")
            episode.sandbox = sandbox
        self._tool_context.stack.push_async_exit(episode.sandbox)

    async def _make_world(self) -> None:
        """Make the episode's world, if the environment has one. It closes with the session."""
        if not self._task_set.world:
            return
        make = partial(call, self._task_set.world, thread=self._worker)
        self._episode.world = await guarded("making the world", self._timeout, make)
        self._world_takes_replies = has_method(self._episode.world, "step")
        if has_method(self._episode.world, "close"):
            self._tool_context.stack.push_async_callback(self._call_world, "close")

    async def _reset_world(self) -> Step:
        """Call the world's `reset`, if it has one."""
        if not has_method(self._episode.world, "reset"):
            return Step()
        first_step: Step = await self._call_world("reset", self._episode, read=read_reset)
        return first_step

    async def _record_reply(self, reply: Message) -> bool:
        """Record a reply in the episode, and return whether the constraints allow it."""
        if self._has_prefill:  # the reply includes it
            self._has_prefill = False
            del self._episode.messages[-1:]
        self._episode.messages.append(copy.deepcopy(reply) if "tool_calls" in reply else reply.copy())
        self._episode.reply = reply.get("content") or ""
        for constraint in self._env.constraints:
            what = f'constraint "{name_of(constraint)}"'
            check = partial(call, constraint, self._episode, read=read_constraint, thread=self._worker)
            try:
                allowed = await guarded(what, self._timeout, check)
                if isinstance(allowed, Missing):
                    raise Unavailable(f"{what} {allowed.why}")
            except Unavailable as error:
                if self._is_policys_fault(error.__cause__):
                    return False
                raise
            if not allowed:
                self._broken_constraint = name_of(constraint)
                return False
        return True

    def _record_call(self, record: Call) -> None:
        """Keep a call's record, and give the author's code a copy that it may change."""
        self._calls.append(record)
        self._episode.calls.append(copy.deepcopy(record))

    async def _compute_reward(self, reward: Reward, outcome: Outcome) -> tuple[RewardValue, Exception | None]:
        """Run one reward function. Returns its value, and any error that it raised.

        A timeout, or any error other than `Unavailable`, gives a `Missing` value.
        """
        try:
            return await compute_reward(reward, self._episode, self._worker, self._timeout), None
        except (AuthorError, Unavailable) as error:
            raised = raised_by(error)
            # With an outcome that is not scored the value is only logged, so its failure must not cancel the penalty.
            if isinstance(raised, Unavailable) and self._is_scored(outcome):
                raise Unavailable(message_of(raised)) from None
            return failure_value(reward, error), error

    def _is_scored(self, outcome: Outcome) -> bool:
        return rule_for(outcome, self._task_set.settings.rewards) == "score"

    def _is_policys_fault(self, error: BaseException | None) -> bool:
        """Whether to blame the policy for a failure of the world, a constraint or a reward.

        If a tool call or `world.step` timed out, the world may be unusable. If the failures that follow dropped the
        episode, the policy could escape any score that way. So they make it a `constraint_failure`.

        `error` is None if the function timed out, or returned something unusable.
        """
        if self._episode.world is None or not self._executor.world_call_timed_out:
            return False
        raised = raised_by(error) if error else None
        return raised is None or not (isinstance(raised, RollyardError) or is_failure_to_connect(raised))

    def _total_step_reward(self) -> float | Missing:
        """The sum of the steps' rewards, or the first one that is `Missing`."""
        for reward in self._step_rewards:
            if isinstance(reward, Missing):
                return reward
        return math.fsum(reward for reward in self._step_rewards if isinstance(reward, float))

    async def _call_tools(self, calls: list[ToolCall]) -> tuple[list[Message], list[Step]]:
        """Run a reply's tool calls. Returns a message for each, and the `Step`s that any of the tools returned."""
        results, seconds = await self._executor.run([call["function"] for call in calls], self._seconds_left)
        self._seconds_left -= seconds
        for result in results:
            self._record_call(result.call)
        messages: list[Message] = [
            {"role": "tool", "tool_call_id": request["id"], "content": result.call.error or result.call.result or ""}
            for request, result in zip(calls, results, strict=True)
        ]
        return messages, [result.step for result in results if result.step]

    async def _step_world(self) -> tuple[list[Message], list[Step]]:
        """Pass the reply to `world.step`. Returns its message and `Step`, or neither if time ran out first."""
        episode = self._episode
        step = None
        with Deadline(min(self._timeout, self._seconds_left)) as deadline, unavailable_on_error("world.step"):
            step = await call_method(episode.world, "step", episode.reply, read=read_step, thread=self._worker)
        if step is None:
            if self._seconds_left > self._timeout:
                raise timed_out("world.step", self._timeout)
            self._executor.world_call_timed_out = True
            self._seconds_left = 0
            return [], []
        self._seconds_left -= deadline.elapsed()
        if isinstance(step, Missing):
            raise Unavailable(f"world.step {step.why}")
        if step.done and not step.message:
            return [], [step]
        return [{"role": "user", "content": step.message}], [step]

    async def _ask_user(self, user: UserSession) -> Observation:
        """Get the simulated user's answer. Its time is not the policy's doing, and so counts against no limit."""
        answer = await user.answer(self._episode.messages)
        messages: list[Message] = [{"role": "user", "content": answer.message}] if answer.message else []
        self._episode.messages += (message.copy() for message in messages)
        return Observation(messages, "completed" if answer.done else None)

    async def _call_world(self, method: str, *args: Any, **options: Any) -> Any:
        """Call a method of the world, with the options of `call`. An error or a timeout raises `Unavailable`."""
        job = partial(call_method, self._episode.world, method, *args, thread=self._worker, **options)
        return await guarded(f"world.{method}", self._timeout, job)


def token_count(reply: Message, usage: Usage | None) -> int:
    """How many tokens a reply took, with its stop token. If nothing has counted them, this is an estimate."""
    if usage and usage.sampled_tokens > 0:
        return usage.sampled_tokens
    texts = [reply.get("content") or "", reply.get("reasoning_content") or ""]
    for tool_call in reply.get("tool_calls", ()):
        texts += [tool_call["function"]["name"], tool_call["function"]["arguments"]]
    return sum(map(len, texts)) // _CHARACTERS_PER_TOKEN + 1


def _append_user_text(messages: list[Message], text: str) -> None:
    """Add a user message, merged into the last one if that is also a user's: many templates need roles to alternate."""
    if messages and messages[-1]["role"] == "user":
        text = "\n\n".join([messages.pop()["content"], text])
    messages.append({"role": "user", "content": text})
