"""`rollyard serve` continues a prefill as vLLM does, for OpenAI's client and for Rollyard's own."""

import asyncio
from contextlib import aclosing

import openai
import pytest
import tiny
from scripted import GO, ids

from rollyard.base import http_server
from rollyard.chat.template import Template
from rollyard.config import Sampling
from rollyard.jobs.serve import ServedPolicy
from rollyard.protocols.openai.client import ApiPolicy
from rollyard.records import PolicyRequest, Sample
from rollyard.rl.rollout.token_policy import TokenPolicy

pytestmark = pytest.mark.anyio

START = "The sum is "
REST = "nine, as anyone can see."
MESSAGES = [*GO, {"role": "assistant", "content": START}]


class SentenceSampler:
    """Writes what is missing of the sentence after a prompt that ends inside it, and otherwise ends the turn."""

    async def sample(self, request):
        _, start, written = tiny.tokenizer().decode(request.prompt).rpartition(START)
        rest = REST.removeprefix(written) if start and REST.startswith(written) else ""
        tokens = ids(rest, "<|im_end|>")[: request.max_tokens]
        return Sample(tokens, [-1.0] * len(tokens))


@pytest.fixture
async def url():
    policy = TokenPolicy(Template(tiny.tokenizer()), SentenceSampler(), Sampling(), 2000)
    listener, url = http_server.listen("127.0.0.1", 0)
    task = asyncio.create_task(ServedPolicy("m", policy, None).serve(listener))
    yield f"{url}/v1"
    task.cancel()
    await asyncio.wait([task])


async def test_a_stream_holds_only_the_continuation(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as api:
        fields = {"continue_final_message": True, "add_generation_prompt": False}
        stream = await api.chat.completions.create(model="m", messages=MESSAGES, stream=True, extra_body=fields)
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == REST


async def test_a_policy_at_the_servers_url_gives_the_whole_reply(url):
    async with aclosing(ApiPolicy(url, "m", Sampling(), api_key=None, timeout=60)) as policy:
        request = PolicyRequest(MESSAGES, continues=True)
        turn = await policy.session(0).reply(request, max_context=1000, tokens_left=None)
    assert turn.message["content"] == START + REST
