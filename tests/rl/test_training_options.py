"""Settings for the optimiser, LoRA, the loss and warm starts, in whole runs of a tiny random model."""

from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from folders import letters
from safetensors.torch import load_file

from rollyard import Client, Environment, Reward, RollyardError, train
from rollyard.config import Settings
from rollyard.errors import InputError
from rollyard.rl.training.updates import adam_parameters


@pytest.fixture
def folder(tmp_path, tiny_model):
    return letters(tmp_path / "letters", tiny_model, "env = Environment(tasks, rewards=[lower_case])")


def metrics(run):
    return Client().metrics(run.id)


def weights(run):
    return load_file(*Path(run.weights).glob("*.safetensors"))


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_match_transformers_except_that_no_step_has_a_rate_of_zero(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    reference = transformers.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, warmup, 10)
    rates = [0.5 * reference.lr_lambdas[0](index) for index in range(10)]
    expected = [*rates[1 : warmup + 1], *rates[warmup:]]
    settings = Settings(learning_rate=0.5, max_steps=10, optimizer={"schedule": schedule, "warmup_steps": warmup})
    assert [adam_parameters(settings, step).learning_rate for step in range(1, 11)] == pytest.approx(expected)


def test_the_adapter_has_the_alpha_and_the_layers_that_were_asked_for(folder):
    run = train(folder, max_steps=2, lora_alpha=8, lora_targets=["q_proj", "down_proj"])
    assert {name.split(".")[-3] for name in weights(run)} == {"q_proj", "down_proj"}
    assert peft.PeftConfig.from_pretrained(run.weights).lora_alpha == 8
    assert all(step["logprob_gap"] < 1e-4 for step in metrics(run))
    with pytest.raises(InputError, match=r'no linear layer "v_prj".*v_proj'):
        train(folder, lora_targets=["q_proj", "v_prj"])
    with pytest.raises(InputError, match="head"):
        train(folder, lora_targets=["q_proj", "lm_head"])


def test_several_updates_per_batch_take_that_many_steps_of_adam(folder):
    one = train(folder, max_steps=2, groups_per_batch=4, loss="ppo", updates_per_batch=1)
    four = train(folder, max_steps=2, groups_per_batch=4, loss="ppo", updates_per_batch=4)
    state = torch.load(Path(four.weights, "optimizer.pt"))["state"]
    assert {int(parameter_state["step"]) for parameter_state in state.values()} == {8}
    assert metrics(four)[0]["trained_tokens"] == metrics(one)[0]["trained_tokens"]
    assert [step["version"] for step in metrics(four)] == [0, 1]
    assert all(step["logprob_gap"] < 1e-4 < step["drift"] for step in metrics(four))


@pytest.mark.slow
def test_the_kl_reference_can_be_where_the_run_began_even_after_a_resume(folder):
    train(folder, max_steps=4, name="first")
    settings = {"checkpoints": {"start_from": "first"}, "kl_coefficient": 0.1}
    assert metrics(train(folder, max_steps=1, **settings))[0]["kl"] > 0.01
    whole, short = (train(folder, max_steps=steps, kl_reference="start", **settings) for steps in (2, 1))
    first, second = (step["kl"] for step in metrics(whole))
    assert first < 1e-6 < second
    assert metrics(Client().resume(short.id, max_steps=2))[1]["kl"] == pytest.approx(second, rel=1e-2)


CUSTOM_FUNCTIONS = """
import statistics

def reinforce(logprobs, sampled_logprobs, advantages):
    return -advantages * logprobs

def from_mean(rewards):
    return [reward - statistics.mean(rewards) for reward in rewards]

def best_only(rewards):
    return [reward == max(rewards) for reward in rewards]

def too_few(rewards):
    return rewards[1:]
"""


@pytest.mark.slow
def test_a_users_functions_come_from_a_file_or_from_python(folder):
    (folder / "own.py").write_text(CUSTOM_FUNCTIONS)
    namespace = {}
    exec(CUSTOM_FUNCTIONS, namespace)
    built_in = train(folder, max_steps=1)
    from_python = train(folder, max_steps=1, loss=namespace["reinforce"], advantage=namespace["from_mean"])
    settings = folder / "train.toml"
    settings.write_text('loss = "own.py:reinforce"\nadvantage = "own.py:from_mean"\n' + settings.read_text())
    from_file = train(folder, max_steps=1)
    for run in (from_python, from_file):
        assert metrics(run)[0]["grad_norm"] == pytest.approx(metrics(built_in)[0]["grad_norm"], rel=1e-3)
        assert metrics(run)[0]["loss"] != pytest.approx(metrics(built_in)[0]["loss"], abs=1e-3)
    assert Client().resume(from_file.id, max_steps=2).state == "completed"
    with pytest.raises(RollyardError, match="was a Python object"):
        Client().resume(from_python.id, max_steps=2)

    best_only = train(folder, max_steps=1, advantage=namespace["best_only"])
    assert {episode["advantage"] for episode in Client().episodes(best_only.id)} == {0, 1}


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("loss", "grpo", 'For GRPO, set loss = "ppo"'),
        ("loss", "absent.py:reinforce", "no file"),
        ("loss", "own.py:reinforc", "reinforce"),
        ("loss", "own.py:from_mean", "function of .logprobs, sampled_logprobs, advantages"),
        ("advantage", "own.py:too_few", "one finite number for each"),
    ],
)
def test_an_unusable_custom_function_raises_an_error_that_says_why(folder, monkeypatch, key, name, message):
    (folder / "own.py").write_text(CUSTOM_FUNCTIONS)
    monkeypatch.chdir(folder)
    with pytest.raises(RollyardError, match=message):
        train(folder, **{key: name})


def save_adapter(model, folder, **config):
    """Save a random LoRA adapter with plain peft, and return the adapted model."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)
    lora = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | config)
    adapted = peft.get_peft_model(stock, lora).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("config", [{}, {"use_rslora": True}, {"layers_to_transform": [1]}], ids=str)
def test_a_run_starts_from_the_peft_adapter_that_it_is_given(folder, tmp_path, tiny_model, config):
    adapted = save_adapter(tiny_model, tmp_path / "adapter", **config)
    run = train(folder, max_steps=1, checkpoints={"start_from": str(tmp_path / "adapter")})
    [turn] = Client().episodes(run.id)[0]["turns"]
    expected = tiny.stock_logprobs(adapted, turn["added"], turn["sampled"]).tolist()
    assert turn["logprobs"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "linear layers"),
        ({"r": 2}, "lora_rank = 2"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_would_be_trained_wrongly_is_refused(folder, tmp_path, tiny_model, config, message):
    save_adapter(tiny_model, tmp_path / "adapter", **config)
    with pytest.raises(InputError, match=message):
        train(folder, checkpoints={"start_from": str(tmp_path / "adapter")})


def test_an_adapter_of_another_model_is_refused(folder, tmp_path):
    tiny.model("llama", hidden_size=16).save_pretrained(tmp_path / "other")
    save_adapter(tmp_path / "other", tmp_path / "adapter")
    with pytest.raises(InputError, match="made for another model"):
        train(folder, checkpoints={"start_from": str(tmp_path / "adapter")})


@pytest.mark.parametrize(
    ("value", "maximum", "reason", "diagnosis"),
    [
        (0.5, 0.5, "Nothing was learned", "nothing_learned"),
        (0, 0, "Nothing was learned", "nothing_learned"),
        (2, 10, "No signal", "too_hard"),
    ],
)
def test_a_declared_maximum_decides_what_is_full_reward(tiny_model, value, maximum, reason, diagnosis):
    env = Environment([{"prompt": "Go."}], rewards=[Reward(lambda episode: value, max=maximum)])
    run = Client().train(env, model=tiny_model, patience=4, group_size=2, sampling={"max_tokens": 1})
    assert run.reason.startswith(reason)
    assert Client().diagnosis(run.id)[0].name == diagnosis
