"""What `rollyard check` makes of a reference solution."""

import json

import folders
import pytest

SOURCE = """
from rollyard import *

class Lamp:
    def reset(self, episode):
        self.is_on = episode.task["starts_on"]

def lit(episode):
    return Score(episode.world.is_on and episode.reply != "No.", "I looked")

def solution(episode):
    {body}

tasks = [{{"prompt": f"Light lamp {{n}}.", "starts_on": n == {starts_on}}} for n in range(3)]
env = Environment(tasks, world=Lamp, rewards=[lit{more_rewards}], solution=solution)
"""
SWITCH_ON = "episode.world.is_on = True"


@pytest.fixture
def findings(cli, tmp_path):
    def check(body, starts_on=None, more_rewards=""):
        folder = folders.write(
            tmp_path / "lamps", SOURCE.format(body=body, starts_on=starts_on, more_rewards=more_rewards)
        )
        _, out, _ = cli("check", folder, "-o", "json")
        return [finding for finding in json.loads(out)["findings"] if finding["check"] == "solution"]

    return check


def test_a_solution_that_works_is_no_finding(findings):
    assert findings(SWITCH_ON) == []


def test_a_penalty_of_the_same_weight_is_full_at_its_own_max(findings):
    assert findings(SWITCH_ON, more_rewards=", Reward(lambda episode: 0, name='penalty', max=0)") == []


@pytest.mark.parametrize(
    ("body", "evidence"),
    [
        ("episode.world.is_on = '1' not in episode.task['prompt']", "1 of 3 tasks\ntask 1: lit gave 0 (I looked)"),
        (f"{SWITCH_ON}; return 'No.'", "3 of 3 tasks"),
        ("1 / 0", "the solution raised ZeroDivisionError"),
    ],
)
def test_a_solution_that_fails_is_an_error(findings, body, evidence):
    [finding] = findings(body)
    assert finding["level"] == "error"
    assert evidence in finding["evidence"]


def test_one_task_that_is_passed_already_is_an_error(findings):
    [finding] = findings(SWITCH_ON, starts_on=2)
    assert finding["message"] == "doing nothing earns full reward"
    assert finding["evidence"].startswith("1 of 3 tasks\ntask 2")


def test_a_task_without_a_solution_is_a_warning(findings):
    [finding] = findings("raise NotImplementedError")
    assert finding["level"] == "warning"
