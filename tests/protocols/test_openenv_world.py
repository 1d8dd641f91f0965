"""Other people's OpenEnv servers as worlds, against environments that are written with OpenEnv's own package."""

import json
import math
from functools import partial

import pytest
from jsonschema import validate
from paths import PEERS
from processes import openenv_server
from scripted import EnvHarness, Script, call, play, results

from rollyard import Environment, OpenEnv
from rollyard.base.concurrency import gather
from rollyard.errors import InputError
from rollyard.protocols.openenv.actions import example_actions
from rollyard.rl.rollout.buffer import RolloutBuffer
from rollyard.rl.rollout.groups import training_order

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

RIGHT = call("act", direction=1)
NO_SUCH_MOVE = call("act", direction=4)


@pytest.fixture(scope="module")
def url():
    with openenv_server("openenv_worlds:app", PEERS) as server:
        yield server.url


def corridor(url, reset=None, **options):
    return Environment([{"reset": reset}], world=OpenEnv(f"{url}/corridor", **options))


async def test_a_servers_tools_become_the_models_tools(url):
    tasks = [{"prompt": "Count.", "reset": {"start": 4}}]
    env = Environment(tasks, world=OpenEnv(f"{url}/counter"), rewards=[lambda episode: len(episode.calls) * 10])
    episode = await play(env, call("add", amount=2), call("add", amount=-1), call("add", amount=4))
    assert episode.messages[0]["content"] == "Count."
    assert results(episode)[0] == "the total is 6"
    assert results(episode)[2] == "the total is 10"
    assert "only upwards" in episode.calls[1].error
    assert "target" not in json.dumps(episode.messages)
    assert episode.outcome == "completed"
    assert episode.reward_values["world"].value == 1.75
    assert episode.reward == 31.75


async def test_a_tools_data_is_shown_beside_its_image(url):
    episode = await play(Environment([{"prompt": "Draw."}], world=OpenEnv(f"{url}/counter")), call("plot"), "Done.")
    assert results(episode) == ['[image]\n{"total": 0}']


async def test_the_model_is_told_of_an_action_that_raises_and_goes_on(url):
    episode = await play(corridor(url), NO_SUCH_MOVE, RIGHT, RIGHT, RIGHT)
    assert results(episode)[0] == "Error: the action failed: list index out of range"
    assert episode.reward == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("replies", "reward"),
    [
        ([NO_SUCH_MOVE, "Done."], 0),
        ([NO_SUCH_MOVE] * 5, 0),
        ([RIGHT, NO_SUCH_MOVE, "Done."], -0.1),
        ([RIGHT, call("act", direction=9), RIGHT, "Done."], -0.1),
    ],
)
async def test_an_episode_that_ends_in_bad_actions_is_scored(url, replies, reward):
    episode = await play(corridor(url), *replies)
    assert episode.reward == reward
    assert episode.retries == 0


async def test_episodes_that_end_in_bad_actions_share_a_server_with_room_for_one(url):
    async with EnvHarness(corridor(url)) as opened:
        episodes = await gather([partial(opened.play, Script(NO_SUCH_MOVE, "Done."))] * 4)
    assert [episode.reward for episode in episodes] == [0] * 4


async def test_a_bad_action_is_scored_where_no_good_one_can_be_made_up_but_one_has_been_seen(url):
    async with EnvHarness(f"{url}/quiz") as opened:
        await opened.play(Script(call("act", word="yes")))
        episode = await opened.play(Script(call("act", word="perhaps"), "Done."))
    assert episode.reward == 0


async def test_an_action_that_fails_its_own_validator_counts_as_quitting(url):
    episode = await play(corridor(url, quit_reward=-2), RIGHT, call("act", direction=-1))
    assert "not valid" in episode.calls[1].error
    assert episode.reward == -2.1


@pytest.mark.parametrize("replies", [[RIGHT, "Done."], [RIGHT] * 5, [RIGHT, call("act", direction="up"), "Done."]])
async def test_a_server_that_fails_on_every_action_is_not_scored(url, tmp_path, replies):
    episode = await play(corridor(url, {"outage": str(tmp_path)}), *replies)
    assert episode.outcome == "environment_failure"
    assert "fails on every action that was tried: the simulator is down" in episode.error


async def test_an_outage_that_begins_during_an_episode_is_not_scored_and_can_end(url, tmp_path):
    outage = tmp_path / "outage"

    def begin_outage(messages):
        outage.touch()
        return RIGHT

    async with EnvHarness(corridor(url, {"outage": str(outage)})) as opened:
        during = await opened.play(Script(RIGHT, begin_outage, "Done."))
        outage.unlink()
        after = await opened.play(Script(NO_SUCH_MOVE, "Done."))
    assert during.reward is None
    assert after.reward == 0


def test_made_up_actions_fit_their_schema():
    properties = {
        "kind": {"$ref": "#/$defs/Kind"},
        "cell": {"type": "array", "items": {"type": "integer", "minimum": 1}, "minItems": 2},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "version": {"const": 2},
    }
    schema = {"properties": properties, "required": list(properties), "$defs": {"Kind": {"enum": ["dig", "flag"]}}}
    for action in example_actions(schema):
        validate(action, schema)


@pytest.mark.parametrize(
    ("options", "replies", "reward"),
    [
        ({}, ["No."], 0),
        ({"quit_reward": -1}, ["No."], -1),
        ({"quit_reward": -1}, [RIGHT, "No."], -1.1),
        ({"quit_reward": -1}, [RIGHT] * 3, 0.8),
    ],
)
async def test_quitting_earns_the_quit_reward(url, options, replies, reward):
    assert (await play(corridor(url, **options), *replies)).reward == pytest.approx(reward)


@pytest.mark.parametrize("options", [{"quit_reward": math.nan}, {"quit_reward": "-1"}, {"show_metadata": "board"}])
def test_invalid_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        OpenEnv("http://127.0.0.1:1", **options)


async def test_the_model_is_told_to_call_act(url):
    episode = await play(f"{url}/corridor", "No.")
    assert episode.messages[0]["content"].startswith('{"cell": 0}\n\nAct by calling the tool "act".')


@pytest.mark.parametrize(
    ("show_metadata", "shown"),
    [
        (False, {}),
        (["exit"], {"metadata": {"exit": 3}}),
        (True, {"metadata": {"exit": 3, "solution": "right"}}),
    ],
)
async def test_the_model_sees_only_the_metadata_that_is_named(url, show_metadata, shown):
    episode = await play(corridor(url, show_metadata=show_metadata), RIGHT, "No.")
    assert json.loads(episode.messages[0]["content"].splitlines()[0]) == {"cell": 0} | shown
    assert json.loads(results(episode)[0]) == {"cell": 1} | shown


async def test_metadata_follows_a_tools_result(url):
    env = Environment([{}], world=OpenEnv(f"{url}/counter", show_metadata=["left"]))
    episode = await play(env, call("add", amount=2), "Done.")
    assert results(episode) == ['the total is 2\n{"metadata": {"left": 8}}']


async def test_a_goal_that_may_be_hidden_in_metadata_gets_one_warning(url, caplog):
    async with EnvHarness(f"{url}/counter") as opened:
        for _ in range(2):
            await opened.play(Script("Done."))
    assert caplog.text.count("only metadata (hidden)") == 1


async def test_an_episode_that_is_done_at_reset_has_no_turn(url):
    episode = await play(corridor(url, {"start": 3}, quit_reward=-1))
    assert episode.turns == []
    assert episode.outcome == "completed"
    assert episode.reward == 0.5


@pytest.mark.parametrize(("reset", "warnings"), [({}, 1), ({"number": 4}, 0)])
async def test_training_warns_of_a_server_that_ignores_the_seed_until_the_task_names_its_question(
    url, caplog, reset, warnings
):
    async with EnvHarness(Environment([{"reset": reset}], world=OpenEnv(f"{url}/quiz"))) as opened:
        runner = opened.runner(Script(call("act", word="yes")))
        order = training_order([(opened.tasks, 1)], seed=0)
        async with RolloutBuffer(runner, order, lambda episode: None, group_size=2, max_staleness=0) as buffer:
            await buffer.take(2, version=0, ahead=0, is_run_ending=True)
    assert caplog.text.count("faced different worlds") == warnings
