"""The episode loop and the local session, under scripted policies."""

import asyncio
import sqlite3
import threading
import time
from functools import partial

import anyio
import anyio.lowlevel
import numpy as np
import pytest
import tiny
from scripted import EnvHarness, Script, call, play, play_tokens, results

from rollyard import Environment, Episode, Limits, Reward, Score, Step, Unavailable, tool
from rollyard.base.concurrency import WorkerThread, gather
from rollyard.config import RewardRules
from rollyard.engine.sampling.sampler import LocalSampler
from rollyard.errors import InputError, RollyardError
from rollyard.records import SampleRequest
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner
from rollyard.rl.rollout.groups import play_groups, training_order

pytestmark = pytest.mark.anyio
TASKS = [{"prompt": "Go.", "answer": "4"}]


def correct(episode):
    return episode.reply == episode.task["answer"]


def echo(text: str) -> str:
    """Say it back."""
    return text


def env(**options):
    return Environment(**{"tasks": TASKS, "rewards": [correct], "tools": [echo]} | options)


async def test_rewards_are_weighted_named_and_explained():
    async def brief(episode):
        return Score(len(episode.calls), "one call")

    rewards = [correct, Reward(brief, 0.5), Reward(lambda episode: 7, weight=0, name="metric")]
    episode = await play(env(rewards=rewards), call("echo", text="4"), "4")
    assert episode.outcome == "completed"
    assert episode.reward == 1.5
    assert {name: reward.value for name, reward in episode.reward_values.items()} == {
        "correct": 1,
        "brief": 1,
        "metric": 7,
    }
    assert episode.reward_values["brief"].why == "one call"


async def test_the_model_sees_the_examples_and_rewards_do_not():
    seen = []
    examples = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    tasks = [
        {
            "prompt": [
                {"role": "system", "content": "Also."},
                {"role": "user", "content": [{"type": "text", "text": "Go."}]},
            ]
        }
    ]

    def watch(episode):
        seen.extend(episode.messages)
        return 0

    episode = await play(env(tasks=tasks, system_prompt="Be.", examples=examples, rewards=[watch]), "4")
    assert [message["content"] for message in episode.messages] == ["Be.\n\nAlso.", "Q", "A", "Go.", "4"]
    assert [message["content"] for message in seen] == ["Be.\n\nAlso.", "Go.", "4"]
    assert episode.preamble_length == 3


@pytest.mark.parametrize("env_prompt", [None, "Old."])
async def test_a_system_prompt_file_replaces_or_prepends(env_prompt):
    async with EnvHarness(env(system_prompt=env_prompt)) as opened:
        episode = await LocalRolloutRunner(Script("4"), RewardRules(), "New.").play(GroupSpec(opened.tasks, 0, 0), 0)
    assert [message["content"] for message in episode.messages] == ["New.", "Go.", "4"]
    assert episode.preamble_length == 1


class DatabaseWorld:
    """A world whose connection works only on the thread that made it."""

    def reset(self, episode):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table entries (amount)")
        return f"Reach {episode.rng.randrange(10**9)}."

    @tool
    def add(self, amount: int) -> Step:
        """Add an entry."""
        self.db.execute("insert into entries values (?)", [amount])
        return Step({"total": self.total()}, reward=0.25)

    def total(self):
        return self.db.execute("select sum(amount) from entries").fetchone()[0]

    def step(self, reply):
        return Step("Done.", reward=1, done=True) if reply == "stop" else Step("Go on.", reward=-0.5)

    def close(self):
        self.db.close()


async def test_a_world_its_tools_and_its_rewards_share_a_thread():
    def peek(episode: Episode) -> int:
        """See the total."""
        return episode.world.total()

    script = Script(call("add", amount=2) + call("add", amount=3) + call("peek"), "hm", "stop")
    total = Reward(lambda episode: episode.world.total(), name="total")
    async with EnvHarness(env(world=DatabaseWorld, tools=[peek], rewards=[total])) as opened:
        episode = await opened.play(script)
    assert results(episode) == ['{"total": 2}', '{"total": 5}', "5"]
    assert episode.outcome == "completed"
    assert episode.reward_values["world"].value == 1
    assert episode.reward == 6
    assert [tool["function"]["name"] for tool in script.tools] == ["peek", "add"]


async def test_episodes_start_alike_within_a_group_and_differently_between_groups():
    def first_messages(group):
        return {episode.messages[0]["content"] for episode in group}

    async with EnvHarness(Environment([{}], world=DatabaseWorld)) as opened:
        order = training_order([(opened.tasks, 1)], seed=1)
        groups = await play_groups(opened.runner(Script("stop")), [next(order), next(order)], 3, lambda record: None)
    first, second = (first_messages(group) for group in groups)
    assert len(first) == len(second) == 1
    assert first != second


async def test_an_episode_cannot_change_the_task_of_another():
    def mutate_task(episode):
        episode.task["seen"].append(1)
        return len(episode.task["seen"])

    async with EnvHarness(env(tasks=[{"prompt": "Go.", "seen": []}], rewards=[mutate_task])) as opened:
        for _ in range(2):
            episode = await opened.play(Script("4"))
            assert episode.reward == 1


async def test_a_tool_can_end_the_episode():
    def submit(answer: str, episode: Episode) -> Step:
        """Hand in."""
        return Step("Thanks.", reward=answer == episode.task["answer"], done=True)

    episode = await play(Environment(TASKS, tools=[submit]), call("submit", answer="4") * 2)
    assert episode.outcome == "completed"
    assert episode.reward == 1
    assert results(episode) == ["Thanks.", "Error: not run, because the episode had ended"]


async def test_a_constraint_is_checked_before_the_action_runs():
    def never_removes(episode):
        return "rm" not in str(episode.messages[-1])

    episode = await play(env(constraints=[never_removes]), call("echo", text="ls"), call("echo", text="rm"))
    assert episode.outcome == "constraint_failure"
    assert episode.reward == -1
    assert results(episode) == ["ls"]


async def test_the_last_turn_acts_and_the_run_can_override_the_limit():
    episode = await play(env(limits=Limits(turns=9)), *[call("echo", text="x")] * 3, limits={"turns": 2})
    assert episode.outcome == "turn_limit"
    assert episode.reward == 0
    assert results(episode) == ["x", "x"]


class SlowWorld:
    """A world that sleeps for as many seconds as each reply says."""

    async def step(self, reply):
        await anyio.sleep(float(reply))
        return Step("Next.", reward=1)


@pytest.mark.slow
async def test_seconds_add_up_over_tools_and_the_world():
    async def wait(seconds: float) -> None:
        """Wait."""
        await anyio.sleep(seconds)

    slow = env(world=SlowWorld, tools=[wait], limits=Limits(seconds=1))
    episode = await play(slow, "0.4", call("wait", seconds=0.8))
    assert episode.outcome == "time_limit"
    assert episode.reward == 1
    assert (await play(slow, call("wait", seconds=0.4), "0.8")).outcome == "time_limit"


async def test_sampling_time_does_not_count_towards_the_time_limit():
    def slow_reply(messages):
        time.sleep(0.6)
        return call("echo", text="4")

    episode = await play(env(limits=Limits(seconds=0.5)), slow_reply, "4")
    assert episode.outcome == "completed"


@pytest.mark.parametrize(
    "behaviour", [lambda: 1 / 0, lambda: None, lambda: float("nan"), lambda: "1", exit, lambda: next(iter([]))]
)
async def test_a_reward_that_fails_drops_the_episode(behaviour):
    episode = await play(env(rewards=[correct, Reward(lambda episode: behaviour(), name="shaky")]), "4")
    assert episode.outcome == "metric_failure"
    assert episode.reward is None
    assert episode.retries == 0
    assert episode.error.startswith('reward "shaky"')


async def test_an_error_shows_the_authors_frames_and_no_others():
    def careless(episode):
        return {}["missing"]

    error = (await play(env(rewards=[careless]), "4")).error
    assert error.startswith("reward \"careless\" raised KeyError: 'missing'\n")
    assert error.count("File ") == 1
    assert 'return {}["missing"]' in error


@pytest.mark.parametrize(("failures", "outcome", "reward"), [(2, "completed", 1), (3, "environment_failure", None)])
async def test_an_unavailable_environment_is_retried_and_then_dropped(failures, outcome, reward):
    failures_left = failures

    def flaky() -> str:
        """Sometimes."""
        nonlocal failures_left
        failures_left -= 1
        if failures_left >= 0:
            raise Unavailable("the database is down")
        return "4"

    episode = await play(env(tools=[flaky]), call("flaky"), "4")
    assert episode.outcome == outcome
    assert episode.reward == reward
    assert episode.retries == 2


@pytest.mark.parametrize("ending", ["done", "reset", "step", "nonsense", "limit", "cancel", "close"])
async def test_a_world_closes_once_however_the_episode_ends(ending):
    events = []
    loop = asyncio.get_running_loop()

    class World:
        def reset(self, episode):
            events.append("open")
            assert ending != "reset"

        async def step(self, reply):
            assert ending != "step"
            if ending == "cancel":
                loop.call_soon_threadsafe(scope.cancel)
                await anyio.sleep_forever()
            return "text" if ending == "nonsense" else Step("", done=ending != "limit")

        async def close(self):
            await anyio.lowlevel.checkpoint()
            events.append("close")
            assert ending != "close"

    with anyio.CancelScope() as scope:
        episode = await play(env(world=World, limits=Limits(turns=1)), "4")
        expected = {"done": "completed", "close": "completed", "limit": "turn_limit"}.get(ending, "environment_failure")
        assert episode.outcome == expected
    attempts = 3 if ending in ("reset", "step", "nonsense") else 1
    assert events == ["open", "close"] * attempts


def test_close_is_never_a_tool():
    class World:
        @tool
        def close(self):
            """Leave."""

    with pytest.raises(InputError, match=r"World\.close"):
        env(world=World)


@pytest.fixture
def hang():
    """A function that blocks until the test ends."""
    released = threading.Event()
    yield lambda *_: released.wait()
    released.set()


async def test_a_reward_that_never_returns_is_named(hang):
    episode = await play(env(rewards=[Reward(hang, name="stuck")]), "4", timeouts={"environment": 0.2})
    assert episode.outcome == "metric_failure"
    assert episode.error == 'reward "stuck" did not return in 0.2 s'


async def test_a_world_that_never_returns_is_named(hang):
    episode = await play(env(world=type("World", (), {"step": hang})), "4", timeouts={"environment": 0.2})
    assert episode.outcome == "environment_failure"
    assert episode.error == "world.step did not return in 0.2 s"


async def test_a_sampler_that_never_returns_is_named(hang):
    sampler = LocalSampler(type("Decoder", (), {"advance": hang})(), WorkerThread(), timeout=0.2)
    with pytest.raises(RollyardError, match=r"the sampler made no progress in 0\.2 s, with 2 episodes"):
        await gather([partial(sampler.sample, SampleRequest([1], 1))] * 2)


async def test_a_slow_tool_holds_up_only_its_own_episode():
    others_done = threading.Event()

    def work(episode: Episode) -> bool:
        """Blocks the first task until every other has ended."""
        return episode.task["slow"] and others_done.wait(30)

    def on_episode(record):
        finished.append(record)
        if len(finished) == 99:
            others_done.set()

    finished = []
    async with EnvHarness(env(tasks=lambda index: TASKS[0] | {"slow": index == 0}, tools=[work])) as opened:
        specs = [GroupSpec(opened.tasks, task, 0) for task in range(100)]
        await play_groups(opened.runner(Script(call("work"), call("work"), "4")), specs, 1, on_episode)
    assert finished[-1].task == 0
    assert results(finished[-1]) == ["true", "true"]


async def test_a_turns_sampled_tokens_are_exactly_its_reply_and_end_token():
    episode = await play_tokens(env(), call("echo", text="zq"), "4")
    first, second = (turn.tokens for turn in episode.turns)
    decode = tiny.tokenizer().decode
    assert decode(first.sampled) == call("echo", text="zq") + "<|im_end|>"
    assert decode(second.sampled) == "4<|im_end|>"
    first_turn = decode([*first.context, *first.sampled])
    assert decode(second.context).startswith(first_turn + "\n<|im_start|>user\n<tool_response>zq")


@pytest.mark.parametrize(
    ("options", "limited_by"), [({"tokens": 50}, "limits.tokens"), ({"context_length": 50}, "the model")]
)
async def test_a_prompt_over_the_budget_is_reported_by_task_and_never_scored(options, limited_by):
    episode = await play_tokens(env(), **options)
    assert episode.outcome == "environment_failure"
    assert episode.reward is None
    assert episode.retries == 0
    assert episode.turns == []
    assert episode.error.startswith("task 0: the prompt leaves no room")
    assert episode.error.endswith(f"{limited_by} allows 50")


async def test_a_huge_result_with_few_tokens_left_ends_at_the_token_limit():
    def dump() -> str:
        """Everything."""
        return "x" * 1_000_000

    with_room = await play_tokens(env(tools=[dump]), call("dump"), "4", tokens=10**5)
    first_turn = with_room.turns[0].tokens
    limit = len(first_turn.context) + len(first_turn.sampled) + 50
    episode = await play_tokens(env(tools=[dump]), call("dump"), tokens=limit)
    assert episode.outcome == "token_limit"
    assert episode.reward == 0
    assert [turn.tokens for turn in episode.turns] == [first_turn]
    assert "characters cut ...]" in results(episode)[0]
    assert len(results(episode)[0]) <= 16_000


async def test_a_truncated_reply_is_scored_but_not_acted_on():
    assert (await play_tokens(env(), "4 and on", max_tokens=1)).reward == 1
    length = len(tiny.tokenizer().encode(call("echo", text="x")))
    episode = await play_tokens(env(), call("echo", text="x"), max_tokens=length)
    assert episode.outcome == "token_limit"
    assert episode.calls == []


@pytest.mark.parametrize(("sampled_tokens", "lengths"), [(7, [5, 2]), (5, [5])])
async def test_sampled_tokens_cap_all_turns_together(sampled_tokens, lengths):
    episode = await play_tokens(env(world=SlowWorld), "0.00", "0.00", sampled_tokens=sampled_tokens)
    assert episode.outcome == "token_limit"
    assert [len(turn.tokens.sampled) for turn in episode.turns] == lengths


async def test_constraints_apply_to_a_truncated_reply():
    episode = await play_tokens(env(constraints=[lambda episode: False]), "4 and on", max_tokens=1)
    assert episode.outcome == "constraint_failure"
    assert episode.reward == -1


async def test_an_unavailable_reward_does_not_erase_a_penalty():
    def judge(episode):
        raise Unavailable("down")

    assert (await play(env(rewards=[judge], constraints=[lambda episode: False]), "4")).reward == -1
    assert (await play(env(rewards=[judge]), "4")).outcome == "environment_failure"


async def test_a_constraint_that_returns_none_is_an_error_and_not_a_violation():
    episode = await play(env(constraints=[lambda episode: None]), "4")
    assert episode.reward is None
    assert episode.error == 'constraint "<lambda>" returned None, not True or False'


@pytest.mark.parametrize(("greeting", "shown"), [(np.arange(2), "[0, 1]"), (0, "0")])
async def test_a_worlds_reset_may_return_any_value(greeting, shown):
    episode = await play(env(world=type("World", (), {"reset": lambda self, episode: greeting})), "4")
    assert episode.messages[0]["content"] == f"Go.\n\n{shown}"
