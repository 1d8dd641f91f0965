"""Policies that say what a test tells them to, and the shortest way to play an environment with one."""

import json
from contextlib import AsyncExitStack

from rollyard import launch
from rollyard.chat.calls import parse_hermes
from rollyard.chat.replies import assistant_message
from rollyard.client.backend import choose
from rollyard.planning import plan
from rollyard.records import Sample, Turn, Usage
from rollyard.rollout.episode import Assignment, Player


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    """A policy of texts, one a turn. A function in place of a text is given the messages."""

    def __init__(self, *replies):
        self.replies = replies

    def speaker(self, seed):
        return _Speaker(self)


class _Speaker:
    def __init__(self, script):
        self.script, self.replies = script, iter(script.replies)
        self.calls = 0

    async def reply(self, ask, *, tokens, max_tokens):
        reply, messages, self.script.tools = next(self.replies), ask.messages, ask.tools
        text, calls = parse_hermes(reply(messages) if callable(reply) else reply, [])
        self.calls += len(calls)
        return Turn(assistant_message(text, None, calls, first_id=self.calls - len(calls)), Usage(sampled_tokens=1))


class ScriptedSampler:
    """A sampler of token ids, one list a request."""

    def __init__(self, *replies):
        self.replies = iter(replies)
        self.requests = []

    async def sample(self, request):
        self.requests.append(request)
        tokens = next(self.replies)[: request.max_tokens]
        return Sample(tokens, [-(index + 1) / 100 for index in range(len(tokens))])


class Table:
    """An open environment, to play any number of episodes at."""

    def __init__(self, environment, **settings):
        self.job = plan([environment], None, settings)
        self.stack = AsyncExitStack()

    async def __aenter__(self):
        backend = choose()
        self.stack.push_async_callback(backend.aclose)
        self.opened = await launch.open_only(self.job, self.stack, backend)
        self.tasks = self.opened.training
        return self

    async def __aexit__(self, *_):
        await self.stack.aclose()

    def player(self, policy):
        return Player(policy, self.job.settings.rewards, retry_delays=(0, 0))

    async def play(self, policy, task=0, seed=0):
        return await self.player(policy).play(Assignment(self.tasks, task, seed), seed)


async def play(environment, *replies, **settings):
    async with Table(environment, **settings) as table:
        return await table.play(Script(*replies))


def results(episode):
    return [message["content"] for message in episode.messages[episode.preamble :] if message["role"] == "tool"]
