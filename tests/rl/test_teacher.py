"""On-policy distillation, in whole runs of a tiny random model. Stock transformers gives the teacher's figures."""

import json
from math import nan
from pathlib import Path
from statistics import fmean

import folders
import peft
import pytest
import tiny
import torch
import transformers
from peers.vllm import FakeVllm

from rollyard import Client, RollyardError, evaluate, train
from rollyard.errors import InputError

pytestmark = pytest.mark.slow

EXAMPLES = [{"role": "user", "content": "An example."}, {"role": "assistant", "content": "its answer"}]
TWO_TURNS = f"""
from rollyard import Limits, Step

class Again:
    def step(self, reply):
        return Step("Again.")

env = Environment(
    tasks[2:], eval_tasks=tasks[:2], system_prompt="Write.", examples={EXAMPLES}, world=Again, rewards=[lower_case],
    limits=Limits(turns=2),
)
"""


@pytest.fixture
def folder(tmp_path, terse_model):
    return folders.letters(tmp_path / "letters", terse_model, TWO_TURNS, max_tokens=40)


@pytest.fixture
def other_model(tmp_path):
    """A model with the same tokenizer and other weights."""
    folder = tmp_path / "other-model"
    tiny.model("llama", vocab_size=len(tiny.tokenizer()), initializer_range=0.2).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_scored_by(teacher, run, *, examples=()):
    """The first step's `teacher_kl` is that of this model, when it is shown `examples` after the system prompt."""
    tokenizer = tiny.tokenizer()
    differences = []
    for episode in Client().episodes(run.id, step=1, fate="trained"):
        assert len(episode["turns"]) == 2
        opening = episode["messages"][: episode["preamble"] + 1]
        messages = [*opening[:-1], *examples, opening[-1]]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        context = tokenizer.encode(text, add_special_tokens=False)
        for number, turn in enumerate(episode["turns"]):
            context += turn["added"] if number else []
            with torch.no_grad():
                teachers = tiny.stock_logprobs(teacher, context, turn["sampled"])
            differences += [own - float(its) for own, its in zip(turn["logprobs"], teachers, strict=True)]
            context += turn["sampled"]
    assert abs(fmean(differences)) > 1e-4
    assert Client().metrics(run.id)[0]["teacher_kl"] == pytest.approx(fmean(differences), abs=1e-5)


def test_another_model_can_be_the_teacher(folder, other_model):
    run = train(folder, max_steps=1, teacher={"model": other_model})
    assert_scored_by(load(other_model), run)


def test_a_student_picks_up_what_its_teacher_was_rewarded_for(tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "letters", tiny_model, "env = Environment(tasks, rewards=[lower_case])")
    train(folder, max_steps=20, name="first")
    unpaid = folders.letters(
        tmp_path / "unpaid",
        tiny_model,
        "from rollyard import Reward\nenv = Environment(tasks, rewards=[Reward(lower_case, weight=0), lambda episode: 0])",
    )
    steps = Client().metrics(train(unpaid, max_steps=20, teacher={"model": "first"}).id)
    shares = [step["rewards"]["lower_case"] for step in steps]
    assert fmean(shares[-5:]) > 1.2 * fmean(shares[:5])
    assert steps[-1]["teacher_kl"] < steps[0]["teacher_kl"]


def test_a_teacher_on_a_vllm_server_gets_each_episode_once(folder, other_model, serve):
    server = FakeVllm(other_model)
    requests = []
    url = serve(lambda request: requests.append(request) or server(request), allow_get=True)
    run = train(folder, max_steps=1, teacher={"url": url})
    assert_scored_by(load(other_model), run)
    assert sum("prompt_logprobs" in request for request in requests) == 16


def test_a_run_as_the_teacher_outlives_its_deletion(folder, tiny_model, cli):
    first = train(folder, max_steps=3, name="first")
    teacher = peft.PeftModel.from_pretrained(load(tiny_model), first.weights)
    run = train(folder, max_steps=1, teacher={"model": "first"})
    assert_scored_by(teacher, run)
    assert cli("runs", "delete", "first", "--force")[0] == 0
    assert Client().resume(run.id, max_steps=2).state == "completed"


def test_only_the_teacher_sees_hidden_examples_and_the_trained_model_is_evaluated_without_them(folder, tiny_model):
    run = train(folder, max_steps=1, show_examples=False, teacher={"weight": 1})
    assert_scored_by(load(tiny_model), run, examples=EXAMPLES)
    report = evaluate(folder, model=run.id)
    for episode in [*Client().episodes(run.id), *Client().episodes(report.id)]:
        assert [message["content"][:4] for message in episode["messages"][:2]] == ["Writ", "Task"]


@pytest.mark.parametrize("is_on_server", [False, True])
def test_a_teacher_with_another_tokenizer_is_refused(folder, other_model, serve, is_on_server):
    tiny.tokenizer().train_new_from_iterator(["Quite other words."], 280).save_pretrained(other_model)
    teacher = {"url": serve(FakeVllm(other_model), allow_get=True)} if is_on_server else {"model": other_model}
    with pytest.raises(RollyardError, match="has another tokenizer"):
        train(folder, teacher=teacher)


def test_a_teacher_with_too_short_a_context_stops_the_run(folder, other_model):
    config = Path(other_model, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 16}))
    with pytest.raises(RollyardError, match="its context holds 16"):
        train(folder, max_steps=1, teacher={"model": other_model})


def test_the_server_that_samples_is_refused_as_the_teacher(folder, tiny_model, serve):
    url = serve(FakeVllm(tiny_model), allow_get=True)
    with pytest.raises(InputError, match="another server"):
        train(folder, sampling={"url": url}, teacher={"url": f"{url}/"})
    assert not Client().runs()


def test_a_teacher_that_is_no_run_is_named(folder):
    with pytest.raises(InputError, match="nobody"):
        train(folder, teacher={"model": "nobody@best"})


def test_a_run_may_have_the_name_of_its_environments_folder(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    first = train("letters", max_steps=1, name="letters")
    second = train("letters", max_steps=1, teacher={"model": "letters"}, checkpoints={"start_from": "letters"})
    assert Client().settings(second.id)["teacher"]["model"] == f"{first.id}@1"
    assert evaluate("letters", model="letters").reward == first.evals[-1].reward


@pytest.mark.parametrize(
    ("copy", "settings"),
    [
        ("teacher", {"teacher": {"model": "first"}}),
        ("start", {"teacher": {"weight": 0.5}, "checkpoints": {"start_from": "first"}}),
    ],
)
def test_a_run_is_not_resumed_with_a_changed_teacher(folder, copy, settings):
    train(folder, max_steps=1, name="first")
    run = train(folder, max_steps=1, **settings)
    weights = Path(run.folder, copy, "adapter_model.safetensors")
    content = bytearray(weights.read_bytes())
    content[-1] ^= 1
    weights.write_bytes(content)
    with pytest.raises(RollyardError, match=f"cannot be resumed: {copy}/adapter_model"):
        Client().resume(run.id, max_steps=2)


def test_check_counts_a_teachers_signal_and_refuses_another_tokenizer(tmp_path, tiny_model, other_model, cli):
    folder = folders.letters(tmp_path / "unpaid", tiny_model, "env = Environment(tasks, rewards=[lambda episode: 0])")
    check = ["check", folder, "-m", tiny_model, "-o", "json"]
    for flags, share in [([], 0), (["--teacher.model", other_model], 1)]:
        assert json.loads(cli(*check, *flags)[1])["measurements"]["groups_with_signal"] == share
    tiny.tokenizer().train_new_from_iterator(["Quite other words."], 280).save_pretrained(other_model)
    assert "has another tokenizer" in cli(*check, "--teacher.model", other_model)[2]


def test_another_tokenizer_is_refused_before_a_cluster_is_started(folder, other_model, monkeypatch):
    monkeypatch.setattr("rollyard.jobs.training.connected", lambda address: pytest.fail("it connected"))
    tiny.tokenizer().train_new_from_iterator(["Quite other words."], 280).save_pretrained(other_model)
    with pytest.raises(InputError, match="has another tokenizer"):
        train(folder, teacher={"model": other_model}, cluster={"address": "local"})
    assert Client().runs() == []


def test_a_teacher_of_examples_that_do_not_exist_is_refused(tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "plain", tiny_model)
    with pytest.raises(InputError, match="no examples to hide"):
        train(folder, show_examples=False, teacher={"weight": 1})
    assert Client().runs() == []


def test_an_adapter_from_another_machine_can_be_its_own_teacher(folder, tiny_model, tmp_path):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    teacher = peft.get_peft_model(load(tiny_model), config)
    teacher.peft_config["default"].base_model_name_or_path = "/on/another/machine"
    teacher.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    start = {"start_from": str(tmp_path / "adapter")}
    run = train(folder, max_steps=1, checkpoints=start, show_examples=False, teacher={"weight": 1})
    assert_scored_by(teacher, run, examples=EXAMPLES)


def test_groups_that_only_a_teacher_gives_signal_are_not_refilled(tmp_path, tiny_model, other_model):
    folder = folders.letters(tmp_path / "unpaid", tiny_model, "env = Environment(tasks, rewards=[lambda episode: 0])")
    run = train(folder, max_steps=1, groups_per_batch=2, refill=4, teacher={"model": other_model})
    assert Client().metrics(run.id)[0]["groups"] == 2


def test_a_taught_run_stops_when_every_reward_fails(tmp_path, tiny_model, other_model):
    folder = folders.letters(
        tmp_path / "broken", tiny_model, "env = Environment(tasks, rewards=[lambda episode: None])"
    )
    run = Client().train(folder, patience=32, rewards={"metric_failure": 0}, teacher={"model": other_model})
    assert (run.state, run.step) == ("failed", 3)


def test_a_teachers_nan_stops_the_run(folder, other_model, serve, monkeypatch):
    monkeypatch.setattr(FakeVllm, "_prompt_logprobs", lambda *call: [{token: {"logprob": nan}} for token in call[-1]])
    with pytest.raises(RollyardError, match="not a finite number"):
        train(folder, teacher={"url": serve(FakeVllm(other_model), allow_get=True)})


def test_check_shows_the_prompt_without_hidden_examples(folder, cli):
    assert "2 earlier messages" in cli("check", folder)[1]
    assert "earlier messages" not in cli("check", folder, "--no-show-examples")[1]
