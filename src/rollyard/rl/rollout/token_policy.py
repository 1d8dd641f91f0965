"""The trainable policy: it renders messages with a chat template, samples tokens, and keeps their exact ids."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from rollyard.chat.conversation import Conversation
from rollyard.chat.template import Template
from rollyard.config import Sampling
from rollyard.records import (
    ContextOverflow,
    Message,
    PolicyRequest,
    Sample,
    Sampler,
    SampleRequest,
    Turn,
    TurnTokens,
    Usage,
)

_MAX_CHARACTERS_PER_TOKEN = 256
"""A generous bound, used to reject text that could never fit the context without tokenizing it."""
_CHUNK_TOKENS = 6
"""Tokens per request when a reply is streamed or checked for stop strings. The sampler's cache makes that cheap."""


@dataclass(frozen=True)
class TokenPolicy:
    """A `Policy` whose turns carry the sampled tokens and their log-probabilities, so that they can be trained on."""

    template: Template
    sampler: Sampler
    sampling: Sampling
    context_length: int | None = None
    """The longest context that the model supports."""

    def session(self, seed: int, on_partial: Callable[[Message], None] | None = None) -> "_TokenPolicySession":
        """Start an episode. For streaming, `on_partial` is called with each reply as it grows."""
        return _TokenPolicySession(self, Conversation(self.template), Random(seed), on_partial)


@dataclass(frozen=True)
class _TokenPolicySession:
    """The `PolicySession` of a `TokenPolicy`."""

    policy: TokenPolicy
    conversation: Conversation
    rng: Random
    on_partial: Callable[[Message], None] | None

    async def reply(
        self, request: PolicyRequest, *, max_context: int, tokens_left: int | None
    ) -> Turn | ContextOverflow:
        context_limit = min(max_context, self.policy.context_length or max_context)
        limited_by = "limits.tokens" if context_limit == max_context else "the model"
        if overflow := check_characters(request, context_limit, limited_by):
            return overflow
        conversation = self.conversation.for_one_turn()
        context = conversation.context(request)
        if len(context) >= context_limit:
            return ContextOverflow(f"it has {len(context)} tokens, and {limited_by} allows {context_limit}")

        reply_limits = (context_limit - len(context), tokens_left, self.policy.sampling.max_tokens, request.max_tokens)
        reply_limit = min(limit for limit in reply_limits if limit)
        chunk_tokens = _CHUNK_TOKENS if request.stop or self.on_partial else reply_limit
        sample, has_stopped = await self._sample(conversation, context, reply_limit, chunk_tokens)

        is_capped = not has_stopped and reply_limit == request.max_tokens
        return Turn(
            conversation.read(sample.tokens),
            Usage(len(context), len(sample.tokens), is_capped),
            is_truncated=not (has_stopped or is_capped),
            tokens=TurnTokens(context, sample.tokens, sample.logprobs, sample.versions),
        )

    async def _sample(
        self, conversation: Conversation, context: list[int], max_tokens: int, chunk_tokens: int
    ) -> tuple[Sample, bool]:
        """Sample a reply in chunks. Returns it, and whether it ended at a stop token or a stop string.

        Tokens sampled after a stop string are discarded, which does not bias the tokens before them.
        """
        stop_tokens = conversation.stop_tokens
        temperature = self.policy.sampling.temperature
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        while True:
            requested = min(chunk_tokens, max_tokens - len(tokens))
            request = SampleRequest(context + tokens, requested, stop_tokens, temperature, self.rng.getrandbits(63))
            chunk = await self.policy.sampler.sample(request)
            tokens = [*tokens, *chunk.tokens]
            logprobs = [*logprobs, *chunk.logprobs]
            versions = [*versions, *chunk.versions]

            end = conversation.length_through_stop_string(tokens)
            if end:
                return Sample(tokens[:end], logprobs[:end], versions[:end]), True
            has_stop_token = tokens[-1] in stop_tokens
            if has_stop_token or len(tokens) == max_tokens or len(chunk.tokens) < requested:
                return Sample(tokens, logprobs, versions), has_stop_token
            if self.on_partial:
                self.on_partial(conversation.partial_reply(tokens))


def check_characters(request: PolicyRequest, context_limit: int, limited_by: str) -> ContextOverflow | None:
    """The overflow, if a request has too much text to be worth tokenizing. `limited_by` names the limit's source."""
    characters = sum(len(message.get("content") or "") for message in request.messages)
    if characters > context_limit * _MAX_CHARACTERS_PER_TOKEN:
        return ContextOverflow(f"it has {characters:,} characters, and {limited_by} allows {context_limit} tokens")
    return None
