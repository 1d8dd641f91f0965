"""An episode runs the folder that was named, on the task that the rest of its group has."""

import itertools
import sys

import pandas as pd
import pyarrow as pa
import pytest
from folders import write
from scripted import EnvHarness, Script, play

from rollyard import Environment
from rollyard.errors import InputError
from rollyard.rl.rollout.episode import GroupSpec
from rollyard.rl.rollout.groups import play_groups

pytestmark = pytest.mark.anyio

SOURCE = """
from rollyard import Environment
from parts import digits
import helpers

def reward(episode):
    import late
    return helpers.NUMBER * 100 + digits.NUMBER * 10 + late.NUMBER

env = Environment([{"prompt": "Go."}], rewards=[reward])
"""


def numbered(folder, number):
    """A folder whose reward has `number` for each of its three digits, if all its modules are its own."""
    modules = dict.fromkeys(["helpers.py", "late.py", "parts/digits.py"], f"NUMBER = {number}")
    return write(folder, SOURCE, **modules)


@pytest.fixture(autouse=True)
def import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("imported_by", ["rollyard", "the program"])
async def test_a_folder_runs_its_own_modules_after_another_was_imported(tmp_path, imported_by):
    first = numbered(tmp_path / "a", 1)
    if imported_by == "rollyard":
        assert (await play(first, "")).reward == 111
    else:
        for name in ("environment", "helpers", "late", "parts", "parts.digits"):
            sys.modules.pop(name, None)
        sys.path.insert(0, str(first))
        assert __import__("environment").reward(None) == 111
    assert (await play(numbered(tmp_path / "b", 2), "")).reward == 222


async def test_a_folder_without_its_module_does_not_get_another_folders(tmp_path):
    await play(numbered(tmp_path / "a", 1), "")
    second = write(tmp_path / "b")
    (second / "environment.py").unlink()
    with pytest.raises(InputError, match=r"there is no environment\.py in that folder"):
        await play(second, "")


async def test_an_entry_that_is_named_like_a_module_of_python_is_refused(tmp_path):
    folder = write(tmp_path / "a", manifest='entry = "random:env"', **{"random.py": "env = None"})
    with pytest.raises(InputError, match='already has a module named "random"'):
        await play(folder, "")


class Augmented:
    """A dataset that gives a new row each time that it is asked."""

    def __init__(self):
        self.numbers = itertools.count()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {"prompt": f"Say {next(self.numbers)}."}


@pytest.mark.parametrize("tasks", [Augmented().__getitem__, Augmented()], ids=["function", "dataset"])
async def test_a_group_has_one_task_and_the_next_group_a_new_one(tasks):
    async with EnvHarness(Environment(tasks, rewards=[lambda episode: 1])) as opened:
        specs = [GroupSpec(opened.tasks, 0, seed) for seed in (1, 2)]
        groups = await play_groups(opened.runner(Script("")), specs, 4, lambda record: None)
    first, second = ({episode.messages[0]["content"] for episode in group} for group in groups)
    assert len(first) == 1
    assert len(second) == 1
    assert first != second


ROWS = [
    {"id": "b", "prompt": [{"role": "user", "content": "Two?"}], "answer": 2, "hint": "even"},
    {"id": "a", "prompt": [{"role": "user", "content": "One?"}], "answer": 1, "hint": None},
]
TABLES = {
    "DataFrame": lambda: pd.DataFrame(ROWS),
    "shuffled": lambda: pd.DataFrame(ROWS, index=[7, 0]),
    "indexed": lambda: pd.DataFrame(ROWS).set_index("id"),
    "from Arrow": lambda: pa.Table.from_pylist(ROWS).to_pandas(),
    "Series": lambda: pd.Series(ROWS, index=[1, 0]),
    "Arrow": lambda: pa.Table.from_pylist(ROWS),
}


@pytest.mark.parametrize("kind", TABLES)
async def test_a_table_gives_its_rows_in_order(kind):
    tasks = Environment(TABLES[kind](), rewards=[lambda episode: 1]).tasks
    rows = [await tasks.get(index) for index in range(tasks.size)]
    assert rows == ROWS
    assert type(rows[0]["answer"]) is int


async def test_a_reward_sees_a_prefill_and_its_continuation_as_one_message():
    prompt = [{"role": "user", "content": "4 + 5?"}, {"role": "assistant", "content": "The sum is"}]
    environment = Environment([{"prompt": prompt}], rewards=[lambda episode: len(episode.messages)])
    episode = await play(environment, "The sum is 9.")
    assert [message["content"] for message in episode.messages] == ["4 + 5?", "The sum is 9."]
    assert episode.reward == 2
