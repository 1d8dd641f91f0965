"""Whatever an author's code raises or returns, wherever it is called from, the episode gets a named outcome."""

import asyncio
import builtins
import json
import math
import os
import socket
from decimal import Decimal
from fractions import Fraction

import anyio
import httpx
import numpy as np
import pydantic_core
import pytest
import requests
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import EnvHarness, Script, call, play, results

from rollyard import Environment, Episode, Limits, Reward, Score, Step, Tool, Unavailable, tool
from rollyard.errors import InputError
from rollyard.records import EpisodeRecord, Group
from rollyard.rl.advantages import compute_advantages, normalized
from rollyard.rl.metrics import summarise

pytestmark = pytest.mark.anyio
TASKS = [{"prompt": "Go."}]

OUTCOME_OF_AN_ERROR = {
    "tool": "completed",
    "world tool": "completed",
    "stateful tool": "completed",
    "world.close": "completed",
    "reward": "metric_failure",
    "constraint": "environment_failure",
    "world.reset": "environment_failure",
    "world.step": "environment_failure",
    "sandbox": "environment_failure",
    "task": "environment_failure",
    "agent": "environment_failure",
}


def environment_with(place, behaviour, is_async):
    """An environment that runs `behaviour` in one place, and the replies that reach it."""

    def sync_function(*_):
        return behaviour()

    async def async_function(*_):
        await asyncio.sleep(0)
        return behaviour()

    function = async_function if is_async else sync_function

    def act():
        """Act."""
        return function()

    class HasTool:
        @tool
        def act(self):
            """Act."""
            return function()

    options = {
        "tool": {"tools": [act]},
        "world tool": {"world": HasTool},
        "stateful tool": {"tools": [HasTool]},
        "reward": {"rewards": [function]},
        "constraint": {"constraints": [function]},
        "sandbox": {"sandbox": function},
        "task": {"tasks": lambda index: function() if index else TASKS[0]},
        "agent": {"agent": function},
    }.get(place) or {"world": type("World", (), {place.removeprefix("world."): function})}
    replies = [call("act"), "Done."] if place.endswith("tool") else ["Done."] * 2
    defaults = {"tasks": TASKS * 2, "rewards": [lambda episode: 1], "limits": Limits(turns=2)}
    return Environment(**defaults | options), replies


def play_with(place, behaviour, is_async=False):
    async def run():
        environment, replies = environment_with(place, behaviour, is_async)
        async with EnvHarness(environment) as opened:
            return await opened.play(Script(*replies), task=1)

    return anyio.run(run)


def assert_can_be_stored_and_summarised(episode):
    json.loads(pydantic_core.to_json(episode))
    json.dumps(pydantic_core.to_jsonable_python(summarise([episode, episode])), allow_nan=False)


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit

    __repr__ = __str__


class Falsy(Exception):
    def __bool__(self):
        return False


class Hostile:
    """An object whose every method raises."""

    def fail(self, *_):
        raise KeyboardInterrupt

    __getattr__ = __repr__ = __str__ = __bool__ = __float__ = __iter__ = __eq__ = __len__ = fail


BUILT_IN_ERRORS = [
    kind for kind in vars(builtins).values() if isinstance(kind, type) and issubclass(kind, BaseException)
]
ERROR_KINDS = [
    *(kind for kind in BUILT_IN_ERRORS if not issubclass(kind, BaseExceptionGroup) and "Unicode" not in kind.__name__),
    *[asyncio.CancelledError, pytest.fail.Exception, pytest.skip.Exception, Unprintable, Falsy] * 3,
]
any_text = st.text(st.characters(exclude_categories=[]), max_size=8) | st.just("\ud800")
errors = st.recursive(
    st.builds(lambda kind, text: kind(text), st.sampled_from(ERROR_KINDS), any_text),
    lambda inner: st.builds(BaseExceptionGroup, st.just("several"), st.lists(inner, min_size=1, max_size=2)),
    max_leaves=3,
)
odd_values = st.sampled_from(
    [Hostile, object, lambda: np.arange(3), lambda: 10**5000, lambda: 1e308, lambda: (1 / 0 for _ in "a"), lambda: int]
).map(lambda make: make())
values = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.decimals()
    | st.complex_numbers()
    | st.binary()
    | any_text
    | odd_values,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(lambda value: {"prompt": "Go.", "field": value}, inner)
        | st.builds(Step, inner, inner, inner)
        | st.builds(Score, inner, inner)
    ),
    max_leaves=4,
)
places = st.sampled_from(list(OUTCOME_OF_AN_ERROR))


@pytest.mark.slow
@settings(max_examples=250)
@given(place=places, error=errors, is_async=st.booleans())
def test_any_exception_gives_the_outcome_of_its_place(place, error, is_async):
    def fail():
        raise error

    episode = play_with(place, fail, is_async)
    assert episode.outcome == OUTCOME_OF_AN_ERROR[place]
    assert episode.reward == (1 if episode.outcome == "completed" else None)
    if place.endswith("tool"):
        assert results(episode)[0].startswith("Error: ")
    assert_can_be_stored_and_summarised(episode)


@pytest.mark.slow
@settings(max_examples=300)
@given(place=places, data=st.data(), is_async=st.booleans())
def test_any_value_gives_a_finite_reward_or_a_named_failure(place, data, is_async):
    value = data.draw(values.map(lambda value: lambda: value))
    episode = play_with(place, value, is_async)
    if episode.reward is None:
        assert episode.outcome in ("metric_failure", "environment_failure")
        assert episode.error
    else:
        assert math.isfinite(episode.reward)
    assert_can_be_stored_and_summarised(episode)


@pytest.mark.parametrize("is_async", [False, True])
def test_os_exit_ends_only_its_own_call(is_async):
    episode = play_with("reward", lambda: os._exit(0), is_async)
    assert episode.outcome == "metric_failure"
    assert "called exit(0)" in episode.error


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_still_ends_with_os_exit():
    def exit_status_of_child():
        child = os.fork()
        if not child:
            os._exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert play_with("reward", exit_status_of_child).reward == 7


@pytest.mark.parametrize(
    "half", [Decimal("0.5"), Fraction(1, 2), np.float16(0.5), torch.tensor(0.5), sympy.Float(0.5), sympy.Rational(1, 2)]
)
def test_a_reward_may_be_any_real_number(half):
    assert play_with("reward", lambda: half).reward == 0.5


@pytest.mark.parametrize("value", [Decimal("sNaN"), 1j, np.ma.masked, np.ones(1), sympy.Symbol("x"), "1", 1e300])
def test_a_reward_that_is_not_one_real_number_is_dropped(value):
    assert play_with("reward", lambda: value).outcome == "metric_failure"


@pytest.mark.parametrize(("other", "has_signal"), [(math.fsum([0.1, 0.2, -0.3]), False), (1e-9, True)])
def test_rounding_around_zero_is_not_signal(other, has_signal):
    group = Group(EpisodeRecord(env="e", task=0, seed=0, outcome="completed", reward=reward) for reward in (0, other))
    assert compute_advantages(group, normalized, remove_constant=False).has_signal == has_signal


async def test_the_record_of_a_call_is_safe_from_the_authors_changes():
    def sort(items: list, episode: Episode) -> str:
        """Sort."""
        items[0].append(object())
        return "Sorted."

    def tidy(episode):
        episode.calls[0].arguments.clear()
        episode.calls.append(None)
        return 1

    episode = await play(Environment(TASKS, tools=[sort], rewards=[tidy]), call("sort", items=[[1]]), "Done.")
    assert [record.arguments for record in episode.calls] == [{"items": [[1]]}]


async def test_a_world_may_look_its_attributes_up_in_a_dict():
    class World:
        def __getattr__(self, name):
            return {"score": 3}[name]

    episode = await play(Environment(TASKS, world=World, rewards=[lambda episode: episode.world.score]), "Done.")
    assert episode.reward == 3


async def test_a_world_that_is_done_at_reset_gives_the_model_no_turn():
    class World:
        def reset(self, episode):
            return Step("Blackjack.", reward=1.5, done=True)

    episode = await play(Environment(TASKS, world=World))
    assert episode.outcome == "completed"
    assert episode.reward == 1.5
    assert episode.turns == []


def fetch_with(client, url):
    def fetch() -> str:
        """Fetch."""
        return client.get(url).text

    return fetch


@pytest.fixture
def closed_url():
    """A loopback address that this test holds, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


@pytest.mark.parametrize("client", [httpx, requests])
async def test_a_tool_that_cannot_connect_is_scored_and_warned_of_once(client, closed_url, caplog):
    environment = Environment(TASKS, tools=[fetch_with(client, closed_url)], rewards=[lambda episode: 0])
    episode = await play(environment, call("fetch"), call("fetch"), "Done.")
    assert episode.reward == 0
    [warning] = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith('Tool "fetch" could not connect')
    assert "unavailable=[Connect" in warning


@pytest.mark.parametrize(
    ("unavailable", "outcome"),
    [
        (httpx.TransportError, "environment_failure"),
        ([KeyError, httpx.ConnectError], "environment_failure"),
        (KeyError, "completed"),
    ],
)
async def test_a_tool_names_the_errors_that_drop_its_episode(closed_url, unavailable, outcome):
    fetch = Tool(fetch_with(httpx, closed_url), unavailable=unavailable)
    episode = await play(Environment(TASKS, tools=[fetch]), call("fetch"), "Done.")
    assert episode.outcome == outcome


async def test_unavailable_must_name_exception_classes():
    with pytest.raises(InputError, match="unavailable"):
        await play(Environment(TASKS, tools=[Tool(fetch_with(httpx, ""), unavailable="ConnectionError")]))


async def test_unavailable_is_found_inside_a_task_group():
    async def down():
        raise Unavailable("the database is down")

    async def correct(episode):
        async with asyncio.TaskGroup() as group:
            group.create_task(down())

    episode = await play(Environment(TASKS, rewards=[Reward(correct)]), "Done.")
    assert episode.outcome == "environment_failure"
    assert episode.error == "the database is down"
