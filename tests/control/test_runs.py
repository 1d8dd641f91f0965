"""Listing, inspecting, stopping, resuming and exporting runs, both locally and through a server."""

import io
import json
import math
import select
import signal
import subprocess
import threading
import tomllib
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import anyio
import httpx
import peft
import pytest
import tiny
import transformers
from cli_output import json_output, status_of, stderr_of, stdout_of
from folders import PAUSE, letters, write
from processes import ROLLYARD, eventually

from rollyard import Client, RollyardError
from rollyard.config import Settings
from rollyard.control import runs
from rollyard.control.operation import Caller
from rollyard.records import EpisodeRecord, Group, RewardValue
from rollyard.rl.estimates import interval, pass_at


@pytest.fixture
def start_run(tmp_path):
    """A function that creates a run and marks it as running, without training. This process holds the run's lock."""
    with ExitStack() as stack:

        def start_run(**settings):
            env = [{"id": str(write(tmp_path / "game"))}]
            folder, lock = runs.create(Caller(), Settings(env=env, **settings), None)
            folder.lock = stack.enter_context(lock)
            folder.begin()
            return folder

        yield start_run


def read_until(stream, text):
    """Read lines up to the first that contains `text`, and fail if there is none."""
    for line in stream:
        if text in line:
            return
    pytest.fail(f"the output ended without {text!r}")


@pytest.mark.slow
def test_the_real_cli_against_a_real_server(server, cli, tmp_path, tiny_model):
    running_server = server("--model", tiny_model)
    folder = letters(tmp_path / "letters", tiny_model, PAUSE)
    (folder / "prompt.txt").write_text("Whisper.")

    def rollyard(*arguments):
        """Run the CLI in a subprocess, and return its output."""
        command = [*ROLLYARD, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def resume_in_foreground(run):
        command = [*ROLLYARD, "runs", "resume", run, "--max-steps", "9999"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    def show(run):
        return json_output(cli, "runs", "show", run)

    # The server trains only the model that it was started with, and a dry run creates no run.
    assert [model["id"] for model in json_output(cli, "models")] == [tiny_model]
    assert "does not train" in stderr_of(cli, "train", folder, "-m", "another/model")
    assert "does not train" in stderr_of(cli, "train", folder, "-m", "another/model", "--dry-run")
    assert status_of(cli, "train", folder, "--dry-run") == 0
    assert Client().runs() == []

    # One run takes the only slot and survives a server restart, while a second stays queued. Both are then stopped.
    long_run = rollyard(
        "train", folder, "--max-steps", 100_000, "--system-prompt-file", folder / "prompt.txt", "--detach"
    ).strip()
    queued_run = rollyard("train", "default/letters", "-c", folder / "train.toml", "--name", "next", "--detach").strip()
    with subprocess.Popen([*ROLLYARD, "runs", "logs", "-f", long_run], stdout=subprocess.PIPE, text=True) as follower:
        eventually(lambda: show(long_run)["step"] >= 1, 90)
        assert show(long_run)["envs"] == ["default/letters@1"]
        assert show(queued_run)["state"] == "queued"
        assert "being trained on" in stderr_of(cli, "envs", "delete", "default/letters", "--force")

        # The follower waits for a restarting server only once that has answered it.
        select.select([follower.stdout], [], [], 90)
        running_server.kill()
        running_server.start()
        step = show(long_run)["step"]
        eventually(lambda: show(long_run)["step"] > step)
        assert show(queued_run)["state"] == "queued", "the run that outlived the server still has its slot"
        rollyard("runs", "stop", queued_run, "--force")
        stopped = json.loads(rollyard("runs", "stop", long_run, "--force", "-o", "json"))
        followed, _ = follower.communicate(timeout=60)
    assert follower.returncode == 0
    assert stopped["state"] == "stopped"
    assert show(queued_run)["state"] == "stopped"
    assert followed == rollyard("runs", "logs", long_run)
    assert followed.count(" step ") == stopped["step"]

    # The stopped run can be resumed, evaluated and exported.
    last_step = stopped["step"] + 2
    assert f"after step {last_step}" in rollyard("runs", "resume", long_run, "--max-steps", last_step)
    metrics = json_output(cli, "runs", "metrics", long_run)
    assert [row["step"] for row in metrics] == list(range(1, last_step + 1))
    assert "Whisper." in stdout_of(cli, "runs", "episodes", long_run, "--step", last_step, "--full")
    flags = ["-c", folder / "train.toml"]
    report = json_output(cli, "eval", "default/letters", "-m", long_run, *flags)
    assert report["reward"] == show(long_run)["evals"][-1]["reward"]
    rollyard("runs", "export", long_run, tmp_path / "adapter")
    assert Client().version("default/letters").digest in (tmp_path / "adapter/README.md").read_text()
    exported_weights = tmp_path / "adapter/adapter_model.safetensors"
    stored_weights = Path(show(long_run)["weights"], "adapter_model.safetensors")
    assert exported_weights.read_bytes() == stored_weights.read_bytes()

    # Closing the terminal (SIGHUP) leaves a run going. Ctrl-C (SIGINT) stops it.
    with resume_in_foreground(long_run) as foreground:
        read_until(foreground.stderr, "Resuming")
        foreground.send_signal(signal.SIGHUP)
    eventually(lambda: show(long_run)["step"] > last_step + 20, 180)
    Client().stop(long_run)
    with resume_in_foreground("next") as foreground:
        read_until(foreground.stderr, "Ctrl-C stops it")
        foreground.send_signal(signal.SIGINT)
        foreground.communicate(timeout=60)
    assert foreground.returncode == 130
    assert Client().wait("next").state == "stopped"

    [evaluation] = Client().runs(evaluations=True)
    for run in (long_run, "next", evaluation.id):
        rollyard("runs", "delete", run, "--force")
    assert json.loads(rollyard("runs", "list", "-o", "json")) == []
    assert list(running_server.home.glob("runs/*")) == []


@pytest.mark.slow
def test_listing_finding_and_deleting(database, start_run, cli, monkeypatch):
    done = start_run(name="100%_done")
    dead = start_run(name="twin", model="big/one")
    live = start_run(name="twin")
    damaged = start_run()
    done.end("completed", None)
    for folder in (done, dead, damaged):
        folder.lock.close()
    (damaged.path / "run.json").write_text("{")

    def listed(*flags):
        return [run["id"] for run in json_output(cli, "runs", "list", *flags)]

    assert listed() == [damaged.id, live.id, dead.id, done.id]
    assert listed("--state", "running") == [live.id]
    assert listed("--state", "failed") == [damaged.id, dead.id]
    assert listed("--name", "%_") == [done.id]
    assert listed("--model", "BIG") == [dead.id]
    assert listed("-n", 1) == [damaged.id]
    assert listed("--project", "other") == []
    assert "process died" in stdout_of(cli, "runs", "show", dead.id[:-1])
    ambiguity_error = stderr_of(cli, "runs", "show", "twin")
    assert dead.id in ambiguity_error
    assert live.id in ambiguity_error
    assert status_of(cli, "runs", "show", "%") == 2
    assert status_of(cli, "runs", "show", "") == 2

    for answer, status in (("", 2), ("n\n", 1), ("y\n", 0)):
        assert done.path.exists()
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert status_of(cli, "runs", "delete", "100%_done") == status
    with pytest.raises(RollyardError, match="stop it first"):
        Client().delete_run(live.id)
    assert status_of(cli, "runs", "stop", live.id) == 2
    assert not live.stop_request.exists()
    Client().delete_run(damaged.id)
    assert listed() == [live.id, dead.id]


def test_ids_are_never_cut_on_a_narrow_terminal(start_run, cli, monkeypatch):
    folder = start_run(name="a long name " * 8)
    monkeypatch.setattr("rollyard.cli.terminal.out._force_terminal", True)
    monkeypatch.setattr("rollyard.cli.terminal.out._width", 40)
    assert folder.id in stdout_of(cli, "runs", "list")


def test_logs_are_free_of_colours_and_half_drawn_bars(start_run, cli):
    folder = start_run()
    folder.log.write_bytes(
        b"\x1b[31mred\x1b[0m\r\n 10%\r 50%\r100%\r\x1b[K\n\x1b]0;title\x07caf\xc3\xa9 \xff\nRED again\n\r 30%"
    )
    assert stdout_of(cli, "runs", "logs", folder.id).splitlines() == ["red", "100%", "café \ufffd", "RED again"]
    assert stdout_of(cli, "runs", "logs", folder.id, "--search", "Red").splitlines() == ["red", "RED again"]
    assert stdout_of(cli, "runs", "logs", folder.id, "--search", "100", "-n", 1) == "100%\n"
    with folder.log.open("ab") as log:
        log.write(b"\rdone\n")
    assert stdout_of(cli, "runs", "logs", folder.id, "-n", 2).splitlines() == ["RED again", "done"]


@pytest.fixture
def flaky_client(server, home):
    """A client of a server on this home, through a proxy that rate-limits some requests and drops others."""
    running_server = server(ROLLYARD_HOME=str(home))
    request_numbers = count()

    class FlakyProxy(BaseHTTPRequestHandler):
        def do_GET(self):
            action = ("forward", "rate-limit", "drop", "forward")[next(request_numbers) % 4]
            if action == "rate-limit":
                self.send_response(429)
                self.send_header("Retry-After", "0.25")
                self.end_headers()
            elif action == "forward":
                headers = {"Authorization": self.headers["Authorization"]}
                response = httpx.get(running_server.url + self.path, headers=headers)
                self.send_response(response.status_code)
                self.end_headers()
                self.wfile.write(response.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), FlakyProxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        token = Client(url="").create_token("tests").token
        yield Client(f"http://127.0.0.1:{proxy.server_port}", token)
        proxy.shutdown()


@pytest.mark.slow
def test_a_burst_of_repeated_lines_is_followed_once_each_through_a_bad_connection(start_run, flaky_client, monkeypatch):
    sleeps = []
    real_sleep = anyio.sleep

    def recording_sleep(seconds):
        sleeps.append(seconds)
        return real_sleep(seconds)

    monkeypatch.setattr(anyio, "sleep", recording_sleep)
    folder = start_run()
    written = [f"the same line, {index // 1000}" for index in range(100_000)]
    folder.log.write_text("first\n")
    lines = flaky_client.logs(folder.id, follow=True)
    assert next(lines) == "first"
    with folder.log.open("a") as log:
        log.write("\n".join(written) + "\n")
    folder.end("completed", None)
    *followed, last = lines
    assert followed == written
    assert last.endswith("completed")
    assert 0.25 in sleeps, "the client obeys Retry-After"
    assert list(flaky_client.logs(folder.id, tail=60_001))[:-1] == written[-60_000:]


@pytest.mark.slow
def test_a_mix_has_metrics_and_episodes_for_each_environment(cli, tmp_path, tiny_model):
    letters(tmp_path / "one", tiny_model)
    letters(
        tmp_path / "two",
        tiny_model,
        "env = Environment(tasks, rewards=[lambda episode: 100 if episode.reply[:1] < 'a' else None])",
    )
    settings = (tmp_path / "one/train.toml").read_text() + '\n[[env]]\nid = "one"\nweight = 3\n[[env]]\nid = "two"'
    (tmp_path / "mix.toml").write_text(settings + '\n[eval]\nenv = ["two", "one"]\nnum_tasks = 4\ngroup_size = 2')
    command = ["train", "-c", tmp_path / "mix.toml", "--groups-per-batch", 4, "--max-steps", 2, "--name", "mix"]
    resolved = tomllib.loads(stdout_of(cli, *command, "--dry-run"))
    assert resolved["groups_per_batch"] == 4
    assert resolved["env"][1]["id"] == str(tmp_path / "two")
    assert Client().runs() == []
    assert status_of(cli, *command) == 0
    client = Client()
    evaluated = [(report.step, report.env) for report in client.run("mix").evals]
    assert evaluated == [(0, "two"), (0, "one"), (2, "two"), (2, "one")]
    by_env = client.metrics("mix")[0]["envs"]
    assert by_env["one"]["episodes"] == 24
    assert by_env["two"]["episodes"] == 8
    assert by_env["two"]["reward"] == 100
    assert stdout_of(cli, "runs", "metrics", "mix").split()[:4] == ["step", "reward", "one", "two"]

    all_episodes = client.episodes("mix")
    assert len({episode["id"] for episode in all_episodes}) == 2 * 32 + 4 * 8
    for flags, matches in [
        (["--step", 1], lambda episode: episode["step"] == 1),
        (["--outcome", "metric_failure"], lambda episode: episode["outcome"] == "metric_failure"),
        (
            ["--fate", "evaluated", "--env", "one"],
            lambda episode: episode["fate"] == "evaluated" and episode["env"] == "one",
        ),
        (["--min-reward", 0.25, "--max-reward", 1], lambda episode: 0.25 <= (episode["reward"] or 0) <= 1),
    ]:
        expected = [episode for episode in all_episodes if matches(episode)]
        assert expected
        assert json_output(cli, "runs", "episodes", "mix", *flags) == expected
    assert stdout_of(cli, "runs", "episodes", "mix", "-n", 3).count("assistant") == 3


@pytest.mark.parametrize("flag", ["--eval.every", "--eval.num-tasks", "--eval.group-size"])
def test_eval_options_with_nothing_to_evaluate_on_are_an_error(cli, tmp_path, tiny_model, flag):
    folder = letters(tmp_path / "letters", tiny_model, "env = Environment(tasks, rewards=[lower_case])")
    status, _, err = cli("train", folder, flag, 1)
    assert status == 2
    assert "nothing to evaluate on" in err


def groups_of(*rewards_by_task):
    """Build a group of episodes for each list of rewards. A reward of None gives a dropped episode."""

    def episode(value):
        reward_values = {"right": RewardValue(value or 0), "length": RewardValue(7)}
        return EpisodeRecord(env="", task=0, seed=0, outcome="completed", reward=value, reward_values=reward_values)

    return [Group(map(episode, rewards)) for rewards in rewards_by_task]


def test_the_interval_counts_tasks_and_not_episodes():
    values = [0, 1, 1, 0, 1, 1, 1, 0, 1, 1] * 2
    half_width = 2.093 * math.sqrt(0.7 * 0.3 / 19)  # Student's t for 19 degrees of freedom
    expected = pytest.approx((0.7 - half_width, 0.7 + half_width), abs=1e-3)
    single_episodes = [[value] for value in values]
    assert interval(groups_of(*single_episodes)) == expected
    repeated_episodes = [[value] * 8 + [None] for value in values]
    assert interval(groups_of(*repeated_episodes)) == expected
    assert interval(groups_of([0, 1], [1, 1], [None])) is None


def test_pass_at_k_is_the_share_of_samples_of_k_that_include_a_success():
    curve = pass_at(groups_of([1, 0, 0, 0], [0, 0, 0, 0], [1, 0, None, None]))
    assert curve == {"right": pytest.approx({"1": (1 / 4 + 1 / 2) / 3, "2": (1 / 2 + 1) / 3, "4": 1 / 2})}


@pytest.mark.parametrize(("merge", "rank"), [(False, 4), (True, 4), (True, 0)])
def test_an_export_loads_in_plain_transformers_and_gives_the_trained_probabilities(
    cli, tmp_path, tiny_model, merge, rank
):
    client = Client()
    target = tmp_path / "à garder"
    run = client.train(letters(tmp_path / "letters", tiny_model), max_steps=2, lora_rank=rank)
    flags = ["--merge"] if merge else []
    assert status_of(cli, "runs", "export", run.id, target, *flags) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(target if merge else tiny_model)
    if not merge:
        model = peft.PeftModel.from_pretrained(model, target)
    [turn] = client.episodes(run.id, step=2, fate="evaluated")[0]["turns"]
    logprobs = tiny.stock_logprobs(model, turn["added"], turn["sampled"]).tolist()
    assert logprobs == pytest.approx(turn["logprobs"], abs=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(target).chat_template == tiny.tokenizer().chat_template
    assert (target / "adapter_config.json").exists() != merge
    assert not (target / "optimizer.pt").exists()
    model_card = (target / "README.md").read_text()
    assert "letters" in model_card
    assert "learning_rate = 0.01" in model_card
    assert "not an empty folder" in stderr_of(cli, "runs", "export", run.id, target)


@pytest.mark.slow
def test_wandb_gets_the_metrics_and_no_file_gets_the_key(tmp_path, tiny_model, home, monkeypatch):
    folder = letters(tmp_path / "letters", tiny_model)
    key = "0123456789abcdef" * 2 + "01234567"
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", key)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    command = [*ROLLYARD, "train", folder, "--max-steps", "2", "--wandb.project", "tests"]
    assert "Weights & Biases" not in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    [record] = home.glob("runs/*/wandb/offline-run-*/*.wandb")
    for name in (b"train/reward", b"train/logprob_gap", b"eval/letters/reward", b"lora_rank"):
        assert name in record.read_bytes()
    assert not any(key.encode() in file.read_bytes() for file in home.rglob("*") if file.is_file())


@pytest.mark.parametrize("key", ["", "a-secret-key"])
def test_a_wandb_failure_only_warns(cli, tmp_path, tiny_model, monkeypatch, key):
    def failing_init(**_):
        raise RuntimeError(f"{key} is not valid")

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setattr("wandb.init", failing_init)
    status, _, err = cli(
        "train", letters(tmp_path / "letters", tiny_model), "--max-steps", 1, "--wandb.project", "tests"
    )
    assert status == 0
    assert "goes on without Weights & Biases" in err
    assert "a-secret-key" not in err


@pytest.mark.real_model
def test_models_lists_what_is_cached_and_whether_it_fits(monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parameters = transformers.AutoModelForCausalLM.from_pretrained(name).num_parameters()
    monkeypatch.setattr("rollyard.control.models._detect_device", lambda: ("cpu", 8 << 30))
    models = {model.id: model for model in Client().models()}
    assert models[name].cached is True
    assert models[name].parameters == parameters
    assert models[name].fits is True
    assert models["Qwen/Qwen3-8B"].fits is False


def test_a_newer_file_format_gives_an_error_that_says_so(start_run, cli):
    folder = start_run()
    (folder.path / "metrics.jsonl").write_text('{"format": 99, "step": 1}\n')
    assert "newer Rollyard" in stderr_of(cli, "runs", "metrics", folder.id)


def test_a_password_in_a_url_is_never_stored(cli, home):
    assert status_of(cli, "train", "http://me:hunter2@127.0.0.1:9", "--detach") == 2
    assert not any(b"hunter2" in file.read_bytes() for file in home.rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_hung_run_is_ended_when_it_is_stopped(start_run):
    folder = start_run()
    Path(folder.read().envs[0], "environment.py").write_text(
        "import time, rollyard\n"
        "async def task(index): print('hanging', flush=True); time.sleep(600)\n"
        "env = rollyard.Environment(task, rewards=[len])"
    )
    program = f"from rollyard.jobs import background; background.STOP_GRACE_SECONDS = 2; background.main({folder.id!r}, {folder.lock.descriptor})"
    options = {"pass_fds": [folder.lock.descriptor], "start_new_session": True, "stdout": subprocess.PIPE}
    with subprocess.Popen([ROLLYARD[0], "-c", program], **options) as process:
        process.stdout.readline()
        assert "hung for 2 s" in Client().stop(folder.id).reason
