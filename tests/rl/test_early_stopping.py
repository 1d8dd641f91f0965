"""Early stopping across a resume, what it calls mastery, and the memory of a run that goes on without signal."""

import gc
import json
from collections import Counter

import folders
import pytest

from rollyard import Client, Environment
from rollyard.engine.tree import TokenTree
from rollyard.records import EpisodeRecord, Group, RewardValue
from rollyard.rl.callbacks import Callback
from rollyard.rl.training.checkpointing import Progress
from rollyard.rl.training.early_stopping import EarlyStopping, StoppingState


def group(*rewards, error="down"):
    """A group with these rewards. None is an episode that failed."""

    def episode(reward):
        if reward is None:
            return EpisodeRecord(env="e", task=0, seed=0, outcome="environment_failure", reward=None, error=error)
        reward_values = {"r": RewardValue(value=reward)}
        scored = {"reward": reward, "reward_values": reward_values, "advantage": reward - rewards[0]}
        return EpisodeRecord(env="e", task=0, seed=0, outcome="completed", **scored)

    return Group(map(episode, rewards))


def stored_and_restored(stopping, patience):
    progress = Progress(stopping=stopping.state, had_signal=stopping.had_signal)
    restored = Progress.from_stored(json.loads(json.dumps(progress.as_stored())))
    return EarlyStopping(patience, restored.stopping, had_signal=restored.had_signal)


@pytest.mark.parametrize("resumes", [False, True], ids=["uninterrupted", "resumed after every step"])
@pytest.mark.parametrize(
    ("steps", "reason", "is_fault"),
    [
        ([(1, 1)] * 4, "Nothing was learned: does the reward depend on the reply?", False),
        ([(0, 1)] + [(1, 1)] * 4, "Mastered: the last 4 groups", False),
        ([(0, 0.5)] + [(0.5, 0.5)] * 4, "Mastered", False),
        (
            [(1, 2)] + [(1, 1)] * 4,
            "No signal: in each of the last 4 groups the rewards were equal (r 1; 8 completed)",
            False,
        ),
        (
            [(0, 1), (0, 0)] + [(1, 1)] * 3,
            "No signal: in each of the last 4 groups the rewards were equal (r 0.75;",
            False,
        ),
        ([(0, 0)] * 4, "No signal", True),
        (
            [(None, None)] * 3,
            "Every episode failed or was dropped (6 environment_failure). The commonest cause: down",
            True,
        ),
    ],
)
def test_a_run_ends_at_the_same_step_for_the_same_reason_however_often_it_is_resumed(steps, reason, is_fault, resumes):
    stopping = EarlyStopping(4, StoppingState(), had_signal=False)
    for rewards in steps[:-1]:
        assert stopping.observe([group(*rewards)]) is None
        if resumes:
            stopping = stored_and_restored(stopping, 4)
    stop = stopping.observe([group(*steps[-1])])
    assert stop.reason.startswith(reason)
    assert stop.is_fault == is_fault


@pytest.mark.slow
def test_patience_outlasts_a_resume_and_starts_anew_once_it_has_ended_the_run(tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "ones", tiny_model, "env = Environment(tasks, rewards=[lambda episode: 1])")
    client = Client()
    run = client.train(folder, max_steps=2, patience=3, groups_per_batch=1, group_size=2)
    extended = client.resume(run.id, max_steps=100)
    assert extended.step == 3
    assert extended.state == "completed"
    assert extended.reason.startswith("Nothing was learned")
    assert client.resume(run.id).step == 6


def test_what_early_stopping_remembers_does_not_grow_with_the_steps():
    stopping = EarlyStopping(0, StoppingState(), had_signal=False)
    sizes = {}
    for step in range(100, 1000):
        stopping.observe([group(1, 1), group(None, None, error=f"request {step} failed")])
        if step in (600, 999):
            sizes[step] = len(json.dumps(Progress(stopping=stopping.state).as_stored()))
    assert sizes[999] == sizes[600]


@pytest.mark.slow
@pytest.mark.parametrize(
    "reward", [lambda episode: 1, lambda episode: sum(map(ord, episode.reply))], ids=["equal", "varied"]
)
def test_a_run_holds_no_more_episodes_or_cached_tokens_late_than_early(tiny_model, monkeypatch, reward):
    held = {}

    def count(_, metrics):
        if metrics["step"] in (3, 12):
            gc.collect()
            objects = [item for item in gc.get_objects() if type(item) in (EpisodeRecord, TokenTree)]
            held[metrics["step"]] = Counter(
                episodes=sum(isinstance(item, EpisodeRecord) for item in objects),
                tokens=sum(len(item) for item in objects if isinstance(item, TokenTree)),
            )

    monkeypatch.setattr(Callback, "step", count)
    env = Environment(lambda index: {"prompt": f"Task {index}."}, rewards=[reward])
    sizes = {"max_steps": 12, "groups_per_batch": 1, "group_size": 4, "sampling": {"max_tokens": 2}}
    Client().train(env, model=tiny_model, patience=0, **sizes)
    assert held[12] <= held[3]
