"""A soak test: a client of Tinker's SDK trains, while it or `rollyard tinker` is killed, or the disk fills.

Both run where there is no network, since by default the SDK calls its maker's servers.
"""

import json
import random
import sys
import time

import pytest
from paths import PEERS
from processes import ROLLYARD, eventually
from soak import Host, intact_files, shuffled

ROUNDS = 5
FAULTS = ["client", "server", "disk"]
CLIENT_MARKER = "tinker_client.py"
SERVER_MARKER = "--model"


class Training:
    """A server and its client on a `Host`."""

    def __init__(self, host, model, log):
        self._host = host
        self._model = model
        self._log = log
        self.client_starts = 0
        log.touch()
        self.start_server()

    def start_server(self):
        self._host.start(*ROLLYARD, "tinker", "--model", self._model)

    def steps(self):
        complete_lines = self._log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in complete_lines]

    def wait_for_steps(self, count):
        """Wait until this many steps have been saved, and start the client whenever it is not running."""

        def has_advanced():
            if not self._host.processes(CLIENT_MARKER):
                self.client_starts += 1
                self._host.start(sys.executable, PEERS / CLIENT_MARKER, "http://127.0.0.1:8000", self._model, self._log)
                eventually(lambda: self._host.processes(CLIENT_MARKER))
            return len(self.steps()) >= count

        eventually(has_advanced, 240)


@pytest.mark.long
def test_every_saved_state_opens_and_training_goes_as_without_faults(tmp_path, tiny_model, venvs, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rng = random.Random(0)
    faults = shuffled(FAULTS * ROUNDS, rng)
    with Host(tmp_path / "disk", venvs, has_network=False) as host:
        training = Training(host, tiny_model, tmp_path / "steps.jsonl")
        training.wait_for_steps(2)
        for fault in faults:
            time.sleep(rng.random())
            if fault == "disk":
                host.fill_disk(2)
            elif fault == "client":
                host.kill(CLIENT_MARKER, rng)
            else:
                host.kill(SERVER_MARKER, rng)
                training.start_server()
            training.wait_for_steps(len(training.steps()) + 3)
        host.kill(CLIENT_MARKER, rng)
        host.kill(SERVER_MARKER, rng)
        host.assert_no_process_is_left()
        steps = training.steps()
        states = set((host.home / "tinker").glob("*/weights/step-*"))  # with any that the client never heard of
        assert {host.home / "tinker" / step["path"].removeprefix("tinker://") for step in steps} <= states
        files = []
        for folder in states:
            assert (folder / "adapter_model.safetensors").is_file()
            files += intact_files(folder)

    with Host(tmp_path / "other-disk", venvs, has_network=False) as host:
        undisturbed = Training(host, tiny_model, tmp_path / "undisturbed.jsonl")
        undisturbed.wait_for_steps(len(steps))
    for found, expected in zip(steps, undisturbed.steps(), strict=False):
        assert found["tokens"] == expected["tokens"]
        assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-5)
    assert training.client_starts == 1 + len(faults)
    print(f"{len(faults)} faults, {training.client_starts - 1} resumes, {len(steps)} steps, {len(files)} files")
