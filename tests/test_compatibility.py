"""Backward compatibility of the public API and of stored data.

`data/format-1` holds a Rollyard home that the first release wrote. It must never be regenerated. `data/format-2`
holds one in today's format.
"""

import shutil
import tomllib
from pathlib import Path

import anyio
import pytest
import surface

from rollyard import Client
from rollyard.control.operation import LocalControlPlane
from rollyard.control.runs import resolve_settings
from rollyard.control.tokens import authenticate
from rollyard.rl.task_results import training_attempts
from rollyard.store.runs import RunFolder
from rollyard.store.searches import SearchFolder


def test_the_public_surface_is_as_pinned():
    """A change may add to the public API, but not remove from it. After adding, run tests/surface.py to pin it."""
    assert [line.rstrip() for line in surface.surface()] == surface.PINNED.read_text().splitlines()


def test_the_reference_page_is_up_to_date():
    assert surface.REFERENCE.read_text() == surface.reference()


@pytest.fixture
def client(tmp_path, monkeypatch):
    """A client on a copy of the first release's home."""
    shutil.copytree(Path(__file__).parent / "data/format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)  # the stored run names its model by a relative path
    return Client()


def test_everything_in_a_home_of_the_first_release_can_be_read(client):
    [run] = client.runs()
    [version] = client.environments()
    [search_id] = SearchFolder.ids()
    assert run.name == "first"
    assert run.state == "completed"
    assert run.step == 2
    assert run.envs == [str(version)]
    assert [report.step for report in run.evals] == [0, 2]
    assert len(client.metrics("first")) == 2
    assert len(client.episodes("first")) == 16
    assert len(client.checkpoints("first")) == 1
    assert client.settings("first")["lora_rank"] == 2
    assert [diagnosis.name for diagnosis in client.diagnosis("first")] == ["truncated"]
    assert "completed" in list(client.logs("first"))[-1]
    assert authenticate("ry_of-the-first-release").projects == ["acme"]
    assert SearchFolder(search_id).read().best.params == {"x": 1}
    assert (client.export("first", "merged", merge=True) / "model.safetensors").exists()


@pytest.mark.slow
def test_a_run_of_the_first_release_resumes_with_the_same_numbers(deploys, client):
    steps_before = client.metrics("first")
    assert client.resume("first", max_steps=3).state == "completed"
    *earlier_steps, new_step = client.metrics("first")
    assert earlier_steps == steps_before
    assert new_step["version"] == 2
    assert new_step["reward"] == pytest.approx(0.21429, rel=1e-3)
    assert new_step["grad_norm"] == pytest.approx(0.38599, rel=1e-3)


def test_the_first_releases_evaluations_can_be_compared_rescored_and_exported(client, cli):
    [run] = client.runs()
    before, after = run.evals
    assert client.compare("first@0", "first").difference == pytest.approx(after.reward - before.reward)
    [folder] = Path("home/versions").glob("*/environment.py")
    assert client.rescore("first", folder.parent).reward == after.reward
    assert sum(task.scored for task in training_attempts(RunFolder(run.id), run.step)) == 12
    assert cli("runs", "episodes", "first@0")[1].count("Evaluation of the starting weights") == before.episodes
    _, _, err = cli("runs", "episodes", "first", "--format", "openai")
    assert "The first release stored no tools" in err


def test_a_dry_run_gives_a_client_of_the_first_release_only_keys_that_it_knows(client):
    [stored] = Path("home/runs").glob("*/settings.toml")
    settings = tomllib.loads(stored.read_text())
    resolved = anyio.run(LocalControlPlane().call, resolve_settings, settings)
    assert resolved == settings


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """A client on a copy of the home in format 2. Its run is on the first release's model."""
    shutil.copytree(Path(__file__).parent / "data/format-2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).parent / "data/format-1/model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    return Client()


def test_everything_in_a_home_of_format_2_can_be_read(format_2):
    [run] = format_2.runs()
    [evaluation] = format_2.runs(evaluations=True)
    assert (run.name, run.state, run.step) == ("second", "completed", 2)
    assert (evaluation.name, evaluation.state, evaluation.step) == ("measured", "completed", 4)
    assert {episode["row"]["kind"] for episode in format_2.episodes("measured")} == {"even", "odd"}
    assert format_2.report("measured", by="kind") == evaluation.evals[0]
    assert format_2.compare("second", "measured").tasks == 4
    assert len(format_2.episodes("second")) == 20
    assert "damaged_files" not in [each.name for name in ("second", "measured") for each in format_2.diagnosis(name)]


@pytest.mark.slow
def test_a_run_of_format_2_resumes(deploys, format_2):
    steps_before = format_2.metrics("second")
    assert format_2.resume("second", max_steps=3).state == "completed"
    assert format_2.metrics("second")[:2] == steps_before
