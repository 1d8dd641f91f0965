"""The policy that can be trained: a chat template in front of a sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from rollyard.chat.conversation import Conversation
from rollyard.chat.template import Template
from rollyard.config import Sampling
from rollyard.records import Message, NoRoom, Sampler, SampleRequest, ToolSchema, Trace, Turn


@dataclass(frozen=True)
class TokenPolicy:
    template: Template
    sampler: Sampler
    sampling: Sampling
    context_length: int | None = None
    """The model's own limit."""

    def speaker(self, tools: Sequence[ToolSchema], seed: int) -> "_Speaker":
        return _Speaker(self, Conversation(self.template, tools), Random(seed))


@dataclass(frozen=True)
class _Speaker:
    policy: TokenPolicy
    conversation: Conversation
    rng: Random

    async def reply(self, messages: Sequence[Message], *, tokens: int, max_tokens: int | None) -> Turn | NoRoom:
        policy, stop = self.policy, self.policy.template.stop
        context = self.conversation.context(messages)
        limit = min(tokens, policy.context_length or tokens)
        if len(context) >= limit:
            whose = "limits.tokens" if limit == tokens else "the model"
            return NoRoom(f"it has {len(context)} tokens, and {whose} allows {limit}")
        room = min(filter(None, (limit - len(context), max_tokens, policy.sampling.max_tokens)))
        sample = await policy.sampler.sample(
            SampleRequest(context, room, stop, policy.sampling.temperature, self.rng.getrandbits(63))
        )
        return Turn(
            self.conversation.read(sample.tokens),
            sampled_tokens=len(sample.tokens),
            cut=sample.tokens[-1] not in stop,
            trace=Trace(context, sample.tokens, sample.logprobs, sample.versions),
        )
