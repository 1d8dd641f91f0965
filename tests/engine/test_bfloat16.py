"""Computing in bfloat16: float32 logits, a bfloat16 KV cache, and how gaps between log-probabilities are judged."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from folders import letters

from rollyard import Client
from rollyard.engine.learning.packed_batch import PackedBatch
from rollyard.engine.model import float32_head
from rollyard.engine.model.language_model import LanguageModel
from rollyard.rl.training.logprob_check import describe_excess


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["frozen", "mixed precision"])
@pytest.mark.parametrize(
    ("architecture", "finish"),
    [
        ("llama", lambda x: x),
        ("mamba", lambda x: x),
        ("granite", lambda x: x / 4),
        ("gemma2", lambda x: 3 * (x / 3).tanh()),
    ],
    ids=["plain", "mamba", "scaled", "capped"],
)
def test_logits_are_not_rounded_to_bfloat16(monkeypatch, architecture, finish, weights, device):
    monkeypatch.setattr(float32_head, "_WEIGHTS_PER_CHUNK", 32 * 5)
    stock = tiny.model(architecture).bfloat16().to(device, weights)
    model = LanguageModel(stock, autocast=torch.bfloat16 if weights == torch.float32 else None)
    states = (4 * torch.randn(6, 32)).bfloat16().to(device, weights)
    expected = finish(states.double() @ stock.lm_head.weight.double().T).float()
    torch.testing.assert_close(model.logits(states), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.frozen_copy().logits(states), expected, atol=1e-4, rtol=0)


def test_the_float32_head_has_the_gradients_of_a_linear_layer(device):
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 20).to(device, torch.bfloat16)
    x = torch.randn(2, 3, 8).to(device, torch.bfloat16).requires_grad_()
    inputs = [x, layer.weight, layer.bias]
    found = torch.autograd.grad(float32_head.float32_linear(layer, x).square().sum(), inputs)
    expected = torch.autograd.grad(
        torch.nn.functional.linear(*(part.double() for part in inputs)).square().sum(), inputs
    )
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0.02)


def test_full_fine_tuning_caches_keys_and_values_in_bfloat16(device):
    in_float32 = LanguageModel(tiny.model("qwen3").to(device)).bytes_per_node
    mixed = LanguageModel(tiny.model("qwen3").to(device), autocast=torch.bfloat16).bytes_per_node
    keys_and_values = 2 * 2 * 2 * 8  # layers, keys and values, heads, width
    assert in_float32 - mixed >= 2 * keys_and_values


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2"])
@torch.no_grad()
def test_full_fine_tuning_of_a_hybrid_model_caches_keys_in_bfloat16(architecture, device):
    stock = tiny.model(architecture).to(device)
    ids = torch.tensor([[3, 4, 5, 6]], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        cache = stock.model(input_ids=ids[:, :3], use_cache=True).cache
        expected = stock.model(input_ids=ids[:, 3:], cache=cache, use_cache=True)[0]

    model = LanguageModel(stock, autocast=torch.bfloat16)
    cache = None
    for part in ids.split(3, 1):
        states, cache = model.padded_states(part, cache=cache, use_cache=True)
        assert cache.layers[1].keys.dtype == torch.bfloat16
    torch.testing.assert_close(states, expected)
    assert model.cache_support.decodes


@pytest.mark.parametrize(
    ("gaps", "is_float32", "is_too_large"),
    [
        ([0.01] * 999 + [0.6], False, False),
        ([0.01] * 999 + [3], False, True),
        ([0.15] * 100, False, True),
        ([0.15, 0.1], False, False),
        ([0.0, float("nan"), 0.0], False, True),
        ([0.0] * 999 + [0.002], True, True),
        ([5e-4] * 100, True, False),
        ([], True, False),
    ],
    ids=[
        "one rounded token",
        "one wrong token",
        "all a little wrong",
        "too few for a mean",
        "NaN",
        "float32",
        "float32 rounding",
        "none",
    ],
)
def test_gaps_are_judged_by_their_largest_and_their_mean(gaps, is_float32, is_too_large):
    assert (describe_excess(gaps, is_float32=is_float32) is not None) == is_too_large


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 0.15])
def test_check_and_a_run_report_a_small_gap_on_every_token(cli, tmp_path, tiny_model, monkeypatch, shift, device):
    logprobs = PackedBatch.logprobs
    monkeypatch.setattr(PackedBatch, "logprobs", lambda *arguments: logprobs(*arguments) - shift)
    folder = letters(tmp_path / "letters", tiny_model, "env = Environment(tasks, rewards=[lower_case])")
    _, out, _ = cli("check", folder, "-m", tiny_model, "--device", device, "--dtype", "bfloat16", "-o", "json")
    assert ("logprobs" in {finding["check"] for finding in json.loads(out)["findings"]}) == bool(shift)

    run = Client().train(folder, device=str(device), dtype="bfloat16", max_steps=2)
    assert Path(run.folder, "log.txt").read_text().count("The sampler and the learner disagree") == bool(shift)
