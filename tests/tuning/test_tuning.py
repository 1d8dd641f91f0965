"""Tests of `rollyard tune`, its search agents and its Gymnasium environments."""

import csv
import json
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import folders
import gymnasium
import psutil
import pytest
from gymnasium.utils.env_checker import check_env
from paths import EXAMPLES
from processes import ROLLYARD, alive, eventually
from scripted import play

from rollyard import Client, Environment, Gym
from rollyard.store.searches import Trial
from rollyard.tuning.agents import TpeSearch
from rollyard.tuning.plan import read_plan
from rollyard.tuning.space import Range

# A benchmark that logs each call, and then fails in the way that its argument names, or reports it as the latency.
BENCH = r"""
echo "$1 $$" >> calls
case "$1" in
  crash) echo '{"latency": 0.001}'; echo "out of luck" >&2; exit 3 ;;
  hang) echo '{"latency": 0.001}'; sleep 60 & echo "child $!" >> children; wait ;;
  silent) echo "no figures" ;;
  nan) echo '{"latency": NaN}' ;;
  text) echo '{"latency": "1"}' ;;
  *) echo '{"latency": 99}'; printf 'done: {\n "latency": %s, "inner": {"latency": 98}}\nbye\n' "$1" ;;
esac
"""
FAILURES = ["crash", "hang", "silent", "nan", "text"]


@pytest.fixture
def write_tune_file(tmp_path):
    """Writes a tune file, the benchmark and any other files. Unless the text names a target, it tunes the benchmark."""

    def write(text, **files):
        if not text.startswith(("command", "train")):
            text = 'command = ["sh", "bench.sh", "{x}"]\nmetrics = ["latency"]\n' + text
        for name, content in ({"bench.sh": BENCH, "tune.toml": text} | files).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(content)
        return tmp_path / "tune.toml"

    return write


@pytest.fixture
def tune(cli, write_tune_file):
    """Runs `rollyard tune` on a tune file's text, and returns the search or, if none is printed, stderr."""

    def tune(text, *flags, status=0, **files):
        actual_status, out, err = cli("tune", write_tune_file(text, **files), *flags, "-o", "json")
        assert actual_status == status, err
        return json.loads(out) if out else err

    return tune


def json_output(cli, *arguments):
    _, out, _ = cli(*arguments, "-o", "json")
    return json.loads(out)


def bench_calls(folder):
    """The argument of each call to the benchmark, in order."""
    return [line.split()[0] for line in (folder / "calls").read_text().splitlines()]


def outcomes(search):
    return [trial["outcome"] for trial in search["trials"]]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 4])
@pytest.mark.parametrize("agent", ["grid", "random", "tpe"])
def test_each_failure_gets_its_configured_reward_and_is_never_the_best(tune, tmp_path, agent, jobs):
    values = [*FAILURES, "forbidden", 5, 9]
    text = f"""
        reward = "negative"
        agent = "{agent}"
        trials = 32
        timeout = 0.5
        seed = 3
        constraints = ["x != 'forbidden'"]
        [space]
        x = {json.dumps(values)}
        [rewards]
        constraint_failure = 7
        [observations]
        metric_failure = -3
    """
    search = tune(text, "--jobs", jobs)
    rows = {
        (trial["params"]["x"], trial["outcome"], trial["reward"], *trial["observation"]) for trial in search["trials"]
    }
    assert rows == {
        *((failure, "metric_failure", -1, -3) for failure in FAILURES),
        ("forbidden", "constraint_failure", 7, -3),
        (5, "completed", -5, 5),
        (9, "completed", -9, 9),
    }
    assert search["best"]["params"] == {"x": 5}
    assert search["best"]["reward"] == -5

    calls = bench_calls(tmp_path)
    assert "forbidden" not in calls
    assert calls.count("5") == 1
    assert calls.count("9") == 1
    with Path(search["folder"], "trajectory.csv").open() as file:
        assert [row["outcome"] for row in csv.DictReader(file)] == outcomes(search)
    child_pids = [int(line.split()[1]) for line in (tmp_path / "children").read_text().splitlines()]
    eventually(lambda: not alive(psutil.Process(pid) for pid in child_pids if psutil.pid_exists(pid)))


@pytest.mark.parametrize(
    ("reward", "rewards"),
    [
        ("", [-1, 1e12, 0.25]),
        ('reward = "identity"', [-1, 0, 4]),
        ('reward = "weighted"\nweights = { latency = 2 }', [-2, 0, 8]),
        ('reward = "mine:shifted"', [9, 10, 14]),
    ],
)
def test_minus_one_and_zero_are_valid_metrics(tune, reward, rewards):
    files = {"mine.py": "def shifted(metrics): return metrics['latency'] + 10"}
    search = tune(f"{reward}\n[space]\nx = [-1, 0, 4]", **files)
    assert outcomes(search) == ["completed"] * 3
    assert [trial["reward"] for trial in search["trials"]] == rewards


def test_a_reward_function_that_raises_fails_its_trial_and_a_constraint_can_be_a_function(tune):
    source = "def reward(metrics): return 1 / metrics['latency']\ndef small(params): return params['x'] < 3"
    text = """
        reward = "mine:reward"
        constraints = ["mine:small"]
        [space]
        x = { low = 0, high = 3 }
        [rewards]
        metric_failure = "drop"
    """
    search = tune(text, **{"mine.py": source})
    assert [trial["reward"] for trial in search["trials"]] == [None, 1, 0.5, -1]
    assert "ZeroDivisionError" in search["trials"][0]["error"]


def test_a_search_with_no_success_has_no_best_and_is_not_resumed(tune, tmp_path):
    first = tune('[space]\nx = ["crash"]', status=1)
    second = tune('[space]\nx = ["crash"]', status=1)
    assert first["best"] is None
    assert first["trials"][0]["error"] == "exited with status 3: out of luck"
    assert first["id"] != second["id"]
    assert bench_calls(tmp_path) == ["crash", "crash"]


def test_values_are_never_interpreted_in_arguments_variables_or_the_csv(tune, tmp_path):
    values = ["=1+1", "$(touch pwned); <b>\x07", "{y}"]
    program = "import os, sys; assert sys.argv[1] == os.environ['X'] + '{z}'; print('took 1 s, then took', len(sys.argv[1]), 's')"
    command = json.dumps([sys.executable, "-Sc", program, "{x}{z}"])
    text = f"""command = {command}
        metrics = 'time'
        [variables]
        X = '{{x}}'
        [patterns]
        time = 'took (\\S+) s'
        [space]
        x = {json.dumps(values)}
        y = true
    """
    search = tune(text, "--out", tmp_path / "out")
    assert [trial["metrics"]["time"] for trial in search["trials"]] == [len(value + "{z}") for value in values]
    with (tmp_path / "out/trajectory.csv").open() as file:
        assert [row["x"] for row in csv.DictReader(file)] == ["'=1+1", *values[1:]]
    assert tomllib.loads((tmp_path / "out/best.toml").read_text()) == {"x": "{y}", "y": True}
    plot = ElementTree.parse(tmp_path / "out/plot.svg").getroot()
    assert "Reward by x" in "".join(plot.itertext())
    assert not (tmp_path / "pwned").exists()


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["grid", "tpe"])
def test_a_killed_search_leaves_no_process_and_resumes_without_repeating_a_finished_trial(
    write_tune_file, cli, tmp_path, agent
):
    hangs_on_fourth_call = BENCH.replace("case", '[ "$(wc -l < calls)" = 4 ] && sleep 60\ncase', 1)
    text = f'agent = "{agent}"\ntrials = 6\n[space]\nx = {{ low = 1, high = 100000 }}'
    file = write_tune_file(text, **{"bench.sh": hangs_on_fourth_call})
    with subprocess.Popen([*ROLLYARD, "tune", file]) as process:
        eventually(lambda: (tmp_path / "calls").exists() and len(bench_calls(tmp_path)) == 4)
        _, _, err = cli("tune", file)
        assert "running already" in err
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    eventually(lambda: not alive(children))

    resumed = json_output(cli, "tune", file)
    tried = [str(trial["params"]["x"]) for trial in resumed["trials"]]
    assert len(set(tried)) == 6
    assert bench_calls(tmp_path) == tried[:4] + tried[3:], "only the interrupted fourth trial ran twice"

    status, _, _ = cli("tune", file)
    assert status == 0
    assert len(bench_calls(tmp_path)) == 7

    (tmp_path / "bench.sh").write_text(BENCH)
    assert json_output(cli, "tune", file)["id"] != resumed["id"], "the script has changed"


def test_tpe_reports_failures_to_optuna_as_pruned_and_finds_a_peak():
    agent = TpeSearch({"x": Range(low=1e-3, high=10.0, log=True), "y": Range(low=0, high=1, step=0.1)}, 0)
    for number in range(60):
        params = agent.propose(number)
        if params["x"] > 3:
            outcome = "metric_failure"
            reward = 100
        else:
            outcome = "completed"
            reward = -abs(params["y"] - 0.7)
        agent.observe(Trial(number=number, params=params, outcome=outcome, reward=reward, metrics={}, observation=[]))
    assert {trial.state.name for trial in agent.study.trials} == {"PRUNED", "COMPLETE"}
    for trial in agent.study.trials:
        if trial.state.name == "PRUNED":
            assert trial.value is None
        else:
            assert trial.value is not None
    assert agent.study.best_value == 0


def test_tpe_learns_to_keep_away_from_where_trials_fail(tune):
    text = """
        agent = "tpe"
        trials = 40
        reward = "identity"
        constraints = ["x <= 50"]
        [space]
        x = { low = 1, high = 100 }
    """
    second_half = outcomes(tune(text))[20:]
    assert second_half.count("completed") > 10


def test_a_damaged_search_stops_neither_another_nor_the_list(tune, cli):
    damaged = tune("space.x = [1]")
    Path(damaged["folder"], "search.json").write_text("{")
    whole = tune("space.x = [2]")
    _, out, err = cli("searches", "list", "-o", "json")
    assert [search["id"] for search in json.loads(out)] == [whole["id"]]
    assert damaged["id"] in err


def test_a_parameter_may_have_the_name_of_a_range_key(tune):
    search = tune("[space]\nx = 1\npool.low = [1, 2]\npool.max = 4")
    assert search["best"]["params"] == {"x": 1, "pool.low": 1, "pool.max": 4}


def test_an_agent_can_come_from_another_package(tune, tmp_path, monkeypatch):
    source = """
class Doubling:
    def __init__(self, space, seed): self.next = space["x"].low
    def propose(self, number): return {"x": self.next} if number < 4 else None
    def observe(self, trial): self.next *= 2
"""
    files = {
        "doubling.py": source,
        "doubling-1.dist-info/METADATA": "Name: doubling\nVersion: 1",
        "doubling-1.dist-info/entry_points.txt": "[rollyard.agents]\ndoubling = doubling:Doubling",
    }
    monkeypatch.syspath_prepend(tmp_path)
    search = tune('agent = "doubling"\n[space]\nx = { low = 1, high = 5 }', **files)
    assert outcomes(search) == ["completed", "completed", "completed", "constraint_failure"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trails = 3\n[space]\nx = [1]", 'did you mean "trials"'),
        ('command = "sh bench.sh"\nmetrics = ["a"]\n[space]\nx = [1]', "must be a list"),
        ('command = ["absent-program"]\nmetrics = ["a"]\n[space]\nx = [1]', "not a program"),
        ('constraints = ["y > 1"]\n[space]\nx = [1]', 'has no "y"'),
        ("constraints = [\"__import__('os').getcwd()\"]\n[space]\nx = [1]", 'has no "__import__"'),
        ('constraints = ["x.__class__"]\n[space]\nx = [1]', "fails on"),
        ('reward = "negativ"\n[space]\nx = [1]', 'did you mean "negative"'),
        ("[space]\nx = { low = 0.1, high = 1 }", "a grid cannot cover"),
        ("[space]\nx = { low = 0, high = 1, log = true }", "low must be above 0"),
        ("[space]\nx = { low = 0, high = 1000000000 }", "1,000,000,001 points"),
        ("[space]\nx = []", "has no values"),
        ('train = "letters"\nmetrics = ["reward"]\n[space]\nlearning_rat = [1]', 'did you mean "learning_rate"'),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_rejected_before_any_trial(tune, tmp_path, text, message):
    folders.letters(tmp_path / "letters", "absent")
    assert message in tune(text, status=2)
    assert not (tmp_path / "calls").exists()


@pytest.mark.slow
def test_training_trials_are_runs_and_the_best_settings_are_ready_to_use(tune, cli, tmp_path, tiny_model):
    folders.letters(tmp_path / "letters", tiny_model)
    space = "[space]\nsampling.temperature = [0, 1]\nmax_steps = 2"
    search = tune(f'train = "letters/train.toml"\nmetrics = ["lower_case"]\n{space}', "--jobs", 2)
    failed, completed = search["trials"]
    assert failed["outcome"] == "metric_failure"
    assert "above 0 for training" in failed["error"]
    run = Client().run(completed["run"])
    assert run.step == 2
    assert completed["reward"] == run.evals[-1].rewards["lower_case"]
    rerun = json_output(cli, "train", "-c", Path(search["folder"], "best.toml"))
    assert rerun["evals"][-1]["reward"] == pytest.approx(completed["reward"])


@pytest.mark.slow
def test_trials_on_demonstrations_are_ranked_by_their_held_out_loss(tune, tmp_path, tiny_model):
    rows = [[{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "abc"}] for n in range(9)]
    folders.demonstrations(tmp_path, rows)
    settings = f"model = '{tiny_model}'\nmethod = 'sft'\nsft.data = 'demonstrations.jsonl'"
    text = 'train = "sft.toml"\nmetrics = ["loss"]\nreward = "negative"\n[space]\nlearning_rate = [1e-6, 1e-2]'
    best = tune(text, "--jobs", 2, **{"sft.toml": settings})["best"]
    assert best["params"] == {"learning_rate": 1e-2}
    assert best["reward"] == -Client().run(best["run"]).evals[-1].loss


@pytest.mark.parametrize("changed", ["data/rows.jsonl", "code/losses.py"])
def test_other_demonstrations_or_another_loss_start_a_new_search(write_tune_file, tmp_path, changed):
    files = {"train.toml": "sft.data = 'data/rows.jsonl'\nloss = 'code/losses.py:own'", changed: "before"}
    tune_file = write_tune_file('train = "train.toml"\nmetrics = ["loss"]\nspace.seed = [1]', **files)
    before = read_plan(tune_file).digest()
    assert read_plan(tune_file).digest() == before
    (tmp_path / changed).write_text("after")
    assert read_plan(tune_file).digest() != before


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("env_id", ["Search-v0", "SearchInWords-v0"])
def test_the_search_passes_gymnasiums_checker(write_tune_file, env_id):
    file = write_tune_file(
        '[space]\nx = [2, "crash"]\ny = { low = 1e-3, high = 1.0, log = true }\n[rewards]\nmetric_failure = -4'
    )
    env = gymnasium.make(f"rollyard.tuning.gym:{env_id}", tune_file=file, trials=2)
    check_env(env.unwrapped)
    if env_id == "Search-v0":
        env.reset()
        observation, reward, terminated, _, _ = env.step({"x": 0, "y": [0.5]})
        assert list(observation) == [2]
        assert reward == 0.5
        assert terminated is False

        observation, reward, terminated, _, _ = env.step({"x": 1, "y": [0.5]})
        assert list(observation) == [-1]
        assert reward == -4
        assert terminated is True


@pytest.mark.anyio
async def test_a_language_model_can_be_the_tuner(write_tune_file):
    file = write_tune_file('[space]\nx = [2, 4, "crash"]')
    world = Gym("rollyard.tuning.gym:SearchInWords-v0", tune_file=file, trials=4)
    replies = ['I try {"x": 2.0}', '{"x": "; ls"}', "Hm.", '{"x": "crash"}']
    episode = await play(Environment(lambda _: {}, world=world), *replies)
    assert episode.outcome == "completed"
    assert episode.reward == 0.5 - 3  # one success and three failures
    assert 'x: one of [2, 4, "crash"]' in episode.messages[0]["content"]
    assert episode.messages[2]["content"] == "completed: latency 2. Reward 0.5. Trials left: 3."


@pytest.mark.slow
def test_the_command_example(cli):
    search = json_output(cli, "tune", EXAMPLES / "tune_compression", "--jobs", 2)
    assert sorted(outcomes(search)) == ["completed"] * 15 + ["constraint_failure"] * 3


@pytest.mark.long
def test_the_calculator_example_prefers_a_rate_that_learns(cli):
    search = json_output(cli, "tune", EXAMPLES / "calculator")
    print([(trial["params"], trial["reward"]) for trial in search["trials"]])
    assert search["best"]["reward"] > search["trials"][0]["reward"]
