"""verifiers' task sets. The package runs only in sandboxes, which have no network but their own loopback."""

import json
import runpy
import shutil

import pytest
from paths import PEERS, ROOT
from scripted import EnvHarness, Script, call, play_tokens, results

from rollyard import Client, Sandbox
from rollyard.env.verifiers.task_set import VERIFIERS
from rollyard.errors import InputError

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PROJECTS = ROOT / "tests/data/verifiers"


@pytest.fixture
def imported(cli, deploys, tmp_path):
    """Makes an environment's folder of one of the projects."""

    def init(project):
        status, _, error = cli(
            "init", project, "--path", tmp_path / project, "--from", f"verifiers:{PROJECTS / project}"
        )
        assert status == 0, error
        return tmp_path / project

    return init


async def in_verifiers_itself(taskset, *scripts, max_turns=None):
    """Each script's rewards. A script is a list of a reply's fields and its finish reason."""
    episodes = [{"taskset": taskset, "replies": script, "max_turns": max_turns} for script in scripts]
    options = {"repository": PROJECTS / taskset, "dependencies": [VERIFIERS], "processes": 512}
    async with Sandbox(files={"alone.py": (PEERS / "verifiers_alone.py").read_text()}, **options) as box:
        ran = await box.run("PYTHONPATH=/work python alone.py", stdin=json.dumps(episodes), timeout=300)
    assert ran.ok, ran.output
    return json.loads(ran.stdout)


def rewards_of(episode):
    assert episode.reward is not None, episode.error
    return {
        "total": pytest.approx(episode.reward),
        **{name: each.value for name, each in episode.reward_values.items()},
    }


async def test_replies_of_one_turn_earn_what_they_do_in_verifiers_and_a_failure_earns_nothing(imported):
    folder = imported("reverse_words")
    async with EnvHarness(folder) as env:
        right, broken = [await env.play(Script(reply)) for reply in ("green red", "break the reward")]
    cut = await play_tokens(folder, "green red", max_tokens=5)
    expected = await in_verifiers_itself(
        "reverse_words", [({"content": "green red"}, "stop")], [({"content": "green"}, "length")]
    )

    assert [rewards_of(right), rewards_of(cut)] == expected
    assert right.reward == 1.25
    assert cut.outcome == "token_limit"
    assert [message["content"] for message in right.messages[:2]] == [
        "Swap the two words. Reply with only them.",
        "red green",
    ]
    assert broken.outcome == "metric_failure"
    assert broken.reward is None
    assert "the reward broke" in broken.error


async def test_tool_calls_earn_what_they_do_in_verifiers_and_code_stays_in_the_sandbox(imported, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("outside")
    look = f"import os, socket; print(os.path.exists({str(secret)!r}), socket.if_nameindex())"
    calls = [("ledger_deposit", {"amount": 4}), ("ledger_python", {"code": look}), ("ledger_deposit", {"amount": 6})]
    as_text = [call(name, **arguments) for name, arguments in calls]
    as_deltas = []
    for number, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        tool_call = {"index": 0, "id": f"call{number}", "type": "function", "function": function}
        as_deltas.append(({"tool_calls": [tool_call]}, "tool_calls"))

    async with EnvHarness(imported("ledger"), limits={"turns": 3}) as env:
        finished = await env.play(Script(*as_text[:2], "Done."))
        at_limit = await env.play(Script(*as_text))
    expected = await in_verifiers_itself(
        "ledger", [*as_deltas[:2], ({"content": "Done."}, "stop")], as_deltas, max_turns=3
    )

    assert [rewards_of(finished), rewards_of(at_limit)] == expected
    assert finished.reward == pytest.approx(0.8)
    assert at_limit.outcome == "turn_limit"
    assert results(finished) == ["The balance is 4.", "False [(1, 'lo')]\n"]


async def test_the_model_cannot_escape_its_score_by_odd_arguments_long_output_or_a_tool_that_hangs(imported):
    huge_number = call("ledger_deposit", amount=0).replace("0", "9" * 5000)
    odd_calls = call("ledger_deposit", amount=4) + huge_number + call("ledger_python", code="\ud800")
    floods = call("ledger_python", code="print(chr(1) * 19_000)") * 10
    hangs = call("ledger_python", code="import time; time.sleep(600)")
    async with EnvHarness(imported("ledger"), limits={"seconds": 15}) as env:
        episode = await env.play(Script(odd_calls + floods, hangs))
    assert episode.outcome == "time_limit", episode.error
    assert episode.reward == pytest.approx(0.8)
    assert "invalid JSON" in results(episode)[1]


def test_a_deployed_task_set_trains_on_exact_tokens_and_has_held_out_tasks(imported, terse_model):
    folder = imported("reverse_words")
    entry = folder / "environment.py"
    entry.write_text(entry.read_text().replace("eval_config=None", 'eval_config={"split": "test"}'))
    with Client() as client:
        with pytest.raises(InputError, match="have not been listed with these options"):
            client.deploy(folder)
        runpy.run_path(entry)
        client.deploy(folder)
        sizes = {"max_steps": 1, "group_size": 2, "groups_per_batch": 1, "eval": {"base_model": False}}
        run = client.train("default/reverse_words", model=terse_model, sampling={"max_tokens": 8}, **sizes)
        [step] = client.metrics(run.id)
    assert step["dropped"] == 0
    assert step["logprob_gap"] < 1e-3
    assert set(step["rewards"]) == {"exact", "similarity", "characters"}
    assert [(report.episodes, report.dropped) for report in run.evals] == [(1, 0)]


SHELL_HARNESS = """
class Shell(vf.Harness[vf.HarnessConfig]):
    async def launch(self, *arguments): ...
__all__.append("Shell")
"""


@pytest.mark.parametrize(
    ("added", "reason"),
    [
        (SHELL_HARNESS, "would give the model a shell"),
        ("ReverseTask.NEEDS_CONTAINER = True", "need containers of their own"),
        ("import no_such_package", "No module named 'no_such_package'"),
    ],
    ids=["shell", "container", "broken"],
)
def test_a_task_set_that_cannot_run_here_is_refused_with_the_reason(cli, deploys, tmp_path, added, reason):
    project = shutil.copytree(PROJECTS / "reverse_words", tmp_path / "project")
    module = project / "reverse_words/__init__.py"
    module.write_text(module.read_text() + added)
    status, _, error = cli("init", "words", "--path", tmp_path / "words", "--from", f"verifiers:{project}")
    assert status == 2
    assert reason in " ".join(error.split())


@pytest.mark.parametrize(("source", "reason"), [("./nowhere", "a project's folder"), (PROJECTS, "no pyproject.toml")])
def test_what_is_not_a_project_or_a_package_is_refused(cli, tmp_path, source, reason):
    status, _, error = cli("init", "words", "--path", tmp_path / "words", "--from", f"verifiers:{source}")
    assert status == 2
    assert reason in " ".join(error.split())
    assert not (tmp_path / "words").exists()
