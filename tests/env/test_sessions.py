"""One contract for every `Session`: the episode loop cannot tell where an environment runs."""

from dataclasses import replace

import pytest
from folders import write
from processes import ROLLYARD, Program
from scripted import EnvHarness, Script, call, play

from rollyard import AsyncClient
from rollyard.records import Turn
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


class TruncatedPolicy:
    """A policy whose first reply runs out of tokens."""

    def __init__(self, text):
        self.text = text

    def session(self, seed):
        return self

    async def reply(self, request, **_):
        return Turn({"role": "assistant", "content": self.text}, is_truncated=True)


# For each outcome, a policy that leads to it.
POLICIES = {
    "completed": Script(call("add", a=1, b=2) + call("add", a="x") + call("absent"), "é \ud83d", "end a1"),
    "turn_limit": Script("one", "two", "a1"),
    "token_limit": TruncatedPolicy("a1"),
    "constraint_failure": TruncatedPolicy("rude"),
    "metric_failure": Script("end no score"),
    "environment_failure": Script("do raise Unavailable('down')"),
    "time_limit": Script("do time.sleep(2)"),
}
SETTINGS = {"limits": {"turns": 3, "seconds": 1}, "rewards": {"constraint_failure": -3}}


def comparable(record):
    """An episode without the parts that depend on where it ran: its environment's name, tracebacks and timings."""
    error = record.error and record.error.split("\n")[0]
    calls = [replace(tool_call, seconds=0) for tool_call in record.calls]
    return replace(record, env="", error=error, calls=calls)


async def play_every_policy(env):
    """One episode for each of `POLICIES`, then a held-out one with another system prompt."""
    async with EnvHarness(env, **SETTINGS) as harness:
        records = [await harness.play(policy, task=1, seed=7) for policy in POLICIES.values()]
        runner = LocalRolloutRunner(Script("end h"), harness.job.settings.rewards, "Another prompt.")
        records.append(await runner.play(GroupSpec(harness.opened.held_out, 0, 3), 3))
        assert harness.tasks.size == 3
        assert harness.opened.held_out.size == 1
    return [comparable(record) for record in records]


@pytest.mark.parametrize("place", ["hosted", "leased", "on a server"])
async def test_episodes_come_out_as_they_do_in_this_process(place, tmp_path, deploys, server):
    folder = write(tmp_path / "game")
    expected = await play_every_policy(folder)
    assert [record.outcome for record in expected] == [*POLICIES, "completed"]
    assert [record.reward for record in expected] == [1.5, 1, 1, -3, None, None, 0, 1.5]
    if place == "hosted":
        with Program(*ROLLYARD, "host", folder) as host:
            assert await play_every_policy(host.url) == expected
    else:
        if place == "on a server":
            server()
        async with AsyncClient() as client:
            await client.deploy(folder)
        assert await play_every_policy("default/game") == expected


@pytest.mark.parametrize("example", ["code_rl", "search_qa", "mcp_files"])
async def test_every_kind_of_tool_works_hosted_and_deployed(example, cli, tmp_path, deploys):
    cli("init", "copy", "--path", tmp_path / "copy", "--template", example)
    tool_calls = {
        "code_rl": call("python", code="print(6 * 7)"),
        "search_qa": call("search", query="river"),
        "mcp_files": call("write_file", path="a.txt", content="text"),
    }
    expected = await play(tmp_path / "copy", tool_calls[example], "Done.")
    assert expected.calls[0].result
    async with AsyncClient() as client:
        await client.deploy(tmp_path / "copy")
    with Program(*ROLLYARD, "host", tmp_path / "copy") as host:
        for env in (host.url, "default/copy"):
            episode = await play(env, tool_calls[example], "Done.")
            assert episode.messages == expected.messages
            assert episode.reward == expected.reward
