"""Simulated users, group rewards and token counts come out the same wherever the environment runs."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import folders
import httpx
import pytest
from chat_servers import Recorder, group_of, material_of, text_of
from processes import ROLLYARD, Program
from scripted import TOKENIZER, EnvHarness, Script, ScriptedSampler, call

from rollyard import AsyncClient, Environment, Limits
from rollyard.chat.template import Template
from rollyard.config import Sampling, Settings
from rollyard.protocols.local import open_environment
from rollyard.protocols.openenv.frames import frame
from rollyard.protocols.openenv.remote_session import RemoteTaskSet, describe
from rollyard.protocols.openenv.session_handler import SessionHandler
from rollyard.rl.rollout.token_policy import TokenPolicy

pytestmark = pytest.mark.anyio

DESK = '''
from rollyard import Environment, Limits, Reward, Score, rank, simulated_user

def look_up() -> str:
    """Look something up."""
    return "Found."

def own(episode):
    return None if episode.reply == "unscorable" else episode.sampled_tokens

def details(episodes):
    if any(episode.reply == "crash" for episode in episodes):
        raise ValueError("no")
    return [Score(each.task["bonus"] + each.rewards["own"], repr([each.calls[:1] and each.calls[0].result])) for each in episodes]

server = {{"model": "big", "base_url": {url!r}}}
env = Environment(
    [{{"bonus": 100}}, {{"bonus": 200}}],
    eval_tasks=[{{"bonus": 300}}],
    user=simulated_user("You want {{bonus}}.", **server),
    tools=[look_up],
    rewards=[own],
    group_rewards=[details, rank("Longer is better.", **server)],
    constraints=[lambda episode: episode.reply != "forbidden"],
    limits=Limits(turns=2),
)
'''


def second_model(request):
    """A user that ends the conversation after one reply, and a judge that scores the number of messages."""
    if "Longer is better." in text_of(request):
        return json.dumps({label: len(shown) for label, shown in material_of(request)["conversations"].items()})
    return "Hello." if len(request["messages"]) == 2 else "Bye. [END]"


async def play_every_group(env):
    async with EnvHarness(env) as harness:
        groups = [
            await group_of(harness, ["é \ud83d", Script(call("look_up"), "b"), "unscorable", "forbidden"], task=1),
            await group_of(harness, ["a"], tasks=harness.opened.held_out),
            await group_of(harness, ["a", "crash"]),
        ]
    episodes = [episode for group in groups for episode in group]
    return [replace(each, env="", calls=[], error=None, reward_values=values_of(each)) for each in episodes]


def values_of(episode):
    """An episode's reward values, without the tracebacks of failures."""
    return {name: grade for name, grade in episode.reward_values.items() if isinstance(grade.value, float)}


@pytest.mark.slow
@pytest.mark.parametrize("place", ["hosted", "deployed"])
async def test_groups_come_out_as_they_do_in_this_process(place, tmp_path, serve, request):
    folder = folders.write(tmp_path / "desk", DESK.format(url=serve(Recorder(second_model))), "network = true")
    expected = await play_every_group(folder)
    assert [episode.reward for episode in expected] == pytest.approx([202.2, 204.4, None, -1, 302.2, None, None])
    if place == "hosted":
        # With room for one session, a group can only be scored if none of its episodes holds on to one.
        with Program(*ROLLYARD, "host", folder, "--capacity", "1") as host:
            assert await play_every_group(host.url) == expected
    else:
        request.getfixturevalue("deploys")
        async with AsyncClient() as client:
            await client.deploy(folder)
        assert await play_every_group("default/desk") == expected


@asynccontextmanager
async def behind_a_handler(env):
    """Yield a function that makes a connection straight to a new handler of the environment."""
    async with AsyncExitStack() as stack:
        opened = await open_environment("env", env, Settings(), stack)

        def connect():
            handler = SessionHandler(opened)
            return SimpleNamespace(connect_and_send=handler.answer, send=handler.answer, close=handler.close)

        yield connect


async def exchange(connection, kind, **data):
    return json.loads(await connection.send(frame(kind, data)))["data"]


def echo(text: str) -> str:
    """Repeat a text."""
    return text


def asks_twice(episode, endpoint):
    for question in ("One?", "Two?"):
        body = {"model": endpoint.model, "messages": [{"role": "user", "content": question}]}
        headers = {"Authorization": f"Bearer {endpoint.api_key}"}
        httpx.post(f"{endpoint.base_url}/chat/completions", json=body, headers=headers).raise_for_status()
    return "The agent's own words."


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("is_truncated", [False, True], ids=["ended", "truncated"])
@pytest.mark.parametrize("options", [{"tools": [echo]}, {"agent": asks_twice}], ids=["tools", "agent"])
async def test_rewards_get_the_number_of_tokens_that_the_sampler_gave(is_remote, is_truncated, options):
    first = TOKENIZER.encode(f"<think>Hm.</think>{call('echo', text='a')}<|im_end|>")
    second = TOKENIZER.encode("A long last reply.<|im_end|>")
    counts = [len(first), 5 if is_truncated else len(second)]
    seen = []

    def total(episode):
        seen.append((list(episode.sampled_tokens_by_turn), episode.reply))
        return episode.sampled_tokens

    def of_group(episodes):
        return [total(episode) for episode in episodes]

    limits = Limits(sampled_tokens=sum(counts))
    env = Environment([{"prompt": "Go."}], rewards=[total], group_rewards=[of_group], limits=limits, **options)
    policy = TokenPolicy(Template(TOKENIZER), ScriptedSampler(first, second), Sampling())
    async with EnvHarness(env) as harness, behind_a_handler(env) as connect:
        tasks = RemoteTaskSet("env", 1, False, connect, Settings()) if is_remote else None
        [episode] = await group_of(harness, [policy], tasks=tasks)
    assert episode.outcome == ("token_limit" if is_truncated else "completed")
    assert episode.reward == 2 * sum(counts)
    assert seen[0][0] == counts
    assert seen[1] == seen[0]


async def test_the_length_of_a_reply_that_comes_with_no_count_is_estimated():
    env = Environment([{"prompt": "Go."}], rewards=[lambda episode: episode.sampled_tokens])
    async with behind_a_handler(env) as connect:
        connection = connect()
        await exchange(connection, "reset")
        response = await exchange(connection, "step", message="word " * 60, reasoning="word " * 40)
    assert 100 <= response["reward"] <= 150


GROUP_ENV = Environment([{"prompt": "Go."}], group_rewards=[lambda episodes: [len(each.reply) for each in episodes]])


async def test_any_client_can_score_a_group_with_the_snapshots_that_it_was_sent():
    async with behind_a_handler(GROUP_ENV) as connect:
        connection = connect()
        snapshots = []
        for reply in ("a", "abc"):
            await exchange(connection, "reset", task=0, seed=1)
            snapshots.append((await exchange(connection, "step", message=reply))["observation"]["snapshot"])
        response = await exchange(connection, "score_group", task=0, seed=1, episodes=snapshots)
        assert [grades["<lambda>"]["value"] for grades in response["grades"]] == [1, 3]
        for bad in ({"task": 1}, {"held_out": True}, {"episodes": []}, {"episodes": [{"reply": "a"}]}):
            response = await exchange(connection, "score_group", **{"task": 0, "seed": 1, "episodes": snapshots} | bad)
            assert response["code"] == "VALIDATION_ERROR"


async def test_only_a_client_that_would_leave_out_group_rewards_is_told_to_upgrade():
    async with behind_a_handler(GROUP_ENV) as connect:
        [finding] = (await exchange(connect(), "describe"))["findings"]
        assert finding["level"] == "error"
        assert (await describe(connect())).findings == []
