"""A soak test: real runs on a server, while each process and resource that they depend on fails in turn."""

import random
import re
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import folders
import methods
import psutil
import pytest
from paths import PEERS
from processes import eventually
from soak import FailingServer, Host, intact_files, shuffled, wait_for_two_more_steps

from rollyard import Client
from rollyard.config import Settings
from rollyard.rl.rollout.groups import training_order

pytestmark = pytest.mark.slow

ENVIRONMENT = """
import asyncio, sys
from rollyard import MCP, Sandbox

class Workspace:
    async def reset(self, episode):
        await episode.sandbox.run("sleep 1000 > /dev/null 2>&1 & echo $! > job")

def tool_worked(episode):
    return episode.calls[-1].error is None  # the model may have written a malformed call before it

async def sandbox_lasted(episode):
    await asyncio.sleep(0.2)  # time in which to kill it
    return (await episode.sandbox.run("kill -0 $(cat job) && cat notes.txt")).stdout == "From the repository."

def group_size(episodes):
    return [len(episodes)] * len(episodes)

env = Environment(
    tasks,
    eval_tasks=tasks[:1],
    world=Workspace,
    sandbox=lambda task: Sandbox(repository="repository", keep_processes=True),
    tools=[MCP(command=[sys.executable, "mcp_server.py"], tools=["count"])],
    rewards=[lower_case, tool_worked, sandbox_lasted],
    group_rewards=[group_size],
)
"""

NUM_TASKS = 10
GROUPS_PER_BATCH = 2
GROUP_SIZE = 4

# For each kind of process that is killed, a part of its command line that identifies it.
PROCESS_MARKERS = {
    "run": "rollyard.jobs.background",
    "instance": "rollyard.control.instances.main",
    "mcp": "mcp_server.py",
}
FAULTS = ["run", "instance", "mcp", "sandbox", "server", "postgresql", "disk"]


def inject_fault(server, fault, rng):
    """Kill one process of the given kind, or else cause one of the server's own faults."""
    if fault == "sandbox":
        eventually(lambda: kill_a_sandbox(server.host))
    elif fault in PROCESS_MARKERS:
        server.host.kill(PROCESS_MARKERS[fault], rng)
    else:
        server.inject_fault(fault, rng)


def kill_a_sandbox(host):
    """Kill process 1 of a sandbox that has started its job. Returns whether there was one."""
    for process in host.processes():
        with suppress(psutil.Error, OSError):  # its episode has just ended
            if process.cmdline() == ["sleep", "1000"]:
                next(filter(is_process_1, process.parents())).kill()
                return True
    return False


def is_process_1(process):
    """Whether a process is the first of its own PID namespace."""
    return re.search(r"(?m)^NSpid:.*\t1$", Path(f"/proc/{process.pid}/status").read_text())


def settings_of(kind, folder):
    """The settings of one of the three kinds of run."""
    common = {"max_steps": 100_000, "learning_rate": 1e-4, "group_size": GROUP_SIZE, "checkpoints": {"every": 3}}
    if kind == "demonstrations":  # each step waits for an evaluation, so this run needs a sandbox and an instance too
        sft = {"data": folder / "demonstrations.jsonl", "batch_size": 2}
        return common | {"method": "sft", "sft": sft, "eval": {"every": 1}}
    if kind == "teacher":
        return common | {
            "checkpoints": {"every": 3, "start_from": methods.EARLIER_RUN},
            "teacher": {"model": methods.EARLIER_RUN, "weight": 0.5},
            "curriculum": {"enabled": True},
            "credit": "turn",
        }
    return common


def assert_no_step_or_task_is_lost(kind, run, steps, episodes):
    """Check that a stopped run has each step once, and has played exactly the groups that its seed schedules."""
    assert run.state == "stopped"
    assert [step["step"] for step in steps] == list(range(1, run.step + 1))
    for episode in episodes:
        if episode["fate"] != "dropped":
            assert episode["grades"]["tool_worked"]["value"] == 1, episode["calls"]
            assert episode["grades"]["sandbox_lasted"]["value"] == 1
            assert episode["grades"]["group_size"]["value"] == (1 if episode["fate"] == "evaluated" else GROUP_SIZE)
    if kind == "demonstrations":  # the stop may have come during the last evaluation
        assert [report.step for report in run.evals if report.step < run.step] == list(range(run.step))
        return

    played = [episode for episode in episodes if episode["fate"] != "evaluated"]
    schedule = training_order([(SimpleNamespace(size=NUM_TASKS), 1)], Settings().seed)
    expected = [group for group in islice(schedule, GROUPS_PER_BATCH * run.step) for _ in range(GROUP_SIZE)]
    assert [episode["seed"] for episode in played] == [group.seed for group in expected]
    if kind == "teacher":  # whose curriculum chooses other tasks
        assert all(step["teacher_kl"] is not None for step in steps)
    else:
        assert [episode["task"] for episode in played] == [group.task for group in expected]


def assert_same_losses_as_without_faults(folder, steps):
    client = Client(url="")
    settings = settings_of("demonstrations", folder) | {"max_steps": len(steps), "eval": {"base_model": False}}
    undisturbed = client.metrics(client.train(folder, **settings).id)
    assert [step["loss"] for step in steps] == [step["loss"] for step in undisturbed]


@pytest.mark.parametrize(
    ("rounds", "kinds"),
    [(1, ["rewards"]), pytest.param(5, ["rewards", "demonstrations", "teacher"], marks=pytest.mark.long)],
    ids=["short", "long"],
)
def test_every_task_is_accounted_for_every_file_opens_and_nothing_is_left(
    rounds, kinds, tmp_path, tiny_model, postgres, venvs, monkeypatch
):
    monkeypatch.setenv("ROLLYARD_DATABASE_URL", postgres.new_database())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = random.Random(rounds)
    token = Client().create_token("soak").token
    folder = folders.letters(tmp_path / "letters", tiny_model, folders.forced_tool_calls("count") + ENVIRONMENT)
    (folder / "mcp_server.py").write_text((PEERS / "mcp_server.py").read_text())
    (folder / "repository").mkdir()
    (folder / "repository/notes.txt").write_text("From the repository.")
    methods.write_demonstrations(folder)

    with Host(tmp_path / "disk", venvs) as host:
        server = FailingServer(host, tiny_model, postgres)
        with Client(server.url, token) as client:
            if "teacher" in kinds:
                earlier = settings_of("demonstrations", folder) | {"max_steps": 2, "learning_rate": 0.01}
                client.train(folder, name=methods.EARLIER_RUN, **earlier)
            run_ids = [client.train(folder, detach=True, **settings_of(kind, folder)).id for kind in kinds]
            faults = shuffled(FAULTS * rounds, rng)
            resume_reasons = []
            for fault in [None, *faults]:  # the first pass only lets the runs get started
                time.sleep(rng.random())
                if fault:
                    inject_fault(server, fault, rng)
                for run_id in run_ids:
                    resume_reasons += wait_for_two_more_steps(client, run_id)
            runs = [client.stop(run_id) for run_id in run_ids]
            results = [(client.metrics(run_id), client.episodes(run_id)) for run_id in run_ids]
            assert client.leases() == []

        all_episodes = []
        for kind, run, (steps, episodes) in zip(kinds, runs, results, strict=True):
            assert_no_step_or_task_is_lost(kind, run, steps, episodes)
            if kind == "demonstrations":
                monkeypatch.delenv("ROLLYARD_DATABASE_URL")
                assert_same_losses_as_without_faults(folder, steps)
            all_episodes += episodes
        files = intact_files(host.home / "runs")

        num_retried = sum(bool(episode["retries"]) for episode in all_episodes)
        num_dropped = sum(episode["reward"] is None for episode in all_episodes)
        print(
            f"{len(faults)} faults, {len(resume_reasons)} resumes, {len(files)} files; "
            f"episodes, retried, dropped: {[len(all_episodes), num_retried, num_dropped]}",
            resume_reasons,
        )
        assert len(resume_reasons) >= rounds

        server.terminate()
        host.assert_no_process_is_left()
