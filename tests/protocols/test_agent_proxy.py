"""Agents that speak OpenAI's API, through the real `openai` package."""

import asyncio
import json
import logging
import time

import folders
import httpx
import openai
import pytest
import tiny
from learners import assert_close, backward, model_pair, pop_gradient, reinforce_loss, scored_episode
from paths import EXAMPLES
from processes import eventually
from scripted import GO, TOKENIZER, TOOLS, ChunkedSampler, EnvHarness, Script, ScriptedSampler, call, ids, play

from rollyard import Client, Environment, Limits, train
from rollyard.chat.template import Template
from rollyard.config import Sampling, Settings
from rollyard.engine.sampling.sampler import LocalSampler
from rollyard.engine.sampling.tree_decoder import TreeDecoder
from rollyard.errors import InputError
from rollyard.rl.rollout.token_policy import TokenPolicy

pytestmark = pytest.mark.anyio

SSL_CONTEXT = httpx.create_ssl_context()  # slow to create, so every agent's client shares it


def agent_env(run_agent, **options):
    """An environment whose agent is `await run_agent(create)`, where `create` wraps `chat.completions.create`."""

    async def agent(episode, endpoint):
        http = openai.DefaultAsyncHttpxClient(verify=SSL_CONTEXT)
        async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=http) as client:

            def create(messages, **parameters):
                return client.chat.completions.create(model="any", messages=messages, **parameters)

            return await run_agent(create)

    defaults = {"rewards": [lambda episode: len(episode.reply)]}
    return Environment([{}], agent=agent, **defaults | options)


async def play_token_ids(environment, *replies, template="smollm2"):
    """Play one episode with a `TokenPolicy` whose sampler gives these lists of token ids."""
    async with EnvHarness(environment) as opened:
        return await opened.play(TokenPolicy(Template(tiny.tokenizer(template)), ScriptedSampler(*replies), Sampling()))


def continues(turn, earlier):
    """Whether a turn's context begins with all the tokens of an earlier turn, context and reply."""
    tokens = [*earlier.tokens.context, *earlier.tokens.sampled]
    return turn.tokens.context[: len(tokens)] == tokens


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen2_5"])
async def test_a_history_that_the_agent_has_reformatted_keeps_the_sampled_ids(template):
    async def run_agent(create):
        reply = (await create(GO, tools=TOOLS)).choices[0].message
        [tool_call] = reply.tool_calls
        arguments = json.loads(tool_call.function.arguments)
        reformatted = json.dumps(dict(reversed(arguments.items())), indent=2)
        calls = [{"id": "another", "type": "function", "function": {"name": "add", "arguments": reformatted}}]
        parts = [{"type": "text", "text": part} for part in ("hel", "lo ")]
        prompt = [{"role": "user", "content": [{"type": "text", "text": "Go."}]}]
        history = [*prompt, {"role": "assistant", "content": parts, "tool_calls": calls}]
        completion = await create(
            [*history, {"role": "tool", "tool_call_id": tool_call.id, "content": "3"}], tools=TOOLS
        )
        return completion.choices[0].message.content

    oddly_tokenized = ids(
        "<think>\nHm.\n</think>\n\n",
        "he",
        "llo",
        '<tool_call>{"name":"add",  "arguments":{"a":1,"b":2}}</tool_call><|im_end|>',
    )
    episode = await play_token_ids(agent_env(run_agent), oddly_tokenized, ids("three<|im_end|>"), template=template)
    first, second = episode.turns
    assert episode.outcome == "completed"
    assert episode.reward == 5
    assert continues(second, first)
    [recorded_call] = episode.calls
    assert recorded_call.name == "add"
    assert recorded_call.arguments == {"a": 1, "b": 2}
    assert recorded_call.result == "3"


async def test_the_agents_tokens_are_those_of_the_built_in_loop():
    def add(a: int) -> int:
        """Adds."""
        return 3

    replies = [ids(call("add", a=1), "<|im_end|>"), ids("<tool_call>{oops<|im_end|>"), ids("3<|im_end|>")]
    async with EnvHarness(Environment([{"prompt": "Go."}], tools=[add], rewards=[lambda _: 1])) as opened:
        built_in_episode = await opened.play(TokenPolicy(Template(TOKENIZER), ScriptedSampler(*replies), Sampling()))
        tools = [function.schema for function in opened.tasks.toolbox.functions.values()]

    async def run_agent(create):
        messages = list(GO)
        results = (tool_call.result or tool_call.error for tool_call in built_in_episode.calls)
        while True:
            reply = (await create(messages, tools=tools)).choices[0].message
            if not reply.tool_calls:
                return
            messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": next(results)}]

    agent_episode = await play_token_ids(agent_env(run_agent), *replies)
    assert [turn.tokens for turn in agent_episode.turns] == [turn.tokens for turn in built_in_episode.turns]


async def test_an_agent_that_forks_and_summarises_gives_the_gradient_of_its_turns_computed_separately():
    async def run_agent(create):
        async def follow_up(reply, text):
            return (await create([*GO, reply, {"role": "user", "content": text}], max_tokens=5)).choices[0].message

        forks = [choice.message for choice in (await create(GO, n=2, max_tokens=6)).choices]
        ends = await asyncio.gather(
            follow_up(forks[0], "More."), follow_up(forks[0], "Less."), follow_up(forks[1], "More.")
        )
        await follow_up({"role": "assistant", "content": "(edited)"}, "More.")
        summary = [
            {"role": "system", "content": "Sum up."},
            {"role": "user", "content": repr([message.content for message in ends])},
        ]
        return (await create(summary, max_tokens=4)).choices[0].message.content

    model, stock = model_pair("llama", 4, vocab_size=len(TOKENIZER), initializer_range=0.05)
    policy = TokenPolicy(Template(TOKENIZER), LocalSampler(TreeDecoder(model), model.worker), Sampling())
    async with EnvHarness(agent_env(run_agent, limits=Limits(turns=7))) as opened:
        episodes = [await opened.play(policy, seed=seed) for seed in (1, 2)]
    for episode in episodes:
        assert episode.outcome == "completed"
        assert len(episode.turns) == 7
        parents = []
        for turn in episode.turns:
            parents.append([index for index, earlier in enumerate(episode.turns) if continues(turn, earlier)])
        assert sorted(parents) == [[], [], [], [], [0], [0], [1]]

    batch = [
        scored_episode([turn.tokens for turn in episode.turns], advantage)
        for episode, advantage in zip(episodes, (1, -1), strict=True)
    ]
    update = await backward(model, batch, Settings())
    reinforce_loss(batch, stock).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))
    assert update.trained_tokens == sum(turn.usage.sampled_tokens for episode in episodes for turn in episode.turns)


async def test_stop_max_tokens_tool_choice_usage_and_streaming():
    responses = []

    async def run_agent(create):
        responses.append(await create(GO, stop=["STOP", "never"]))
        responses.append(await create([*GO, responses[0].choices[0].message, *GO], max_tokens=3))
        responses.append(await create(GO, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "other"}}))
        responses.append(await create(GO, tools=TOOLS, tool_choice="none"))
        stream = await create(
            GO, tools=TOOLS, tool_choice="required", stream=True, stream_options={"include_usage": True}
        )
        responses.append([chunk async for chunk in stream])

    end = "<|im_end|>"
    replies = [
        "one two.STOP three",
        "abcdef",
        ' {"a": 1}}</tool_call>' + end,
        call("add") + end,
        'add", "arguments": {}}</tool_call>' + end,
    ]
    async with EnvHarness(agent_env(run_agent)) as opened:
        episode = await opened.play(TokenPolicy(Template(TOKENIZER), ChunkedSampler(*map(ids, replies)), Sampling()))
    assert episode.outcome == "completed"
    stopped, capped, forced_tool, no_tool = (completion.choices[0] for completion in responses[:4])
    first, second, third = (turn.tokens for turn in episode.turns[:3])

    assert stopped.message.content == "one two."
    assert stopped.finish_reason == "stop"
    assert first.sampled == ids("one two.STOP")
    assert TOKENIZER.decode(second.context[len(first.context) :]).startswith("one two.<|im_end|>\n<|im_start|>user")

    assert capped.message.content == "abc"
    assert capped.finish_reason == "length"
    assert responses[1].usage.prompt_tokens == len(second.context)
    assert responses[1].usage.completion_tokens == 3

    assert forced_tool.finish_reason == "tool_calls"
    assert forced_tool.message.tool_calls[0].function.model_dump() == {"name": "other", "arguments": '{"a": 1}'}
    assert TOKENIZER.decode(third.context).endswith('"other", "arguments":'), "what was forced is not trained"

    assert no_tool.message.content == call("add")
    assert no_tool.finish_reason == "stop"

    *chunks, usage_chunk = responses[4]
    assert chunks[0].choices[0].delta.tool_calls[0].function.name == "add"
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    assert usage_chunk.usage.completion_tokens == len(episode.turns[4].tokens.sampled)


async def test_settings_that_would_bias_training_are_overridden_with_one_warning(caplog):
    async def run_agent(create):
        for _ in range(2):
            await create(GO, temperature=0, top_p=0.5)

    sampler = ScriptedSampler(*[ids("a<|im_end|>")] * 2)
    async with EnvHarness(agent_env(run_agent)) as opened:
        await opened.play(TokenPolicy(Template(TOKENIZER), sampler, Sampling()))
    assert [request.temperature for request in sampler.requests] == [1, 1]
    [warning] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert "top_p, temperature" in warning.message


async def never_ends(create):
    while True:
        await create(GO)


async def crashes(create):
    await create(GO)
    raise KeyError("oops")


async def hangs(create):
    await create(GO)
    await asyncio.sleep(60)


async def never_calls_the_model(create):
    return "I know."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_agent", "options", "settings", "outcome", "reward"),
    [
        (never_ends, {}, {}, "turn_limit", 2),
        (never_ends, {"constraints": [lambda episode: episode.reply != "no"]}, {}, "constraint_failure", -1),
        (hangs, {"limits": Limits(seconds=1)}, {}, "time_limit", 2),
        (hangs, {}, {"timeouts": {"environment": 0.3}}, "environment_failure", None),
        (crashes, {}, {}, "environment_failure", None),
        (never_calls_the_model, {}, {}, "environment_failure", None),
    ],
)
async def test_limits_and_outcomes_apply_as_usual_and_the_agent_ends_with_its_episode(
    run_agent, options, settings, outcome, reward
):
    agent_tasks = []

    async def watched_agent(create):
        agent_tasks.append(asyncio.current_task())
        return await run_agent(create)

    await play(agent_env(never_calls_the_model))  # which starts the task that lasts as long as this loop
    tasks_before = asyncio.all_tasks()
    episode = await play(agent_env(watched_agent, **options), *["no"] * 5, **settings)
    assert episode.outcome == outcome
    assert episode.reward == reward
    assert not asyncio.all_tasks() - tasks_before
    assert agent_tasks
    eventually(lambda: all(task.done() for task in agent_tasks))


async def test_a_sync_agent_has_a_key_of_its_own_and_gets_openais_errors():
    endpoints = []

    def agent(episode, endpoint):
        endpoints.append(endpoint)
        with openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            for other in endpoints[:-1]:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key=other.api_key).models.list()
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(base_url=other.base_url, api_key=other.api_key).models.list()
            with pytest.raises(openai.BadRequestError) as raised:
                client.chat.completions.create(
                    model="m", messages=[{"role": "user", "content": [{"type": "image_url"}]}]
                )
            client.chat.completions.create(model=client.models.list().data[0].id, messages=episode.messages)
            return {"param": raised.value.param}

    def reward(episode):
        return episode.reply == '{"param": "messages.0.content"}'

    async with EnvHarness(Environment([{"prompt": "Go."}], agent=agent, rewards=[reward])) as opened:
        assert [(await opened.play(Script("a"))).reward for _ in range(2)] == [1, 1]
    assert endpoints[0].base_url != endpoints[1].base_url


@pytest.mark.parametrize(
    ("options", "message"), [({"tools": ["python"]}, "its own tools"), ({"agent": time.time}, "two arguments")]
)
def test_an_agent_that_cannot_work_is_refused(options, message):
    defaults = {"agent": lambda episode, endpoint: "", "rewards": [len]}
    with pytest.raises(InputError, match=message):
        Environment([{}], **defaults | options)


# The model's reply is a port that is open on the test's machine. The agent reports what it can reach from its sandbox.
DEPLOYED_AGENT = """
import json, socket, urllib.request
from rollyard import Environment

def agent(episode, endpoint):
    body = json.dumps({"model": endpoint.model, "messages": episode.messages}).encode()
    request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body, {"Authorization": f"Bearer {endpoint.api_key}"})
    answer = json.load(urllib.request.urlopen(request))
    is_isolated = socket.socket().connect_ex(("127.0.0.1", int(answer["choices"][0]["message"]["content"]))) != 0
    return f"{answer['usage']['completion_tokens']} {is_isolated} {[name for _, name in socket.if_nameindex()]}"

env = Environment([{"prompt": "Port?"}], agent=agent, rewards=[lambda episode: episode.reply == "1 True ['lo']"])
"""


@pytest.mark.slow
async def test_a_deployed_agent_reaches_its_endpoint_and_nothing_else(deploys, tmp_path, serve):
    version = await asyncio.to_thread(Client().deploy, folders.write(tmp_path / "agent", DEPLOYED_AGENT))
    open_port = httpx.URL(serve(lambda request: (200, {}))).port
    episode = await play(str(version), str(open_port))
    assert episode.outcome == "completed"
    assert episode.reward == 1


def sdk_environment(*, must_call):
    """An environment whose agent uses OpenAI's Agents SDK. `must_call` forces it to call its tool."""
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    async def agent(episode, endpoint):
        async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
            model = agents.OpenAIChatCompletionsModel(endpoint.model, client)
            choice = agents.ModelSettings(tool_choice="add" if must_call else None)
            adder = agents.Agent(
                name="Adder", instructions="Be brief.", model=model, tools=[add], model_settings=choice
            )
            return (await agents.Runner.run(adder, episode.task["prompt"])).final_output

    return Environment([{"prompt": "Add 2 and 3."}], agent=agent, rewards=[lambda episode: len(episode.reply.encode())])


async def test_the_agents_sdks_second_turn_continues_the_tokens_of_its_first():
    call_ending = ids(' {"b":3,   "a":2}}</tool_call><|im_end|>')
    episode = await play_token_ids(sdk_environment(must_call=True), call_ending, ids("5<|im_end|>"))
    first, second = episode.turns
    assert episode.outcome == "completed"
    assert episode.calls[0].result == "5"
    assert continues(second, first)


@pytest.mark.real_model
def test_an_agent_of_the_agents_sdk_takes_training_steps():
    sizes = {"max_steps": 2, "groups_per_batch": 1, "group_size": 6, "lora_rank": 4}
    run = train(sdk_environment(must_call=True), sampling={"max_tokens": 32}, **sizes)
    steps = Client().metrics(run.id)
    for step in steps:
        assert step["grad_norm"]
        assert step["logprob_gap"] < 1e-3
        assert not step["dropped"]
    assert any(step["turns"] > step["episodes"] for step in steps)


@pytest.mark.long
def test_the_calculator_learns_as_an_agent():
    run = train(EXAMPLES / "calculator_agent")
    before, after = (report.rewards["correct"] for report in run.evals)
    steps = Client().metrics(run.id)
    print(before, after, sum(step["seconds"] for step in steps), max(step["logprob_gap"] for step in steps))
    assert after >= max(0.9, before + 0.3)
    assert all(step["logprob_gap"] < 1e-3 for step in steps)


@pytest.mark.slow
async def test_a_client_that_times_out_on_a_slow_sampler_and_retries_loses_no_turn():
    class SlowSampler(ScriptedSampler):
        async def sample(self, request):
            await asyncio.sleep(0.7)
            return await super().sample(request)

    async def run_agent(create):
        return (await create(GO, timeout=0.5)).choices[0].message.content

    async with EnvHarness(agent_env(run_agent, limits=Limits(turns=1))) as opened:
        episode = await opened.play(TokenPolicy(Template(TOKENIZER), SlowSampler(ids("four<|im_end|>")), Sampling()))
    assert episode.outcome == "completed"
    assert episode.reward == 4


async def test_each_ignored_field_gets_one_warning_whichever_request_has_it(caplog):
    async def run_agent(create):
        await create(GO, top_p=0.5)
        await create(GO, top_p=0.5, reasoning_effort="low")

    await play(agent_env(run_agent), "a", "b")
    first, second = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert "agent's top_p:" in first
    assert "agent's reasoning_effort:" in second


async def test_an_agents_template_arguments_and_reasoning_give_the_prompt_that_transformers_does():
    history = [*GO, {"role": "assistant", "content": "4", "reasoning": "Count."}]

    async def run_agent(create):
        await create(history, extra_body={"chat_template_kwargs": {"enable_thinking": False}})

    episode = await play_token_ids(agent_env(run_agent), ids("a<|im_end|>"), template="qwen3")
    tokenizer = tiny.tokenizer("qwen3")
    messages = [*GO, {"role": "assistant", "content": "4", "reasoning_content": "Count."}]
    expected = tokenizer.apply_chat_template(
        messages, enable_thinking=False, add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.decode(episode.turns[0].tokens.context) == expected


@pytest.mark.parametrize(
    ("start", "sampled", "added"),
    [("The sum is", " 9", " 9"), ("1", "1", "1"), ("<think>\nLet me", " see.\n</think>\n\n9", "9")],
)
async def test_an_agent_gets_only_the_continuation_of_its_prefill_and_rewards_see_the_whole(start, sampled, added):
    async def run_agent(create):
        messages = [*GO, {"role": "assistant", "content": start}]
        return (await create(messages, extra_body={"continue_final_message": True})).choices[0].message.content

    seen = []

    def reward(episode):
        seen.extend(message["content"] for message in episode.messages)
        return episode.reply == added

    episode = await play_token_ids(agent_env(run_agent, rewards=[reward]), ids(sampled, "<|im_end|>"), template="qwen3")
    whole = (start + sampled).rpartition("</think>\n\n")[2]
    assert episode.reward == 1
    assert seen == ["Go.", whole]
    assert [message["content"] for message in episode.messages] == seen
