"""Each way of training, in each place where a run can be carried out.

The oracle is the same run in this process, without interruption: wherever it runs, it must play the same tasks and
give the same figures. The other tests hold that run to independent results.
"""

import json
import os
import signal
import subprocess

import folders
import methods
import pytest
import tomli_w
from peers.vllm import FakeVllm
from processes import ROLLYARD
from rays import NetworkNamespace, json_output

from rollyard import Client

pytestmark = pytest.mark.slow

STEPS = 5
FIGURES = ("reward", "loss", "grad_norm", "kl", "teacher_kl", "curriculum_tasks", "trained_tokens")


def each_method(*, usually=None):
    """Parametrise a test by the way of training. Only `make test-long` runs any but the one given."""
    cases = [pytest.param(name, marks=[] if name == usually else [pytest.mark.long]) for name in methods.SETTINGS]
    return pytest.mark.parametrize("method", cases)


@pytest.fixture
def folder(tmp_path, terse_model, method, monkeypatch):
    """An environment whose train.toml asks for the method."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    folder = folders.write(tmp_path / "letters", folders.LETTERS + methods.ENVIRONMENT)
    methods.write_demonstrations(folder)
    common = {"model": terse_model, "lora_rank": 4, "learning_rate": 0.01, "sampling": {"max_tokens": 20}}
    (folder / "earlier.toml").write_text(tomli_w.dumps(common | methods.SETTINGS["demonstrations"]))
    settings = common | {"max_steps": STEPS, "groups_per_batch": 2, "group_size": 4} | methods.SETTINGS[method]
    settings["checkpoints"] = {"every": 2, **settings.get("checkpoints", {})}
    (folder / "train.toml").write_text(tomli_w.dumps(settings))
    return folder


def train_earlier_run(folder):
    run = Client().train(folder, config=folder / "earlier.toml", name=methods.EARLIER_RUN)
    assert run.state == "completed", run.reason


def results(run):
    """The tasks that a completed run played, and its figures by step and name."""
    client = Client()
    assert client.run(run).state == "completed", client.run(run).reason
    tasks = [(episode["step"], episode["task"], episode["seed"]) for episode in client.episodes(run)]
    figures = {(step["step"], name): step.get(name) for step in client.metrics(run) for name in FIGURES}
    for number, report in enumerate(client.run(run).evals):
        figures |= {(number, "held-out reward"): report.reward, (number, "held-out loss"): report.loss}
    return tasks, {key: value for key, value in figures.items() if value is not None}


@pytest.fixture
def expected(folder):
    """The results of the run in this process."""
    train_earlier_run(folder)
    tasks, figures = results(Client().train(folder).id)
    assert all(figures[step, "grad_norm"] for step in range(1, STEPS + 1))
    return tasks, pytest.approx(figures, rel=1e-3, abs=1e-4)


@each_method(usually="all of RL")
def test_a_killed_run_resumes(folder, expected):
    command = [*ROLLYARD, "train", folder, "--name", "killed"]
    assert subprocess.call(command, env=os.environ | {"KILL_IN_SECOND_CHECKPOINT": "1"}) == -signal.SIGKILL
    assert [checkpoint.step for checkpoint in Client().checkpoints("killed")] == [2]
    Client().resume("killed")
    assert results("killed") == expected


@each_method(usually="all of RL")
def test_on_a_deployed_version(folder, expected, deploys, monkeypatch):
    monkeypatch.chdir(folder)
    run = Client().train(str(Client().deploy(folder)))
    assert run.envs == ["default/letters@1"]
    assert results(run.id) == expected


@each_method()
def test_on_a_server(folder, expected, server, terse_model):
    started = server("--model", terse_model)
    train_earlier_run(folder)
    run = Client().train(folder)
    assert run.folder.startswith(str(started.home))
    assert results(run.id) == expected


@each_method(usually="all of RL")
def test_on_ray(folder, expected):
    with NetworkNamespace() as namespace:
        run = json_output(namespace.rollyard("train", folder, "--cluster.address", "local"))
    assert any("trainer 0 is process" in line for line in Client().logs(run["id"]))
    assert results(run["id"]) == expected


@each_method()
def test_in_a_search(folder, expected, cli):
    (folder / "tune.toml").write_text('train = "."\nmetrics = ["reward"]\nspace.learning_rate = [0.01]')
    status, out, err = cli("tune", folder, "-o", "json")
    assert status == 0, err
    assert results(json.loads(out)["best"]["run"]) == expected


@each_method(usually="all of RL")
def test_with_vllm(folder, expected, serve, terse_model):
    """Its sampler has other random numbers, so the run has the same figures with other values."""
    vllm = FakeVllm(terse_model)
    run = Client().train(folder, sampling={"url": serve(vllm, allow_get=True)})
    _, figures = results(run.id)
    _, local = expected
    assert figures.keys() == local.expected.keys()
    assert all(step.get("logprob_gap", 0) < 1e-3 for step in Client().metrics(run.id))
    assert vllm.events
    assert not vllm.adapters
