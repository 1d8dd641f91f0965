"""Empty values in a tune file, the points of a range, and deleting stored searches."""

import json

import anyio
import pytest

from rollyard.control.operation import Caller, LocalControlPlane
from rollyard.control.searches import delete_search
from rollyard.errors import Forbidden, InputError
from rollyard.store.searches import Search, SearchFolder
from rollyard.tuning.plan import read_plan
from rollyard.tuning.space import Range, canonical_params

COMMAND = 'command = ["true"]\nmetrics = ["latency"]\n'


def running_search():
    search = Search(id="", file="tune.toml", agent="grid", params=[], log_params=[], metrics=[], budget=1)
    return SearchFolder.resume_or_make("digest", search, fresh=True)


@pytest.fixture
def ended():
    with running_search() as folder:
        return folder


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COMMAND + 'reward = ""\nspace.x = [1]', "reward: cannot be empty"),
        ('train = ""\nmetrics = "reward"\nspace.x = [1]', "train: cannot be empty"),
        ('command = ["true"]\nmetrics = ""\nspace.x = [1]', "metrics: cannot be empty"),
        (COMMAND + "space.x = [1]\nspace.y = {}", r"space\.y has no values"),
        (COMMAND + '[space]\na.b = [1]\n"a.b" = [2]', r"space\.a\.b is given twice"),
    ],
)
def test_a_value_that_would_be_ignored_is_refused(tmp_path, text, message):
    (tmp_path / "tune.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_plan(tmp_path)


@pytest.mark.parametrize(
    ("dimension", "spellings", "expected"),
    [
        (Range(low=0, high=1, step=0.1), [0, 0.0, -0.0], "0.0"),
        (Range(low=0, high=1, step=0.1), [0.3, 0.1 + 0.2], "0.3"),
        (Range(low=-0.3, high=1, step=0.1), [0, 0.0], "0.0"),
        (Range(low=0, high=1.0), [1, 1.0], "1.0"),
        (Range(low=0, high=8, step=2), [4], "4"),
    ],
)
def test_a_point_of_a_range_has_one_spelling(dimension, spellings, expected):
    assert {json.dumps(canonical_params({"x": dimension}, {"x": value})["x"]) for value in spellings} == {expected}


def test_a_search_is_listed_until_it_is_deleted(cli, ended):
    assert ended.id in cli("searches", "list")[1]
    assert cli("searches", "delete", ended.id, "--force")[0] == 0
    assert not ended.path.exists()
    assert json.loads(cli("searches", "list", "-o", "json")[1]) == []


def test_a_running_search_is_not_deleted(cli):
    with running_search() as folder:
        assert "is running" in cli("searches", "delete", folder.id, "--force")[2]
        assert folder.read().state == "running"


@pytest.mark.parametrize("id", ["", ".", "..", "absent"])
def test_only_a_searchs_id_names_something_to_delete(cli, ended, id):
    assert "there is no search" in cli("searches", "delete", id, "--force")[2]
    assert ended.path.exists()


@pytest.mark.parametrize("caller", [Caller(write=False), Caller(projects=["other"])])
def test_deleting_a_search_needs_write_access_to_the_default_project(ended, caller):
    with pytest.raises(Forbidden):
        anyio.run(LocalControlPlane(caller).call, delete_search, ended.id)
