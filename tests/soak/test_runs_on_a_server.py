"""A soak test: real runs on a server, while each process and resource that they depend on fails in turn."""

import json
import os
import random
import re
import subprocess
import time
import tomllib
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import folders
import httpx
import methods
import psutil
import pytest
import torch
from paths import PEERS
from processes import ROLLYARD, alive, eventually, free_port
from programs import need
from safetensors.torch import load_file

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

DISK_BYTES = 256 << 20
NUM_TASKS = 10
GROUPS_PER_BATCH = 2
GROUP_SIZE = 4

# For each kind of process that is killed, a part of its command line that identifies it.
PROCESS_MARKERS = {
    "run": "rollyard.jobs.background",
    "instance": "rollyard.control.instances.main",
    "mcp": "mcp_server.py",
    "server": "--slots",
}
FAULTS = ["run", "instance", "mcp", "sandbox", "server", "postgresql", "disk"]


class SandboxedServer:
    """`rollyard server` in bubblewrap, with its home on a small tmpfs.

    It has its own PID namespace, so every process that it starts can be found, even after its parent has died.
    """

    def __init__(self, home, venvs, model, postgres):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._postgres = postgres
        home.mkdir()
        command = [need("bwrap"), "--dev-bind", "/", "/"]
        command += ["--size", DISK_BYTES, "--tmpfs", home]
        command += ["--bind", venvs, home / "cache/venvs"]
        command += ["--unshare-pid", "--proc", "/proc", "--die-with-parent"]
        # For root, bubblewrap covers parts of /proc, and the kernel then lets no sandbox inside mount one of its own.
        setup = "mount -t proc proc /proc" if os.getuid() == 0 else ":"
        command += ["sh", "-c", f'{setup}; while read _; do "$@" & done', "sh"]  # a server for each line of input
        command += [*ROLLYARD, "server", "--port", port, "--slots", 3, "--model", model]
        variables = os.environ | {"ROLLYARD_HOME": str(home), "ROLLYARD_SANDBOX": "bubblewrap"}
        self.bwrap = subprocess.Popen([str(part) for part in command], stdin=subprocess.PIPE, bufsize=0, env=variables)
        self.start_server()
        shell = self.processes()[1]
        self.home = Path(f"/proc/{shell.pid}/root{home}")  # the tmpfs, as seen from outside the sandbox

    def processes(self, marker=None):
        """The live processes in the sandbox or, with `marker`, the Python ones whose command line contains it."""
        found = []
        for process in alive(psutil.Process(self.bwrap.pid).children(recursive=True)):
            with suppress(psutil.Error):
                if marker is None or (any(marker in part for part in process.cmdline()) and "python" in process.name()):
                    found.append(process)
        return found

    def start_server(self):
        def is_healthy():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/v1/health").is_success

        self.bwrap.stdin.write(b"\n")
        eventually(is_healthy, 90)

    def inject_fault(self, fault, rng):
        """Restart the database, fill the disk for a while, or kill one process of the given kind."""
        if fault == "postgresql":
            self._postgres.stop()
            time.sleep(1)
            self._postgres.start()
        elif fault == "disk":
            with suppress(OSError):
                (self.home / "filler").write_bytes(bytes(DISK_BYTES))
            time.sleep(2)
            (self.home / "filler").unlink()
        elif fault == "sandbox":
            eventually(self._kill_a_sandbox)
        else:
            victim = rng.choice(eventually(lambda: self.processes(PROCESS_MARKERS[fault])))
            victim.kill()
            eventually(lambda: not alive([victim]))
            if fault == "server":
                self.start_server()

    def _kill_a_sandbox(self):
        """Kill process 1 of a sandbox that has started its job. Returns whether there was one."""
        for process in self.processes():
            with suppress(psutil.Error, OSError):  # its episode has just ended
                if process.cmdline() == ["sleep", "1000"]:
                    next(filter(is_process_1, process.parents())).kill()
                    return True
        return False

    def terminate_server(self):
        def only_server():
            found = self.processes(PROCESS_MARKERS["server"])
            return found[0] if len(found) == 1 else None

        eventually(only_server).terminate()


def is_process_1(process):
    """Whether a process is the first of its own PID namespace."""
    return re.search(r"(?m)^NSpid:.*\t1$", Path(f"/proc/{process.pid}/status").read_text())


def wait_for_two_more_steps(client, run_id):
    """Wait until a run has taken two more steps, resuming it whenever it ends. Returns the reasons why it ended."""
    end_reasons = []
    steps_taken = 0
    last_step = client.run(run_id).step

    def has_advanced():
        nonlocal steps_taken, last_step
        run = client.run(run_id)
        if run.state not in ("queued", "running"):
            end_reasons.append(run.reason)
            client.resume(run_id, detach=True)
        steps_taken += max(0, run.step - last_step)  # a resume goes back to the last checkpoint
        last_step = run.step
        if steps_taken >= 2:
            return True
        time.sleep(0.2)
        return False

    eventually(has_advanced, 240)
    return end_reasons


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


def assert_is_intact(file):
    """Check that a file is not a leftover temporary one, and that it parses as the format that its suffix names."""
    assert file.suffix != ".partial"
    match file.suffix:
        case ".json":
            json.loads(file.read_text())
        case ".jsonl":
            for line in file.read_text().splitlines():
                json.loads(line)
        case ".toml":
            tomllib.loads(file.read_text())
        case ".safetensors":
            load_file(file)
        case ".pt":
            torch.load(file)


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
    server = SandboxedServer(tmp_path / "disk", venvs, tiny_model, postgres)

    try:
        with Client(server.url, token) as client:
            if "teacher" in kinds:
                earlier = settings_of("demonstrations", folder) | {"max_steps": 2, "learning_rate": 0.01}
                client.train(folder, name=methods.EARLIER_RUN, **earlier)
            run_ids = [client.train(folder, detach=True, **settings_of(kind, folder)).id for kind in kinds]
            faults = rng.sample(FAULTS * rounds, len(FAULTS) * rounds)
            resume_reasons = []
            for fault in [None, *faults]:  # the first pass only lets the runs get started
                time.sleep(rng.random())
                if fault:
                    server.inject_fault(fault, rng)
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
        files = [file for file in (server.home / "runs").rglob("*") if file.is_file()]
        for file in files:
            assert_is_intact(file)

        num_retried = sum(bool(episode["retries"]) for episode in all_episodes)
        num_dropped = sum(episode["reward"] is None for episode in all_episodes)
        print(
            f"{len(faults)} faults, {len(resume_reasons)} resumes, {len(files)} files; "
            f"episodes, retried, dropped: {[len(all_episodes), num_retried, num_dropped]}",
            resume_reasons,
        )
        assert len(resume_reasons) >= rounds

        server.terminate_server()
        eventually(lambda: [process.name() for process in server.processes()] == ["bwrap", "sh"])
    finally:
        server.bwrap.kill()
        server.bwrap.wait()
