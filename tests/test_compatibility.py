"""What a release promises to keep. `data/format-1` was written by the first one, and must never be written again."""

import shutil
from pathlib import Path

import pytest
import surface

from rollyard import Client
from rollyard.control.tokens import authenticate
from rollyard.store.searches import SearchFolder


def test_the_public_surface_is_as_pinned():
    """A change may add to it, and then runs tests/surface.py. It may take nothing away."""
    assert [line.rstrip() for line in surface.surface()] == surface.PINNED.read_text().splitlines()


def test_the_reference_page_is_up_to_date():
    assert surface.REFERENCE.read_text() == surface.reference()


@pytest.fixture
def old(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "data/format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)  # where its run finds its model
    return Client()


def test_a_home_of_the_first_release_opens_whole(old):
    [run], [version], [search] = old.runs(), old.environments(), SearchFolder.ids()
    assert (run.name, run.state, run.step, run.envs, [report.step for report in run.evals]) == (
        "first",
        "completed",
        2,
        [str(version)],
        [0, 2],
    )
    assert [len(found) for found in (old.metrics("first"), old.episodes("first"), old.checkpoints("first"))] == [
        2,
        16,
        1,
    ]
    assert (old.settings("first")["lora_rank"], [each.name for each in old.diagnosis("first")]) == (2, ["truncated"])
    assert "completed" in [*old.logs("first")][-1]
    assert authenticate("ry_of-the-first-release").projects == ["acme"]
    assert SearchFolder(search).read().best.params == {"x": 1}
    assert (old.export("first", "merged", merge=True) / "model.safetensors").exists()


def test_its_run_resumes_as_it_would_have_then(deploys, old):
    before = old.metrics("first")
    assert old.resume("first", max_steps=3).state == "completed"
    *kept, new = old.metrics("first")
    assert (kept, new["version"]) == (before, 2)
    assert (new["reward"], new["grad_norm"]) == pytest.approx((0.21429, 0.38599), rel=1e-3)
