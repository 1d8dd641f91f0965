"""An author's code that blocks, ignores its timeout or sets alarms: the score is right, and the work stops."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import anyio
import psutil
import pytest
from scripted import EnvHarness, Script, call, play, results

from rollyard import AsyncClient, Environment, Episode, Limits, Step, Tool, tool
from rollyard.base.concurrency import gather

pytestmark = pytest.mark.anyio
TASKS = [{"prompt": "Go."}]
ENDLESS_QUERY = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"
SHORT_TIMEOUTS = {name: {"timeout": 0.2} for name in ("query", "wait")}


@pytest.fixture
def released():
    """An event that is set when the test ends."""
    event = threading.Event()
    yield event
    event.set()


def database_world(released):
    class Database:
        """A world whose connection works only on the thread that made it."""

        def reset(self, episode):
            self.db = sqlite3.connect(":memory:")

        @tool
        def query(self, sql: str) -> list:
            """Run a query."""
            return self.db.execute(sql).fetchall()

        @tool
        def wait(self, seconds: float) -> None:
            """Wait."""
            released.wait(seconds)

    return Database


def is_seven(episode):
    return episode.reply == str(episode.world.db.execute("select 7").fetchone()[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "slow_call", [call("query", sql=ENDLESS_QUERY), call("wait", seconds=1.5)], ids=["query", "wait"]
)
async def test_a_world_works_on_after_one_of_its_tools_timed_out(slow_call, released):
    environment = Environment(TASKS, world=database_world(released), rewards=[is_seven])
    async with EnvHarness(environment, tools=SHORT_TIMEOUTS) as opened:
        scripts = [Script(slow_call, call("query", sql="select 1"), answer) for answer in "78"]
        right, wrong = await gather(partial(opened.play, script) for script in scripts)
    assert "did not return in 0.2 s" in results(right)[0]
    assert results(right)[1] == "[[1]]"
    assert right.reward == 1
    assert wrong.reward == 0


@pytest.mark.slow
@pytest.mark.parametrize("place", ["reward", "constraint", "step"])
async def test_the_model_cannot_escape_its_score_by_making_a_world_hang(place, released):
    world = database_world(released)
    if place == "step":
        world.step = lambda self, reply: Step(self.query("select 1"), done=True)
    constraints = [lambda episode: episode.world.query("select 1") == [(1,)]] if place == "constraint" else []
    environment = Environment(TASKS, world=world, rewards=[is_seven], constraints=constraints)
    episode = await play(
        environment, call("wait", seconds=600), "8", tools=SHORT_TIMEOUTS, timeouts={"environment": 0.5}
    )
    assert episode.outcome == "constraint_failure"
    assert episode.reward == -1


async def test_a_reward_that_needs_no_world_is_unaffected_by_a_hung_one(released):
    environment = Environment(TASKS, world=database_world(released), rewards=[lambda episode: 0.25])
    episode = await play(
        environment, call("wait", seconds=600), "8", tools=SHORT_TIMEOUTS, timeouts={"environment": 0.5}
    )
    assert episode.reward == 0.25


async def test_a_step_that_runs_out_the_time_limit_is_still_scored():
    class World:
        def reset(self, episode):
            self.db = sqlite3.connect(":memory:")

        def step(self, reply):
            cursor = self.db.cursor()
            return Step(cursor.execute(reply).fetchall())

    episode = await play(Environment(TASKS, world=World, rewards=[is_seven], limits=Limits(seconds=0.2)), ENDLESS_QUERY)
    assert episode.outcome == "time_limit"
    assert episode.reward == 0


@pytest.mark.slow
async def test_a_loop_that_catches_every_exception_is_left_mostly_idle(released):
    threads = []

    def spin() -> None:
        """Spin."""
        threads.append(threading.get_ident())
        while not released.is_set():
            with suppress(BaseException):
                while not released.is_set():
                    pass

    await play(Environment(TASKS, tools=[Tool(spin, timeout=0.1)]), call("spin"), "Done.")
    await anyio.sleep(1.5)
    clock = time.pthread_getcpuclockid(threads[0])
    before = time.clock_gettime(clock)
    await anyio.sleep(1.5)
    assert time.clock_gettime(clock) - before < 0.2


async def test_a_program_that_a_tool_waits_for_is_killed_at_the_timeout(tmp_path):
    def build() -> None:
        """Build."""
        subprocess.run(f"sleep 600 & echo $! > {tmp_path}/pid; wait", shell=True, capture_output=True)

    await play(Environment(TASKS, tools=[Tool(build, timeout=1)]), call("build"), "Done.")
    with anyio.fail_after(20), suppress(psutil.NoSuchProcess):
        while psutil.Process(int((tmp_path / "pid").read_text())).status() != "zombie":
            await anyio.sleep(0.05)


async def sleeps_without_await(released):
    released.wait(0.6)


async def hangs_without_await(released):
    released.wait()


async def spins_without_await(released):
    while not released.is_set():
        pass


async def ignores_cancellation(released):
    while not released.is_set():
        with suppress(BaseException):
            await asyncio.sleep(0.05)


async def answers_when_cancelled(released):
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(600)
    return "late"


@pytest.mark.slow
@pytest.mark.parametrize(
    "misbehave",
    [
        sleeps_without_await,
        spins_without_await,
        ignores_cancellation,
        answers_when_cancelled,
        pytest.param(hangs_without_await, marks=pytest.mark.slow),
    ],
)
async def test_an_async_tool_times_out_whatever_it_does_and_no_other_episode_pays(misbehave, released):
    async def slow() -> None:
        """Misbehave."""
        return await misbehave(released)

    async def quick() -> str:
        """Behave."""
        await asyncio.sleep(0.05)
        return "fine"

    async with EnvHarness(Environment(TASKS, tools=[Tool(slow, timeout=0.2), Tool(quick, timeout=0.5)])) as opened:
        scripts = [Script(call("quick"), "Done."), Script(call("slow"), call("quick"), "Done.")]
        other, episode = await gather(partial(opened.play, script) for script in scripts)
    assert results(episode) == ["Error: slow did not return in 0.2 s", "fine"]
    assert results(other) == ["fine"]


async def test_an_exit_in_a_task_that_a_tool_left_running_stops_nothing():
    async def leave():
        sys.exit(3)

    async def start() -> str:
        """Start."""
        task = asyncio.create_task(leave())
        task.add_done_callback(lambda task: task.exception())
        await asyncio.sleep(0.01)
        return "started"

    episode = await play(Environment(TASKS, tools=[start]), call("start"), call("start"), "Done.")
    assert results(episode) == ["started", "started"]


async def test_an_async_client_runs_async_functions_on_its_callers_loop(tiny_model):
    loops = set()

    async def reward(episode):
        loops.add(asyncio.get_running_loop())
        return len(episode.reply)

    settings = {"max_steps": 1, "groups_per_batch": 1, "group_size": 2, "sampling": {"max_tokens": 2}}
    async with AsyncClient() as client:
        await client.train(Environment(TASKS, rewards=[reward]), model=tiny_model, **settings)
    assert loops == {asyncio.get_running_loop()}


class GraderTimeout(BaseException):
    pass


def graded_with_alarm(episode):
    """1 for a right answer. A reply of "spin" makes the grader time itself out, which earns -1."""

    def on_alarm(signal_number, frame):
        raise GraderTimeout(-1)

    try:
        previous = signal.signal(signal.SIGALRM, on_alarm)
    except ValueError:
        return 0
    try:
        if episode.reply == "spin":
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            while True:
                pass
        signal.alarm(600)
        time.sleep(0.3)  # the other episode's alarm goes off meanwhile
        return episode.reply == "12"
    except GraderTimeout as error:
        return error.args[0]
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


async def graded_with_alarm_async(episode):
    return graded_with_alarm(episode)


@pytest.mark.parametrize("reward", [graded_with_alarm, graded_with_alarm_async])
async def test_each_call_has_an_alarm_of_its_own(reward):
    async with EnvHarness(Environment(TASKS, rewards=[reward])) as opened:
        episodes = await gather(partial(opened.play, Script(reply)) for reply in ("12", "spin", "13"))
    assert [episode.reward for episode in episodes] == [1, -1, 0]
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    assert signal.alarm(0) == 0


async def test_an_alarm_that_is_left_set_ends_with_its_call():
    def careless(episode):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        return 1

    def slow(episode):
        time.sleep(0.3)
        return 1

    assert (await play(Environment(TASKS, rewards=[careless, slow]), "12")).reward == 2


async def test_an_alarm_that_goes_off_during_an_await_is_raised_after_it():
    async def reward(episode):
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            await asyncio.sleep(0.5)
        except ZeroDivisionError:
            return 0
        return 1

    assert (await play(Environment(TASKS, rewards=[reward]), "12")).reward == 0


@pytest.mark.slow
async def test_a_reply_cannot_drop_its_episode_by_blocking_its_own_other_call(released):
    async def block() -> None:
        """Block."""
        await asyncio.sleep(0.1)
        released.wait()

    async def wait() -> None:
        """Wait."""
        await asyncio.sleep(600)

    environment = Environment(TASKS, tools=[Tool(block, timeout=0.3), wait], rewards=[lambda episode: 0])
    episode = await play(environment, call("wait") + call("block"), "Done.")
    assert episode.reward == 0
    assert episode.retries == 0


class Counter:
    total = 0


class Adder:
    @tool
    def add(self, episode: Episode) -> None:
        """Add, slowly."""
        episode.world.total = None
        time.sleep(0.4)
        episode.world.total = 1


def refused(episode):
    raise ConnectionRefusedError


@pytest.mark.parametrize(
    ("reward", "outcome"), [(lambda episode: episode.world.total, "constraint_failure"), (refused, "metric_failure")]
)
async def test_a_half_changed_world_is_the_models_fault_and_an_outage_is_not(reward, outcome):
    environment = Environment(TASKS, world=Counter, tools=[Tool(Adder, timeout=0.1)], rewards=[reward])
    assert (await play(environment, call("add"), "Done.")).outcome == outcome


@pytest.mark.slow
async def test_time_that_other_episodes_hold_the_loop_is_not_charged(released):
    class World:
        async def step(self, reply):
            released.wait(0.25)
            return Step("Next.", done=reply == "stop")

    async with EnvHarness(Environment(TASKS, world=World, limits=Limits(seconds=1.2))) as opened:
        episodes = await gather([partial(opened.play, Script("go", "stop"))] * 6)
    assert {episode.outcome for episode in episodes} == {"completed"}


async def test_work_on_another_thread_is_interrupted_with_its_tool(released):
    ended = threading.Event()

    def spin():
        try:
            while not released.is_set():
                pass
        finally:
            ended.set()

    async def offload() -> None:
        """Spin on a thread."""
        await asyncio.to_thread(spin)

    await play(Environment(TASKS, tools=[Tool(offload, timeout=0.1)]), call("offload"), "Done.")
    assert await anyio.to_thread.run_sync(ended.wait, 10)


async def test_a_call_that_times_out_in_a_queue_does_not_cancel_the_query_that_it_waits_for():
    shared = sqlite3.connect(":memory:", check_same_thread=False)
    shared.create_function("pause", 1, time.sleep)
    lock = threading.Lock()

    def query(sql: str) -> list:
        """Run a query."""
        with lock:
            return shared.execute(sql).fetchall()

    async def impatient():
        while not lock.locked():
            await anyio.sleep(0.01)
        return await opened.play(Script(call("hasty", sql="select 1"), "Done."))

    slow = call("query", sql="select count(pause(0.1) is null) from json_each('[1, 2, 3, 4, 5, 6, 7, 8, 9]')")
    async with EnvHarness(Environment(TASKS, tools=[query, Tool(query, name="hasty", timeout=0.1)])) as opened:
        patient, _ = await gather([partial(opened.play, Script(slow, "Done.")), impatient])
    assert results(patient) == ["[[9]]"]
