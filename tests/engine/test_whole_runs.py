"""Whole runs in bfloat16: on a GPU, of a model with the layers of Qwen3-1.7B, and on a CPU, of a tiny one."""

import importlib
import re
import weakref
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
import transformers
from folders import letters
from paths import ROOT
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollyard import Client
from rollyard.config import Settings
from rollyard.engine.learning.interface import AdamParameters, Objective, TokenSequence
from rollyard.engine.learning.learner import LocalLearner
from rollyard.engine.model import loading

pytestmark = pytest.mark.slow

REAL_LAYERS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "initializer_range": 0.02,
}


@pytest.fixture(scope="module")
def settings(request, tmp_path_factory):
    """The settings of a run, with the folder of a model that has random weights."""
    device = torch.device(request.config.getoption("device"))
    is_tiny = device.type == "cpu"
    layers = {"initializer_range": 0.1} if is_tiny else REAL_LAYERS
    folder = tmp_path_factory.mktemp("model")
    with device:
        tiny.model("qwen3", vocab_size=len(tiny.tokenizer()), **layers).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    learning_rate = 1e-2 if is_tiny else 1e-4
    return {"model": str(folder), "device": str(device), "dtype": "bfloat16", "learning_rate": learning_rate}


def train(tmp_path, settings, **changes):
    return Client().train(letters(tmp_path / "letters", settings["model"]), **settings, **changes)


def test_a_run_learns_and_then_resumes_from_its_weights(tmp_path, settings):
    run = train(tmp_path, settings, max_steps=10, groups_per_batch=4)
    before = load_file(Path(run.weights, "adapter_model.safetensors"))
    resumed = Client().resume(run.id, max_steps=12)
    after = load_file(Path(resumed.weights, "adapter_model.safetensors"))

    rewards = [step["reward"] for step in Client().metrics(run.id)]
    assert len(rewards) == 12
    assert fmean(rewards[10:]) > rewards[0] + 0.2
    # Two steps of Adam move no weight by much more than twice the learning rate.
    assert max((after[name] - before[name]).abs().max() for name in before) < 4 * settings["learning_rate"]
    log = Path(run.folder, "log.txt").read_text()
    assert "disagree" not in log
    assert "paged attention does not work" not in log


@torch.no_grad()
def test_sampled_log_probabilities_are_near_the_stock_models_in_float32(tmp_path, settings):
    run = train(tmp_path, settings, max_steps=1, sampling={"max_tokens": 24})
    stock = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32)
    stock.to(settings["device"])
    gaps = []
    for episode in Client().episodes(run.id, fate="trained"):
        [turn] = episode["turns"]
        expected = tiny.stock_logprobs(stock, turn["added"], turn["sampled"]).cpu()
        gaps += (expected - torch.tensor(turn["logprobs"])).abs().tolist()
    assert len(gaps) > 100
    assert fmean(gaps) < 0.05
    assert max(gaps) < 0.3


class MemoryMeter(TorchDispatchMode):
    """Counts the bytes of the tensors that operations make, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live = 0
        self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self._seen.update(storages(args))
        result = function(*args, **kwargs or {})
        for storage in storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.live += nbytes
        self.peak = max(self.peak, self.live)


def storages(values):
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


@pytest.mark.anyio
async def test_memory_depends_on_the_micro_batch_and_not_on_the_batch_or_the_step(settings):
    model, _ = loading.load(Settings(**settings), trainable=True)
    learner = LocalLearner(model, micro_batch_tokens=256)

    async def measure_step(examples):
        batch = [[TokenSequence([3 + index] * 100, [4] * 28, [1.0] * 28)] for index in range(examples)]
        meter = MemoryMeter()
        await model.worker.run(meter.__enter__)
        try:
            await learner.forward_backward(batch, Objective(loss="cross_entropy"))
            await learner.optim_step(AdamParameters(learning_rate=1e-6), 1)
        finally:
            await model.worker.run(lambda: meter.__exit__(None, None, None))
        return meter

    await measure_step(1)  # makes the optimiser's state
    small = await measure_step(4)
    large = await measure_step(12)
    assert 0 < large.peak < 1.1 * small.peak
    assert large.live < 0.01 * large.peak


def test_the_gpu_benchmark_writes_its_table_when_run_small(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("sys.argv", ["gpu.py", "--device", "cpu", "--output", str(tmp_path / "table.md")])
    importlib.import_module("gpu").main()
    rows = re.findall(r"^\| (\w+) .* \*\*[\d.]+\*\* \|$", (tmp_path / "table.md").read_text(), re.MULTILINE)
    assert rows == ["Shared", "Diverse"]
