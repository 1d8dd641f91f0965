"""The `Session` that runs an environment's tools, world, constraints and rewards in this process."""

import copy
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from rollyard.base.concurrency import WorkerThread, call, guarded
from rollyard.config import Settings
from rollyard.env.environment import WORLD_REWARD, Environment
from rollyard.env.outcomes import as_finite_number, rule_for
from rollyard.env.rewards import Reward, compute_reward
from rollyard.env.sandbox.routing import BROKER
from rollyard.env.sandbox.sandbox import Sandbox
from rollyard.env.tasks import Task, Tasks, prompt_messages
from rollyard.env.text import as_text
from rollyard.env.tools.executor import ToolExecutor
from rollyard.env.tools.functions import name_of
from rollyard.env.tools.interface import ToolContext
from rollyard.env.tools.toolbox import Toolbox
from rollyard.errors import Unavailable
from rollyard.records import (
    Call,
    EpisodeResult,
    InitialObservation,
    Message,
    Missing,
    Observation,
    Outcome,
    RewardValue,
    Step,
    ToolCall,
    Usage,
)

log = logging.getLogger(__name__)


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


class LocalSession:
    """One episode of an environment in this process. See `Session` for the methods' contract."""

    def __init__(self, source: LocalTaskSet) -> None:
        self._task_set = source
        self._env = source.environment
        self._limits = replace(self._env.limits, **source.settings.limits.model_dump(exclude_none=True))
        self._timeout = source.settings.timeouts.environment
        BROKER.set(source.toolbox.broker)  # applies to this episode's asyncio task, and to its worker threads
        self._episode = LiveEpisode(Sandbox())  # a sandbox costs nothing until it is used
        self._worker = WorkerThread()
        self._tool_context = ToolContext(self._episode, self._worker)
        self._executor = ToolExecutor(source.toolbox, self._tool_context, self._limits.tool_calls)
        self._seconds_left = self._limits.seconds or math.inf
        self._step_rewards: list[float | Missing] = []

    async def reset(self, task: int, seed: int, system_prompt: str | None = None) -> InitialObservation:
        episode = self._episode
        episode.task = await guarded("the task function", self._timeout, partial(self._task_set.tasks.get, task))
        episode.rng = Random(seed)
        system, prompt = self._system_and_prompt(system_prompt)
        episode.messages = copy.deepcopy([*system, *prompt])

        await self._make_sandbox()
        await self._task_set.toolbox.begin(self._tool_context)
        await self._make_world()
        if world_message := await self._reset_world():
            _append_user_text(prompt, world_message)
            episode.messages = copy.deepcopy([*system, *prompt])
        if not (prompt or self._env.agent):
            raise Unavailable("the task has no prompt, and world.reset returned no message")

        preamble = [*system, *self._env.examples]
        schemas = [function.schema for function in self._task_set.toolbox.functions.values()]
        return InitialObservation([*preamble, *prompt], schemas, self._limits, preamble_length=len(preamble))

    async def step(self, reply: Message, usage: Usage | None = None) -> Observation:
        if not await self._record_reply(reply):
            return Observation([], "constraint_failure")
        if reply.get("tool_calls"):
            messages, steps = await self._call_tools(reply["tool_calls"])
        elif hasattr(self._episode.world, "step"):
            messages, steps = await self._step_world()
        else:
            return Observation([], "completed")
        self._episode.messages += (message.copy() for message in messages)
        self._step_rewards += (as_finite_number(step.reward) for step in steps)
        if any(step.done for step in steps):
            return Observation(messages, "completed")
        return Observation(messages, "time_limit" if self._seconds_left <= 0 else None)

    async def finish(self, outcome: Outcome, truncated_reply: Message | None = None) -> EpisodeResult:
        if truncated_reply and not await self._record_reply(truncated_reply):
            outcome = "constraint_failure"
        reward_values = {reward.name: await self._compute_reward(reward, outcome) for reward in self._env.rewards}
        if self._step_rewards or hasattr(self._episode.world, "step"):
            reward_values[WORLD_REWARD] = RewardValue(self._total_step_reward())
        return EpisodeResult(outcome, reward_values, list(self._episode.calls))

    async def close(self) -> None:
        try:
            await self._tool_context.stack.aclose()
        except Unavailable as error:  # the rewards are already computed, and a failed cleanup does not change them
            log.warning("%s", error)
        finally:
            self._worker.close()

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
            sandbox = await self._call("the sandbox function", self._env.sandbox, episode.task)
            if not isinstance(sandbox, Sandbox):
                raise Unavailable(f"the sandbox function returned {sandbox!r:.80}, not a Sandbox")
            episode.sandbox = sandbox
        self._tool_context.stack.push_async_exit(episode.sandbox)

    async def _make_world(self) -> None:
        """Make the episode's world, if the environment has one. It closes with the session."""
        episode = self._episode
        if self._task_set.world:
            episode.world = await self._call("making the world", self._task_set.world)
        if hasattr(episode.world, "close"):
            self._tool_context.stack.push_async_callback(self._call, "world.close", episode.world.close)

    async def _reset_world(self) -> str:
        """Call the world's `reset`, if it has one. Returns the world's first message, or ""."""
        episode = self._episode
        if not hasattr(episode.world, "reset"):
            return ""
        result = await self._call("world.reset", episode.world.reset, episode)
        return _message_text(result.message if isinstance(result, Step) else result)

    async def _record_reply(self, reply: Message) -> bool:
        """Record a reply in the episode, and return whether the constraints allow it."""
        self._episode.messages.append(copy.deepcopy(reply) if "tool_calls" in reply else reply.copy())
        self._episode.reply = reply.get("content") or ""
        for constraint in self._env.constraints:
            what = f'constraint "{name_of(constraint)}"'
            answer = await self._call(what, constraint, self._episode)
            allowed = as_finite_number(answer)
            if isinstance(allowed, Missing):  # None from a forgotten return must not count as False
                raise Unavailable(f"{what} returned {answer!r:.80}, not True or False")
            if not allowed:
                return False
        return True

    async def _compute_reward(self, reward: Reward, outcome: Outcome) -> RewardValue:
        try:
            return await compute_reward(reward, self._episode, self._worker, self._timeout)
        except Unavailable as error:
            if rule_for(outcome, self._task_set.settings.rewards) == "score":
                raise
            # With this outcome the value is only logged, so its failure must not cancel the outcome's penalty.
            return RewardValue(Missing(str(error)), reward.weight)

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
        self._episode.calls += (result.call for result in results)
        messages: list[Message] = [
            {"role": "tool", "tool_call_id": request["id"], "content": result.call.error or result.call.result or ""}
            for request, result in zip(calls, results, strict=True)
        ]
        return messages, [result.step for result in results if result.step]

    async def _step_world(self) -> tuple[list[Message], list[Step]]:
        """Pass the reply to `world.step`. Returns its message and `Step`, or neither if time ran out first."""
        episode = self._episode
        started = time.monotonic()
        try:
            step = await self._call("world.step", episode.world.step, episode.reply, budget=self._seconds_left)
        except TimeoutError:
            self._seconds_left = 0
            return [], []
        self._seconds_left -= time.monotonic() - started
        if not isinstance(step, Step):
            raise Unavailable(f"world.step returned {step!r:.80}, not a Step(message, reward=, done=)")
        text = _message_text(step.message)
        if step.done and not text:
            return [], [step]
        return [{"role": "user", "content": text}], [step]

    async def _call(self, what: str, function: Callable[..., Any], *args: Any, budget: float = math.inf) -> Any:
        """Call an author's function on the episode's thread. `what` names it in errors.

        An error or a timeout raises `Unavailable`. Running past `budget`, the policy's seconds, raises `TimeoutError`.
        """
        return await guarded(what, self._timeout, partial(call, self._worker, function, *args), budget=budget)


def _message_text(message: Any) -> str:
    return "" if message is None else as_text(message)


def _append_user_text(messages: list[Message], text: str) -> None:
    """Add a user message, merged into the last one if that is also a user's: many templates need roles to alternate."""
    if messages and messages[-1]["role"] == "user":
        text = "\n\n".join([messages.pop()["content"], text])
    messages.append({"role": "user", "content": text})
