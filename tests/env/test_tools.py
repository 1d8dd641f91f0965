"""Python functions as tools: their schemas, errors, ordering, limits and timeouts."""

import asyncio
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial
from typing import Literal

import anyio
import cloudpickle
import numpy as np
import pydantic
import pytest
import tenacity
from paths import SUPPORT
from scripted import EnvHarness, Script, call, play, results

from rollyard import Environment, Episode, Limits, Tool, Unavailable, tool
from rollyard.base.concurrency import gather
from rollyard.errors import InputError

pytestmark = pytest.mark.anyio


def make_env(*tools, **options):
    return Environment([{"prompt": "Go."}], tools=tools, rewards=[lambda episode: 1], **options)


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def schemas(*tools):
    script = Script("Done.")
    async with EnvHarness(make_env(*tools)) as harness:
        await harness.play(script)
    return [schema["function"] for schema in script.tools]


async def test_the_schema_comes_from_types_and_the_docstring():
    def find(secret, json: "list[str]", episode: Episode, *, order: Literal["new", "old"] = "new") -> str:
        """Find things.

        Args:
            json: What to find.
        """

    assert await schemas(Tool(partial(find, secret="kept"), name="lookup")) == [
        {
            "name": "lookup",
            "description": "Find things.",
            "parameters": {
                "type": "object",
                "properties": {
                    "json": {"type": "array", "items": {"type": "string"}, "description": "What to find."},
                    "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
                },
                "required": ["json"],
            },
        }
    ]


@dataclass
class Point:
    x: int


async def test_arguments_take_their_types_and_results_become_json():
    def move(point: Point, label: str) -> dict:
        """Move it."""
        return {"to": Point(point.x + 1), "label": label, "é": np.arange(2), "none": None}

    episode = await play(make_env(move), call("move", point={"x": "1"}, label=7), "Done.")
    assert results(episode) == ['{"to": {"x": 2}, "label": "7", "é": [0, 1], "none": null}']


@pytest.mark.parametrize(
    ("call_text", "expected_error"),
    [
        ('{"name": "add", "arguments": {"a": 1', "not valid JSON"),
        ('{"name": "add", "arguments": [1, 2]}', "must be a JSON object"),
        ('{"name": "add", "arguments": {"a": "\\ud83d"}}', "not valid JSON"),
        ('{"name": "add", "arguments": {"a": ' + "[" * 400 + "]" * 400 + "}}", "not valid JSON"),
        ('{"name": "sum", "arguments": {}}', 'there is no tool "sum"; the tools are: add, fail'),
        ('{"arguments": {}}', "names no tool"),
        ("", "not valid JSON"),
        ('{"name": "add", "arguments": {}}', "a: Field required"),
        ('{"name": "add", "arguments": {"a": "one"}}', "a: Input should be a valid integer"),
        ('{"name": "add", "arguments": {"a": 1, "c": 2}}', "c: Extra inputs"),
        ('{"name": "fail"}', "ValueError: first second"),
    ],
    ids=lambda text: text[:40],
)
async def test_a_bad_call_gets_one_line_and_the_episode_goes_on(call_text, expected_error):
    def fail() -> None:
        """Fail."""
        raise ValueError("first\nsecond" + " and more" * 1000)

    episode = await play(make_env(add, fail), f"<tool_call>{call_text}</tool_call>", call("add", a=1), "Done.")
    bad, good = results(episode)
    assert expected_error in bad
    assert "\n" not in bad
    assert len(bad) <= 500
    assert episode.outcome == "completed"
    assert good == "2"
    assert [(record.result, record.error) for record in episode.calls] == [(None, bad), ("2", None)]


async def test_calls_run_at_once_and_each_result_goes_to_its_own_call():
    second_done = threading.Event()

    def relay(name: str) -> str:
        """The first call can end only after the second."""
        result = second_done.wait(30) if name == "first" else second_done.set()
        return f"{name} {result}"

    episode = await play(
        make_env(relay), call("relay", name="first") + call("nope") + call("relay", name="second"), "Done."
    )
    reply, *answers = episode.messages[1:5]
    assert [answer["tool_call_id"] for answer in answers] == [tool_call["id"] for tool_call in reply["tool_calls"]]
    assert results(episode)[::2] == ["first True", "second None"]


async def test_calls_to_a_world_run_in_written_order():
    class World:
        def __init__(self):
            self.text = ""

        @tool
        async def append(self, letter: str, delay: float) -> str:
            """Append."""
            await anyio.sleep(delay)
            self.text += letter
            return self.text

    episode = await play(
        make_env(world=World), call("append", letter="a", delay=0.1) + call("append", letter="b", delay=0), "Done."
    )
    assert results(episode) == ["a", "ab"]


@pytest.mark.parametrize(
    "options", [{"tools": [Tool(add, max_calls=2)]}, {"tools": [add], "limits": Limits(tool_calls=2)}]
)
async def test_a_call_past_the_limit_gets_an_error_and_the_episode_goes_on(options):
    async with EnvHarness(make_env(*options.pop("tools"), **options)) as harness:
        for _ in range(2):
            episode = await harness.play(Script(call("add", a=1), call("add", a=2) + call("add", a=3), "Done."))
            assert episode.outcome == "completed"
            assert results(episode)[:2] == ["2", "3"]
            assert "the limit is 2" in results(episode)[2]


async def test_waiting_for_a_slot_is_not_timed():
    running = []
    concurrency = []

    async def scarce() -> int:
        """Take a while."""
        running.append(1)
        concurrency.append(len(running))
        await anyio.sleep(0.1)
        return running.pop()

    async with EnvHarness(
        make_env(Tool(scarce, max_concurrency=2, timeout=0.6), limits=Limits(seconds=0.6))
    ) as harness:
        episodes = await gather([partial(harness.play, Script(call("scarce"), "Done."))] * 20)
    assert max(concurrency) == 2
    for episode in episodes:
        assert episode.outcome == "completed"
        assert results(episode) == ["1"]


async def test_a_spinning_tool_is_stopped_at_its_timeout():
    stopped = threading.Event()

    def spin() -> None:
        """Never ends."""
        try:
            while True:
                pass
        finally:
            stopped.set()

    episode = await play(make_env(Tool(spin, timeout=0.2)), call("spin"), "Done.")
    assert episode.outcome == "completed"
    assert results(episode) == ["Error: spin did not return in 0.2 s"]
    assert stopped.wait(10)


@pytest.mark.slow
async def test_a_blocked_call_on_the_episodes_thread_does_not_cost_the_reward():
    def block(episode: Episode) -> None:
        """Blocks where nothing can interrupt it."""
        time.sleep(20)

    episode = await play(make_env(Tool(block, timeout=0.1)), call("block"), "Done.", timeouts={"environment": 10})
    assert episode.outcome == "completed"
    assert episode.reward == 1


@pytest.mark.slow
def test_a_hung_tool_does_not_block_the_exit():
    program = """
import anyio, time, rollyard, scripted
def hang() -> None:
    time.sleep(3600)
env = rollyard.Environment([{"prompt": "Go."}], tools=[rollyard.Tool(hang, timeout=0.1)])
print(anyio.run(scripted.play, env, scripted.call("hang"), "Done.").outcome)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=SUPPORT, capture_output=True, timeout=60)
    assert done.returncode == 0
    assert done.stdout == b"completed\n"


def untypable(lock: threading.Thread):
    """Takes a type that has no JSON schema."""


@pytest.mark.parametrize(
    ("make_tools", "message"),
    [
        (lambda: [add, add], 'two tools are named "add"'),
        (lambda: [lambda a: a], "cannot name a tool"),
        (lambda: [Tool(lambda *a: a, name="x")], "cannot be passed by name"),
        (lambda: [untypable], "cannot be described in JSON"),
        (lambda: [Tool(add, timout=3)], 'did you mean "timeout"'),
        (lambda: [Tool(add, max_calls=0)], "greater than 0"),
        (lambda: [3], "must be a function"),
    ],
)
async def test_a_tool_that_cannot_work_is_refused(make_tools, message):
    with pytest.raises(InputError, match=message):
        await schemas(*make_tools())


async def test_errors_from_a_tools_own_asyncio_tasks_are_classified_like_its_own():
    async def fail():
        raise Unavailable("down")

    async def grouped() -> None:
        """Fails in a task group."""
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    async def cancelled() -> None:
        """Awaits a task that it cancelled."""
        task = asyncio.create_task(asyncio.sleep(9))
        task.cancel()
        await task

    assert (await play(make_env(grouped), call("grouped"))).outcome == "environment_failure"
    assert "was cancelled" in results(await play(make_env(cancelled), call("cancelled"), "Done."))[0]


async def test_tool_gives_back_the_function_itself_as_it_did_in_the_first_release():
    class Adder:
        @pydantic.validate_call  # which takes no callable object
        @tool
        def add(self, a: int) -> int:
            """Add one."""
            return a + 1

        def double(self, a: int) -> int:
            """Double a number."""
            return 2 * a

    tool(Adder.double)
    episode = await play(make_env(Adder), call("add", a=1), call("double", a=3), "Done.")
    assert results(episode) == ["2", "6"]


async def test_a_method_stays_a_tool_under_another_decorator_and_when_its_class_is_pickled_by_value():
    class Counter:
        @tenacity.retry(stop=tenacity.stop_after_attempt(2))
        @tool
        async def count(self) -> int:
            """Count, though the first try fails."""
            self.tries = getattr(self, "tries", 0) + 1
            return 1 // (self.tries - 1)

        @tool
        def name(self) -> str:
            """Say the name."""
            return "counter"

    episode = await play(make_env(Counter), call("count"), call("name"), "Done.")
    assert results(episode) == ["1", "counter"]

    del Counter.count  # tenacity's state cannot be pickled
    program = "import pickle, sys; from rollyard.env.tools.functions import world_functions as tools; print(tools(pickle.load(sys.stdin.buffer))[0].name)"
    assert subprocess.check_output([sys.executable, "-c", program], input=cloudpickle.dumps(Counter)) == b"name\n"
