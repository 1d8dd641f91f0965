"""How the result of verifiers' driver becomes rewards. A stand-in takes the place of the driver and its sandbox."""

import json

import pytest
from scripted import play, play_tokens

from rollyard import Sandbox, verifiers
from rollyard.env.sandbox.client import ExecutionResult
from rollyard.env.verifiers.task_set import InstalledTaskSet, Listing
from rollyard.errors import InputError

pytestmark = pytest.mark.anyio

WEIGHTS = {"exact": 1, "close": 0.5, "length": 0}
SCORED = {"rewards": {"exact": 1, "close": 0.5, "length": 9}, "weights": WEIGHTS}
PROMPT = [{"role": "user", "content": "Go."}]


class OneTurnDriver(Sandbox):
    """Answers the first message with a request to the model, and every later one with the result."""

    def __init__(self, result):
        super().__init__()
        self.result = result
        self.messages = []

    async def write(self, path, content):
        pass

    async def run(self, command):
        pass

    async def python(self, code, *, stdin, timeout):
        self.messages.append(json.loads(stdin))
        return ExecutionResult("", "", 0)

    async def read(self, path):
        request = {"model": "policy", "messages": PROMPT}
        return json.dumps({"result": self.result} if self.messages[-1] else {"request": request})


@pytest.fixture
def task_set(monkeypatch):
    """Makes an environment whose episodes end with a given result, and the list of their drivers."""
    monkeypatch.setattr(InstalledTaskSet, "listing", lambda *_, **__: Listing([{"prompt": "Go."}], WEIGHTS))

    def make(result, **options):
        drivers = []

        def new_driver(_):
            drivers.append(OneTurnDriver(result))
            return drivers[-1]

        monkeypatch.setattr(InstalledTaskSet, "sandbox", new_driver)
        return verifiers("words", **options), drivers

    return make


@pytest.mark.parametrize(("max_tokens", "outcome"), [(None, "completed"), (2, "token_limit")])
async def test_the_result_is_fetched_once_for_all_the_rewards(task_set, max_tokens, outcome):
    environment, drivers = task_set(SCORED)
    episode = await play_tokens(environment, "green and red", max_tokens=max_tokens)
    assert episode.outcome == outcome
    assert episode.reward == 1.25
    assert episode.reward_values["length"].value == 9
    assert [len(driver.messages) for driver in drivers] == [2]


async def test_an_error_in_scoring_is_a_failure_of_the_rewards(task_set):
    environment, _ = task_set({"error": "the reward broke", "is_scoring": True})
    episode = await play(environment, "Done.")
    assert episode.outcome == "metric_failure"


async def test_any_other_error_is_a_failure_of_the_environment_even_after_a_limit(task_set):
    environment, _ = task_set({"error": "the harness broke", "is_scoring": False})
    episode = await play_tokens(environment, *["green and red"] * 3, max_tokens=2)
    assert episode.outcome == "environment_failure"
    assert "the harness broke" in episode.error


def test_one_dependency_is_not_taken_for_a_list_of_letters(task_set):
    with pytest.raises(InputError, match="dependencies must be a list"):
        task_set(SCORED, dependencies="numpy")
