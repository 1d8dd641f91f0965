"""Rewards that see a whole group, in episodes, evaluation, training and `play`."""

import io
import time

import folders
import numpy as np
import pytest
from chat_servers import completion, group_of, play_group
from scripted import EnvHarness, Script, call

import rollyard
from rollyard import Client, Environment, Reward, Score, Unavailable
from rollyard.errors import InputError

pytestmark = pytest.mark.anyio

TASKS = [{"prompt": "Go.", "answer": "abc"}]


def longest(episodes):
    length = max(len(episode.reply) for episode in episodes)
    return [len(episode.reply) == length for episode in episodes]


def correct(episode):
    return None if episode.reply == "unscorable" else episode.reply == episode.task["answer"]


def rewards_of(group):
    return [episode.reward for episode in group]


async def test_group_rewards_are_weighted_logged_and_added():
    def share(episodes):
        return [Score(1 / len(episodes), "shared") for _ in episodes]

    env = Environment(TASKS, rewards=[correct], group_rewards=[Reward(longest, weight=0.5), Reward(share, weight=0)])
    group = await play_group(env, "a", "abc", "abcd", "wxyz")
    assert rewards_of(group) == [0, 1, 0.5, 0.5]
    assert {name: grade.value for name, grade in group[2].reward_values.items()} == {
        "correct": 0,
        "longest": 1,
        "share": 0.25,
    }
    assert group[2].reward_values["share"].why == "shared"


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array])
async def test_the_values_may_be_any_sequence_from_an_async_function(kind):
    async def lengths(episodes):
        return kind([len(episode.reply) for episode in episodes])

    assert rewards_of(await play_group(Environment(TASKS, group_rewards=[lengths]), "a", "abc")) == [1, 3]


async def test_a_group_reward_sees_what_each_episodes_own_rewards_saw():
    def echo(text: str) -> str:
        """Repeat a text."""
        return text

    def view(episode):
        return repr([episode.task, episode.messages, episode.reply, episode.calls, episode.sampled_tokens_by_turn])

    def own(episode):
        seen = view(episode)
        episode.messages.clear()
        episode.task.clear()
        return Score(0.5, seen)

    def vandal(episodes):
        episodes[0].messages.clear()
        episodes[0].task.clear()
        return [0] * len(episodes)

    def together(episodes):
        return [Score(episode.rewards["own"] + episode.rng.random(), view(episode)) for episode in episodes]

    examples = [{"role": "user", "content": "Example."}, {"role": "assistant", "content": "Example."}]
    env = Environment(
        TASKS, system_prompt="Hi.", examples=examples, tools=[echo], rewards=[own], group_rewards=[vandal, together]
    )
    first, second = await play_group(env, Script(call("echo", text="x"), "a"), "b")
    for episode in (first, second):
        assert episode.reward_values["together"].why == episode.reward_values["own"].why
    assert 0.5 < first.reward_values["together"].value == second.reward_values["together"].value


async def test_dropped_episodes_and_those_with_a_fixed_reward_take_no_part():
    seen = []

    def record(episodes):
        seen.append([episode.reply for episode in episodes])
        return longest(episodes)

    constraints = [lambda episode: episode.reply != "forbidden"]
    env = Environment(TASKS, rewards=[correct], group_rewards=[record], constraints=constraints)
    assert rewards_of(await play_group(env, "a", "unscorable", "ab", "forbidden")) == [0, None, 1, -1]
    assert rewards_of(await play_group(env, "unscorable", "a")) == [None, 1]
    assert rewards_of(await play_group(env, "unscorable", "forbidden")) == [None, -1]
    assert seen == [["a", "ab"], ["a"]]


def unavailable(episodes):
    raise Unavailable("down")


@pytest.mark.parametrize(
    ("function", "outcome", "error"),
    [
        (lambda episodes: 1 / 0, "metric_failure", "raised ZeroDivisionError"),
        (lambda episodes: 1, "metric_failure", "gave 1, not a list"),
        (lambda episodes: np.array(1), "metric_failure", "not a list"),
        (lambda episodes: None, "metric_failure", "gave None, not a list"),
        (lambda episodes: {0: 1, 1: 0}, "metric_failure", "not a list"),
        (lambda episodes: [1], "metric_failure", "a list of 1 for a group of 2"),
        (lambda episodes: [1, 1, 1], "metric_failure", "a list of 3 for a group of 2"),
        (lambda episodes: [float("nan")] * 2, "metric_failure", "not a finite number"),
        (lambda episodes: episodes.sort(), "metric_failure", "AttributeError"),
        (lambda episodes: episodes[0].world, "metric_failure", "world is closed"),
        (lambda episodes: time.sleep(0.6), "metric_failure", "did not return in 0.3 s"),
        (unavailable, "environment_failure", "down"),
    ],
)
async def test_a_failed_group_reward_is_no_score(function, outcome, error):
    reported = []
    env = Environment(TASKS, rewards=[correct], group_rewards=[function])
    async with EnvHarness(env, timeouts={"environment": 0.3}) as harness:
        group = await group_of(harness, ["a", "abc"], on_episode=reported.append)
    assert rewards_of(group) == [None, None]
    assert {episode.outcome for episode in group} == {outcome}
    assert error in group[0].error
    assert reported == list(group)


async def test_a_missing_value_drops_only_its_own_episode():
    group = await play_group(Environment(TASKS, group_rewards=[lambda episodes: [1, None, 0]]), "a", "b", "c")
    assert rewards_of(group) == [1, None, 0]


async def test_an_outage_repeats_the_scoring_and_not_the_episodes():
    attempts = []
    played = []

    def flaky(episodes):
        attempts.append(1)
        return longest(episodes) if len(attempts) == 3 else unavailable(episodes)

    env = Environment(TASKS, rewards=[lambda episode: played.append(1) or 0], group_rewards=[flaky])
    assert rewards_of(await play_group(env, "a", "ab")) == [0, 1]
    assert len(played) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_rewards": longest}, "group_rewards must be a list"),
        ({"group_rewards": ["longest"]}, "a group reward must be a function of a group's episodes"),
        ({"group_rewards": [lambda one, other: 0]}, "must take one argument, a group's episodes"),
        ({"rewards": [correct], "group_rewards": [Reward(longest, name="correct")]}, '"correct" is taken'),
    ],
)
def test_bad_group_rewards_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Environment(TASKS, **options)


@pytest.mark.parametrize("group_size", [1, 4])
def test_an_evaluation_reports_group_rewards(serve, group_size):
    def size(episodes):
        return [len(episodes) * episode.task["scale"] for episode in episodes]

    env = Environment(
        [{"prompt": "Go.", "scale": 1}], eval_tasks=[{"prompt": "No.", "scale": 10}], group_rewards=[size]
    )
    report = rollyard.evaluate(env, base_url=serve(lambda request: completion("a")), eval={"group_size": group_size})
    assert report.rewards == {"size": 10 * group_size}
    assert report.reward == 10 * group_size


ALPHABETICAL = """
def place(episodes):
    return [sum(other.reply < episode.reply for other in episodes) for episode in episodes]

env = Environment(tasks, group_rewards=[place])
"""


@pytest.mark.slow
@pytest.mark.parametrize("max_staleness", [0, 1])
def test_training_takes_its_advantages_from_group_rewards(tmp_path, tiny_model, max_staleness):
    folder = folders.letters(tmp_path / "letters", tiny_model, ALPHABETICAL)
    run = rollyard.train(folder, max_steps=2, group_size=4, max_staleness=max_staleness)
    episodes = list(Client().episodes(run.id))
    for episode in episodes:
        group = [other for other in episodes if (other["step"], other["group"]) == (episode["step"], episode["group"])]
        replies = sorted(other["messages"][-1]["content"] for other in group)
        assert episode["reward"] == replies.index(episode["messages"][-1]["content"])
        assert episode["advantage"] == pytest.approx(episode["reward"] - np.mean([other["reward"] for other in group]))
        assert "snapshot" not in episode
    for metrics in Client().metrics(run.id):
        assert metrics["rewards"]["place"] == metrics["reward"]
        assert metrics["grad_norm"] > 0


def test_play_scores_its_episode_as_a_group_of_one(tmp_path, cli, monkeypatch):
    source = folders.LETTERS + "env = Environment(tasks, group_rewards=[lambda group: [7 * len(group)]])"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello.\n"))
    _, out, _ = cli("play", folders.write(tmp_path / "one", source))
    assert "reward 7.000" in out
