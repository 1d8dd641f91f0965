"""Leases and instances: their isolation and limits, and recovery when a process dies."""

import logging
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import anyio
import psutil
import pytest
from cli_output import json_output, status_of, stdout_of
from folders import GAME, run_in_lease, write
from processes import ROLLYARD, alive, eventually
from programs import IMAGE, need_image
from scripted import EnvHarness, Script

from rollyard import AsyncClient, Client, RollyardError, Unavailable
from rollyard.base.concurrency import gather
from rollyard.control import leases
from rollyard.control.instances import pool
from rollyard.control.instances.fairness import FairSlots
from rollyard.control.operation import LocalControlPlane

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("deploys"), pytest.mark.slow]

HOLDER_PROGRAM = """
import sys, threading, rollyard
with rollyard.Client().lease("default/game", ttl=2) as lease:
    lease.reset(0, 0)
    threading.Thread(target=lease.step, args=[sys.argv[1]], daemon=True).start()
    print(lease.id, flush=True)
    sys.stdin.read()
"""
# Replies for the GAME environment, which executes whatever follows "do ".
SLEEP_IN_A_SANDBOX = "do from rollyard import Sandbox\nwith Sandbox().sync as box: box.run('sleep 600', timeout=600)"
SLEEP_HOLDING_THE_GIL = "do import ctypes; ctypes.PyDLL(None).sleep(600)"


@pytest.fixture
def client():
    with Client() as client:
        yield client


@pytest.fixture
def deploy_game(client, tmp_path):
    """A function that deploys the GAME environment as default/game, with extra lines for its manifest."""
    return lambda manifest="": client.deploy(write(tmp_path / "game", manifest=manifest))


def start_holder(reply):
    """Start a process that leases default/game and sends `reply` as a step. Returns the process and the lease's id."""
    process = subprocess.Popen(
        [sys.executable, "-c", HOLDER_PROGRAM, reply], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    return process, process.stdout.readline().strip()


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def test_a_lease_plays_episodes_and_a_second_finds_the_instance_warm(client, deploy_game):
    deploy_game()
    with Client().lease("default/game", args={"bonus": 2}) as lease:
        initial = lease.reset(task=1, seed=1)
        assert lease.env == "default/game@1"
        assert initial.done is False
        assert initial.reward is None
        assert initial.outcome is None
        assert lease.reset(task=1, seed=1) == initial
        assert lease.reset(task=1, seed=2) != initial
        added = lease.step({"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1, "b": 2}}]})
        assert added.messages[0]["content"] == "3"
        assert added.tools == initial.tools
        last = lease.step("end a1")
        assert last.reward == 3.5
        assert last.done is True
        assert last.outcome == "completed"
        assert last.rewards["right"] == 1
        with pytest.raises(RollyardError, match="reset first"):
            lease.step("more")
        [first] = client.leases()
    assert client.leases() == []
    with Client().lease("default/game@1", args={"bonus": 2}):
        assert client.leases()[0].instance == first.instance


def test_deployed_code_cannot_see_the_host(client, deploy_game, home, monkeypatch, tmp_path):
    monkeypatch.setenv("HOST_ONLY", "private")
    deploy_game()
    with socket.create_server(("127.0.0.1", 0)) as listener, client.lease("default/game") as lease:
        paths = [str(path) for path in (home, home / "rollyard.db", tmp_path / "game", __file__, "/etc/shadow")]
        assert run_in_lease(lease, f"result = any(map(os.path.exists, {paths}))") == "False"
        assert run_in_lease(lease, "result = 'HOST_ONLY' in os.environ") == "False"
        writable = (
            "result = [path for path in ('.', '/', '/usr', '/rollyard/venv', '/tmp') if os.access(path, os.W_OK)]"
        )
        assert run_in_lease(lease, writable) == "['/tmp']"
        assert run_in_lease(lease, "result = os.getuid() > 0") == "True"
        assert run_in_lease(lease, "result = sum(name.isdigit() for name in os.listdir('/proc'))") == "2"
        connect_to_host = f"import socket; result = socket.socket().connect_ex({listener.getsockname()})"
        assert run_in_lease(lease, connect_to_host) != "0"
        with pytest.raises(Unavailable, match="network = true"):
            run_in_lease(lease, "from rollyard import Sandbox; Sandbox(network=True).sync.run('true')")
        deploy_game("network = true")
        with client.lease("default/game") as connected:
            assert run_in_lease(connected, connect_to_host) == "0"


def test_the_models_code_cannot_read_the_environment_or_its_secrets(client, deploy_game, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-0123456789")
    deploy_game('secrets = ["JUDGE_KEY"]')
    with client.lease("default/game") as lease:
        code = """
            from rollyard import Sandbox
            with Sandbox().sync as box:
                result = os.path.exists("/environment/environment.py"), box.run("ls /environment; env | grep -c JUDGE").stdout
        """
        assert run_in_lease(lease, code) == "(True, '0\\n')"


def test_a_secret_reaches_the_instance_and_no_file_or_log(client, deploy_game, home, monkeypatch, caplog):
    secret = 'sk-"0123456789'
    monkeypatch.setenv("JUDGE_KEY", secret)
    deploy_game('secrets = ["JUDGE_KEY"]')
    with caplog.at_level(logging.DEBUG, "rollyard"), client.lease("default/game") as lease:
        assert (
            run_in_lease(lease, "print(os.environ['JUDGE_KEY']); result = os.environ['JUDGE_KEY'][::-1]")
            == secret[::-1]
        )
        with pytest.raises(Unavailable, match=r"bad key \[JUDGE_KEY\]"):
            run_in_lease(lease, "raise ValueError('bad key ' + os.environ['JUDGE_KEY'])")
        eventually(lambda: "default/game@1: [JUDGE_KEY]" in caplog.text)
        assert not any("0123456789" in " ".join(process.cmdline()) for process in descendants(os.getpid()))
    assert "0123456789" not in caplog.text
    assert not any(b"0123456789" in file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_memory_and_processor_time_are_limited(client, deploy_game):
    deploy_game('memory = "300MiB"\ncpu = 0.2')
    with client.lease("default/game") as lease:
        spin = """
            wall_start = time.monotonic()
            cpu_start = time.process_time()
            while time.process_time() < cpu_start + 1.2: pass
            result = time.monotonic() - wall_start
        """
        assert float(run_in_lease(lease, spin)) > 3, "1.2 s of work at a fifth of a core, less a burst"
        with pytest.raises(Unavailable, match="memory limit"):
            run_in_lease(lease, "hog = b'x' * (400 << 20); time.sleep(60)")
        assert run_in_lease(lease, "result = 'a new instance'") == "a new instance"


def test_a_step_is_never_repeated_but_a_reset_replaces_a_dead_instance(client, deploy_game, caplog):
    deploy_game()
    with caplog.at_level(logging.DEBUG, "rollyard"), client.lease("default/game") as lease:
        with pytest.raises(Unavailable, match="ended with status 9"):
            run_in_lease(lease, "import posix; print('acted'); posix._exit(9)")
        with pytest.raises(Unavailable, match="reset"):
            lease.step("end a0")
        lease.reset(0, 0)
        instance_pid = client.leases()[0].instance
        instance_processes = descendants(instance_pid)
        os.kill(instance_pid, signal.SIGKILL)
        eventually(lambda: not alive(instance_processes))
        lease.reset(0, 0)
        assert lease.step("end a0").reward == 1.5
        assert client.leases()[0].instance != instance_pid
    assert caplog.text.count("acted") == 1


async def test_an_instance_that_hangs_is_killed_and_the_episode_played_again(deploy_game):
    deploy_game()
    replies = iter([SLEEP_HOLDING_THE_GIL, "end a0"])
    async with EnvHarness("default/game", timeouts={"environment": 3}) as table:
        episode = await table.play(Script(lambda messages: next(replies)))
    assert episode.reward == 1.5
    assert episode.retries == 1


async def test_a_world_closes_once_however_its_lease_ends(deploy_game, caplog):
    deploy_game()
    with caplog.at_level(logging.DEBUG, "rollyard"):
        async with EnvHarness("default/game") as table:
            await table.play(Script("end a0"))
            await table.play(Script("one", "two", "three", "four"))
            with anyio.move_on_after(0.5):
                await table.play(Script("do while True: time.sleep(0.01)"))
            await table.play(Script("do 1 / 0"))  # three attempts
    assert caplog.text.count("closed") == 6


async def test_512_episodes_need_no_database(deploy_game, home):
    deploy_game()
    async with EnvHarness("default/game") as table:
        with closing(sqlite3.connect(home / "rollyard.db")) as database:
            database.execute("BEGIN EXCLUSIVE")
            episodes = await gather([partial(table.play, Script("do time.sleep(1)", "end a0"))] * 512)
        assert len(pool.current_pool().instances) == 512 // pool.MAX_SESSIONS_PER_INSTANCE
    assert {episode.reward for episode in episodes} == {1.5}
    assert {episode.retries for episode in episodes} == {0}


async def test_a_lease_without_heartbeats_expires_and_frees_its_slot(deploy_game):
    deploy_game()
    pool.current_pool(capacity=1)
    async with AsyncClient() as client:
        acquire = partial(LocalControlPlane().call, leases.acquire_lease, "an-id-of-ours", "default/game", ttl=2)
        first = await acquire()
        while first.state != "active":
            first = await acquire()
        assert await acquire() == first
        assert await client.leases() == [first], "asking again makes no second lease"
        async with client.lease("default/game", ttl=1) as lease:
            assert [info.id for info in await client.leases()] == [lease.id]
            await lease.reset(0, 0)
            await anyio.sleep(2)
            time.sleep(2)  # the whole process stalls
            await anyio.sleep(1)
            assert (await lease.step("end a0")).reward == 1.5, "heartbeats keep a silent holder's lease"


async def test_the_queue_is_fair_between_holders():
    slots = FairSlots(2)
    order = []
    gate = anyio.Semaphore(0)

    async def use(name):
        holder = name[0]
        async with slots.slot(holder):
            order.append(name)
            await gate.acquire()

    async with anyio.create_task_group() as group:
        for name in ("a1", "a2", "a3", "a4", "b1", "b2"):
            group.start_soon(use, name)
        await anyio.wait_all_tasks_blocked()
        with anyio.move_on_after(0.01):
            await use("c-gives-up")
        for _ in range(6):
            gate.release()
            await anyio.wait_all_tasks_blocked()
    assert order == ["a1", "a2", "b1", "a3", "b2", "a4"]


def test_a_lease_of_another_process_can_be_listed_and_released(cli, deploy_game):
    deploy_game()
    process, id = start_holder("hello")
    with process:
        eventually(lambda: id in stdout_of(cli, "leases", "list"))
        assert status_of(cli, "leases", "release", id) == 0
        assert json_output(cli, "leases", "list") == []
    assert status_of(cli, "leases", "release", id) == 2


@pytest.mark.parametrize("reply", [SLEEP_IN_A_SANDBOX, SLEEP_HOLDING_THE_GIL], ids=["in a sandbox", "hung"])
def test_a_killed_client_leaks_no_process(client, deploy_game, home, reply):
    deploy_game()
    process, _ = start_holder(reply)
    with process:
        time.sleep(1.5)
        started = descendants(process.pid)
        assert len(started) >= 3
        process.kill()
    eventually(lambda: not alive(started))
    assert client.leases() == []
    assert [str(version) for version in client.environments()] == ["default/game@1"]


def test_a_hung_container_is_reaped_after_its_holder_is_killed(client, deploy_game, home):
    need_image()
    deploy_game(f'image = "{IMAGE}"')
    process, _ = start_holder(SLEEP_HOLDING_THE_GIL)
    with process:
        time.sleep(1)
        [name] = (marker.stem for marker in home.glob("pools/*/*.podman"))
        process.kill()
    exists = partial(subprocess.run, ["podman", "container", "exists", name])
    assert exists().returncode == 0, "the hung container cannot notice that its input has ended"
    assert client.leases() == []
    assert exists().returncode == 1, "listing the leases removes the containers of dead pools"


def test_on_a_server_a_killed_clients_lease_expires(server, tmp_path):
    server("--capacity", 1)
    with Client() as client:
        client.deploy(write(tmp_path / "game"))
        process, id = start_holder("do time.sleep(600)")
        with process:
            assert [info.id for info in client.leases()] == [id]
            process.kill()
        with client.lease("default/game") as lease:
            assert [info.id for info in client.leases()] == [lease.id]


def test_a_killed_server_loses_no_version_and_leaks_no_process(server, tmp_path):
    running_server = server()
    with Client() as client:
        client.deploy(write(tmp_path / "game"))
        with client.lease("default/game") as lease:
            lease.reset(0, 0)
            process, _ = start_holder(SLEEP_IN_A_SANDBOX)
            with process:
                eventually(lambda: any("sleep" in child.name() for child in descendants(running_server.process.pid)))
                started = descendants(running_server.process.pid)
                running_server.kill()
                process.kill()
            eventually(lambda: not alive(started))
            running_server.start()
            with pytest.raises(Unavailable):
                lease.step("end a0")
            lease.reset(0, 0)
            assert lease.step("end a0").reward == 1.5
            assert [info.id for info in client.leases()] == [lease.id]


def test_a_version_deleted_from_under_a_lease_keeps_its_files_until_the_lease_ends(client, deploy_game, home):
    deploy_game()
    with client.lease("default/game") as lease:
        subprocess.run([*ROLLYARD, "envs", "delete", "default/game", "--force"], check=True)
        assert run_in_lease(lease, "result = os.path.exists('environment.py')") == "True"
    client.close()
    deploy_game()
    assert not list(home.glob("versions/*.partial"))


def test_an_instance_killed_as_it_starts_is_replaced(client, tmp_path):
    client.deploy(write(tmp_path / "game", f"{GAME}\ntime.sleep(1)"))

    def starting_instance_pid():
        return next((info.instance for info in client.leases() if info.state == "starting"), None)

    with client.lease("default/game") as lease, ThreadPoolExecutor() as threads:
        with pytest.raises(Unavailable):
            run_in_lease(lease, "import posix; posix._exit(1)")
        reset = threads.submit(lease.reset)
        os.kill(eventually(starting_instance_pid), signal.SIGKILL)
        assert reset.result().messages


def test_a_client_works_in_a_forked_child(client, deploy_game):
    deploy_game()
    program = """
import os, rollyard
assert rollyard.Client().environments()
if not os.fork():
    os._exit(len(rollyard.Client().environments()) + 6)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"7\n"
