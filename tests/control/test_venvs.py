"""Deleting the cached venvs that nothing needs."""

from contextlib import ExitStack

import anyio
import pytest

from rollyard.base.venvs import HOST_PYTHON
from rollyard.control import versions
from rollyard.control.instances import isolation, packages
from rollyard.control.operation import Caller, LocalControlPlane
from rollyard.control.venvs import prune_venvs
from rollyard.env.folder import Manifest
from rollyard.errors import Forbidden


@pytest.fixture(autouse=True)
def empty_venvs(monkeypatch):
    """Venvs are empty folders, so that nothing is downloaded and no sandbox is started."""
    monkeypatch.setattr(packages, "_build_venv", lambda wanted, python, folder: folder.mkdir())
    monkeypatch.setattr(isolation, "_bubblewrap_problem", lambda: None)
    monkeypatch.delenv("ROLLYARD_SANDBOX", raising=False)


def cached(home):
    return {path for path in home.glob("cache/venvs/*") if path.is_dir()}


def add_version(home, dependency):
    """Store a version that has a dependency, and build the venvs of its instance."""
    manifest = Manifest(name=dependency, dependencies=[dependency])
    pins = [f"{dependency}==1"]
    folder = home / "versions" / dependency
    folder.mkdir(parents=True)
    versions._add_version("default", manifest, dependency, pins, folder)
    with ExitStack() as stack:
        isolation.build_command(manifest, pins, folder, stack)


def test_only_the_venv_of_a_deleted_version_is_pruned(cli, home):
    add_version(home, "kept")
    needed = cached(home)
    add_version(home, "old")
    assert cli("envs", "prune")[1] == "Deleted 0 unused venv(s)\n"
    cli("envs", "delete", "default/old", "--force")
    assert cli("envs", "prune")[1] == "Deleted 1 unused venv(s)\n"
    assert cached(home) == needed


def test_a_version_whose_image_cannot_start_does_not_stop_the_pruning(cli, home, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)
    (home / "versions/boxed").mkdir(parents=True)
    versions._add_version("default", Manifest(name="boxed", image="absent"), "boxed", [], home / "versions/boxed")
    (home / "cache/venvs/unused").mkdir(parents=True)
    assert cli("envs", "prune")[1] == "Deleted 1 unused venv(s)\n"


def test_a_venv_is_kept_while_an_instance_uses_it(cli, home, tmp_path):
    with ExitStack() as stack:
        isolation.build_command(Manifest(name="game"), [], tmp_path, stack)
        cli("envs", "prune")
        assert len(cached(home)) == 2
    cli("envs", "prune")
    assert not cached(home)


def test_a_half_built_venv_is_pruned_unless_it_is_being_built(cli, home, monkeypatch):
    def build(wanted, python, folder):
        folder.mkdir()
        cli("envs", "prune")

    (home / "cache/venvs/abandoned.partial").mkdir(parents=True)
    monkeypatch.setattr(packages, "_build_venv", build)
    with ExitStack() as stack:
        folder = packages.hold_venv(["new"], HOST_PYTHON, stack)
    assert cached(home) == {folder}


@pytest.mark.parametrize("caller", [Caller(write=False), Caller(projects=["default"])])
def test_pruning_needs_write_access_to_every_project(caller):
    with pytest.raises(Forbidden):
        anyio.run(LocalControlPlane(caller).call, prune_venvs)
