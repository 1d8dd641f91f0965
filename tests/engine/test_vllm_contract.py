"""What Rollyard relies on in a vLLM server. It runs against the stand-in, or the server at ROLLYARD_TEST_VLLM_URL.

That server must be started as docs/scaling.md says, and see this machine's temporary folder at the same path. Its model
is also loaded here, as the reference. Set ROLLYARD_TEST_VLLM_DTYPE=bfloat16 unless it computes in float32.
"""

import json
import os
import secrets
import shutil
from contextlib import aclosing
from functools import cache
from statistics import fmean

import folders
import httpx
import peft
import pytest
import tiny
import torch
import transformers
from peers.vllm import FakeVllm

from rollyard import Client, RollyardError
from rollyard.engine.learning.interface import TokenSequence
from rollyard.engine.model.lora import LoraShape, add_adapter
from rollyard.engine.sampling.vllm import VllmAdapter, VllmSampler
from rollyard.engine.sampling.vllm_teacher import VllmTeacher
from rollyard.records import SampleRequest

pytestmark = pytest.mark.anyio

REAL_URL = os.environ.get("ROLLYARD_TEST_VLLM_URL")
IS_FLOAT32 = os.environ.get("ROLLYARD_TEST_VLLM_DTYPE") != "bfloat16"
MAX_GAP = 1e-3 if IS_FLOAT32 else 1
MAX_MEAN_GAP = 1e-3 if IS_FLOAT32 else 0.08
PROMPT = list(range(20, 180))
"""Longer than a block of vLLM's prefix cache."""


class Server:
    """A vLLM server, real or not, with a plain HTTP client for it."""

    def __init__(self, url):
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self.key = os.environ.get("VLLM_API_KEY")
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {self.key}"} if self.key else {}, timeout=300
        )
        base = self.listing()[0]
        self.name = base["id"]
        self.model = base["root"]
        self.max_model_len = base["max_model_len"]

    def listing(self):
        return self.http.get("models").raise_for_status().json()["data"]

    def adapter_names(self):
        return {model["id"] for model in self.listing() if model["parent"]}

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def complete(self, prompt, **options):
        return self.post("completions", model=self.name, prompt=prompt, return_token_ids=True, **options)


@pytest.fixture
def vllm(serve, tiny_model):
    server = Server(REAL_URL or serve(FakeVllm(tiny_model, max_model_len=256), allow_get=True))
    yield server
    server.http.close()


@pytest.fixture
async def sampler(vllm):
    async with aclosing(VllmSampler(vllm.url, api_key=vllm.key, timeout=300)) as sampler:
        yield sampler


@pytest.fixture
def new_adapter(vllm, tmp_path):
    """A function that saves a random adapter, on the layers that training picks, as the given version."""

    def new_adapter(version):
        torch.manual_seed(version)
        adapter = add_adapter(load_model(vllm.model), LoraShape(rank=4, alpha=8))
        for name, parameter in adapter.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
        folder = tmp_path / f"contract-{secrets.token_hex(4)}"
        adapter.save_pretrained(folder, save_embedding_layers=False)
        return VllmAdapter.read(folder, version)

    return new_adapter


def load_model(name):
    """A stock model, of the class that its checkpoint names."""
    [architecture] = transformers.AutoConfig.from_pretrained(name).architectures
    return getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)


@cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def mean_gap(vllm, adapter, request, sample):
    """How far a sample's log-probabilities are from those of stock transformers and peft."""
    stock = peft.PeftModel.from_pretrained(load_model(vllm.model), adapter.path)
    expected = tiny.stock_logprobs(stock, request.prompt, sample.tokens, request.temperature).tolist()
    return fmean(abs(found - wanted) for found, wanted in zip(sample.logprobs, expected, strict=True))


@pytest.mark.parametrize("temperature", [0.7, 2])
async def test_logprobs_are_the_adapters_at_the_temperature_with_no_tail_cut(vllm, sampler, new_adapter, temperature):
    adapter = new_adapter(1)
    await sampler.publish(adapter)
    request = SampleRequest(PROMPT, max_tokens=24, temperature=temperature, seed=2**63 - 1)
    sample = await sampler.sample(request)
    assert sample.versions == [1] * 24
    assert mean_gap(vllm, adapter, request, sample) < MAX_MEAN_GAP


async def test_top_logprobs_are_the_likeliest_tokens_and_the_least_top_p_takes_the_first(vllm, sampler, new_adapter):
    adapter = new_adapter(1)
    await sampler.publish(adapter)
    sample = await sampler.sample(SampleRequest(PROMPT, max_tokens=4, top_logprobs=2))
    narrowed = await sampler.sample(SampleRequest(PROMPT, max_tokens=1, top_p=0))
    stock = peft.PeftModel.from_pretrained(load_model(vllm.model), adapter.path)
    logprobs = stock(input_ids=torch.tensor([PROMPT + sample.tokens[:-1]])).logits[0, -4:].detach().log_softmax(-1)
    for found, expected in zip(sample.top_logprobs, logprobs, strict=True):
        assert list(found.values()) == pytest.approx(expected.topk(2).values.tolist(), abs=MAX_GAP)
        assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=MAX_GAP)
    assert logprobs[0, narrowed.tokens[0]].item() == pytest.approx(logprobs[0].max().item(), abs=MAX_GAP)


async def test_a_new_version_replaces_the_old_one_and_what_was_cached_for_it(vllm, sampler, new_adapter):
    others = vllm.adapter_names()
    old, new = new_adapter(1), new_adapter(2)
    request = SampleRequest(PROMPT, max_tokens=16)
    await sampler.publish(old)
    await sampler.sample(request)
    await sampler.publish(new)
    sample = await sampler.sample(request)
    assert sample.versions == [2] * 16
    assert mean_gap(vllm, new, request, sample) < MAX_MEAN_GAP
    assert mean_gap(vllm, old, request, sample) > MAX_MEAN_GAP
    assert vllm.adapter_names() - others == {new.name}


async def test_a_seed_decides_a_reply_and_a_stop_token_is_its_last(sampler, new_adapter):
    await sampler.publish(new_adapter(1))
    whole = await sampler.sample(SampleRequest(PROMPT, max_tokens=8, temperature=2, seed=1))
    other = await sampler.sample(SampleRequest(PROMPT, max_tokens=8, temperature=2, seed=2))
    stop = whole.tokens[3]
    stopped = await sampler.sample(SampleRequest(PROMPT, max_tokens=8, stop=frozenset([stop]), temperature=2, seed=1))
    assert other.tokens != whole.tokens
    assert stopped.tokens == whole.tokens[: whole.tokens.index(stop) + 1]


async def test_a_reply_goes_past_an_end_of_sequence_token_that_the_request_does_not_stop_at(vllm, sampler, new_adapter):
    tokenizer = tokenizer_of(vllm.model)
    eos = tokenizer.eos_token_id
    chat = [{"role": "user", "content": "Say hi."}, {"role": "assistant", "content": "Hi!"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    prompt = tokenizer.encode(text[: text.rindex("Hi!") + len("Hi!")], add_special_tokens=False)
    await sampler.publish(new_adapter(1))
    for seed in range(100):  # a trained model ends here at once, and a tiny random one by chance
        sample = await sampler.sample(SampleRequest(prompt, max_tokens=16, seed=seed))
        assert len(sample.tokens) == 16
        if eos in sample.tokens[:-1]:
            return
    pytest.fail("the model never sampled its end-of-sequence token")


async def test_an_adapter_that_the_server_has_lost_is_loaded_again(vllm, sampler, new_adapter):
    adapter = new_adapter(1)
    await sampler.publish(adapter)
    vllm.post("unload_lora_adapter", lora_name=adapter.name).raise_for_status()
    assert vllm.post("unload_lora_adapter", lora_name=adapter.name).status_code == 404
    sample = await sampler.sample(SampleRequest(PROMPT, max_tokens=2))
    assert sample.versions == [1, 1]


async def test_two_clients_may_load_one_adapter(vllm, sampler, new_adapter):
    adapter = new_adapter(1)
    await sampler.publish(adapter)
    async with aclosing(VllmSampler(vllm.url, api_key=vllm.key, timeout=300)) as second:
        await second.publish(adapter)
        assert adapter.name in vllm.adapter_names()
    assert adapter.name not in vllm.adapter_names()


async def test_an_adapter_that_the_server_cannot_see_is_refused(sampler, new_adapter):
    adapter = new_adapter(1)
    shutil.rmtree(adapter.path)
    with pytest.raises(RollyardError, match=r"answered 404.*where it can read"):
        await sampler.publish(adapter)


async def test_an_adapter_of_too_high_a_rank_is_refused(sampler, new_adapter, tmp_path):
    adapter = new_adapter(1)
    config = tmp_path / adapter.name / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 1024}))
    with pytest.raises(RollyardError, match=r"answered 500.*max_lora_rank.*--max-lora-rank"):
        await sampler.publish(adapter)


async def test_the_context_length_is_exactly_what_the_server_takes(vllm, sampler, new_adapter):
    await sampler.publish(new_adapter(1))  # so that an adapter is listed too
    length = await sampler.context_length()
    [choice] = vllm.complete([20] * (length - 1), max_tokens=5).raise_for_status().json()["choices"]
    assert len(choice["token_ids"]) == 1
    assert vllm.complete([20] * length, max_tokens=1).status_code == 400
    assert vllm.complete([20] * (length + 1), max_tokens=1).status_code == 400


def test_a_temperature_above_two_is_refused(vllm):
    assert vllm.complete([20], temperature=2.1).status_code == 400


@pytest.fixture
def train(cli, vllm, tmp_path):
    """A function that trains through the server, with more code for the environment, and returns the run."""

    def train(steps, extra=""):
        folder = folders.letters(tmp_path / "letters", vllm.model, extra)
        flags = "--sampling.url", vllm.url, "--sampling.temperature", 0.7, "--group-size", 4, "--max-steps", steps
        _, out, _ = cli("train", folder, *flags, "-o", "json")
        return json.loads(out)

    return train


@pytest.mark.slow
def test_the_trainer_agrees_with_the_server_after_each_update(vllm, train):
    others = vllm.adapter_names()
    run = train(2, "env = Environment(tasks, rewards=[lambda episode: sum(map(ord, episode.reply)) % 97 / 97])")
    assert run["state"] == "completed", run["reason"]
    gaps = [step["logprob_gap"] for step in Client().metrics(run["id"])]
    print("logprob_gap:", gaps)
    assert len(gaps) == 2
    assert max(gaps) < MAX_GAP
    assert vllm.adapter_names() == others


@pytest.mark.slow
def test_an_episode_ends_at_the_servers_length_when_that_is_under_the_limit(vllm, train):
    extra = f"""
        from rollyard import Limits, Step

        class Verbose:
            def reset(self, episode):
                return "Go."

            def step(self, reply):
                return Step("1 " * {vllm.max_model_len})

        limits = Limits(turns=2, tokens={8 * vllm.max_model_len})
        env = Environment(tasks, world=Verbose, rewards=[lower_case], limits=limits)
    """
    run = train(1, extra)
    assert run["state"] == "completed", run["reason"]
    assert {episode["outcome"] for episode in Client().episodes(run["id"])} == {"token_limit"}


async def test_a_teacher_gets_the_models_own_ids_and_log_probabilities(vllm):
    stock = load_model(vllm.model)
    tokenizer = tokenizer_of(vllm.model)
    turns = [TokenSequence(PROMPT[:100], PROMPT[100:110]), TokenSequence(PROMPT[:150], PROMPT[150:])]
    async with aclosing(VllmTeacher(vllm.url, None, api_key=vllm.key, timeout=300)) as teacher:
        assert await teacher.encode("Two words") == tokenizer.encode("Two words", add_special_tokens=False)
        [logprobs] = await teacher.logprobs([turns])
    expected = [each.item() for turn in turns for each in tiny.stock_logprobs(stock, turn.context, turn.targets)]
    assert logprobs == pytest.approx(expected, abs=MAX_GAP)
