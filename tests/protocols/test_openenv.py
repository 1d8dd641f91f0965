"""OpenEnv's protocol in both directions, against OpenEnv's own package."""

import json
import re
import shlex
import subprocess
import sys
from functools import partial

import anyio
import httpx
import pytest
from folders import write
from paths import ROOT
from processes import ROLLYARD, Program, free_port, openenv, openenv_server
from scripted import EnvHarness, Script, call, results
from uv import find_uv_bin
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from rollyard import OpenEnv, RollyardError
from rollyard.base.concurrency import gather

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A `rollyard host` server, with room for two sessions."""
    with Program(*ROLLYARD, "host", write(tmp_path_factory.mktemp("hosted") / "game"), "--capacity", 2) as program:
        yield program


@pytest.fixture(scope="module")
def echo_server(tmp_path_factory):
    """The echo server that `openenv init` scaffolds. It has room for one session, and an action but no tools."""
    folder = tmp_path_factory.mktemp("scaffold")
    openenv("openenv", "init", "echo", cwd=folder)
    with openenv_server("server.app:app", folder / "echo") as program:
        yield program


def open_websocket(host, **options):
    return connect(host.url.replace("http", "ws") + "/ws", **options)


def exchange(socket, request):
    """Send a frame, given as text or as an object, and return the data of the response."""
    socket.send(request if isinstance(request, str) else json.dumps(request))
    return json.loads(socket.recv())["data"]


def test_the_official_validator_passes(host):
    assert json.loads(openenv("openenv", "validate", "--url", host.url, "--json"))["passed"]


def test_the_official_client_plays_an_episode(host):
    program = f"""
import json
from openenv.core.generic_client import GenericEnvClient
with GenericEnvClient(base_url={host.url!r}).sync() as env:
    steps = [env.reset(seed=1, task=2), env.step({{"tool_calls": [{{"name": "add", "arguments": {{"a": 2, "b": 3}}}}]}})]
    steps.append(env.step({{"message": "end a2"}}))
    print(json.dumps([[vars(step) for step in steps], env.state()]))
"""
    (initial, added, last), state = json.loads(openenv("python", "-c", program))
    assert initial["observation"]["messages"][-1]["content"].startswith("Task 2.")
    assert initial["observation"]["tools"][0]["function"]["name"] == "add"
    assert added["observation"]["messages"][0]["content"] == "5"
    assert added["done"] is False
    assert last["reward"] == 1.5
    assert last["done"] is True
    assert last["observation"]["outcome"] == "completed"
    assert state["step_count"] == 2


def test_a_session_survives_bad_frames(host):
    with open_websocket(host) as socket:
        for request, code in [
            ("{", "INVALID_JSON"),
            ("[]", "INVALID_JSON"),
            ("[" * 100_000, "INVALID_JSON"),
            ({"type": "dance"}, "UNKNOWN_TYPE"),
            ({"type": "step", "data": {"message": "early"}}, "VALIDATION_ERROR"),
            ({"type": "reset", "data": {"task": 3}}, "VALIDATION_ERROR"),
            ({"type": "reset", "data": {"tsak": 1}}, "VALIDATION_ERROR"),
            ({"type": "reset", "data": [1]}, "VALIDATION_ERROR"),
        ]:
            assert exchange(socket, request)["code"] == code
        first = exchange(socket, {"type": "reset", "data": {"seed": 5}})
        assert exchange(socket, {"type": "step", "data": {"message": 3}})["code"] == "VALIDATION_ERROR"
        assert exchange(socket, {"type": "step", "data": {"message": "do 1 / 0"}})["code"] == "EXECUTION_ERROR"
        assert exchange(socket, {"type": "reset", "data": {"seed": 5}}) == first


def test_a_full_host_says_so_and_a_web_page_is_kept_out(host):
    with pytest.raises(InvalidStatus):
        open_websocket(host, origin="http://elsewhere.example").__enter__()
    with open_websocket(host) as one, open_websocket(host) as two:
        assert "step_count" in exchange(one, {"type": "state"})
        assert "step_count" in exchange(two, {"type": "state"})
        with open_websocket(host) as three:
            assert json.loads(three.recv())["data"]["code"] == "CAPACITY_REACHED"


def test_the_http_routes_keep_one_episode(host):
    with httpx.Client(base_url=host.url) as http:
        assert http.post("/reset", json={"task": 1}).json()["done"] is False
        assert http.post("/step", json={"action": {"message": "end a1"}}).json()["reward"] == 1.5
        assert http.get("/state").json()["step_count"] == 1
        assert http.post("/step", json={"action": {"message": "again"}}).status_code == 422
        assert http.post("/mcp", json={"id": 1, "method": "tools/list"}).json()["result"]["tools"][0]["name"] == "add"


def test_the_dockerfiles_packages_can_host_and_torch_is_not_among_them(cli, tmp_path):
    cli("init", "sums", "--path", tmp_path / "sums")
    dockerfile = (tmp_path / "sums/Dockerfile").read_text().replace("\\\n", "")
    packages = shlex.split(re.search(r"(?m)^RUN pip install --no-cache-dir (.*)", dockerfile)[1])
    python = tmp_path / "venv/bin/python"

    def uv(*arguments):
        subprocess.run([find_uv_bin(), *arguments], check=True)

    uv("venv", "--quiet", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--quiet", "--python", python, *packages)
    uv("pip", "install", "--quiet", "--python", python, "--no-deps", ROOT)
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode != 0
    command = json.loads(re.search(r"(?m)^CMD (.*)", dockerfile)[1])[1:3]
    with Program(python.with_name("rollyard"), *command, cwd=tmp_path / "sums") as host, open_websocket(host) as socket:
        assert exchange(socket, {"type": "reset"})["observation"]["tools"][0]["function"]["name"] == "calc"


async def test_a_third_party_servers_action_becomes_a_tool_and_its_rewards_are_summed(echo_server):
    policy = Script(call("act", message="abc"), call("act", massage="x"), call("act", message="abcde"), "Done.")
    async with EnvHarness(echo_server.url) as opened:
        episode = await opened.play(policy)
    assert list(policy.tools[0]["function"]["parameters"]["properties"]) == ["message"]
    assert "environment ready" in episode.messages[0]["content"]
    assert json.loads(results(episode)[0]) == {"echoed_message": "abc", "message_length": 3}
    assert "massage" in episode.calls[1].error
    assert episode.outcome == "completed"
    assert episode.reward == pytest.approx(0.8)


async def test_episodes_wait_for_a_full_server(echo_server):
    async with EnvHarness(echo_server.url, timeouts={"environment": 2}) as opened:

        async def other_client():
            with open_websocket(echo_server) as socket:  # this holds the only slot, for longer than the timeout
                exchange(socket, {"type": "state"})
                await anyio.sleep(3)

        await anyio.sleep(0.5)
        play_episode = partial(opened.play, Script(call("act", message="abc"), "Done."))
        _, *episodes = await gather([other_client] + [play_episode] * 12)
    assert [episode.reward for episode in episodes] == [pytest.approx(0.3)] * 12
    assert [episode.retries for episode in episodes] == [0] * 12


def test_eval_runs_against_the_scaffolded_server(cli, echo_server, tiny_model):
    status, out, _ = cli(
        "eval", echo_server.url, "-m", tiny_model, "--num-tasks", 3, "--sampling.max-tokens", 4, "-o", "json"
    )
    assert status == 0
    report = json.loads(out)
    assert report["episodes"] == 3
    assert report["dropped"] == 0


async def test_episodes_wait_out_an_outage_but_not_for_ever(tmp_path):
    with Program(*ROLLYARD, "host", write(tmp_path / "game")) as host:
        async with EnvHarness(host.url) as opened:
            is_killed = False

            def kill_host_once(messages):
                nonlocal is_killed
                if not is_killed:
                    host.kill()
                    is_killed = True
                return "end a0"

            async def restart():
                await anyio.sleep(4)  # far longer than an episode's retries last
                await anyio.to_thread.run_sync(host.start)

            play_episode = partial(opened.play, Script(kill_host_once))
            _, *episodes = await gather([restart] + [play_episode] * 8)
            assert [episode.reward for episode in episodes] == [1.5] * 8
            assert any(episode.retries for episode in episodes)
        async with EnvHarness(host.url, timeouts={"environment": 1}) as opened:
            host.kill()
            lost = await opened.play(Script("end a0"))
    assert lost.outcome == "environment_failure"
    assert lost.reward is None
    assert "down for over 1 s" in lost.error


def test_a_wrong_url_is_refused_at_once(cli):
    assert "no OpenEnv server answers" in cli("eval", f"http://127.0.0.1:{free_port()}")[2]
    for url in ("ftp://127.0.0.1", "127.0.0.1:8000", "http://me:secret@127.0.0.1", "http://127.0.0.1:x"):
        with pytest.raises(RollyardError, match="URL"):
            OpenEnv(url)
