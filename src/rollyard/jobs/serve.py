"""`rollyard serve`: a policy behind OpenAI's and Anthropic's APIs. Requests share one sampler, and so are batched."""

import logging
import secrets
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

from starlette.requests import Request

from rollyard.base import http_server
from rollyard.chat.conversation import Conversation
from rollyard.config import Sampling, Settings
from rollyard.errors import Unavailable
from rollyard.jobs import assembly
from rollyard.jobs.served_sampler import ServedSampler
from rollyard.protocols.openai.app import build_app
from rollyard.protocols.openai.generation import Generation
from rollyard.protocols.openai.requests import ApiError, ChatRequest
from rollyard.protocols.openai.response_store import ResponseStore
from rollyard.records import GREEDY_TEMPERATURE, ContextOverflow, Message, Usage
from rollyard.rl.rollout.groups import derive_seed
from rollyard.rl.rollout.token_policy import TokenPolicy, check_characters

log = logging.getLogger(__name__)

_MAX_PENDING_REPLIES = 4096
_DEFAULT_MAX_TOKENS = 2048
"""The cap on a reply whose request sets none."""


@dataclass
class ServedPolicy:
    """A policy served over HTTP under one model name. It is the `ChatModel` of `rollyard serve`."""

    name: str
    policy: TokenPolicy
    key: str | None = field(repr=False)
    """The API key that clients must send. With none, only programs on this machine are answered."""
    preamble: Sequence[Message] = ()
    """Messages to put before those of each request. A request's own system message replaces the one here."""
    responses: ResponseStore = field(default_factory=ResponseStore, repr=False)
    _pending_replies: int = 0
    _warned_parameters: set[str] = field(default_factory=set)

    async def serve(self, listener: socket.socket) -> None:
        """Answer requests on the socket until cancelled."""
        await http_server.serve(build_app(self._authenticate), listener)

    async def complete(
        self, request: ChatRequest, choice: int, on_partial: Callable[[Generation], None] | None
    ) -> Generation:
        self._check_model(request)
        if self._pending_replies >= _MAX_PENDING_REPLIES:
            raise ApiError(f"{_MAX_PENDING_REPLIES} replies are waiting already", "rate_limit_exceeded", status=429)
        for parameter in set(request.unsupported_parameters()) - self._warned_parameters:
            self._warned_parameters.add(parameter)
            log.warning("A request has %s, which this server ignores", parameter)
        self._pending_replies += 1
        try:
            return await self._reply(request, choice, on_partial)
        except Unavailable as error:  # the chat template rejects these messages
            raise ApiError(str(error), param="messages") from None
        finally:
            self._pending_replies -= 1

    def count_tokens(self, request: ChatRequest) -> int:
        self._check_model(request)
        policy_request = request.as_policy_request(preamble=self.preamble)
        if check_characters(policy_request, self._context_length, "the model"):
            raise self._overflow_error()
        try:
            return len(Conversation(self.policy.template).context(policy_request))
        except Unavailable as error:  # the chat template rejects these messages
            raise ApiError(str(error), param="messages") from None

    async def _reply(
        self, request: ChatRequest, choice: int, on_partial: Callable[[Generation], None] | None
    ) -> Generation:
        sampler = ServedSampler(self.policy.sampler, self.policy.template.encoder, request)

        def report_partial(message: Message) -> None:
            usage = Usage(sampler.prompt_tokens, len(sampler.tokens))
            if on_partial:
                on_partial(
                    Generation(message, usage, is_finished=False, logprobs=sampler.logprobs(len(sampler.tokens)))
                )

        policy = replace(self.policy, sampler=sampler, sampling=self._sampling(request))
        seed = secrets.randbits(31) if request.seed is None else derive_seed(request.seed, choice)
        policy_session = policy.session(seed, report_partial if on_partial else None)
        policy_request = request.as_policy_request(preamble=self.preamble)
        if policy_request.max_tokens is None:
            policy_request = replace(policy_request, max_tokens=_DEFAULT_MAX_TOKENS)
        turn = await policy_session.reply(policy_request, max_context=sys.maxsize, tokens_left=None)
        if isinstance(turn, ContextOverflow):
            raise self._overflow_error()

        # Call ids must be unique in a conversation, but each request has a new session, which would repeat them.
        for call in turn.message.get("tool_calls", ()):
            call["id"] = f"call{secrets.token_hex(8)}"
        usage = replace(turn.usage, is_capped=turn.usage.is_capped or turn.is_truncated)
        logprobs = sampler.logprobs(usage.sampled_tokens)
        return Generation(turn.message, usage, logprobs=logprobs, stop_string=sampler.stop_string(usage.sampled_tokens))

    def _sampling(self, request: ChatRequest) -> Sampling:
        temperature = self.policy.sampling.temperature if request.temperature is None else request.temperature
        if temperature <= GREEDY_TEMPERATURE:
            temperature = 0.0
        return self.policy.sampling.model_copy(update={"temperature": temperature, "max_tokens": None})

    @property
    def _context_length(self) -> int:
        return self.policy.context_length or sys.maxsize

    def _overflow_error(self) -> ApiError:
        limit = self._context_length
        message = f"the messages leave no room for a reply: this model's maximum context length is {limit} tokens"
        return ApiError(message, "context_length_exceeded", param="messages")

    def _check_model(self, request: ChatRequest) -> None:
        if request.model != self.name:
            message = f'there is no model "{request.model:.200}": this server has "{self.name}"'
            raise ApiError(message, "model_not_found", status=404, param="model")

    def _authenticate(self, request: Request, key: str) -> "ServedPolicy":
        if self.key and not secrets.compare_digest(key.encode(), self.key.encode()):
            raise ApiError("the API key is wrong", "invalid_api_key", status=401)
        if not self.key and not http_server.is_from_local_program(request):
            raise ApiError("a server with no key answers only programs on its own machine", status=403)
        return self


async def serve(
    settings: Settings,
    name: str,
    key: str | None,
    preamble: list[Message],
    listener: socket.socket,
    on_ready: Callable[[], None],
) -> None:
    """Load the model, call `on_ready`, and serve the model as `name` until cancelled."""
    async with AsyncExitStack() as stack:
        model, tokenizer_info = await assembly.load(settings, stack, trainable=False)
        policy = assembly.token_policy(tokenizer_info, assembly.local_sampler(model, settings), settings)
        on_ready()
        await ServedPolicy(name, policy, key, preamble).serve(listener)
