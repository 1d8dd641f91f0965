"""Registered tools, their options, and stateful tools."""

import sqlite3
import sys
from contextlib import suppress
from functools import partial

import anyio
import pytest
from scripted import EnvHarness, Script, call, play, results

from rollyard import Environment, Tool, tool
from rollyard.base.concurrency import gather
from rollyard.errors import InputError

pytestmark = pytest.mark.anyio

PLUGIN = '''
built = []

def make(*, greeting: str = "Hello", loud: bool = False):
    built.append(greeting)

    def greet(who: str) -> str:
        """Greet someone."""
        return f"{greeting}, {who}" + "!" * loud

    return greet
'''


def make_env(*tools, **options):
    return Environment([{"prompt": "Go."}], tools=tools, rewards=[lambda episode: 1], **options)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A third-party package that registers tools, laid out as pip would install it."""
    (tmp_path / "greeter.py").write_text(PLUGIN)
    (tmp_path / "greeter-1.dist-info").mkdir()
    (tmp_path / "greeter-1.dist-info/METADATA").write_text("Name: greeter\nVersion: 1")
    (tmp_path / "greeter-1.dist-info/entry_points.txt").write_text(
        "[rollyard.tools]\nhello = greeter:make\nbroken = absent:make"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("greeter", None)


async def test_a_registered_tool_is_imported_lazily_built_once_and_configured_by_the_run(plugin):
    environment = make_env(Tool("hello", name="hi", greeting="Hey", max_calls=5))
    assert "greeter" not in sys.modules
    async with EnvHarness(environment, tools={"hi": {"loud": True, "max_calls": 1}}) as harness:
        episodes = await gather([partial(harness.play, Script(call("hi", who="you") * 2, "Done."))] * 3)
    assert {tuple(results(episode)) for episode in episodes} == {
        ("Hey, you!", "Error: no calls to hi are left: the limit is 1")
    }
    assert sys.modules["greeter"].built == ["Hey"]


async def test_a_run_can_add_a_registered_tool_and_rename_a_function(plugin):
    def long() -> str:
        """Much text."""
        return "x" * 1000

    tools = {"hello": {}, "long": {"name": "short", "max_output": 100}}
    hello, short = results(await play(make_env(long), call("hello", who="you") + call("short"), "Done.", tools=tools))
    assert hello == "Hello, you"
    assert len(short) <= 100
    assert "characters cut" in short


@pytest.mark.parametrize(
    ("tools", "settings", "message"),
    [
        (["helo"], {}, 'did you mean "hello"'),
        (["broken"], {}, "cannot be imported"),
        ([], {"helo": {}}, r'\[tools.helo\]: there is no such tool; did you mean "hello"'),
        ([], {"hello": {"greting": "x"}}, 'tool "hello": unknown key "greting": did you mean "greeting"'),
        (["hello"], {"hello": {"loud": "very"}}, "loud = 'very'"),
        (["search"], {}, "give it a corpus"),
    ],
)
async def test_a_wrong_name_or_option_is_refused(plugin, tools, settings, message):
    with pytest.raises(InputError, match=message):
        await play(make_env(*tools), tools=settings)


class Notebook:
    """A stateful tool whose SQLite connection works only on the thread that made it."""

    def __init__(self, events: list, fails_to_open: bool = False):
        assert not fails_to_open
        self.events = events
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table notes (text)")
        events.append("open")

    @tool
    def note(self, text: str) -> int:
        """Keep a note."""
        return self.db.execute("insert into notes values (?)", [text]).lastrowid

    @tool
    async def wait(self) -> None:
        """Never returns."""
        await anyio.sleep_forever()

    def close(self):
        self.db.close()
        self.events.append("close")


async def test_a_stateful_tool_opens_on_first_use_and_belongs_to_one_episode():
    events = []
    async with EnvHarness(make_env(partial(Notebook, events))) as harness:
        idle = Script("Done.")
        await harness.play(idle)
        assert events == []
        assert [schema["function"]["name"] for schema in idle.tools] == ["note", "wait"]
        episodes = await gather(
            [partial(harness.play, Script(call("note", text="a") * 2, call("note", text="b"), "Done."))] * 3
        )
    assert {tuple(results(episode)) for episode in episodes} == {("1", "2", "3")}
    assert sorted(events) == ["close"] * 3 + ["open"] * 3


@pytest.mark.parametrize("ending", ["turn_limit", "time_limit", "cancelled", "policy crashed"])
async def test_a_stateful_tool_closes_once_however_the_episode_ends(ending):
    events = []
    scope = anyio.CancelScope()

    def wait_to_be_cancelled(_):
        scope.deadline = anyio.current_time() + 0.1
        return call("wait")

    last_reply = {
        "turn_limit": call("note", text="b"),
        "time_limit": call("wait"),
        "cancelled": wait_to_be_cancelled,
        "policy crashed": lambda _: 1 / 0,
    }[ending]
    limits = {"turns": 2}
    if ending == "time_limit":
        limits["seconds"] = 1
    with scope, suppress(ZeroDivisionError):
        episode = await play(make_env(partial(Notebook, events)), call("note", text="a"), last_reply, limits=limits)
        assert episode.outcome == ending
    assert events == ["open", "close"]


async def test_a_stateful_tool_that_cannot_open_is_not_the_models_fault():
    episode = await play(
        make_env(partial(Notebook, [])), call("note", text="a"), tools={"Notebook": {"fails_to_open": True}}
    )
    assert episode.outcome == "environment_failure"
    assert episode.error.startswith("making Notebook raised AssertionError")
