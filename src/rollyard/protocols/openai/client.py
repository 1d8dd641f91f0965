"""A policy backed by any server that speaks OpenAI's chat completions.

Such a server returns no token ids, so this policy can be evaluated but not trained.
"""

import copy
import json
import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import anyio

from rollyard.base.http_client import JsonClient, RequestRejected
from rollyard.chat.completions import ChatCompletion, read_chat_completion
from rollyard.chat.messages import assistant_message
from rollyard.chat.reasoning import END_THINK, THINK, split_reasoning
from rollyard.config import Sampling
from rollyard.errors import RollyardError, Unavailable
from rollyard.records import ContextOverflow, Message, PolicyRequest, Turn, Usage

log = logging.getLogger(__name__)

_MAX_CONCURRENT_REQUESTS = 32
_CONTEXT_OVERFLOW_ERROR = re.compile(
    r"context[ _](length|size|window)|maximum model length|prompt is too long", re.IGNORECASE
)
_USE_MAX_COMPLETION_TOKENS_ERROR = re.compile("unsupported.*max_completion_tokens", re.IGNORECASE)
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_PROBE_PREFILL = "One, two, three, four,"
_PROBE_MESSAGES = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": _PROBE_PREFILL}]


class ApiPolicy:
    """The `Policy` that gets its replies from an OpenAI-compatible server."""

    def __init__(self, base_url: str, model: str, sampling: Sampling, *, api_key: str | None, timeout: float) -> None:
        self._client = JsonClient(base_url, token=api_key, timeout=timeout, max_concurrency=_MAX_CONCURRENT_REQUESTS)
        self._common_fields: dict[str, Any] = {"model": model, "temperature": sampling.temperature}
        self._template_args = sampling.template
        self.max_tokens = sampling.max_tokens

        # What has been learned of the server.
        self._max_tokens_field = "max_tokens"
        self._accepts_reasoning = True
        self._repeats_prefill: bool | None = None
        """Whether its continuation of a prefill starts with that prefill. None until it has been probed."""
        self._probe_lock = anyio.Lock()

    def session(self, seed: int) -> "_ApiPolicySession":
        return _ApiPolicySession(self)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def complete(self, request: PolicyRequest, max_tokens: int | None) -> ChatCompletion | ContextOverflow:
        """Get the server's reply, with any prefill at its start, or `ContextOverflow` if the prompt is too long."""
        if request.continues:
            await self._probe_prefill()
        try:
            completion = await self._post_request(request, max_tokens)
        except RequestRejected as error:
            if _CONTEXT_OVERFLOW_ERROR.search(str(error)):
                return ContextOverflow(str(error))
            raise
        if request.continues and not self._repeats_prefill:
            return _with_prefill(completion, request.messages[-1])
        return completion

    async def _post_request(self, request: PolicyRequest, max_tokens: int | None) -> ChatCompletion:
        """Post a request. If the server rejects it with the history's reasoning but not without, that is left out."""
        body = _request_body(replace(request, template_args={**self._template_args, **request.template_args}))
        if not any("reasoning_content" in message for message in request.messages):
            return await self._post(body, max_tokens)
        if self._accepts_reasoning:
            try:
                return await self._post(body, max_tokens)
            except RequestRejected as error:
                if _CONTEXT_OVERFLOW_ERROR.search(str(error)):
                    raise
        for message in body["messages"]:
            message.pop("reasoning_content", None)
        completion = await self._post(body, max_tokens)
        if self._accepts_reasoning:
            self._accepts_reasoning = False
            log.warning("The server rejects reasoning_content, so the model does not see its earlier reasoning")
        return completion

    async def _probe_prefill(self) -> None:
        """Check, once, that the server continues a prefill. One that ignored the field would start a new reply."""
        async with self._probe_lock:
            if self._repeats_prefill is not None:
                return
            continued = await self._probe(_CONTINUE)
            if continued is None or not await self._heeds_continue_field(continued):
                raise RollyardError(
                    "a prompt ends with the start of the assistant's reply, but the server does not show that it "
                    "honours continue_final_message: use vLLM, SGLang, llama.cpp or a local model, or end the prompt "
                    "with a user's message"
                )
            self._repeats_prefill = continued.text.startswith(_PROBE_PREFILL)  # llama.cpp does

    async def _heeds_continue_field(self, continued: ChatCompletion) -> bool:
        """Whether a new turn makes the probe's prompt longer, or the server refuses to both continue and start one.

        Only the second shows on llama.cpp, which by default continues whether or not it is asked to.
        """
        new_turn = await self._probe({})
        if new_turn and new_turn.prompt_tokens > continued.prompt_tokens:
            return True
        return await self._probe(_CONTINUE | {"add_generation_prompt": True}) is None

    async def _probe(self, fields: dict[str, bool]) -> ChatCompletion | None:
        """One token in reply to the probe's messages, or None if the server rejects the request."""
        try:
            return await self._post({"messages": _PROBE_MESSAGES, **fields}, max_tokens=1)
        except RequestRejected:
            return None

    async def _post(self, body: dict[str, Any], max_tokens: int | None) -> ChatCompletion:
        """Request a chat completion. Raises `RequestRejected` only if the fault is in this request's content."""
        token_limit = {self._max_tokens_field: max_tokens} if max_tokens else {}
        try:
            completion: ChatCompletion = await self._client.post(
                "chat/completions", self._common_fields | body | token_limit, read=read_chat_completion
            )
        except RequestRejected as error:
            if error.status not in (400, 413, 422):
                advice = "check the URL (it usually ends in /v1), the model's name and the key"
                raise RollyardError(f"{error}; {advice}") from None
            if "max_tokens" in token_limit and _USE_MAX_COMPLETION_TOKENS_ERROR.search(str(error)):
                self._max_tokens_field = "max_completion_tokens"  # OpenAI's reasoning models take only the newer name
                return await self._post(body, max_tokens)
            raise
        except Unavailable as error:
            if self._client.has_answered:
                raise
            raise RollyardError(f"{error}; is the server running at that address?") from None
        return completion


@dataclass
class _ApiPolicySession:
    """The `PolicySession` of an `ApiPolicy`."""

    policy: ApiPolicy
    num_tool_calls: int = 0
    """The tool calls so far in the episode, from which the next ones are numbered."""

    async def reply(
        self, request: PolicyRequest, *, max_context: int, tokens_left: int | None
    ) -> Turn | ContextOverflow:
        """Get one reply. Only the server can count tokens, so `max_context` is applied to the usage that it reports.

        Of a reply that the server filtered, what is left is returned, so that the model cannot dodge its score.
        """
        limits = (tokens_left, self.policy.max_tokens, request.max_tokens)
        tightest_limit = min((limit for limit in limits if limit), default=None)
        completion = await self.policy.complete(request, tightest_limit)
        if isinstance(completion, ContextOverflow):
            return completion
        prompt_tokens = completion.prompt_tokens
        sampled_tokens = completion.sampled_tokens
        if prompt_tokens >= max_context:
            return ContextOverflow(f"it has {prompt_tokens} tokens, and limits.tokens allows {max_context}")

        inline_reasoning, text = split_reasoning(completion.text, is_unfinished=completion.finish == "length")
        reasoning = completion.reasoning or inline_reasoning
        message = assistant_message(text, reasoning, completion.calls, first_id=self.num_tool_calls)
        self.num_tool_calls += len(completion.calls)
        # Reaching the request's own `max_tokens` only caps the reply. Reaching any other limit cuts the episode short.
        reached_limit = completion.finish == "length"
        is_capped = reached_limit and tightest_limit is not None and tightest_limit == request.max_tokens
        is_truncated = (reached_limit and not is_capped) or prompt_tokens + sampled_tokens > max_context
        return Turn(message, Usage(prompt_tokens, sampled_tokens, is_capped), is_truncated=is_truncated)


def _request_body(request: PolicyRequest) -> dict[str, Any]:
    """A request as OpenAI's and vLLM's JSON, without the fields that have their default values."""
    body: dict[str, Any] = {"messages": [_message_to_send(message) for message in request.messages]}
    if request.tools:
        body["tools"] = request.tools
    if request.stop:
        body["stop"] = request.stop
    tool_choice = {"type": "function", "function": {"name": request.tool}} if request.tool else request.tool_choice
    if request.tools and tool_choice != "auto":
        body["tool_choice"] = tool_choice
    if request.template_args:
        body["chat_template_kwargs"] = request.template_args
    if request.continues:
        body |= _CONTINUE
    return body


def _with_prefill(completion: ChatCompletion, prefill: Message) -> ChatCompletion:
    """The whole reply, given the server's continuation of a prefill."""
    start = prefill["content"]
    if completion.reasoning and THINK in start and END_THINK not in start:  # the server has split off the rest of it
        return replace(completion, text=f"{start}{completion.reasoning}{END_THINK}{completion.text}", reasoning=None)
    reasoning = prefill.get("reasoning_content", "") + (completion.reasoning or "")
    return replace(completion, text=start + completion.text, reasoning=reasoning or None)


def _message_to_send(message: Message) -> Message:
    """Copy a message, with any malformed tool arguments replaced by `{}`.

    Servers reject a history with malformed arguments. The episode would then be dropped, and the mistake not scored.
    """
    cleaned = copy.deepcopy(message)
    for call in cleaned.get("tool_calls", ()):
        if not _is_json_object(call["function"]["arguments"]):
            call["function"]["arguments"] = "{}"
    return cleaned


def _is_json_object(text: str) -> bool:
    """Whether a server would accept the text as arguments. Servers are stricter than `parse_arguments`."""
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False
