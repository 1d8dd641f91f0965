"""Multimodal models and mixtures of experts: how they load, which layers get an adapter, and what is saved."""

import json
import re
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import anyio
import checkpoints
import httpx
import peft
import pytest
import tiny
import torch
import transformers
from folders import letters
from learners import assert_close
from safetensors.torch import load_file
from transformers.integrations import moe
from transformers.models.auto import tokenization_auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from rollyard import Client
from rollyard.base import http_server
from rollyard.config import Settings
from rollyard.control import models
from rollyard.engine.learning.interface import TokenSequence
from rollyard.engine.learning.packed_batch import PackedBatch
from rollyard.engine.model import loading, lora
from rollyard.engine.model.lora import LoraShape, add_adapter
from rollyard.errors import InputError
from rollyard.jobs.serve import serve

ATTENTION = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"}
DENSE = ATTENTION | {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}
EXPERTS = {"mlp.experts", "mlp.experts.base_layer"}
SHARED_EXPERT = {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"}
SEQUENCES = [TokenSequence([20, 21, 22], [23, 24, 25, 26, 27]), TokenSequence([20, 21, 22], [23, 30, 31])]
SMALL = {"groups_per_batch": 1, "group_size": 4}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives the folder of a tiny model of a type."""
    return cache(lambda model_type: checkpoints.save(model_type, tmp_path_factory.mktemp(model_type)))


def environment(tmp_path, model):
    return letters(
        tmp_path / "letters", model, "env = Environment(tasks, rewards=[lambda e: sum(e.reply.encode()) % 97])"
    )


def plain(folder, adapter=None):
    """A model as plain transformers loads it, by the class that its config names, and with peft's adapter on it."""
    [class_name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model, loaded = getattr(transformers, class_name).from_pretrained(
        folder, output_loading_info=True, use_kernels=False
    )
    assert not loaded["missing_keys"]
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def logprobs(model):
    return PackedBatch(SEQUENCES, padded=model.needs_padding).logprobs(model, 1)


def plain_logprobs(stock):
    return torch.cat([tiny.stock_logprobs(stock, sequence.context, sequence.targets) for sequence in SEQUENCES])


def adapted_layers(model_type, targets=()):
    """The rank of each layer that gets an adapter, by the layer's name in the saved weights."""
    adapter = add_adapter(checkpoints.build(model_type), LoraShape(2, targets=targets))
    weights = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
    experts = 4
    return {
        name.removesuffix(".lora_A.weight"): len(weight) / experts if ".experts" in name else len(weight)
        for name, weight in weights.items()
        if "lora_A" in name
    }


def within_text_layer(name):
    return re.sub(r"^base_model\.model\.(model\.(language_model\.)?|language_model\.model\.)layers\.\d\.", "", name)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("model_type", [*checkpoints.MULTIMODAL, *checkpoints.MIXTURES])
def test_a_model_trains_on_the_tree_and_plain_peft_loads_its_adapter(published, tmp_path, model_type, exact):
    model, _ = loading.load(Settings(model=published(model_type), lora_rank=2, **exact), trainable=True)
    assert (model.why_padded is None) == (model_type != "qwen3_5")
    for parameter in model.trained_parameters:
        torch.nn.init.normal_(parameter, std=0.03)
    model.save(tmp_path)
    found = logprobs(model)
    found.sum().backward()

    stock = plain(published(model_type), tmp_path)
    stock.set_requires_grad("default")
    expected = plain_logprobs(stock)
    expected.sum().backward()
    assert_close(found, expected)
    stock_gradients = [parameter.grad for parameter in stock.parameters() if parameter.requires_grad]
    for parameter, gradient in zip(model.trained_parameters, stock_gradients, strict=True):
        torch.testing.assert_close(parameter.grad.cpu(), gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("model_type", "targets", "expected"),
    [
        ("gemma3", [], DENSE),
        ("gemma3", ["q_proj"], {"self_attn.q_proj"}),
        ("mistral3", [], DENSE),
        ("qwen3_moe", [], ATTENTION | EXPERTS),
        ("gpt_oss", [], ATTENTION | EXPERTS),
        ("qwen3_vl_moe", [], ATTENTION | EXPERTS),
        ("qwen2_moe", [], ATTENTION | EXPERTS | SHARED_EXPERT),
        ("qwen3_moe", ["q_proj", "k_proj", "v_proj", "o_proj"], ATTENTION),
        ("qwen3_moe", ["experts"], EXPERTS),
        ("gpt_oss", ["up_proj"], EXPERTS),
        ("qwen2_moe", ["shared_expert.up_proj"], {"mlp.shared_expert.up_proj"}),
        ("llama4", [], ATTENTION | {name.replace("mlp", "feed_forward") for name in SHARED_EXPERT}),
    ],
    ids=lambda value: "" if isinstance(value, set) else str(value),
)
def test_the_text_models_linear_layers_and_experts_get_the_stated_rank(model_type, targets, expected):
    ranks = adapted_layers(model_type, targets)
    assert {within_text_layer(name) for name in ranks} == expected
    assert set(ranks.values()) == {2}


def test_the_experts_adapter_is_saved_in_the_layout_that_vllm_reads():
    """There, `experts.base_layer` is the gate and up projection, and A is (experts * rank, inputs) in any model."""
    for model_type, width in (("qwen3_moe", 24), ("gpt_oss", 48)):
        adapter = add_adapter(checkpoints.build(model_type), LoraShape(2))
        weights = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
        shapes = {name.split("experts.")[1]: weight.shape for name, weight in weights.items() if "experts" in name}
        assert shapes == {
            "base_layer.lora_A.weight": (8, 32),
            "base_layer.lora_B.weight": (2 * width, 8),
            "lora_A.weight": (8, width),
            "lora_B.weight": (32, 8),
        }


@pytest.mark.parametrize(("model_type", "target"), [("gemma3", "fc1"), ("qwen3_moe", "gate"), ("llama4", "router")])
def test_a_target_in_a_tower_or_a_router_is_refused(model_type, target):
    with pytest.raises(InputError, match=f'no linear layer "{target}" that can have an adapter'):
        adapted_layers(model_type, [target])


def test_an_adapter_of_the_shared_experts_is_not_loaded_onto_the_others(tmp_path):
    targets = [f"shared_expert.{name}" for name in ("gate_proj", "up_proj", "down_proj")]
    saved = add_adapter(checkpoints.build("qwen2_moe", num_hidden_layers=7), LoraShape(2, targets=targets))
    saved.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(checkpoints.build("qwen2_moe", num_hidden_layers=7), tmp_path)
    assert loaded.state_dict().keys() == saved.state_dict().keys()


def adapted_experts(model_type, device, dtype=torch.float32):
    """The first layer's experts with a random adapter, and the arguments of a call to them."""
    adapter = add_adapter(checkpoints.build(model_type).to(device, dtype), LoraShape(3, alpha=6))
    experts = adapter.model.model.layers[0].mlp.experts
    for name, parameter in experts.named_parameters():
        if parameter.requires_grad or "bias" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    chosen = torch.tensor([[3, 0], [0, 1], [1, 3], [0, 3], [3, 1]])  # expert 2 gets no token
    arguments = [torch.randn(5, 32, dtype=dtype), chosen, torch.rand(5, 2, dtype=dtype)]
    return adapter, experts, [argument.to(device) for argument in arguments]


@pytest.mark.parametrize("product", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_adapted_experts_compute_what_pefts_own_do(monkeypatch, model_type, product, device):
    adapter, experts, arguments = adapted_experts(model_type, device)
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: product)
    found = experts(*arguments)
    with adapter.disable_adapter():
        assert_close(experts(*arguments), experts.get_base_layer()(*arguments))
    del experts.forward, experts.base_layer.forward
    assert_close(found, experts(*arguments))


def test_bfloat16_does_not_round_away_a_small_update_of_the_experts(device):
    _, experts, arguments = adapted_experts("qwen3_moe", device, torch.bfloat16)
    experts.base_layer.lora_B["default"].weight.data.zero_()
    experts.lora_B["default"].weight.data *= 1e-3
    # Every output is the difference of two equal terms, so only the update is left.
    base = experts.get_base_layer()
    base.gate_up_proj.data = base.gate_up_proj.data[:, :1].expand_as(base.gate_up_proj).contiguous()
    base.down_proj.data = torch.tensor([1, -1], dtype=torch.bfloat16, device=device).repeat(4, 32, 12)
    found = experts(*arguments)
    del experts.forward, experts.base_layer.forward
    expected = experts.float()(arguments[0].float(), arguments[1], arguments[2].float())
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_a_quantized_model_is_dequantized_to_be_trained(tmp_path, monkeypatch, method, exact):
    stock = checkpoints.save_quantized(method, tmp_path)
    for quantizer in (Mxfp4HfQuantizer, FineGrainedFP8HfQuantizer):  # as on a GPU that has the format's kernels
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    model, _ = loading.load(Settings(model=str(tmp_path), lora_rank=0, **exact), trainable=True)
    assert_close(logprobs(model), plain_logprobs(stock))
    assert models._count_parameters(tmp_path) == stock.num_parameters()
    model.save(tmp_path / "saved")
    assert_close(plain_logprobs(plain(tmp_path / "saved")), plain_logprobs(stock))


async def served_reply(settings, messages):
    """The greedy reply of `rollyard serve`, run in this process."""
    listener, url = http_server.listen("127.0.0.1", 0)
    is_ready = anyio.Event()
    async with anyio.create_task_group() as tasks, httpx.AsyncClient() as http:
        tasks.start_soon(serve, settings, "m", None, [], listener, is_ready.set)
        await is_ready.wait()
        request = {"model": "m", "messages": messages, "max_tokens": 6, "temperature": 0}
        response = await http.post(f"{url}/v1/chat/completions", json=request, timeout=60)
        tasks.cancel_scope.cancel()
    return response.json()["choices"][0]["message"]["content"]


def plain_reply(stock, messages):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    generated = stock.generate(input_ids=prompt, max_new_tokens=6, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(generated[0, prompt.shape[1] :], skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "rank"), [("mistral3", 0), ("qwen3_vl", 2), ("idefics3", 2), ("qwen2_moe", 2)])
def test_a_run_resumes_is_served_and_exports_a_model_of_the_original_class(
    published, tmp_path, model_type, rank, exact
):
    base = shutil.copytree(published(model_type), tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"do_resize": false}')
    client = Client()
    run = client.train(environment(tmp_path, base), lora_rank=rank, max_steps=1, **SMALL, **exact)
    run = client.resume(run.id, max_steps=2)
    assert all(step["logprob_gap"] < 1e-4 for step in client.metrics(run.id))

    exported = plain(client.export(run.id, tmp_path / "export", merge=True))
    assert type(exported) is type(plain(base))
    trained = plain(base, run.weights) if rank else plain(run.weights)
    assert_close(plain_logprobs(exported), plain_logprobs(trained))
    assert not torch.allclose(plain_logprobs(exported), plain_logprobs(plain(base)), atol=1e-2)
    assert (tmp_path / "export" / "preprocessor_config.json").exists() == (model_type in checkpoints.MULTIMODAL)

    messages = [{"role": "user", "content": "Task 0."}]
    assert (
        anyio.run(served_reply, Settings(model=run.weights, **exact), messages)
        == plain_reply(trained, messages).strip()
    )


def as_the_first_release(patch):
    """Load every model as a causal one, and leave the choice of layers to peft."""
    patch.setattr(loading, "_auto_class", lambda *_: transformers.AutoModelForCausalLM)
    patch.setattr(lora, "_choose_layers", lambda *_: {"target_modules": "all-linear"})


def weights(run):
    return load_file(*Path(run.weights).glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "rank"), [("gemma3", 2), ("qwen3_moe", 2), ("gpt_oss", 2), ("qwen3_5", 2), ("qwen3_5", 0)]
)
def test_a_run_with_other_layers_or_of_the_text_class_resumes_as_it_was(published, tmp_path, model_type, rank, exact):
    folder = environment(tmp_path, published(model_type))
    client = Client()
    with pytest.MonkeyPatch.context() as patch:
        as_the_first_release(patch)
        short, reference = (client.train(folder, lora_rank=rank, max_steps=steps, **SMALL, **exact) for steps in (1, 2))
    resumed = client.resume(short.id, max_steps=2)
    torch.testing.assert_close(weights(resumed), weights(reference), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_moe", "qwen3_5"])
def test_an_adapter_of_all_that_peft_calls_linear_starts_a_run_and_merges(published, tmp_path, model_type, exact):
    base = transformers.AutoModelForCausalLM.from_pretrained(published(model_type))
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(base, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    start = {"start_from": str(tmp_path / "adapter")}
    run = Client().train(environment(tmp_path, published(model_type)), max_steps=1, checkpoints=start, **SMALL, **exact)
    [turn] = Client().episodes(run.id)[0]["turns"]
    expected = tiny.stock_logprobs(adapted, turn["added"], turn["sampled"]).tolist()
    assert turn["logprobs"] == pytest.approx(expected, abs=1e-4)

    loading.merge(tmp_path / "adapter", tmp_path / "merged")
    assert_close(plain_logprobs(plain(tmp_path / "merged")), plain_logprobs(adapted))


def test_a_chat_template_that_only_the_processor_has_is_used(published, tmp_path):
    folder = shutil.copytree(published("idefics3"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    assert loading.read_tokenizer_info(str(folder)).tokenizer.chat_template == "{{ messages[0].content }}"


@pytest.mark.parametrize("model_type", ["t5", "bart", "vit", "distilbert"])
def test_a_model_that_is_not_a_decoder_gets_a_short_error(tmp_path, model_type):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError) as raised:
        loading.load(Settings(model=str(tmp_path)), trainable=True)
    reason = f"is of type {model_type}, which is not a decoder-only language model: choose a chat model"
    assert str(raised.value) == f'model "{tmp_path}" {reason}'


def test_a_model_that_reads_in_both_directions_is_refused(tmp_path):
    config = transformers.BertConfig(**tiny.BASE_CONFIG | {"vocab_size": 300})
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="attend to later ones"):
        loading.load(Settings(model=str(tmp_path)), trainable=True)


def test_the_tokenizer_has_its_template_even_if_mistral_common_is_installed(published, tmp_path, monkeypatch):
    folder = shutil.copytree(published("mistral3"), tmp_path / "model")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral3", "MistralCommonBackend")
    assert loading.read_tokenizer_info(str(folder)).tokenizer.chat_template == tiny.tokenizer().chat_template


def test_no_kernel_is_fetched_from_the_hub(tiny_model, exact):
    model, _ = loading.load(Settings(model=tiny_model, **exact), trainable=True)
    assert not model.hf_model.use_kernels


def test_weights_are_read_onto_the_device_and_not_moved_there(tiny_model, monkeypatch):
    monkeypatch.setattr(loading, "pick_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(torch.nn.Module, "to", lambda *_, **__: pytest.fail("the model was moved"))
    monkeypatch.setattr(
        loading, "LanguageModel", lambda hf_model, **_: SimpleNamespace(stock=hf_model, needs_padding=False)
    )
    model, _ = loading.load(Settings(model=tiny_model), trainable=True)
    assert {tensor.device.type for tensor in (*model.stock.parameters(), *model.stock.buffers())} == {"meta"}


@pytest.mark.real_model
@pytest.mark.long
def test_smolvlm_takes_a_real_step_as_a_text_model(tmp_path, exact):
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    run = Client().train(environment(tmp_path, model), max_steps=1, sampling={"max_tokens": 12}, **SMALL, **exact)

    [step] = Client().metrics(run.id)
    assert step["logprob_gap"] < 1e-3
    [turn] = Client().episodes(run.id, fate="trained")[0]["turns"]
    assert re.search(r"User: Task \d\.", transformers.AutoTokenizer.from_pretrained(model).decode(turn["added"]))
    weights = load_file(Path(run.weights, "adapter_model.safetensors"))
    assert all("text_model" in name for name in weights)
    assert all(weight.any() for weight in weights.values())
