"""Training with a vLLM server as the sampler, against a fake one."""

import json
from pathlib import Path

import folders
import pytest
from peers.vllm import FakeVllm

from rollyard import Client


@pytest.fixture
def train(cli, serve, tmp_path, tiny_model):
    """A function that trains for three steps against a fake server, and returns the server and the run."""

    def train(fault=None, *flags):
        vllm = FakeVllm(tiny_model, fault)
        folder = folders.letters(tmp_path / "letters", tiny_model)
        sampling = "--sampling.url", serve(vllm, allow_get=True), "--sampling.temperature", 0.7
        _, out, _ = cli("train", folder, *sampling, "--max-steps", 3, *flags, "-o", "json")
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


def test_sampling_from_vllm_requires_lora(cli, tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "letters", tiny_model)
    status, _, err = cli("train", folder, "--sampling.url", "http://127.0.0.1:1", "--lora-rank", 0)
    assert status == 2
    assert "lora_rank above 0" in err
