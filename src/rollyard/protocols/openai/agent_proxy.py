"""Running a user's own agent, which calls a model's API, behind the same `Session` interface as any environment.

The endpoint is a proxy in the agent's own process, and holds no model. Each request to it becomes the session's next
observation, and the policy's reply becomes the HTTP response. So limits, tokens and outcomes work as usual wherever the
agent runs, and a deployed agent needs no network but its sandbox's loopback.
"""

import asyncio
import copy
import json
import logging
import math
import secrets
from collections.abc import Callable, Hashable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import anyio
from starlette.requests import Request

from rollyard.base import http_server
from rollyard.base.deadlines import Deadline
from rollyard.base.prefixes import common_prefix_length
from rollyard.chat.messages import fingerprint
from rollyard.chat.tool_calls import InvalidCall, arguments_or_empty, parse_arguments
from rollyard.env.boundary.calls import call, raised_by
from rollyard.env.session import LocalSession, LocalTaskSet
from rollyard.env.text import as_text
from rollyard.env.tools.executor import UNKNOWN_TOOL
from rollyard.errors import Unavailable, one_line
from rollyard.protocols.openai.app import build_app
from rollyard.protocols.openai.generation import Generation
from rollyard.protocols.openai.model_mistakes import AnsweredRequest, outcome_of_mistake
from rollyard.protocols.openai.requests import ApiError, ChatRequest
from rollyard.protocols.openai.response_store import ResponseStore
from rollyard.records import (
    Call,
    Episode,
    EpisodeResult,
    FunctionCall,
    InitialObservation,
    Message,
    Observation,
    Outcome,
    PolicyRequest,
    Usage,
)

log = logging.getLogger(__name__)

MODEL = "policy"
"""The model name that agents are given."""

_DEFAULT_TOKENS_PER_CHARACTER = 0.25
"""For estimating a prompt's length before the policy has counted any."""
_CANCEL_TIMEOUT_SECONDS = 5
_TIME_LIMIT_TOLERANCE_SECONDS = 0.01


@dataclass(frozen=True)
class Endpoint:
    """The endpoint that an agent is given, which speaks OpenAI's and Anthropic's APIs. It is valid for one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str = MODEL


class _Credentials(NamedTuple):
    """The id in an episode's URL, and its API key. A request must have both."""

    session_id: str
    api_key: str


class _AgentRequest(NamedTuple):
    """One of the agent's requests, with the future on which its HTTP handler awaits the policy's reply."""

    policy_request: PolicyRequest
    reply: asyncio.Future[tuple[Message, Usage]]
    reply_schema: dict[str, Any] | None = None
    """The JSON schema of the structured output that it asks for, if any."""


@dataclass
class AgentProxy:
    """The HTTP server that an environment's agents call. One server routes the requests of all its episodes."""

    url: str = ""
    sessions: dict[_Credentials, "AgentSession"] = field(default_factory=dict)
    warned_fields: set[str] = field(default_factory=set)
    """The request fields that have been reported as ignored."""
    warned_mistakes: set[type] = field(default_factory=set)
    """The types of error that have been reported as the model's mistake."""

    async def open(self, stack: AsyncExitStack) -> "AgentProxy":
        """Serve on a free loopback port until the stack closes."""
        listener, self.url = http_server.listen("127.0.0.1", 0)
        app = build_app(self._authenticate, "/{session_id}")
        server_task = asyncio.create_task(http_server.serve(app, listener))
        stack.push_async_callback(_cancel_and_wait, server_task)
        return self

    def _authenticate(self, request: Request, key: str) -> "AgentSession":
        if session := self.sessions.get(_Credentials(request.path_params["session_id"], key)):
            return session
        raise ApiError("the key is wrong, or its episode has ended", "invalid_api_key", status=401)


@dataclass(frozen=True)
class AgentTaskSet(LocalTaskSet):
    """The task set of an environment whose episodes are driven by an agent function."""

    agent: Callable[..., Any]
    proxy: AgentProxy

    def session(self) -> "AgentSession":
        return AgentSession(self)


class AgentSession(LocalSession):
    """One episode of an agent: a `Session` to the episode loop, and a `ChatModel` to the agent's HTTP requests.

    Concurrent requests are answered in the order that they arrived. The episode loop samples their replies together.
    """

    name = MODEL

    def __init__(self, source: AgentTaskSet) -> None:
        super().__init__(source)
        self.responses = ResponseStore()
        self._proxy = source.proxy
        self._agent_function = source.agent
        self._agent_clock = Deadline(math.inf)
        """Counts the time for which the agent is held up by others, which is not charged to its limits."""
        self._request_queue: asyncio.Queue[_AgentRequest | None] = asyncio.Queue()
        """The requests that the policy has not yet seen. None means that the agent has ended."""
        self._open_requests: list[_AgentRequest] = []
        """The requests whose clients await a reply, oldest first."""
        self._histories: list[list[Hashable]] = []
        """For each request so far, the fingerprints of its messages and of its reply."""
        self._answered: list[tuple[list[Hashable], AnsweredRequest]] = []
        """Each reply so far, with the history that it ends."""
        self._tokens_per_character = _DEFAULT_TOKENS_PER_CHARACTER
        self._reply_texts: set[str] = set()
        """The stripped text of each reply so far."""
        self._unanswered_calls: dict[str, int] = {}
        """For each id of a tool call with no result yet, its index in `episode.calls`."""
        self._current = _AgentRequest(PolicyRequest([]), asyncio.Future())
        """The request that the policy is answering."""

    async def reset(self, task: int, seed: int, system_prompt: str | None = None) -> InitialObservation:
        """Start the agent on a task. Its first request becomes the initial observation."""
        task_observation = await super().reset(task, seed, system_prompt)
        # The agent gets a copy of the messages, to use as it likes. The rewards see those that it really sends.
        agents_episode = replace(self._episode, messages=copy.deepcopy(task_observation.messages))
        if task_observation.done:
            return task_observation
        self._episode.messages = []

        self._credentials = _Credentials(session_id=secrets.token_hex(8), api_key=secrets.token_hex(16))
        self._proxy.sessions[self._credentials] = self
        endpoint = Endpoint(f"{self._proxy.url}/{self._credentials.session_id}/v1", self._credentials.api_key)
        self._agent_task = asyncio.create_task(self._run_agent(agents_episode, endpoint))
        self._agent_task.add_done_callback(lambda _: self._request_queue.put_nowait(None))
        self._tool_context.stack.push_async_callback(self._stop_agent)

        observation = await self._advance_agent()
        request = observation.agent_request
        if not request:
            raise Unavailable("the agent ended, or ran out of time, before it had asked the model anything")
        preamble = _preamble_length(request.messages)
        return InitialObservation(
            request.messages, request.tools, self._limits, preamble, request, task_fields=task_observation.task_fields
        )

    async def step(self, reply: Message, usage: Usage | None = None) -> Observation:
        """Send the reply to the agent. Its next request, or its end, becomes the observation."""
        if not await self._record_reply(reply):
            return Observation([], "constraint_failure")
        self._histories[-1].append(fingerprint(reply))
        self._reply_texts.add(reply["content"].strip())
        request = self._current.policy_request
        self._answered.append((self._histories[-1], AnsweredRequest(reply, request.tools, self._current.reply_schema)))
        if usage and usage.prompt_tokens:
            self._tokens_per_character = usage.prompt_tokens / _num_characters(request)
        offered_tools = [tool["function"]["name"] for tool in request.tools]
        for tool_call in reply.get("tool_calls", ()):
            self._unanswered_calls[tool_call["id"]] = len(self._calls)
            self._record_call(_call_record(tool_call["function"], offered_tools))
        return await self._advance_agent((reply, usage or Usage()))

    async def waiting_requests(self) -> list[PolicyRequest]:
        unanswered = [request for request in self._open_requests if not request.reply.done()]
        waiting = [request.policy_request for request in unanswered if request is not self._current]
        if self._current.reply.done() and self._current.policy_request in waiting:  # its client has sent it again
            waiting.remove(self._current.policy_request)
        return waiting

    async def finish(self, outcome: Outcome, truncated_reply: Message | None = None) -> EpisodeResult:
        if self._histories:  # otherwise the world's reset ended the episode, and the agent never started
            await self._stop_agent()  # so that it changes nothing while the rewards run
        return await super().finish(outcome, truncated_reply)

    async def complete(
        self, request: ChatRequest, choice: int, on_partial: Callable[[Generation], None] | None
    ) -> Generation:
        """Queue one of the agent's requests, and wait for `step` to bring the policy's reply."""
        self._warn_of_overrides(request)
        reply_schema = request.response_format.reply_schema if request.response_format else None
        queued = _AgentRequest(request.as_policy_request(self._reply_texts), asyncio.Future(), reply_schema)
        self._open_requests.append(queued)
        self._request_queue.put_nowait(queued)
        try:
            message, usage = await queued.reply
        finally:
            self._open_requests.remove(queued)
        return Generation(message, usage)

    def count_tokens(self, request: ChatRequest) -> int:
        """Estimate a prompt's length from that of the last one. The tokenizer is with the policy, and not here."""
        return math.ceil(_num_characters(request.as_policy_request(self._reply_texts)) * self._tokens_per_character)

    def _warn_of_overrides(self, request: ChatRequest) -> None:
        """Warn of the request's fields that are not applied: once for each field, per environment."""
        overridden = request.unsupported_parameters()
        if request.top_p not in (None, 1):
            overridden.append("top_p")
        if request.wants_logprobs:
            overridden.append("logprobs")
        if request.seed is not None:
            overridden.append("seed")
        if request.temperature not in (None, self._task_set.settings.sampling.temperature):
            overridden.append("temperature")
        if names := [name for name in overridden if name not in self._proxy.warned_fields]:
            self._proxy.warned_fields.update(names)
            log.warning(
                "Ignoring the agent's %s: prompts and sampling must follow the run's settings", ", ".join(names)
            )

    async def _run_agent(self, episode: Episode, endpoint: Endpoint) -> str | None:
        with self._agent_clock:
            reply = await call(self._agent_function, episode, endpoint, read=_read_reply)
        return reply  # noqa: RET504 (to the type checker, a deadline may swallow an exception)

    async def _advance_agent(self, reply: tuple[Message, Usage] | None = None) -> Observation:
        """Give the agent the reply, if any, and let it run until it makes a request, ends or runs out of time."""
        request = None
        has_timed_out = True
        excluded_before = self._agent_clock.excluded()
        with Deadline(min(self._timeout, self._seconds_left)) as deadline:
            deadline.exclude(lambda: self._agent_clock.excluded() - excluded_before)
            request = await self._deliver_and_wait(reply)
            has_timed_out = False
        self._seconds_left -= deadline.elapsed()
        if has_timed_out:
            if self._seconds_left > _TIME_LIMIT_TOLERANCE_SECONDS:
                raise Unavailable(
                    f"the agent went {self._timeout:g} s without asking the model or ending (timeouts.environment)"
                )
            return Observation([], "time_limit")
        if request and not self._agent_task.done():
            self._current = request
            new_messages = self._record_new_messages(request.policy_request)
            return Observation(new_messages, agent_request=request.policy_request)
        return Observation([], self._record_agent_result())

    async def _deliver_and_wait(self, reply: tuple[Message, Usage] | None) -> _AgentRequest | None:
        """Deliver the reply to the current request. Returns the next open request, or None if the agent ends first.

        A client that timed out while the policy was sampling sends the same request again. That retry then gets the
        reply, so that it does not cost a turn.
        """
        request = self._current if reply else await self._request_queue.get()
        while request:
            if not request.reply.done():  # otherwise its client has disconnected
                if not reply or request.policy_request != self._current.policy_request:
                    return request
                request.reply.set_result(reply)
                reply = None
            request = await self._request_queue.get()
        return None

    def _record_agent_result(self) -> Outcome:
        """Store what the ended agent returned as the episode's reply. Returns the episode's outcome.

        Raises `Unavailable` if the agent failed, unless that was the model's doing.
        """
        error = RuntimeError("it was cancelled") if self._agent_task.cancelled() else self._agent_task.exception()
        if error:
            return self._record_agent_error(error)
        result = self._agent_task.result()
        if result is not None:
            self._episode.reply = result
        return "completed"

    def _record_agent_error(self, error: BaseException) -> Outcome:
        """Let the episode be scored if the agent raised over the model's mistake, and otherwise raise `Unavailable`."""
        raised = raised_by(error)
        outcome = outcome_of_mistake(raised, self._latest_replies()) if self._answered else None
        if not outcome:
            raise Unavailable(f"the agent raised {error}")
        if outcome == "completed":  # the agent gave no answer, so the reply that it refused must not earn one's reward
            self._episode.reply = ""
        if type(raised) not in self._proxy.warned_mistakes:
            self._proxy.warned_mistakes.add(type(raised))
            log.warning("Scoring episodes in which the model's mistake makes the agent raise %.200s", one_line(raised))
        return outcome

    def _latest_replies(self) -> list[AnsweredRequest]:
        """The replies that no later request has continued from. An agent with concurrent requests has several."""
        return [
            answered
            for history, answered in self._answered
            if not any(len(other) > len(history) and other[: len(history)] == history for other in self._histories)
        ]

    def _record_new_messages(self, request: PolicyRequest) -> list[Message]:
        """Add a request's new messages to the episode, and return them. Tool results among them complete their calls.

        The new messages are those after the longest prefix that the request shares with an earlier one. A prefill is
        returned but not added, since the reply will include it.
        """
        num_finished = len(request.messages) - 1 if request.continues else len(request.messages)
        messages = request.messages[:num_finished]
        fingerprints = [fingerprint(message) for message in messages]
        num_known = max((common_prefix_length(fingerprints, history) for history in self._histories), default=0)
        self._histories.append(fingerprints)
        new_messages = list(messages[num_known:])
        calls = self._calls
        for message in new_messages:
            index = self._unanswered_calls.pop(message.get("tool_call_id", ""), None)
            if index is not None and not calls[index].error:
                calls[index] = replace(calls[index], result=message["content"])
        self._episode.calls[:] = copy.deepcopy(calls)
        self._episode.messages += copy.deepcopy(new_messages)
        return new_messages + request.messages[num_finished:]

    async def _stop_agent(self) -> None:
        """Revoke the episode's key, fail its open requests, and cancel the agent."""
        self._proxy.sessions.pop(self._credentials, None)
        self._agent_task.cancel()
        for request in self._open_requests:
            if not request.reply.done():
                request.reply.set_exception(ApiError("the episode has ended", "episode_ended"))
        await _cancel_and_wait(self._agent_task)


def _read_reply(value: Any) -> str | None:
    """What an agent returned, as the episode's reply. None leaves the model's last reply in that place."""
    return None if value is None else as_text(value)


def _num_characters(request: PolicyRequest) -> int:
    return len(json.dumps([request.messages, request.tools], ensure_ascii=False))


def _preamble_length(messages: Sequence[Message]) -> int:
    """The number of messages before the last user message, or 0 if there is no user message."""
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return max(user_indices, default=0)


def _call_record(function: FunctionCall, offered_tools: Sequence[str]) -> Call:
    """The record of a tool call. The agent runs its own tools, so only a malformed call is known to have failed."""
    name = function["name"]
    if name not in offered_tools:
        return Call(UNKNOWN_TOOL, arguments_or_empty(function["arguments"]), error=f'there is no tool "{name:.64}"')
    try:
        return Call(name, parse_arguments(function["arguments"]), result="")
    except InvalidCall:
        return Call(name, {}, error="the arguments are not a JSON object")


async def _cancel_and_wait(task: asyncio.Task[Any]) -> None:
    """Cancel a task, and wait a few seconds for it to end. Any error that it raises is ignored."""
    task.cancel()
    task.add_done_callback(_retrieve_exception)
    with anyio.CancelScope(shield=True):
        await asyncio.wait([task], timeout=_CANCEL_TIMEOUT_SECONDS)


def _retrieve_exception(task: asyncio.Task[Any]) -> None:
    """Read a finished task's exception, so that asyncio does not log it as never retrieved."""
    if not task.cancelled():
        task.exception()
