"""A soak test: an evaluation that is stored on a server, while it and all that the server depends on fail in turn."""

import os
import random
import signal
import subprocess
import time

import folders
import pytest
from processes import ROLLYARD, eventually
from soak import FailingServer, Host, intact_files, shuffled

from rollyard import Client

ROUNDS = 3
FAULTS = ["SIGKILL", "SIGINT", "server", "postgresql", "disk"]
NUM_TASKS = 2000
NAME = "soak"

# While the file `slow` exists, tasks end at a pace that leaves time for the faults.
ENVIRONMENT = f"""
import asyncio, pathlib

lock = asyncio.Lock()

async def pace(episode):
    async with lock:
        if pathlib.Path(__file__).with_name("slow").exists():
            await asyncio.sleep(0.2)
    return 0

held_out = [dict(prompt=f"Task {{index}}.") for index in range({NUM_TASKS})]
env = Environment(tasks, eval_tasks=held_out, rewards=[lower_case, pace])
"""


def replies(episodes):
    return sorted((episode["task"], episode["messages"][-1]["content"]) for episode in episodes)


@pytest.mark.long
def test_each_task_is_stored_once_with_the_reply_that_it_has_without_faults(
    tmp_path, tiny_model, postgres, venvs, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = random.Random(0)
    folder = folders.letters(tmp_path / "letters", tiny_model, ENVIRONMENT)
    command = [*ROLLYARD, "eval", folder, "--name", NAME, "--num-tasks", str(NUM_TASKS)]
    subprocess.run(command, check=True, capture_output=True)
    expected = replies(Client().episodes(NAME))
    assert len(expected) == NUM_TASKS

    monkeypatch.setenv("ROLLYARD_DATABASE_URL", postgres.new_database())
    token = Client().create_token("soak").token
    (folder / "slow").touch()
    with Host(tmp_path / "disk", venvs) as host:
        server = FailingServer(host, tiny_model, postgres)
        client = Client(server.url, token)
        variables = os.environ | {"ROLLYARD_URL": server.url, "ROLLYARD_TOKEN": token}
        process = subprocess.Popen(command, env=variables)
        try:
            [evaluation] = eventually(lambda: client.runs(evaluations=True), 90)

            def wait_for_more_tasks():
                stored = client.run(evaluation.id).step
                eventually(lambda: client.run(evaluation.id).step > stored, 90)

            faults = shuffled(FAULTS * ROUNDS, rng)
            for fault in faults:
                wait_for_more_tasks()
                time.sleep(2 * rng.random())
                if fault.startswith("SIG"):
                    process.send_signal(signal.Signals[fault])
                    process.wait(30)
                    eventually(lambda: client.run(evaluation.id).state != "running", 60)
                    process = subprocess.Popen([*command, "--resume", evaluation.id], env=variables)
                else:
                    server.inject_fault(fault, rng)
            wait_for_more_tasks()
            (folder / "slow").unlink()
            assert process.wait(240) == 0
        finally:
            process.kill()

        finished = client.run(evaluation.id)
        assert finished.state == "completed"
        assert finished.evals[0].episodes == NUM_TASKS
        assert replies(client.episodes(evaluation.id)) == expected
        print(f"{len(faults)} faults, {len(intact_files(host.home / 'runs'))} files")
        server.terminate()
        host.assert_no_process_is_left()
