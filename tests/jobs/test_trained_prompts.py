"""What goes with trained weights: their prompt settings, and their own tokenizer, chat template and stop tokens."""

import json
import logging
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from folders import demonstrations, write
from huggingface_hub.utils import are_progress_bars_disabled
from scripted import GO

from rollyard import Client, Environment, RollyardError, evaluate, train
from rollyard.chat.template import Template
from rollyard.engine.model import loading
from rollyard.engine.sampling.sampler import LocalSampler
from rollyard.store.prompting import Prompting, write_export

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_VARIABLES = "{{ mood }} {{ place }}\n" + TURNS
ENV = """
from rollyard import Environment

env = Environment([{"prompt": "Go."}], system_prompt="Its own.", rewards=[lambda episode: len(set(episode.reply))])
"""
SHORT = {"max_tokens": 2}
ONE_STEP = {"max_steps": 1, "groups_per_batch": 1, "group_size": 2, "lora_rank": 2}
OWN_TEMPLATE_PROMPT = "<|im_start|>user\nGo.<|eot_id|><|im_start|>assistant\n"


def token(text):
    return tiny.tokenizer().convert_tokens_to_ids(text)


def go():
    return Environment([{"prompt": "Go."}], rewards=[lambda episode: len(set(episode.reply))])


@pytest.fixture
def sampled(monkeypatch):
    """The requests that reach the sampler."""
    requests = []
    sample = LocalSampler.sample

    async def recording(self, request):
        requests.append(request)
        return await sample(self, request)

    monkeypatch.setattr(LocalSampler, "sample", recording)
    return requests


def last_prompt(requests):
    return tiny.tokenizer().decode(requests[-1].prompt)


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory, tiny_model):
    """A folder with an environment, the home of the run "first", and that run's two exports."""
    root = tmp_path_factory.mktemp("trained")
    folder = write(root / "env", ENV, **{"prompt.txt": "Be brief."})
    template = {"chat_template": WITH_VARIABLES, "mood": "calm", "place": "here"}
    sampling = SHORT | {"template": template, "tool_format": "qwen3_xml"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLYARD_HOME", str(root / "home"))
        patch.delenv("ROLLYARD_URL", raising=False)
        patch.delenv("ROLLYARD_DATABASE_URL", raising=False)
        prompt = folder / "prompt.txt"
        train(folder, name="first", model=tiny_model, system_prompt_file=prompt, sampling=sampling, **ONE_STEP)
        prompt.unlink()
        Client().export("first", root / "adapter")
        Client().export("first", root / "merged", merge=True)
    return root


@pytest.fixture
def trained(trained_once, home, monkeypatch):
    shutil.copytree(trained_once / "home", home)
    monkeypatch.chdir(trained_once)
    return trained_once


def prompt_with(system, variables="calm here"):
    return f"{variables}\n<|im_start|>system\n{system}<|eot_id|>{OWN_TEMPLATE_PROMPT}"


@pytest.mark.parametrize("model", ["first", "first@1", "./adapter", "./merged"])
def test_trained_weights_are_evaluated_as_they_were_prompted(trained, sampled, model):
    evaluate(trained / "env", model=model, sampling=SHORT)
    assert last_prompt(sampled) == prompt_with("Be brief.")


def test_a_checkpoint_that_is_named_by_its_path_is_evaluated_as_it_was_prompted(trained, sampled):
    evaluate(trained / "env", model=Client().run("first").weights, sampling=SHORT)
    assert last_prompt(sampled) == prompt_with("Be brief.")


@pytest.mark.parametrize("make", [shutil.copytree, lambda source, link: link.symlink_to(source)], ids=["copy", "link"])
def test_a_checkpoint_under_another_path_is_evaluated_as_it_was_prompted(trained, sampled, tmp_path, make):
    make(Client().run("first").weights, tmp_path / "mine")
    evaluate(trained / "env", model=str(tmp_path / "mine"), sampling=SHORT)
    assert last_prompt(sampled) == prompt_with("Be brief.")


def test_a_damaged_system_prompt_costs_only_itself(trained, sampled, tmp_path, caplog):
    Path(Client().run("first").folder, "system_prompt.txt").write_text("Be")
    for model in ("first", str(Client().export("first", tmp_path / "export"))):
        evaluate(trained / "env", model=model, sampling=SHORT)
        assert last_prompt(sampled) == prompt_with("Its own.")
    assert "system prompt cannot be used" in caplog.text


@pytest.mark.parametrize("name", ["system_prompt.txt", "settings.toml"])
def test_a_run_with_a_damaged_input_can_be_served_and_started_from(trained, cli, monkeypatch, name):
    async def do_nothing(*_):
        pass

    monkeypatch.setattr("rollyard.jobs.serve.serve", do_nothing)
    Path(Client().run("first").folder, name).write_text("#")
    assert cli("serve", "first", "--port", 0)[0] == 0
    assert train(go(), checkpoints={"start_from": "first"}, sampling=SHORT, **ONE_STEP).step == 1


@pytest.mark.parametrize("model", ["first", "./adapter"])
def test_what_the_user_gives_wins_key_by_key(trained, sampled, tmp_path, model):
    (tmp_path / "other.txt").write_text("Be long.")
    (tmp_path / "eval.toml").write_text('system_prompt_file = "other.txt"')
    evaluate(
        trained / "env", model=model, config=tmp_path / "eval.toml", sampling=SHORT | {"template": {"mood": "sad"}}
    )
    assert last_prompt(sampled) == prompt_with("Be long.", "sad here")


def test_a_system_prompt_of_none_leaves_the_environment_its_own(trained, sampled):
    evaluate(trained / "env", model="first", system_prompt_file=None, sampling=SHORT)
    assert last_prompt(sampled) == prompt_with("Its own.")


def test_a_runs_settings_come_before_those_of_a_train_toml_that_was_not_named(trained, sampled, tmp_path, caplog):
    settings = 'system_prompt_file = "other.txt"\nsampling.template.mood = "sad"'
    folder = write(tmp_path / "env", ENV, **{"train.toml": settings, "other.txt": "Be long."})
    evaluate(folder, model="first", sampling=SHORT)
    assert last_prompt(sampled) == prompt_with("Be brief.")
    assert "not as train.toml says" in caplog.text


@pytest.mark.parametrize("model", ["first", "./adapter"])
def test_trained_weights_are_served_as_they_were_prompted(trained, cli, monkeypatch, model):
    served = {}

    async def record(settings, name, key, preamble, *_):
        served.update(tool_format=settings.sampling.tool_format, preamble=preamble)

    monkeypatch.setattr("rollyard.jobs.serve.serve", record)
    cli("serve", model, "--preamble", "--port", 0)
    assert served == {"tool_format": "qwen3_xml", "preamble": [{"role": "system", "content": "Be brief."}]}


@pytest.mark.parametrize("start", ["first@1", "./adapter"])
def test_a_run_warns_of_the_settings_that_it_does_not_take_from_its_start(trained, caplog, start):
    train(go(), checkpoints={"start_from": start}, sampling=SHORT | {"tool_format": "auto"}, **ONE_STEP)
    [warning] = [message for message in caplog.messages if "does not take" in message]
    assert "system_prompt_file" in warning
    assert "tool_format" not in warning


@pytest.mark.parametrize("export", ["adapter", "merged"])
def test_an_export_gives_plain_transformers_the_prompt_and_stop_tokens_of_training(trained, export):
    [episode, _] = Client().episodes("first", step=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / export)
    prompt = tokenizer.apply_chat_template(episode["messages"][:2], add_generation_prompt=True)
    assert prompt["input_ids"] == episode["turns"][0]["added"]
    stop = transformers.GenerationConfig.from_pretrained(trained / export).eos_token_id
    assert set(stop) == {token("<|im_end|>"), token("<|eot_id|>")}


@pytest.mark.parametrize(
    ("template", "variables"),
    [
        (tiny.tokenizer("qwen3").chat_template, {"enable_thinking": False}),
        ("\n  {% if x %}{{ x | tojson }}{% endif %}", {"x": {"a": [1.5, True, "é🙂\n\\ '\"%}{{"], "b": {}}}),
        (
            "  {% macro m() %}{{ bos_token }}{{ documents }}{% endmacro %}{{ m() }}",
            {"bos_token": "B", "documents": [{}]},
        ),
        ({"default": "default {{ x }}", "short": "short {{ x }}"}, {"chat_template": "short", "x": 1}),
    ],
    ids=["qwen3", "values", "predefined", "named"],
)
def test_an_exported_template_needs_no_arguments_to_render_as_it_did_with_the_runs(tmp_path, template, variables):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    write_export(tmp_path, Prompting(template=variables), [])
    options = {"add_generation_prompt": True, "tokenize": False}
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(GO, **options)
    assert exported == tokenizer.apply_chat_template(GO, **options, **variables)


def test_a_template_from_the_settings_serves_a_tokenizer_that_has_none():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    assert Template(tokenizer, variables={"chat_template": TURNS}).render(GO, []) == OWN_TEMPLATE_PROMPT


# An adapter's own tokenizer


def adapter_in(folder, base, *, added=(), save_embeddings=False, **options):
    """Save an adapter with the template TURNS, any added tokens, and a stop token of its own. Returns its model."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "".join(added) + TURNS
    tokenizer.add_tokens(list(added))
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if added:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options))
    adapted.save_pretrained(folder, save_embedding_layers=save_embeddings)
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=[token("<|eom_id|>")]).save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize("removed", [[], ["tokenizer.json"], ["tokenizer.json", "tokenizer_config.json"]])
def test_an_adapter_is_evaluated_with_its_own_template_and_stop_tokens(tmp_path, tiny_model, sampled, removed):
    adapter_in(tmp_path / "adapter", tiny_model)
    for name in removed:
        (tmp_path / "adapter" / name).unlink()
    evaluate(go(), model=str(tmp_path / "adapter"), sampling=SHORT)
    assert last_prompt(sampled) == OWN_TEMPLATE_PROMPT
    assert token("<|eom_id|>") in sampled[-1].stop


def test_an_adapter_whose_tokenizer_has_no_template_gets_its_base_models(tmp_path, tiny_model):
    adapter_in(tmp_path, tiny_model)
    (tmp_path / "chat_template.jinja").unlink()
    assert loading.read_tokenizer_info(str(tmp_path)).tokenizer.chat_template == tiny.tokenizer().chat_template


def test_an_adapters_template_lasts_through_the_runs_that_start_from_it(tmp_path, tiny_model, sampled):
    adapter_in(tmp_path / "adapter", tiny_model)
    first = train(go(), checkpoints={"start_from": str(tmp_path / "adapter")}, sampling=SHORT, **ONE_STEP)
    assert last_prompt(sampled) == OWN_TEMPLATE_PROMPT
    train(go(), checkpoints={"start_from": first.id}, sampling=SHORT, **ONE_STEP)
    assert last_prompt(sampled) == OWN_TEMPLATE_PROMPT
    assert token("<|eom_id|>") in sampled[-1].stop


def test_demonstrations_are_written_in_the_template_of_the_adapter_that_a_run_starts_from(tmp_path, tiny_model):
    adapted = adapter_in(tmp_path / "adapter", tiny_model)
    data = demonstrations(tmp_path, [[*GO, {"role": "assistant", "content": "Hi"}]])
    run = train(method="sft", sft={"data": data}, checkpoints={"start_from": str(tmp_path / "adapter")}, max_steps=1)
    encode = tiny.tokenizer().encode
    expected = -tiny.stock_logprobs(adapted, encode(OWN_TEMPLATE_PROMPT), encode("Hi<|eot_id|>")).mean()
    assert Client().metrics(run.id)[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"save_embeddings": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=["saved", "trained"]
)
def test_an_adapters_added_tokens_have_the_embeddings_that_it_holds(tmp_path, tiny_model, sampled, options):
    torch.manual_seed(0)  # some random weights write </think>, and what precedes that is no part of the reply
    adapted = adapter_in(tmp_path / "adapter", tiny_model, added=["<berth>"], **options)
    replies = []
    environment = Environment([{"prompt": "Go."}], rewards=[lambda episode: replies.append(episode.reply) or 0])
    evaluate(environment, model=str(tmp_path / "adapter"), sampling={"max_tokens": 6, "temperature": 0})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    prompt = tokenizer.apply_chat_template(GO, add_generation_prompt=True, return_tensors="pt")
    assert sampled[0].prompt == prompt["input_ids"][0].tolist()
    generated = adapted.generate(**prompt, max_new_tokens=6, do_sample=False)[0, len(sampled[0].prompt) :]
    assert replies == [tokenizer.decode(generated)]


def test_added_tokens_without_embeddings_are_refused(tmp_path, tiny_model):
    adapter_in(tmp_path / "adapter", tiny_model, added=["<berth>"])
    with pytest.raises(RollyardError, match=r"no embeddings for.*<berth>"):
        evaluate(go(), model=str(tmp_path / "adapter"), sampling=SHORT)
    with pytest.raises(RollyardError, match=r"no embeddings for.*<berth>"):
        train(go(), checkpoints={"start_from": str(tmp_path / "adapter")}, sampling=SHORT, **ONE_STEP)


def test_an_adapter_for_a_model_of_another_size_is_refused(tmp_path, tiny_model):
    tiny.model("llama", hidden_size=64).save_pretrained(tmp_path / "wide")
    adapter_in(tmp_path / "adapter", tmp_path / "wide")
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": tiny_model}))
    with pytest.raises(RollyardError, match="does not fit its base model"):
        evaluate(go(), model=str(tmp_path / "adapter"), sampling=SHORT)


# The calling program


def process_state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": repr(np.random.get_state()),
        "random": random.getstate(),
        "threads": torch.get_num_threads(),
        "cuDNN attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "dtype": torch.get_default_dtype(),
        "warnings": list(warnings.filters),
        "logging": logging.getLogger("rollyard").level,
        "progress bars": (transformers.utils.logging.is_progress_bar_enabled(), are_progress_bars_disabled()),
    }


@pytest.mark.parametrize("job", ["train", "evaluate", "merge", "fail"])
def test_the_calling_programs_state_is_left_as_it_was(trained, tiny_model, tmp_path, job):
    torch.manual_seed(1234)
    before = process_state()
    if job == "train":
        train(go(), model=tiny_model, sampling=SHORT, **ONE_STEP)
    elif job == "evaluate":
        evaluate(go(), model="first", sampling=SHORT)
    elif job == "merge":
        Client().export("first", tmp_path / "merged", merge=True)
    else:
        with pytest.raises(RollyardError, match="no linear layer"):
            train(go(), model=tiny_model, lora_targets=["nothing"], **ONE_STEP)
    assert process_state() == before


def test_cudnn_attention_is_off_during_a_run(tiny_model):
    environment = Environment([{"prompt": "Go."}], rewards=[lambda _: float(torch.backends.cuda.cudnn_sdp_enabled())])
    assert torch.backends.cuda.cudnn_sdp_enabled()
    run = train(environment, model=tiny_model, sampling=SHORT, **ONE_STEP)
    assert Client().metrics(run.id)[0]["reward"] == 0


def test_an_adapters_first_weights_are_those_that_peft_draws_from_the_seed(tiny_model):
    environment = Environment([{"prompt": "Go."}], rewards=[lambda episode: 0])
    run = train(environment, model=tiny_model, seed=7, sampling=SHORT, **ONE_STEP)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    torch.manual_seed(7)
    expected = peft.get_peft_model_state_dict(
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    )
    torch.testing.assert_close(peft.load_peft_weights(run.weights, "cpu"), expected)
