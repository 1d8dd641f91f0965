"""Checkpoints, and runs that are killed, extended, or short of disk."""

import asyncio
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from folders import letters
from processes import ROLLYARD, eventually
from programs import need
from safetensors.torch import load_file
from stored_runs import write_run

from rollyard import AsyncClient, Client, Environment, RollyardError
from rollyard.engine.learning.learner import LocalLearner

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
"""Which episodes share a forward pass depends on timing, and that moves a log-probability by about 1e-6."""

KILLING_ENV = """
import functools, signal, torch

def kill_at_call(function, calls):  # kills the process at that call of the function
    def wrapper(*args, **kwargs):
        nonlocal calls
        calls -= 1
        if calls == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if calls < 4 and function is lower_case:
            time.sleep(60)  # so that slow episodes are in flight
        return function(*args, **kwargs)
    return functools.wraps(function)(wrapper)

match os.environ.get("KILL"):
    case "in an episode":
        env = Environment(tasks, eval_tasks=tasks[:4], rewards=[kill_at_call(lower_case, 4 + 16 * 2 + 10)])
    case "in a checkpoint":
        torch.save = kill_at_call(torch.save, 2)
    case "in the last evaluation":
        env = Environment(tasks, eval_tasks=tasks[:4], rewards=[kill_at_call(lower_case, 4 + 16 * 6 + 4)])
"""
"""Added to an environment's source: it kills the run at the moment that the variable KILL names."""


def load_weights(run):
    return load_file(*Path(run.weights).glob("*.safetensors"))


def max_weight_difference(run, reference):
    """The largest absolute difference between the weights of two runs."""
    actual = load_weights(run)
    expected = load_weights(reference)
    return max((actual[name] - expected[name]).abs().max().item() for name in expected)


def history(run):
    """The id, task and seed of each of the run's episodes."""
    return [(episode["id"], episode["task"], episode["seed"]) for episode in Client().episodes(run.id)]


def assert_same_result(run, reference):
    assert run.state == "completed"
    assert run.step == reference.step
    assert [step["step"] for step in Client().metrics(run.id)] == list(range(1, run.step + 1))
    assert max_weight_difference(run, reference) < TOLERANCE


@pytest.mark.parametrize("moment", ["in an episode", "in a checkpoint", "in the last evaluation", "at random"])
def test_a_killed_run_resumes_to_the_same_weights_and_tasks(cli, tmp_path, tiny_model, monkeypatch, moment):
    folder = letters(tmp_path / "letters", tiny_model, KILLING_ENV)
    client = Client()
    steps = 30 if moment == "at random" else 6
    reference = client.train(folder, max_steps=steps, checkpoints={"every": 2})
    with monkeypatch.context() as patch:
        patch.setenv("KILL", moment)
        flags = ["--name", "killed", "--max-steps", str(steps), "--checkpoints.every", "2"]
        command = [*ROLLYARD, "train", folder, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            if moment == "at random":
                step = random.randint(1, 9)
                delay = random.uniform(0, 0.1)
                print(f"killed {delay} s after step {step}")
                next(line for line in process.stderr if line.startswith(f"step {step}"))
                time.sleep(delay)
                process.kill()
            process.communicate()
    killed = client.run("killed")
    assert process.returncode == -signal.SIGKILL
    assert killed.state == "failed"
    assert "process died" in killed.reason
    if moment == "in a checkpoint":
        names = sorted(path.name for path in Path(killed.folder, "checkpoints").iterdir())
        assert names == ["step-000002", "step-000004.partial"]

    assert cli("runs", "resume", "killed")[0] == 0
    run = client.run("killed")
    assert_same_result(run, reference)
    assert history(run) == history(reference)
    assert [report.step for report in run.evals] == [0, steps]


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 0, "learning_rate": 1e-3, "kl_coefficient": 0.1}], ids=str)
def test_a_finished_run_can_be_extended(cli, tmp_path, tiny_model, settings):
    folder = letters(tmp_path / "letters", tiny_model)
    client = Client()
    (tmp_path / "prompt.txt").write_text("Whisper.")
    settings = settings | {"system_prompt_file": tmp_path / "prompt.txt"}
    reference, short = (client.train(folder, max_steps=steps, **settings) for steps in (4, 2))
    (tmp_path / "prompt.txt").write_text("This has changed since.")
    assert "higher --max-steps" in cli("runs", "resume", short.id)[2]
    assert max_weight_difference(short, reference) > 10 * TOLERANCE
    assert_same_result(client.resume(short.id, max_steps=4), reference)


def test_the_latest_and_the_best_checkpoints_are_kept(cli, tmp_path, tiny_model):
    peaked = """
        played = iter(range(10**6))
        def peak(episode):  # held out, it is highest after step 2
            return -100 * abs(next(played) - 2) if episode.task.get("held") else 0
        env = Environment(tasks, eval_tasks=[{"prompt": "Go.", "held": True}], rewards=[lower_case, peak])
    """
    client = Client()
    run = client.train(letters(tmp_path / "letters", tiny_model, peaked), eval={"every": 1}, checkpoints={"keep": 2})
    kept = [(checkpoint.step, checkpoint.best) for checkpoint in client.checkpoints(run.id)]
    assert kept == [(2, True), (5, False), (6, False)]
    assert "but: best, last, 2, 5, 6" in cli("runs", "export", f"{run.id}@3", tmp_path / "out")[2]
    assert "step 2" in Path(client.export(f"{run.id}@best", tmp_path / "out"), "README.md").read_text()


def test_start_from_begins_with_another_runs_weights_and_outlasts_it(tmp_path, tiny_model):
    folder = letters(tmp_path / "letters", tiny_model)
    client = Client()
    first = client.train(folder, name="first")
    (folder / "train.toml").write_text("max_steps = 1\ngroups_per_batch = 1\n[sampling]\nmax_tokens = 4")
    second = client.train(folder, checkpoints={"start_from": "first"})
    assert second.evals[0].reward == first.evals[-1].reward != first.evals[0].reward
    assert second.model == tiny_model
    assert client.settings(second.id)["checkpoints"]["start_from"] == f"{first.id}@6"
    with pytest.raises(RollyardError, match="lora_rank = 4"):
        client.train(folder, lora_rank=8, checkpoints={"start_from": "first"})
    client.delete_run("first")
    assert client.resume(second.id, max_steps=2).state == "completed"


def test_a_run_on_a_python_object_cannot_be_resumed_or_detached(tiny_model):
    env = Environment([{"prompt": "Go."}], rewards=[lambda episode: len(episode.reply)])
    client = Client()
    run = client.train(env, model=tiny_model, max_steps=1, sampling={"max_tokens": 2})
    with pytest.raises(RollyardError, match="start_from"):
        client.resume(run.id, max_steps=2)
    with pytest.raises(RollyardError, match="another process"):
        client.train(env, detach=True)


FULL_DISK_PROGRAM = """
import json, os, sys, rollyard
client = rollyard.Client()
filler = os.environ["ROLLYARD_HOME"] + "/filler"
run = client.train(sys.argv[1], max_steps=2)
results = []
for room in (40_000, 0):  # free bytes: enough for a step's records but not for a checkpoint, and then none
    os.environ["ROOM"] = str(room)
    failed = client.resume(run.id, max_steps=3)
    results.append([client.run(run.id).state, failed.reason, os.listdir(run.folder + "/checkpoints")])
    os.remove(filler)
del os.environ["ROOM"]
results.append([client.resume(run.id).state, [step["step"] for step in client.metrics(run.id)]])
print(json.dumps(results))
"""
DISK_FILLING_ENV = """
def filling(episode):
    filler = os.environ["ROLLYARD_HOME"] + "/filler"
    if "ROOM" in os.environ and not os.path.exists(filler):
        disk = os.statvfs(os.environ["ROLLYARD_HOME"])
        with open(filler, "wb") as file:
            file.write(bytes(disk.f_bavail * disk.f_frsize - int(os.environ["ROOM"])))
    return lower_case(episode)

async def serially(episode):
    return filling(episode)

env = Environment(tasks, rewards=[serially])
"""


def test_a_full_disk_fails_the_run_and_leaves_the_last_checkpoint_whole(tmp_path, tiny_model, home):
    home.mkdir()
    with_small_disk = [need("bwrap"), "--dev-bind", "/", "/", "--size", str(8 << 20), "--tmpfs", home]
    command = [
        *with_small_disk,
        sys.executable,
        "-c",
        FULL_DISK_PROGRAM,
        letters(tmp_path / "letters", tiny_model, DISK_FILLING_ENV),
    ]
    at_checkpoint, at_records, resumed = json.loads(subprocess.check_output(command))
    for state, _, checkpoints in (at_checkpoint, at_records):
        assert state == "failed"
        assert checkpoints == ["step-000002"]
    assert "checkpoint of step 3 could not be written, with 0 MiB free" in at_checkpoint[1]
    assert re.fullmatch(r"The disk is full \(.*step-000003.jsonl.*\). Make room, and resume", at_records[1])
    resumed_state, resumed_steps = resumed
    assert resumed_state == "completed"
    assert resumed_steps == [1, 2, 3]


FORKING_ENV = """
parent = os.getpid()
print("pid", parent)
if not os.fork():  # a worker that outlives the run must not make the run look alive
    while os.getppid() == parent:
        time.sleep(0.1)
    time.sleep(40)
    os._exit(0)
"""


def test_a_detached_run_can_be_stopped_killed_and_resumed(cli, tmp_path, tiny_model):
    folder = letters(tmp_path / "letters", tiny_model, FORKING_ENV)
    client = Client()
    status, out, _ = cli("train", folder, "--max-steps", 100_000, "--checkpoints.every", 1000, "--detach")
    run_id = out.strip()
    try:
        assert status == 0
        assert client.run(run_id).state == "running"
        eventually(lambda: client.run(run_id).step >= 2, 90)
        assert cli("runs", "delete", run_id, "--force")[0] == 1
        assert cli("runs", "resume", run_id)[0] == 1
        stopped = client.stop(run_id)
        assert stopped.state == "stopped"
        assert [checkpoint.step for checkpoint in client.checkpoints(run_id)] == [stopped.step]

        client.resume(run_id, detach=True)
        eventually(lambda: client.run(run_id).step > stopped.step, 90)
        pid_line = list(client.logs(run_id, search="pid "))[-1]
        pid = int(pid_line.split()[-1])
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: "killed (Killed" in (client.run(run_id).reason or ""))
        assert [run.id for run in client.runs(state="failed")] == [run_id]
        os.killpg(pid, signal.SIGKILL)
    finally:
        client.stop(run_id)


def test_resuming_does_not_turn_a_failure_into_a_success(tmp_path, tiny_model):
    folder = letters(tmp_path / "letters", tiny_model, "env = Environment(tasks, rewards=[lambda episode: None])")
    failed = Client().train(folder, max_steps=3)
    resumed = Client().resume(failed.id)
    assert resumed.state == "failed"
    assert resumed.reason == failed.reason


@pytest.mark.anyio
async def test_a_cancellation_during_the_optimisers_step_trains_no_step_twice(tmp_path, tiny_model, monkeypatch):
    folder = letters(tmp_path / "letters", tiny_model)
    client = AsyncClient()
    apply = LocalLearner._step_optimizer
    loop = asyncio.get_running_loop()
    reference = await client.train(folder, max_steps=2)

    def cancelled_meanwhile(*arguments):
        norm = apply(*arguments)
        loop.call_soon_threadsafe(training.cancel)
        time.sleep(0.3)
        return norm

    with monkeypatch.context() as patch:
        patch.setattr(LocalLearner, "_step_optimizer", cancelled_meanwhile)
        training = asyncio.create_task(client.train(folder, max_steps=2, name="cut"))
        await asyncio.wait([training])
    stopped = await client.run("cut")
    assert stopped.state == "stopped"
    assert stopped.step == 1
    assert_same_result(await client.resume("cut"), reference)


def test_a_checkpoint_is_not_the_best_because_its_hard_environment_was_not_scored():
    folder = write_run("two", evals=[(1, "easy", [1, 1]), (1, "hard", [0, 1]), (2, "easy", [1, 1]), (2, "hard", [])])
    assert folder.best_step([1, 2]) == 1
