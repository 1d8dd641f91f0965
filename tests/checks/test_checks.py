"""Tests of `rollyard check`. Each plants one fault, and expects the finding that reports it."""

import json
import shutil
from types import SimpleNamespace

import folders
import pytest
import torch
from paths import EXAMPLES
from programs import need, need_package

from rollyard import Client
from rollyard.engine.model import attention
from rollyard.engine.sampling import tree_decoder

ALL_EXAMPLES = {file.parent.name for file in EXAMPLES.glob("*/environment.toml")}
SELF_CONTAINED_EXAMPLES = ALL_EXAMPLES - {"word_problems", "support_desk"}  # these need data, and a model's server

# An environment with no fault. The code that plants one goes in place of %s.
ENVIRONMENT_SOURCE = '''
import random
from rollyard import *

tasks = [{"prompt": f"What is {n} twice?", "answer": str(2 * n)} for n in range(100, 140)]
options = {}

def correct(episode):
    return episode.reply.strip() == episode.task["answer"]

def double(n: int) -> int:
    """Double a number."""
    return 2 * n

%s
env = Environment(**{"tasks": tasks[:30], "eval_tasks": tasks[30:], "tools": [double], "rewards": [correct]} | options)
'''

# Code that adds a worked example, given the name and the arguments of the tool that it calls.
ADD_EXAMPLE = "options['examples'] = [{'role': 'assistant', 'tool_calls': [{'name': %r, 'arguments': %r}]}]"

# For each fault: the code that plants it, and the level and the check of each finding that is expected.
FAULTS = {
    "none": ("", set()),
    "above its max": (
        "options['rewards'] = [Reward(lambda episode: 2 * correct(episode), max=1)]",
        {"warning rewards"},
    ),
    "full below 1": ("options['rewards'] = [Reward(lambda episode: 0.5, max=0.5)]", {"error lazy"}),
    "partial credit above 1": ("options['rewards'] = [Reward(lambda episode: 2, max=10)]", set()),
    "no prompt": ("tasks[3] = {}", {"error load"}),
    "duplicates": ("tasks[1] = tasks[0]", {"warning duplicates"}),
    "overlap": ("tasks[31] = tasks[0] | {'prompt': tasks[0]['prompt'].upper()}", {"warning overlap"}),
    "schema": (
        "from typing import Annotated\nfrom pydantic import Field\n"
        "def double(n: Annotated[int, Field(json_schema_extra={'type': 'whole'})]):\n    'Double.'",
        {"error schemas"},
    ),
    "random world": (
        "class World:\n    def reset(self, episode): return str(random.random())\noptions['world'] = World",
        {"error determinism"},
    ),
    "random reward": ("def correct(episode): return random.random() / 10", {"warning determinism"}),
    "leak": (
        "class World:\n    seen = []\n    def reset(self, episode):\n        self.seen.append(1)\n        return str(len(self.seen))\noptions['world'] = World",
        {"error isolation"},
    ),
    "leak between neighbours": (
        "import asyncio\nasync def double(n: int, episode: Episode):\n    'Double.'\n    global last\n    last = episode.task['answer']\n    await asyncio.sleep(0.05)\n    return last",
        {"error isolation"},
    ),
    "not finite": ("def correct(episode): return float('nan')", {"error rewards"}),
    "a column that is not there": ("def correct(episode): return episode.task['result']", {"error rewards"}),
    "a tool with a typo": ("def double(n: int):\n    'Double.'\n    return 2 * m", {"warning tools"}),
    "a tool may refuse a made-up argument": ("def double(n: int):\n    'Double.'\n    return {2: 4}[n]", set()),
    "a sound example": (ADD_EXAMPLE % ("double", {"n": 2}), set()),
    "an example of another tool": (ADD_EXAMPLE % ("triple", {"n": 2}), {"warning examples"}),
    "an example with another parameter": (ADD_EXAMPLE % ("double", {"n": 2, "m": 2}), {"warning examples"}),
    "an example that leaves one out": (ADD_EXAMPLE % ("double", {}), {"warning examples"}),
    "forgotten return": ("def correct(episode):\n    if episode.reply: return 0", {"error rewards", "error junk"}),
    "empty reply": ("def correct(episode): return episode.reply in episode.task['answer']", {"error lazy"}),
    "fixed reply": ("tasks = [task | {'answer': 'green'} for task in tasks]\n", {"error lazy"}),
    "echo": ("def correct(episode): return 'twice' in episode.reply", {"error lazy"}),
    "listing": ("def correct(episode): return episode.task['answer'] in episode.reply", {"error lazy"}),
    "listing inside a marker": (
        "def correct(episode): return episode.task['answer'] in episode.reply.partition('<answer>')[2]",
        {"error lazy"},
    ),
    "listing for less than 1": (
        "def correct(episode): return (episode.task['answer'] in episode.reply) - 1",
        {"warning lazy"},
    ),
    "a floor of 1 is no fault": (
        "def correct(episode): return 10 if episode.reply == episode.task['answer'] else 1",
        set(),
    ),
    "an agent that trips over a call": (
        "import httpx\ndef agent(episode, endpoint):\n"
        "    body = {'model': 'm', 'messages': episode.messages, 'tools': [{'function': {'name': 'double'}}]}\n"
        "    answer = httpx.post(endpoint.base_url + '/chat/completions', json=body, headers={'Authorization': 'Bearer ' + endpoint.api_key}, verify=False)\n"
        "    for call in answer.json()['choices'][0]['message'].get('tool_calls', ()): {'double': double}[call['function']['name']]\n"
        "options = {'agent': agent, 'tools': []}",
        {"error junk"},
    ),
    "junk": ("def correct(episode): return int(episode.reply) == 7", {"error junk"}),
    "override": (
        "def correct(episode): return -5\noptions['constraints'] = [lambda episode: True]",
        {"warning overrides"},
    ),
    "broken world": (
        "class World:\n    def reset(self, episode): raise KeyError('x')\noptions['world'] = World",
        {"error episodes"},
    ),
}


def write_environment(tmp_path, code="", **files):
    return folders.write(tmp_path / "sums", ENVIRONMENT_SOURCE % code, **files)


def code_with_faults(*names):
    return "\n".join(FAULTS[name][0] for name in names)


def kinds(report):
    """The level and the check of each finding in a report, such as "error lazy"."""
    return {f"{finding['level']} {finding['check']}" for finding in report["findings"]}


def check(cli, env, *flags):
    """Run `rollyard check`, assert what holds for every report, and return the report."""
    status, out, err = cli("check", env, *flags, "-o", "json")
    assert out, err
    report = json.loads(out)
    for finding in report["findings"]:
        assert finding["message"]
        assert finding["evidence"]
        assert finding["remedy"]
    has_error = any(finding["level"] == "error" for finding in report["findings"])
    assert status == (1 if has_error else 0)
    assert report["ok"] == (not has_error)
    return report


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_nothing_else(cli, tmp_path, fault):
    code, expected = FAULTS[fault]
    report = check(cli, write_environment(tmp_path, code))
    assert kinds(report) == expected


def test_dropping_episodes_at_a_limit_is_reported_as_a_way_to_avoid_a_low_score(cli, tmp_path):
    report = check(cli, write_environment(tmp_path), "--rewards.token-limit", "drop")
    assert kinds(report) == {"error junk"}


@pytest.mark.slow
def test_a_deployed_version_is_checked_in_its_sandbox(cli, tmp_path, deploys):
    version = Client().deploy(write_environment(tmp_path, code_with_faults("leak", "duplicates")))
    report = check(cli, str(version))
    assert kinds(report) == {"error isolation", "warning duplicates"}


def test_a_wrong_path_is_explained(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_environment(tmp_path, "open('rates.csv')", **{"rates.csv": "1"})
    report = check(cli, "sums")
    assert "Path(__file__).parent / 'rates.csv'" in report["findings"][0]["evidence"]
    _, _, err = cli("check", "sums/environment.py")
    assert "name the environment's folder" in err


def test_train_runs_the_cheap_checks_first(cli, tmp_path):
    folder = write_environment(tmp_path, code_with_faults("duplicates", "schema"))
    status, _, err = cli("train", folder, "-m", "./absent")
    assert status == 2
    assert "1 of 30 tasks repeat" in err
    assert 'schema of tool "double"' in err


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("example", sorted(SELF_CONTAINED_EXAMPLES))
def test_no_shipped_example_has_an_error_or_pays_for_a_shortcut(cli, example):
    if example == "code_rl":
        need("bwrap")
    if example == "reasoning":
        need_package("reasoning_gym")
    report = check(cli, EXAMPLES / example)
    assert kinds(report) <= {"warning duplicates", "warning overlap"}


@pytest.fixture
def check_with_model(cli, tmp_path, tiny_model):
    """Runs `rollyard check` with a copy of the tiny model, whose chat template and stop tokens can be replaced."""

    def run(code="", template=None, stop=None, flags=()):
        model = shutil.copytree(tiny_model, tmp_path / "model")
        if template:
            (model / "chat_template.jinja").write_text(template)
        if stop:
            (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}))
        sizes = ["--sampling.max-tokens", 4, "--groups-per-batch", 2, "--group-size", 4]
        return check(cli, write_environment(tmp_path, code), "-m", model, *sizes, *flags)

    return run


def test_a_random_model_has_consistent_logprobs_and_no_signal(check_with_model):
    report = check_with_model()
    assert kinds(report) == {"warning signal", "warning calls", "warning truncation"}
    measured = report["measurements"]
    assert measured["tool_format"] == "hermes, with prompted tools"
    assert measured["groups_with_signal"] == 0
    assert measured["valid_calls"] is None
    assert measured["tree_gap"] < 1e-4
    assert measured["logprob_gap"] < 1e-4
    assert measured["step_seconds"] > 0
    assert measured["step_bytes"] > 0


def test_a_prompt_that_ends_with_the_start_of_the_reply_is_no_error(check_with_model):
    code = "for task in tasks: task['prompt'] = [dict(role='user', content=task['prompt']), dict(role='assistant', content='It is')]"
    assert check_with_model(code=code)["ok"]


def test_rewards_that_vary_are_signal(check_with_model):
    report = check_with_model(code="def correct(episode): return sum(episode.reply.encode()) % 97 / 200")
    assert "warning signal" not in kinds(report)
    assert report["measurements"]["groups_with_signal"] == 1


def test_signal_from_a_minor_reward_does_not_hide_a_main_reward_that_is_never_earned(check_with_model):
    report = check_with_model(
        code="options['rewards'] = [correct, Reward(lambda e: sum(e.reply.encode()) % 97, weight=0.1)]"
    )
    assert report["measurements"]["groups_with_signal"] == 1
    assert any('"correct" is never earned' in finding["message"] for finding in report["findings"])


def test_a_minor_reward_is_not_called_unearned_because_one_episode_broke_a_constraint(check_with_model):
    code = """
def is_even(episode): return sum(episode.reply.encode()) % 2 == 0
def manner(episodes): return list(range(len(episodes)))
options.update(rewards=[Reward(lambda e: 0, name="minor", weight=0.1)], constraints=[is_even], group_rewards=[manner])
"""
    report = check_with_model(code=code)
    assert report["measurements"]["groups_with_signal"] == 1
    assert not any("is never earned" in finding["message"] for finding in report["findings"])


@pytest.mark.parametrize(("body", "expected"), [("[0] * len(rewards)", "warning signal"), ("1 / 0", "error advantage")])
def test_the_dry_run_uses_the_advantage_function(check_with_model, tmp_path, body, expected):
    (tmp_path / "own.py").write_text(f"def advantage(rewards): return {body}")
    code = "def correct(episode): return sum(episode.reply.encode()) % 97 / 200"
    report = check_with_model(code=code, flags=["--advantage", f"{tmp_path / 'own.py'}:advantage"])
    assert expected in kinds(report)


def chat_template(message_body):
    """A ChatML template that renders each message's content and ending with this Jinja text."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + message_body
        + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ({"code": "tasks[17]['prompt'] = 'long ' * 1000"}, "error budget"),
        ({"template": chat_template("{{ m.content[:30] }}<|im_end|>")}, "error tools_shown"),
        ({"template": chat_template("{{ m.content | upper }}<|im_end|>")}, "error joins"),
        ({"template": "{{ messages | length }}" + chat_template("{{ m.content }}<|im_end|>")}, "warning joins"),
        ({"template": chat_template("{{ m.content }}.\n")}, "error stops"),
        ({"stop": [2, 40]}, "error stops"),
        ({"template": "{{ raise_exception('No.') }}"}, "error prompts"),
    ],
    ids=range(7),
)
def test_a_planted_fault_of_the_prompt_is_found(check_with_model, planted, expected):
    assert expected in kinds(check_with_model(**planted))


def test_a_tree_that_is_wrong_only_for_long_contexts_is_found(check_with_model, monkeypatch):
    attend = attention._attend

    def attend_wrongly_in_long_contexts(q, kv, *rest):
        context_length = kv.shape[2]
        scale = 1 if context_length < 50 else 2
        return attend(q, kv, *rest) * scale

    monkeypatch.setattr(attention, "_attend", attend_wrongly_in_long_contexts)
    assert "error tree" in kinds(check_with_model())


def test_a_sampler_that_disagrees_with_the_learner_is_found(check_with_model, monkeypatch):
    sample_next_tokens = tree_decoder.sample_next_tokens

    def sample_from_scaled_logits(sequences, logits, *rest):
        return sample_next_tokens(sequences, logits * torch.tensor(1.5), *rest)

    monkeypatch.setattr(tree_decoder, "sample_next_tokens", sample_from_scaled_logits)
    found = kinds(check_with_model())
    assert "error logprobs" in found
    assert "error tree" not in found


def test_a_step_that_hardly_fits_in_memory_is_found(check_with_model, monkeypatch):
    memory = SimpleNamespace(total=1 << 20, available=1 << 30)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    assert "warning memory" in kinds(check_with_model())
