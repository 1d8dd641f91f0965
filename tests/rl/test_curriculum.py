"""The curriculum, in whole runs of a tiny random model."""

from collections import Counter
from types import SimpleNamespace

import folders
import pytest

from rollyard import Client, train
from rollyard.rl.curriculum import Curriculum, CurriculumState
from rollyard.rl.rollout.episode import GroupSpec

pytestmark = pytest.mark.slow

MOSTLY_HOPELESS = """
def on_every_fourth_task(episode):
    return lower_case(episode) if episode.task["number"] % 4 == 0 else 0

env = Environment([{"prompt": "Go.", "number": number} for number in range(24)], rewards=[on_every_fourth_task])
"""
SETTINGS = {"curriculum": {"enabled": True}, "groups_per_batch": 4, "group_size": 4, "learning_rate": 1e-4}


@pytest.fixture
def folder(tmp_path, tiny_model):
    return folders.letters(tmp_path / "letters", tiny_model, MOSTLY_HOPELESS)


def tasks_of(run):
    return [episode["task"] for episode in Client().episodes(run.id)]


def test_tasks_with_signal_are_played_more_and_the_rest_still_come_round(folder):
    run = train(folder, max_steps=24, **SETTINGS)
    later = tasks_of(run)[24 * 4 :]
    kinds = Counter("teaches" if task % 4 == 0 else "hopeless" for task in later)
    assert kinds["teaches"] / len(later) > 0.45  # the usual order gives 0.25
    assert len({task for task in later if task % 4}) > 12
    assert "curriculum" in [diagnosis.name for diagnosis in Client().diagnosis(run.id)]


def test_a_resumed_run_chooses_the_same_tasks(folder):
    whole = train(folder, max_steps=8, **SETTINGS)
    short = train(folder, max_steps=4, **SETTINGS)
    resumed = Client().resume(short.id, max_steps=8)
    plain = train(folder, max_steps=8, **SETTINGS | {"curriculum": {}})
    assert tasks_of(resumed) == tasks_of(whole) != tasks_of(plain)


def test_a_group_that_was_under_way_takes_the_usual_task_if_its_own_is_gone():
    curriculum = Curriculum(CurriculumState(chosen={0: ("sums", 9), 1: ("sums", 2)}), explore=0.25, groups_per_batch=2)
    usual = [GroupSpec(SimpleNamespace(name="sums", size=3), task, seed=0) for task in (0, 1)]
    assert [spec.task for spec in curriculum.order(iter(usual), groups_started=2)] == [0, 2]
