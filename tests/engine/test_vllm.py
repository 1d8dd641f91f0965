"""Training with a vLLM server as the sampler, against the stand-in: with faults and settings that a test must choose."""

import json
import re
from contextlib import aclosing
from pathlib import Path

import checkpoints
import folders
import pytest
import tiny
from paths import ROOT
from peers.vllm import FakeVllm

from rollyard import Client
from rollyard.engine.model.lora import LoraShape, add_adapter
from rollyard.engine.sampling.vllm import VllmAdapter, VllmSampler
from rollyard.records import SampleRequest


@pytest.fixture
def train(cli, serve, tmp_path, tiny_model):
    """A function that trains against a fake server, and returns the server and the run."""

    def train(fault=None, *flags, model=tiny_model, steps=3, **server_options):
        vllm = FakeVllm(model, fault, **server_options)
        folder = folders.letters(tmp_path / "letters", model)
        sampling = "--sampling.url", serve(vllm, allow_get=True), "--sampling.temperature", 0.7
        _, out, _ = cli("train", folder, *sampling, "--max-steps", steps, *flags, "-o", "json")
        return vllm, json.loads(out)

    return train


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_each_version_is_loaded_under_a_new_name_and_the_trainer_agrees_with_it(train, staleness):
    vllm, run = train(None, "--max-staleness", staleness)
    steps = Client().metrics(run["id"])
    assert run["state"] == "completed"
    for step in steps:
        assert step["grad_norm"]
        assert (step["logprob_gap"] or 0) < 1e-4
        if staleness == 0:
            assert step["logprob_gap"] is not None
    assert [kind for kind, _ in vllm.events] == ["load", *["load", "unload"] * 3, "unload"]
    assert len({name for _, name in vllm.events}) == 4
    assert vllm.adapters == {}
    assert not Path(run["folder"], "adapters").exists()


@pytest.mark.slow
def test_a_server_that_has_restarted_gets_the_adapter_again(train):
    vllm, run = train("restarts")
    assert run["state"] == "completed"
    assert vllm.events[3] == vllm.events[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no logprobs", "omits log-probabilities"),
        ("base", "serves the base model in place of the adapter"),
        ("says base", "in place of the adapter"),
        ("raw", "--logprobs-mode processed_logprobs"),
        ("no runtime updates", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
    ],
)
def test_a_misconfigured_server_fails_the_run_with_its_cause(train, fault, cause):
    _, run = train(fault)
    assert run["state"] == "failed"
    assert cause in run["reason"]
    assert run["step"] <= 1


@pytest.mark.slow
def test_a_mixture_of_experts_trains_on_a_server_that_takes_stacked_adapters(train, tmp_path):
    model = checkpoints.save("qwen3_moe", tmp_path / "model")
    _, run = train(model=model, steps=1, enable_mixed_moe_lora_format=True)
    assert run["state"] == "completed", run["reason"]

    _, refused = train(model=model)
    assert refused["state"] == "failed"
    assert "--enable-mixed-moe-lora-format" in refused["reason"]


@pytest.mark.parametrize(("targets", "has_fused_experts"), [([], True), (["experts"], True), (["q_proj"], False)])
def test_only_an_adapter_of_experts_is_declared_as_stacked(tmp_path, targets, has_fused_experts):
    add_adapter(checkpoints.build("qwen3_moe"), LoraShape(2, targets=targets)).save_pretrained(tmp_path)
    assert VllmAdapter.read(tmp_path, 0).has_fused_experts == has_fused_experts


@pytest.mark.anyio
async def test_a_reply_that_the_server_caps_is_continued(serve, tiny_model):
    vllm = FakeVllm(tiny_model, max_new_tokens=3)
    async with aclosing(VllmSampler(serve(vllm), api_key=None, timeout=60)) as sampler:
        vllm.adapters["adapter"] = vllm.base
        sampler.adapter = VllmAdapter("adapter", 5)
        sample = await sampler.sample(SampleRequest([20, 21], max_tokens=8))
    assert sample.versions == [5] * 8
    assert sample.logprobs == pytest.approx(tiny.stock_logprobs(vllm.base, [20, 21], sample.tokens).tolist(), abs=1e-4)


def test_the_docs_say_how_to_start_a_server():
    page = (ROOT / "docs/scaling.md").read_text()
    section = page.split("\n## vLLM\n")[1].split("\n## ")[0]
    for fact in (
        "--api-server-count 1",
        "0.35 for Qwen3.5",
        "1, 8, 16, 32, 64, 128, 256, 320 or 512",
        "venv of its own",
    ):
        assert fact in section
    # Every flag that one of Rollyard's messages tells the user to set.
    for file in ("engine/sampling/vllm.py", "rl/training/logprob_check.py"):
        for flag in re.findall(r"--[a-z-]+|VLLM_\w+", (ROOT / "src/rollyard" / file).read_text()):
            assert flag in section


def test_sampling_from_vllm_requires_lora(cli, tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "letters", tiny_model)
    status, _, err = cli("train", folder, "--sampling.url", "http://127.0.0.1:1", "--lora-rank", 0)
    assert status == 2
    assert "lora_rank above 0" in err
