"""The number of threads follows the cores that other processes leave free."""

import subprocess
import sys

import pytest
import tiny
import torch

from rollyard.engine.cpu import threads
from rollyard.engine.cpu.threads import CpuUse, ThreadLimiter, read_cpu_use
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.model.lora import LoraShape
from rollyard.engine.model.shared_base import with_adapter


class Machine:
    """A scripted machine of 8 cores, and the number of threads that torch has been told to use on it."""

    def __init__(self, monkeypatch, max_threads):
        self.use = CpuUse(8, 0, 0)
        self.threads = max_threads
        self.limiter = ThreadLimiter(max_threads)
        monkeypatch.setattr(threads, "read_cpu_use", lambda: self.use)
        monkeypatch.setattr(torch, "get_num_threads", lambda: self.threads)
        monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(self, "threads", count))

    def wait(self, load):
        self.use = CpuUse(8, self.use.seconds + 1, self.use.others_seconds + load)

    def threads_after_a_pass(self, load):
        with self.limiter.measuring():
            self.wait(load)
        return self.threads


def test_threads_are_given_up_and_taken_back(monkeypatch):
    machine = Machine(monkeypatch, max_threads=8)
    assert [machine.threads_after_a_pass(load) for load in (0.1, 0.7, 3, 8, 2, 0)] == [8, 7, 5, 1, 6, 8]


def test_the_users_own_limit_holds(monkeypatch):
    machine = Machine(monkeypatch, max_threads=4)
    assert [machine.threads_after_a_pass(load) for load in (0, 4, 6)] == [4, 4, 2]


def test_load_between_passes_does_not_count(monkeypatch):
    machine = Machine(monkeypatch, max_threads=8)
    machine.threads_after_a_pass(0)
    machine.wait(load=8)
    assert machine.threads_after_a_pass(0) == 8


@pytest.mark.slow
def test_another_process_counts_as_load():
    before = read_cpu_use()
    subprocess.run([sys.executable, "-Sc", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    assert read_cpu_use().others_seconds - before.others_seconds > 0.2


def test_an_adapter_that_is_made_on_a_busy_machine_gets_the_cores_back(monkeypatch):
    machine = Machine(monkeypatch, max_threads=8)
    base = LanguageModel(tiny.model("lfm2").requires_grad_(False))
    machine.threads = 1  # as after another adapter's passes, while other processes had every core
    model = with_adapter(base, LoraShape(2), seed=0)
    model.backbone.register_forward_hook(lambda *_: machine.wait(load=0))
    model.padded_states(torch.tensor([[3, 4]]))
    assert machine.threads == 8
