"""`rollyard tinker`. Its SDK and cookbook default to their maker's cloud, so they run only where there is no network."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from random import Random
from statistics import fmean

import pytest
from paths import ROOT
from processes import ROLLYARD
from rays import NetworkNamespace

from rollyard.config import Settings
from rollyard.engine.model.loading import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def run_to_end(process):
    output, _ = process.communicate(timeout=1800)
    assert process.returncode == 0, output[-20_000:]


@pytest.mark.slow
def test_the_suite_of_the_sdk():
    suite = Path(__file__).with_name("tinker_suite.py")
    with NetworkNamespace() as namespace:
        run_to_end(namespace.start(sys.executable, "-m", "pytest", suite, "-q", "--tb=short", cwd=ROOT, **OUTPUT))


def test_an_address_beyond_loopback_needs_a_key(cli, monkeypatch):
    monkeypatch.delenv("ROLLYARD_API_KEY", raising=False)
    status, _, error = cli("tinker", "--host", "0.0.0.0")
    assert status == 2
    assert "needs a key" in error


@contextmanager
def cookbook(folder):
    """Runs a recipe against `rollyard tinker` with the real model, for the metrics that it logs."""
    load(Settings(model=MODEL), trainable=False)  # downloads it, while there is a network
    variables = {"TINKER_BASE_URL": "http://127.0.0.1:8000", "TINKER_API_KEY": "tml-local"}
    with NetworkNamespace() as namespace:
        server = namespace.start(*ROLLYARD, "tinker", "--stable-reinforce", "cispo", stderr=subprocess.PIPE, text=True)

        def run(recipe, **options):
            options |= {"model_name": MODEL, "renderer_name": "qwen3_instruct", "log_path": folder / "log"}
            arguments = [f"{key}={value}" for key, value in options.items()]
            module = f"tinker_cookbook.recipes.{recipe}.train"
            run_to_end(namespace.start(sys.executable, "-m", module, *arguments, env_vars=variables, **OUTPUT))
            return [json.loads(line) for line in (folder / "log/metrics.jsonl").read_text().splitlines()]

        try:
            assert any("Serving" in line for line in server.stderr)
            yield run
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.long
def test_the_cookbook_fine_tunes_on_a_local_file(tmp_path):
    rng = Random(0)
    with (tmp_path / "chats.jsonl").open("w") as file:
        for _ in range(64):
            number = rng.randrange(100)
            messages = [
                {"role": "user", "content": f"Ticket {number}"},
                {"role": "assistant", "content": f"Closed #{number}."},
            ]
            print(json.dumps({"messages": messages}), file=file)
    with cookbook(tmp_path) as run:
        steps = run("chat_sl", dataset=tmp_path / "chats.jsonl", batch_size=8, learning_rate=1e-3)
    losses = [step["train_mean_nll"] for step in steps if "train_mean_nll" in step]
    assert losses[-1] < losses[0] / 10


@pytest.mark.long
def test_the_cookbook_raises_the_reward_of_its_arithmetic(tmp_path):
    with cookbook(tmp_path) as run:
        steps = run("math_rl", env="arithmetic", group_size=32, groups_per_batch=8, learning_rate=4e-4, max_steps=30)
    rewards = [step["env/all/reward/total"] for step in steps if "env/all/reward/total" in step]
    assert fmean(rewards[-5:]) > fmean(rewards[:3]) + 0.2
