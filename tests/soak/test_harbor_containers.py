"""A soak test: a run on Harbor tasks, while its containers, their Podman clients and the run itself are killed."""

import random
import subprocess
import time
from contextlib import suppress
from functools import partial

import folders
import psutil
import pytest
from processes import alive, eventually
from programs import IMAGE, need_image
from soak import intact_files, shuffled, wait_for_two_more_steps

from rollyard import Client

ROUNDS = 5
FAULTS = ["container", "podman", "run"]
GROUP_SIZE = 2

ENVIRONMENT = """
from rollyard import harbor

class Solved:
    async def reset(self, episode):
        await episode.sandbox.run("echo solved > /answer")

env = harbor("tasks", world=Solved, tools=[], rewards=[lower_case])
"""
# Every episode has solved its task, so the reward is 1 unless a failure has been taken for a score.
TEST_SCRIPT = """#!/bin/bash
sleep 0.777  # time in which to kill it
if grep -q solved /answer; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""


def write_tasks(folder):
    """Write two tasks. The tests of one run in the agent's container, and those of the other in their own."""
    for mode in ("shared", "separate"):
        task_toml = f"artifacts = ['/answer']\n[verifier]\nenvironment_mode = '{mode}'"
        dockerfile = f"FROM {IMAGE}\nLABEL soak={folder}\n"
        files = {
            "task.toml": task_toml,
            "instruction.md": f"Do the {mode} task.",
            "environment/Dockerfile": dockerfile,
            "tests/test.sh": TEST_SCRIPT,
        }
        if mode == "separate":
            files["tests/Dockerfile"] = f"{dockerfile}COPY test.sh /tests/test.sh\n"
        for name, text in files.items():
            (folder / mode / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / mode / name).write_text(text)


def podman(*arguments):
    return subprocess.run(["podman", *arguments], capture_output=True, text=True)


def containers_of(tasks):
    """The names of the containers of these tasks' images, whether running or not."""
    listing = podman("ps", "--all", f"--filter=label=soak={tasks}", "--format={{.Names}}")
    listing.check_returncode()
    return listing.stdout.split()


def kill_during_tests(fault, tasks, rng):
    """Kill a container that is running its tests, or its Podman client. Returns whether there was one.

    The client is not killed earlier: while it creates a container, that leaves a process that Podman cannot find.
    """
    for name in shuffled(containers_of(tasks), rng):
        if "sleep 0.777" not in podman("top", name, "args").stdout:
            continue
        if fault == "container":
            return podman("kill", name).returncode == 0
        return kill_own_process(f"--name={name}")
    return False


def kill_own_process(argument):
    """Kill the process of this test whose command line has this argument. Returns whether there was one."""
    for process in alive(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            if argument in process.cmdline():
                process.kill()
                return True
    return False


@pytest.mark.long
def test_a_lost_container_is_never_a_score_and_none_is_left(tmp_path, tiny_model, home, monkeypatch):
    need_image()
    monkeypatch.setenv("ROLLYARD_SANDBOX", "podman")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = random.Random(0)
    folder = folders.letters(tmp_path / "terminal", tiny_model, ENVIRONMENT)
    tasks = folder / "tasks"
    write_tasks(tasks)
    client = Client()
    settings = {"max_steps": 100_000, "learning_rate": 1e-4, "group_size": GROUP_SIZE, "checkpoints": {"every": 3}}
    run_id = client.train(folder, detach=True, **settings).id
    try:
        resume_reasons = wait_for_two_more_steps(client, run_id)
        faults = shuffled(FAULTS * ROUNDS, rng)
        for fault in faults:
            time.sleep(rng.random())
            if fault == "run":
                assert kill_own_process("rollyard.jobs.background")
            else:
                eventually(partial(kill_during_tests, fault, tasks, rng), 120)
            resume_reasons += wait_for_two_more_steps(client, run_id)
    finally:
        run = client.stop(run_id)

    episodes = client.episodes(run_id)
    scored = [episode for episode in episodes if episode["reward"] is not None]
    assert {episode["grades"]["tests"]["value"] for episode in scored} == {1}
    assert [step["step"] for step in client.metrics(run_id)] == list(range(1, run.step + 1))
    assert len({(episode["step"], episode["task"]) for episode in episodes}) * GROUP_SIZE == len(episodes)
    num_retried = sum(bool(episode["retries"]) for episode in episodes)
    assert num_retried
    assert len(resume_reasons) == ROUNDS
    files = intact_files(home / "runs")
    eventually(lambda: not containers_of(tasks))
    print(
        f"{len(faults)} faults, {len(resume_reasons)} resumes, {len(files)} files; "
        f"episodes, retried, dropped: {[len(episodes), num_retried, len(episodes) - len(scored)]}"
    )
