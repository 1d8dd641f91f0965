import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from scripted import Script, Table, call, results

from rollyard.store.runs import RunFolder

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.real_model
def test_the_demo_teaches_a_real_model_to_use_the_calculator():
    command = [sys.executable, "-m", "rollyard", "train", EXAMPLES / "calculator", "-o", "json"]
    run = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    before, after = (report["rewards"]["correct"] for report in run["evals"])
    assert all(report["episodes"] >= 64 for report in run["evals"])
    assert after >= max(0.9, before + 0.3)
    assert all(step["logprob_gap"] < 1e-3 for step in RunFolder.find(run["id"]).metrics())


def test_the_calculators_held_out_tasks_are_held_out():
    training, held_out = (
        (EXAMPLES / "calculator" / name).read_text().splitlines() for name in ("tasks.jsonl", "eval_tasks.jsonl")
    )
    assert len({*training, *held_out}) == len(training) + len(held_out)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "expression",
    ["__import__('os').getcwd()", "9**9**9", "'a' * 9", "(" * 999, "1/0", "-" * 9999 + "1"],
    ids=lambda text: text[:20],
)
async def test_the_calculator_runs_nothing_but_arithmetic(expression):
    async with Table(EXAMPLES / "calculator") as table:
        episode = await table.play(Script(call("calc", expression=expression), "0"))
    assert results(episode)[0].startswith("Error: ")
    assert (episode.outcome, episode.reward) == ("completed", 0)


@pytest.mark.anyio
async def test_the_guessing_game_rewards_halving_and_not_repeating():
    def middle(messages):
        options = re.findall(r"\d", messages[-1]["content"])
        return options[len(options) // 2]

    async with Table(EXAMPLES / "guessing_game") as table:
        assert {(await table.play(Script(*[middle] * 4), seed=seed)).reward for seed in range(30)} == {1}
        episode = await table.play(Script(*["0"] * 4))
    assert (episode.outcome, episode.reward) == ("turn_limit", pytest.approx(-0.8))
