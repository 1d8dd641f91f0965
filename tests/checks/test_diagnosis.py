"""Tests of diagnoses. Each trains a tiny model in a way that should cause one of them."""

import asyncio
import itertools
import json
from pathlib import Path

import folders
import pytest
import tiny
from scripted import call

from rollyard import Client, Environment, Step, tool
from rollyard.checks.diagnosis import diagnose
from rollyard.cli import views
from rollyard.cli.training import report_run
from rollyard.engine.sampling import tree_decoder
from rollyard.jobs import assembly
from rollyard.records import Run, Sample
from rollyard.store.episodes import Episodes

TASKS = [{"prompt": f"Task {index}."} for index in range(8)]


def lower_case(episode):
    return sum(letter.islower() and letter.isascii() for letter in episode.reply) / 8


@pytest.fixture
def train(tiny_model):
    """Trains the tiny model for a few steps on these rewards, and returns the run."""

    def train(*rewards, eval_tasks=None, tools=(), **settings):
        defaults = {"max_steps": 3, "group_size": 4, "lora_rank": 4, "patience": 0, "sampling": {"max_tokens": 4}}
        env = Environment(TASKS, eval_tasks=eval_tasks, rewards=rewards, tools=tools)
        return Client().train(env, model=tiny_model, **(defaults | settings))

    return train


def diagnoses(run, ignore=("truncated", "slow_environment")):
    """For each of the run's diagnoses, by name, the group of the first episode that it points to.

    Two are left out by default: a random model never ends its reply, and a busy machine makes any environment slow.
    """
    groups = {}
    for diagnosis in Client().diagnosis(run.id):
        groups[diagnosis.name] = Client().episodes(run.id, group=diagnosis.episodes[0])
    return {name: group for name, group in groups.items() if name not in ignore}


def test_a_run_that_learns_but_runs_out_of_tokens_is_diagnosed_only_as_truncated(train, cli):
    run = train(lower_case)
    found = diagnoses(run, ignore=["slow_environment"])
    assert list(found) == ["truncated"]
    assert {episode["outcome"] for episode in found["truncated"]} == {"token_limit"}

    _, out, _ = cli("runs", "show", run.id, "-o", "json")
    names = [diagnosis["name"] for diagnosis in json.loads(out)["diagnosis"]]
    assert [name for name in names if name != "slow_environment"] == ["truncated"]
    _, out, _ = cli("runs", "show", run.id)
    assert "% training" in out
    assert "ran out of tokens" in out
    assert "--group step-000003:0" in out
    _, out, _ = cli("runs", "episodes", run.id, "--group", "step-000003:1")
    assert out.count("Step 3,") == 4


@pytest.mark.parametrize(("reward", "name"), [(0, "too_hard"), (1, "nothing_learned")])
def test_a_run_without_signal_is_diagnosed_by_its_reward(train, reward, name):
    found = diagnoses(train(lambda episode: reward, seed=1))
    assert list(found) == [name]
    assert {episode["fate"] for episode in found[name]} == {"no_signal"}


def test_a_reward_that_keeps_failing(train):
    calls = itertools.count()

    def fails_every_third_call(episode):
        if next(calls) % 3 == 0:
            raise ZeroDivisionError("division by zero")
        return 0

    found = diagnoses(train(lower_case, fails_every_third_call))
    assert list(found) == ["reward_fails"]
    assert any("ZeroDivisionError" in (episode["error"] or "") for episode in found["reward_fails"])


def test_a_reward_that_has_stopped_failing_is_not_reported(train):
    calls = itertools.count()

    def fails_in_the_first_two_steps(episode):
        if next(calls) < 32:
            raise ZeroDivisionError("division by zero")
        return 0

    run = train(lower_case, fails_in_the_first_two_steps, groups_per_batch=4)
    assert diagnoses(run) == {}
    assert [step["dropped"] for step in Client().metrics(run.id)] == [16, 16, 0]


def test_a_reward_that_is_never_earned_is_named(train):
    def correct(episode):
        return False

    run = train(correct, lambda episode: 0.2)
    assert diagnoses(run)["too_hard"]
    assert Client().diagnosis(run.id)[0].message.endswith('earned anything from "correct"')


def test_a_tool_that_always_fails(train, monkeypatch):
    def broken() -> str:
        """Never works."""
        raise OSError("no disk")

    class ToolCallingSampler:
        yield_to_sampler = None

        async def sample(self, request):
            tokens = tiny.tokenizer().encode(call("broken") + "<|im_end|>")
            return Sample(tokens, [-1.0] * len(tokens))

    monkeypatch.setattr(assembly, "local_sampler", lambda *_: ToolCallingSampler())
    run = train(lambda episode: 0, tools=[broken], max_steps=1, sampling={}, limits={"turns": 1})
    episode = diagnoses(run)["tool_fails"][0]
    assert episode["calls"][0]["error"] == "Error: OSError: no disk"


@pytest.mark.slow
def test_entropy_collapse(train):
    def repetitive(episode):
        return sum(episode.reply.encode()) / 1e5

    run = train(repetitive, lambda episode: 0, max_steps=25, lora_rank=0, learning_rate=0.05, groups_per_batch=2)
    assert "entropy_collapse" in diagnoses(run)


def test_a_growing_logprob_gap(train, monkeypatch):
    sample_next_tokens = tree_decoder.sample_next_tokens

    def sample_wrongly_from_version_3(sequences, logits, rows, version):
        return sample_next_tokens(sequences, logits * (1 + version // 3), rows, version)

    monkeypatch.setattr(tree_decoder, "sample_next_tokens", sample_wrongly_from_version_3)
    run = train(lower_case, max_steps=6)
    assert list(diagnoses(run)) == ["logprob_gap"]


@pytest.mark.slow
def test_training_reward_that_rises_while_held_out_reward_falls(train):
    def negated_on_held_out_tasks(episode):
        sign = -1 if episode.task.get("held_out") else 1
        return sign * lower_case(episode)

    eval_tasks = [{"prompt": f"Held {index}.", "held_out": True} for index in range(16)]
    run = train(negated_on_held_out_tasks, eval_tasks=eval_tasks, max_steps=12, learning_rate=0.01, lora_rank=0)
    episode = diagnoses(run)["overfitting"][0]
    assert episode["fate"] == "evaluated"
    assert episode["step"] == 12


@pytest.mark.slow
def test_a_slow_environment(train):
    async def slow(episode):
        await asyncio.sleep(1.5)
        return 0

    run = train(lower_case, slow, max_steps=1)
    assert list(diagnoses(run, ignore=["truncated"])) == ["slow_environment"]


def test_settling_for_partial_credit_is_not_mastery(train):
    calls = itertools.count()

    def partial_credit_after_three_calls(episode):
        return 0.2 if next(calls) > 2 else 0

    run = train(partial_credit_after_three_calls, max_steps=6)
    assert list(diagnoses(run)) == ["plateau"]


def test_a_reward_that_is_always_full_is_a_warning_that_nothing_was_learned(train, cli):
    run = train(lambda episode: 1, max_steps=1)
    assert Client().diagnosis(run.id)[0].level == "warning"
    assert "Nothing was learned: does the reward depend on the reply?" in cli("runs", "show", run.id)[1]


def test_train_says_once_that_nothing_was_learned(train, capsys):
    run = train(lambda episode: 1, patience=2)
    capsys.readouterr()
    report_run(run, "table", detached=False)
    assert "".join(capsys.readouterr()).count("Nothing was learned") == 1


def test_full_reward_after_some_signal_is_mastery(train):
    calls = itertools.count()
    assert list(diagnoses(train(lambda episode: next(calls) > 0, max_steps=2))) == ["mastered"]


class Corridor:
    """Each move costs 0.1, and the episode ends with 1 more at `length` moves."""

    length = 8

    def reset(self, episode):
        self.moves = 0

    @tool
    def move(self) -> Step:
        """Move on."""
        self.moves += 1
        return Step("On.", reward=(self.moves == self.length) - 0.1, done=self.moves == self.length)


@pytest.fixture
def play(tiny_model, monkeypatch):
    """Trains on a world, with first replies from a list, whose last one repeats. An episode that has moved moves on."""

    def play(world, *replies, max_steps=2):
        first_replies = itertools.chain(replies, itertools.repeat(replies[-1]))
        tokenizer = tiny.tokenizer()

        class ListSampler:
            yield_to_sampler = None

            async def sample(self, request):
                reply = MOVE if "On." in tokenizer.decode(request.prompt) else next(first_replies)
                tokens = tokenizer.encode(reply)[: request.max_tokens]
                return Sample(tokens, [-1.0] * len(tokens), [max_steps] * len(tokens))  # a version that is never stale

        monkeypatch.setattr(assembly, "local_sampler", lambda *_: ListSampler())
        settings = {"group_size": 2, "groups_per_batch": 1, "lora_rank": 1, "sampling": {"max_tokens": 80}}
        env = Environment(TASKS, world=world)
        run = Client().train(env, model=tiny_model, max_steps=max_steps, limits={"turns": 2}, **settings)
        return {diagnosis.name: diagnosis for diagnosis in Client().diagnosis(run.id)}

    return play


MOVE = call("move") + "<|im_end|>"
QUIT = "No.<|im_end|>"


def test_a_run_that_learns_to_quit(play):
    assert "in step 1 that earned 0, and playing -0.2" in play(Corridor, MOVE, QUIT)["quitting"].message


def test_a_run_that_has_never_played_has_not_learned_to_quit(play):
    assert "quitting" not in play(Corridor, QUIT)


def test_a_run_that_learns_to_overrun_is_told_to_give_that_a_reward(play):
    assert "rewards.token_limit" in play(Corridor, MOVE, "so " * 200)["truncated"].remedy


def test_a_game_that_never_ends_within_the_turn_limit(play):
    assert "turn limit of 2" in play(Corridor, MOVE)["turn_limit"].message


def test_a_turn_limit_within_which_some_episodes_win_is_not_blamed(play):
    lengths = iter([2, 8, 8, 8])

    class ShortOnce(Corridor):
        def reset(self, episode):
            self.moves = 0
            self.length = next(lengths)

    assert "turn_limit" not in play(ShortOnce, MOVE)


def test_a_world_that_is_always_done_at_its_reset(play):
    class Over(Corridor):
        def reset(self, episode):
            return Step("Over.", done=True)

        def step(self, reply):
            return Step()

    assert list(play(Over, MOVE)) == ["no_turns"]


def test_a_plateau_below_an_earlier_best_says_so():
    run = Run(id="a", name=None, state="completed", project="p", model="m", created="", folder="")
    step = {
        **dict.fromkeys(["episodes", "perfect", "turns", "groups", "groups_with_signal"], 8),
        **dict.fromkeys(["dropped", "environment_seconds", "sampling_seconds", "training_seconds"], 0),
        **{name: {} for name in ("outcomes", "tools", "rewards")},
        **dict.fromkeys(["entropy", "logprob_gap"]),
    }
    steps = [step | {"step": number, "reward_range": [0, 0.9 if number == 1 else 0.2]} for number in range(1, 8)]
    [plateau] = diagnose(run, steps, Episodes(Path("absent")))
    assert plateau.message == "the reward has settled at 0.2, though an episode of step 1 earned 0.9"


FAILS_ON_SUCCESS = """
def correct(episode):
    is_sampled = episode.sampled_tokens == 4 and len(episode.reply) < 12 and not episode.reply.isascii()
    return is_sampled and lower_case(episode) > 0 and episode.task["anwser"]

env = Environment(tasks, eval_tasks=tasks, rewards=[correct])
"""


@pytest.mark.slow
def test_a_reward_that_fails_only_on_success_is_not_taken_for_a_hard_task(cli, tmp_path, tiny_model):
    folder = folders.letters(tmp_path / "typo", tiny_model, FAILS_ON_SUCCESS)
    assert cli("check", folder)[0] == 0
    status, out, _ = cli("check", folder, "-m", tiny_model, "-o", "json")
    findings = {finding["check"]: finding["evidence"] for finding in json.loads(out)["findings"]}
    assert status == 1
    assert "anwser" in findings["rewards"]
    assert "signal" not in findings

    run = Client().train(folder, eval={"group_size": 8})
    assert 0 < sum(step["dropped"] for step in Client().metrics(run.id)) < 6 * 16 / 2
    assert list(diagnoses(run)) == ["reward_fails"]
    assert f"({run.evals[-1].dropped} of 80 episodes dropped)" in views.held_out_scores(run)
