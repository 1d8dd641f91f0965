"""Whole runs on demonstrations, with a tiny random model."""

import json
import os
import shutil
from pathlib import Path

import folders
import httpx
import openai
import peft
import pytest
import torch
import transformers
from processes import ModelServer
from safetensors.torch import load_file

from rollyard import Client, RollyardError, train
from rollyard.sft.method import SupervisedFineTuning

IGNORED_LABEL = -100
SYSTEM = {"role": "system", "content": "Be brief."}
ENV_WITH_SYSTEM_PROMPT = (
    "env = Environment(tasks, eval_tasks=tasks[:4], rewards=[lower_case], system_prompt='Be brief.')"
)


def conversation(index):
    """A short demonstration. Replies vary in length, and every fourth demonstration has two turns."""
    messages = [
        {"role": "user", "content": f"Task {index}."},
        {"role": "assistant", "content": "abc" + "d" * (index % 3)},
    ]
    return messages * 2 if index % 4 == 0 else messages


def weights(run):
    return load_file(*Path(run.weights).glob("*.safetensors"))


def transformers_batch(tokenizer, conversations):
    """Padded ids and labels for plain transformers. Each reply is located by tokenizing the messages before it."""
    all_ids = []
    all_labels = []
    for messages in conversations:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [IGNORED_LABEL] * len(ids)
        for index in range(1, len(messages), 2):
            start = len(tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"])
            end = ids.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = ids[start:end]
        all_ids.append(torch.tensor(ids))
        all_labels.append(torch.tensor(labels))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(all_ids, batch_first=True),
        "labels": pad(all_labels, batch_first=True, padding_value=IGNORED_LABEL),
    }


@pytest.mark.parametrize("rank", [0, 4])
def test_the_losses_gradients_and_weights_are_those_of_plain_transformers(tmp_path, tiny_model, rank):
    conversations = [conversation(index) for index in range(6)]
    data = folders.demonstrations(tmp_path, conversations)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    settings = {"model": tiny_model, "lora_rank": 0}
    if rank:  # an adapter made elsewhere, whose first weights both sides then share
        config = peft.LoraConfig(r=rank, lora_alpha=6, target_modules=".*(q|v|up)_proj", init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
        model.save_pretrained(tmp_path / "adapter")
        settings = {"checkpoints": {"start_from": str(tmp_path / "adapter")}}
    run = train(
        method="sft",
        sft={"data": data, "epochs": 4, "held_out_rows": 0},
        learning_rate=1e-3,
        micro_batch_tokens=200,
        optimizer={"schedule": "cosine", "weight_decay": 0.1, "betas": (0.8, 0.99), "max_grad_norm": 0.5},
        **settings,
    )

    batch = transformers_batch(transformers.AutoTokenizer.from_pretrained(tiny_model), conversations)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-3, (0.8, 0.99), weight_decay=0.1)
    schedule = transformers.get_scheduler("cosine", optimizer, 0, 4)
    steps = Client().metrics(run.id)
    assert len(steps) == 4
    for step in steps:
        loss = model(**batch).loss
        loss.backward()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert step["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(parameters, 0.5).item(), rel=1e-3)
        assert step["trained_tokens"] == (batch["labels"] >= 0).sum()
        assert step["computed_tokens"] < 0.6 * step["flat_tokens"]
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    expected = peft.get_peft_model_state_dict(model) if rank else model.state_dict()
    torch.testing.assert_close(weights(run), dict(expected), atol=1e-4, rtol=0)


@pytest.fixture
def settings(tmp_path, tiny_model):
    data = folders.demonstrations(tmp_path, map(conversation, range(21)))
    sft = {"data": data, "batch_size": 4}
    return {"model": tiny_model, "method": "sft", "sft": sft, "lora_rank": 4, "learning_rate": 0.01}


def test_with_no_environment_a_held_out_loss_is_reported(cli, tmp_path, settings):
    run = train(**settings, name="plain")
    before, after = run.evals
    assert run.method == "sft"
    assert run.step == 5
    assert run.envs == []
    assert [step["rows"] for step in Client().metrics(run.id)] == [4, 4, 4, 4, 3]
    assert after.loss < before.loss - 0.2
    assert f"{after.loss:.3f}"[:-1] in cli("runs", "show", "plain")[1]
    assert "loss" in cli("runs", "list")[1]
    assert "grad_norm" in cli("runs", "metrics", "plain")[1]
    assert Client().episodes("plain", fate="trained") == []
    assert "supervised fine-tuning" in (Client().export("plain@best", tmp_path / "out") / "README.md").read_text()


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(settings):
    settings["sft"] |= {"batch_size": 1, "epochs": 2, "held_out_rows": 0}
    run = train(**settings | {"learning_rate": 1e-30, "num_tasks": 8})
    losses = [round(step["loss"], 5) for step in Client().metrics(run.id)]
    assert len(set(losses)) == 8
    assert sorted(losses[:8]) == sorted(losses[8:])
    assert losses[:8] != losses[8:]


@pytest.mark.slow
def test_a_run_resumes_to_the_very_same_weights_though_its_file_is_gone(settings, monkeypatch):
    settings["sft"]["epochs"] = 2
    settings |= {"optimizer": {"schedule": "linear", "warmup_steps": 2}, "checkpoints": {"every": 3}}
    reference = train(**settings)

    def fail_at_step_8(self, batch, updates, before, record=SupervisedFineTuning.record):
        if before.step == 7:
            raise RollyardError("cut short, with the weights ahead of the last checkpoint")
        return record(self, batch, updates, before)

    with monkeypatch.context() as patch:
        patch.setattr(SupervisedFineTuning, "record", fail_at_step_8)
        failed = Client().train(**settings)
    assert [checkpoint.step for checkpoint in Client().checkpoints(failed.id)] == [3, 6]
    settings["sft"]["data"].unlink()
    run = Client().resume(failed.id)
    torch.testing.assert_close(weights(run), weights(reference), atol=0, rtol=0)
    assert run.evals == reference.evals


@pytest.mark.slow
def test_demonstrations_then_rl_then_serving_all_see_the_same_prompt(tmp_path, tiny_model, settings):
    folder = folders.letters(tmp_path / "letters", tiny_model, ENV_WITH_SYSTEM_PROMPT)
    settings["sft"] |= {"data": folders.demonstrations(tmp_path, [conversation(1)]), "batch_size": 1}
    first = train(folder, **settings | {"max_steps": 12, "name": "first", "lora_alpha": 16})
    before, after = first.evals
    assert after.reward > before.reward + 0.1
    step = Client().metrics("first")[0]
    prompt_tokens = step["flat_tokens"] - step["trained_tokens"] + 1  # the end token is predicted, and never read

    (folder / "train.toml").write_text("max_steps = 1\n[sampling]\nmax_tokens = 4")
    second = train(folder, checkpoints={"start_from": "first"})
    assert second.evals[0].reward == after.reward
    assert Client().settings(second.id)["lora_alpha"] == 16
    assert len(Client().episodes(second.id)[0]["turns"][0]["added"]) == prompt_tokens

    with (
        ModelServer("first", "--preamble") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret") as api,
    ):
        served = api.chat.completions.create(model="first", messages=conversation(1)[:1], max_tokens=1)
    assert served.usage.prompt_tokens == prompt_tokens


def test_bad_rows_are_named_before_any_step_and_leave_no_run(cli, tmp_path, tiny_model):
    long = [{"role": "user", "content": "x" * 400}, conversation(1)[1]]
    data = folders.demonstrations(tmp_path, [conversation(1), long, conversation(2), long])
    flags = ["--method", "sft", "--sft.data", data, "-m", tiny_model, "--limits.tokens", 300]
    status, _, err = cli("train", *flags)
    assert status == 2
    assert "line 2: has" in err
    assert "line 4: has" in err
    assert Client().runs() == []
    [finding] = json.loads(cli("check", *flags, "-o", "json")[1])["findings"]
    assert finding["check"] == "demonstrations"
    assert finding["level"] == "error"


def test_check_shows_a_row_with_its_trained_tokens_marked(cli, tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "letters", tiny_model, ENV_WITH_SYSTEM_PROMPT)
    data = folders.demonstrations(tmp_path, [conversation(0)])
    _, out, _ = cli("check", folder, "--method", "sft", "--sft.data", data)
    turn = "<|im_start|>user\nTask 0.<|im_end|>\n<|im_start|>assistant\n⟦abc<|im_end|>⟧"
    assert f"<|im_start|>system\nBe brief.<|im_end|>\n{turn}\n{turn}" in out
    assert "unlike the environment's" not in out

    folders.demonstrations(tmp_path, [[SYSTEM, *conversation(1)], [SYSTEM | {"content": "Shout."}, *conversation(1)]])
    _, out, _ = cli("check", folder, "--method", "sft", "--sft.data", data)
    assert "unlike the environment's" in out
    assert "1 of 2 rows, the first at line 2" in out


def test_calls_that_do_not_fit_the_tool_and_too_few_turns_are_named(cli, tmp_path, tiny_model):
    source = "def stock(store: str) -> int:\n    'Count.'\n    return 1\nenv = Environment(tasks, tools=[stock], rewards=[lower_case])"
    folder = folders.letters(tmp_path / "letters", tiny_model, source, max_tokens=200)

    def row(parameter, **fields):
        call = {"role": "assistant", "tool_calls": [{"name": "stock", "arguments": {parameter: "a"}}], **fields}
        return [conversation(1)[0], call, {"role": "tool", "content": "1"}, conversation(1)[1]]

    flags = [
        "--method",
        "sft",
        "--sft.data",
        folders.demonstrations(tmp_path, [row("store"), row("shop", weight=0), row("shop")]),
    ]
    findings = json.loads(cli("check", folder, *flags, "--limits.turns", 1, "-o", "json")[1])["findings"]
    calls, turns = (finding["evidence"] for finding in findings if finding["check"] == "demonstrations")
    assert calls.startswith('1 of 3 rows, the first at line 3: "stock" has no parameter "shop"')
    assert turns == "the shortest has 2, and the limit is 1"
    assert 'no parameter "shop"' in " ".join(cli("train", folder, *flags)[2].split())


@pytest.mark.parametrize(
    ("sft", "given", "steps"),
    [({}, {}, 5), ({"epochs": 3}, {}, 15), ({}, {"max_steps": 12}, 12), ({"epochs": 2}, {"max_steps": 12}, 10)],
)
def test_a_runs_length_follows_from_its_rows(cli, settings, sft, given, steps):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]
    flags += [f"--sft.{key.replace('_', '-')}={value}" for key, value in (settings["sft"] | sft).items()]
    assert f"max_steps = {steps}\n" in cli("train", "--method", "sft", *flags, "--dry-run")[1]


def test_a_rising_loss_is_diagnosed(tmp_path, settings):
    diverged = train(**settings | {"lora_rank": 0, "learning_rate": 1, "max_steps": 10})
    assert [symptom.name for symptom in Client().diagnosis(diverged.id)] == ["diverged"]

    unrelated = [[conversation(1)[0], {"role": "assistant", "content": letter * 9}] for letter in "abc"]
    settings["sft"]["data"] = folders.demonstrations(tmp_path, unrelated)
    overfitted = train(**settings | {"lora_rank": 0, "max_steps": 30})
    assert [symptom.name for symptom in Client().diagnosis(overfitted.id)] == ["overfitting"]


@pytest.mark.slow
def test_a_server_is_sent_the_rows_and_reads_no_file_of_its_own(server, tmp_path, tiny_model, settings):
    local = train(**settings)
    expected = weights(local)
    server("--model", tiny_model)
    client = Client()
    run = client.train(**settings, detach=True)
    settings["sft"]["data"].unlink()
    run = client.wait(run.id)
    assert run.state == "completed"
    torch.testing.assert_close(weights(run), expected, atol=1e-5, rtol=0)

    folder = folders.letters(tmp_path / "letters", tiny_model)
    (folder / "own.py").write_text("def advantage(rewards): return rewards")
    with pytest.raises(RollyardError, match="server's rights"):
        client.train(folder, advantage=f"{folder}/own.py:advantage")
    with pytest.raises(RollyardError, match="folder on the server"):
        client.train(folder, checkpoints={"start_from": str(shutil.copytree(run.weights, tmp_path / "adapter"))})
    request = {"settings": {"model": tiny_model, "method": "sft", "sft": {"data": str(folder / "own.py")}}}
    headers = {"Authorization": f"Bearer {os.environ['ROLLYARD_TOKEN']}"}
    assert httpx.post(f"{os.environ['ROLLYARD_URL']}/v1/runs", json=request, headers=headers).status_code == 400
