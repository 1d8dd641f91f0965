"""`rollyard serve`, through the real `openai` package."""

import asyncio

import folders
import httpx
import openai
import peft
import pytest
import tiny
import torch
from processes import ModelServer
from scripted import GO, TOOLS, ChunkedSampler, call, ids

from rollyard import Client, train
from rollyard.base import http_server
from rollyard.chat.template import Template
from rollyard.config import Sampling
from rollyard.jobs.serve import ServedPolicy
from rollyard.rl.rollout.token_policy import TokenPolicy

pytestmark = pytest.mark.anyio


@pytest.fixture
async def start_server():
    """A function that starts a server whose model gives scripted replies, and returns a client of it."""
    tasks = []

    def start(*replies, template="smollm2"):
        policy = TokenPolicy(Template(tiny.tokenizer(template)), ChunkedSampler(*map(ids, replies)), Sampling(), 2000)
        listener, url = http_server.listen("127.0.0.1", 0)
        tasks.append(asyncio.create_task(ServedPolicy("m", policy, None).serve(listener)))
        return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("smollm2", "Ünïcödé 🙂🙂🙂 is <b>fine</b>, and so is a long line.<|im_end|>"),
        ("smollm2", "This ends at a stop string: <<END>> and no later."),
        ("qwen3", f"<think>\nLet me think about it.\n</think>\n\nI will now add them. {call('add', a=1)}<|im_end|>"),
    ],
    ids=["text", "stop", "call"],
)
async def test_a_stream_comes_in_pieces_that_add_up_to_the_whole_reply(start_server, template, reply):
    async with start_server(reply, reply, template=template) as api:
        request = {"model": "m", "messages": GO, "tools": TOOLS, "stop": "<<END>>"}
        whole = (await api.chat.completions.create(**request)).choices[0]
        chunks = [chunk.choices[0] async for chunk in await api.chat.completions.create(**request, stream=True)]
    deltas = [chunk.delta for chunk in chunks]
    for field in ("content", "reasoning_content"):
        streamed_text = "".join(getattr(delta, field, "") or "" for delta in deltas)
        assert streamed_text == getattr(whole.message, field, "")
    assert sum(bool(delta.content) for delta in deltas) > 2
    streamed_arguments = [tool_call.function.arguments for delta in deltas for tool_call in delta.tool_calls or ()]
    assert streamed_arguments == [tool_call.function.arguments for tool_call in whole.message.tool_calls or ()]
    assert chunks[-1].finish_reason == whole.finish_reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "status", "code"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"messages": [{"role": "user", "content": "x" * 3000}], "stream": True}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 10_000_000}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * 17_000_000}]}, 413, None),
        ({"messages": []}, 400, None),
        ({"tool_choice": "required"}, 400, None),
        ({"n": 0}, 400, None),
        ({"extra_headers": {"Origin": "http://page.test"}}, 403, None),
        ({"extra_headers": {"Host": "rebound.test"}}, 403, None),
    ],
    ids=range(9),
)
async def test_errors_are_in_openais_format(start_server, change, status, code):
    async with start_server() as api:
        with pytest.raises(openai.APIStatusError) as raised:
            await api.chat.completions.create(**{"model": "m", "messages": GO} | change)
    assert raised.value.status_code == status
    assert raised.value.code == code
    assert raised.value.type == "invalid_request_error"


def test_serving_beyond_loopback_needs_a_key(cli, monkeypatch):
    monkeypatch.delenv("ROLLYARD_API_KEY", raising=False)
    status, _, err = cli("serve", "any", "--host", "0.0.0.0")
    assert status == 2
    assert "needs a key" in err


@pytest.mark.slow
def test_the_preamble_gives_a_bare_request_the_same_prompt_as_in_training(cli, tmp_path, tiny_model):
    examples = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]},
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": "One."},
    ]
    extra = f"env = Environment(tasks, rewards=[lower_case], system_prompt='Be brief.', examples={examples})"
    run = train(folders.letters(tmp_path / "letters", tiny_model, extra), max_steps=1)
    training_prompt_tokens = len(Client().episodes(run.id)[0]["turns"][0]["added"])
    task = {"role": "user", "content": "Task 0."}
    with (
        ModelServer(run.id, "--preamble") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret") as api,
    ):

        def prompt_tokens(*messages):
            return api.chat.completions.create(model=run.id, messages=messages, max_tokens=1).usage.prompt_tokens

        assert prompt_tokens(task) == training_prompt_tokens
        assert prompt_tokens({"role": "system", "content": "Be brief."}, task) == training_prompt_tokens
        assert prompt_tokens({"role": "system", "content": "Be."}, task) < training_prompt_tokens
        assert prompt_tokens(*examples, task) > training_prompt_tokens
    assert '"content": "Be brief."' in (Client().export(run.id, tmp_path / "out") / "README.md").read_text()
    assert "is not a run with" in cli("serve", tiny_model, "--preamble", "--port", 0)[2]


@pytest.mark.slow
def test_a_checkpoint_is_served_and_answers_as_it_did_in_evaluation(tmp_path, tiny_model):
    run = train(folders.letters(tmp_path / "letters", tiny_model), max_steps=2, name="abc")
    with ModelServer("abc@2") as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret") as api:
        assert httpx.get(f"{server.url}/v1/models").status_code == 401
        assert [model.id for model in api.models.list()] == ["abc@2"]
        request = {"model": "abc@2", "messages": [{"role": "user", "content": "Task 0."}], "max_tokens": 4}
        greedy = api.chat.completions.create(**request, temperature=0)

        def seeded_replies():
            completion = api.chat.completions.create(**request, n=8, seed=1)
            return [choice.message.content for choice in completion.choices]

        replies = seeded_replies()
        assert seeded_replies() == replies
    assert len(set(replies)) > 1
    context = Client().episodes(run.id, step=0)[0]["turns"][0]["added"]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run.weights)
    generated = model.generate(input_ids=torch.tensor([context]), max_new_tokens=4, do_sample=False, eos_token_id=None)
    expected = generated[0, len(context) :]
    assert greedy.choices[0].message.content == tiny.tokenizer().decode(expected)
    assert greedy.usage.prompt_tokens == len(context)
