"""Policies and samplers with scripted replies, and helpers that play an episode with them."""

import json
from contextlib import AsyncExitStack

import tiny

from rollyard.chat.messages import assistant_message
from rollyard.chat.parsers import parse_hermes
from rollyard.chat.template import Template
from rollyard.client.control_plane import choose_control_plane
from rollyard.config import Sampling
from rollyard.jobs.loader import open_single_environment
from rollyard.jobs.planning import plan
from rollyard.records import Sample, Turn, Usage
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner
from rollyard.rl.rollout.token_policy import TokenPolicy

GO = [{"role": "user", "content": "Go."}]
TOOLS = [{"type": "function", "function": {"name": name, "description": "Adds."}} for name in ("add", "other")]
TOKENIZER = tiny.tokenizer()


def call(name, /, **arguments):
    """The text of a tool call, in Hermes format."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    """A policy that gives the same replies in every episode, one per turn.

    A reply is a text, or a function from the messages so far to a text. `tools` holds the last request's tools.
    """

    def __init__(self, *replies):
        self.replies = replies

    def session(self, seed):
        return _ScriptSession(self)


class _ScriptSession:
    """The `PolicySession` of a `Script`."""

    def __init__(self, script):
        self.script = script
        self.replies = iter(script.replies)
        self.call_count = 0

    async def reply(self, request, *, max_context, tokens_left):
        reply = next(self.replies)
        self.script.tools = request.tools
        if callable(reply):
            reply = reply(request.messages)
        text, calls = parse_hermes(reply, [])
        message = assistant_message(text, None, calls, first_id=self.call_count)
        self.call_count += len(calls)
        return Turn(message, Usage(sampled_tokens=1))


class ScriptedSampler:
    """A sampler that answers each request with the next of the given lists of token ids, and records the requests."""

    def __init__(self, *replies):
        self.replies = iter(replies)
        self.requests = []

    async def sample(self, request):
        self.requests.append(request)
        tokens = next(self.replies)[: request.max_tokens]
        return Sample(tokens, [-(index + 1) / 100 for index in range(len(tokens))])


class EnvHarness:
    """An async context manager that opens an environment, so that a test can play any number of episodes in it."""

    def __init__(self, environment, **settings):
        self.job = plan([environment], None, settings)
        self.stack = AsyncExitStack()

    async def __aenter__(self):
        backend = choose_control_plane()
        self.stack.push_async_callback(backend.aclose)
        self.opened = await open_single_environment(self.job, self.stack, backend)
        self.tasks = self.opened.training
        return self

    async def __aexit__(self, *_):
        await self.stack.aclose()

    def runner(self, policy):
        return LocalRolloutRunner(policy, self.job.settings.rewards, retry_delays=(0, 0))

    async def play(self, policy, task=0, seed=0):
        return await self.runner(policy).play(GroupSpec(self.tasks, task, seed), seed)


async def play(environment, *replies, **settings):
    """Play one episode of the environment's first task, with scripted replies."""
    async with EnvHarness(environment, **settings) as opened:
        return await opened.play(Script(*replies))


def results(episode):
    """The texts of an episode's tool results."""
    return [message["content"] for message in episode.messages[episode.preamble_length :] if message["role"] == "tool"]


class ChunkedSampler:
    """A sampler of scripted token ids, from which a reply can be requested in several chunks.

    A request whose prompt continues the previous one gets more of the same reply. Any other starts the next reply.
    """

    def __init__(self, *replies):
        self.replies = list(replies)
        self.continuation_prompt = None
        self.rest_of_reply = []

    async def sample(self, request):
        if not self.continuation_prompt or list(request.prompt) != self.continuation_prompt:
            self.rest_of_reply = self.replies.pop(0)
        tokens = self.rest_of_reply[: request.max_tokens]
        self.rest_of_reply = self.rest_of_reply[request.max_tokens :]
        self.continuation_prompt = [*request.prompt, *tokens]
        return Sample(tokens, [-1.0] * len(tokens), [0] * len(tokens))


def ids(*pieces):
    """The token ids of the texts, each tokenized separately."""
    return [token for piece in pieces for token in TOKENIZER.encode(piece, add_special_tokens=False)]


async def play_tokens(environment, *replies, max_tokens=None, context_length=None, **limits):
    """Like `play`, but through a `TokenPolicy`, so that turns have their tokens and token limits apply."""
    tokenizer = tiny.tokenizer()
    sampler = ScriptedSampler(*(tokenizer.encode(f"{reply}<|im_end|>") for reply in replies))
    async with EnvHarness(environment, limits=limits) as opened:
        policy = TokenPolicy(Template(tokenizer), sampler, Sampling(max_tokens=max_tokens), context_length)
        return await opened.play(policy)
