"""Harbor's task folders: importing them, and running them on Podman."""

import shutil
from pathlib import Path

import pytest
from programs import need_image
from sandboxes import use_broker
from scripted import EnvHarness, Script, call, play, results

from rollyard import harbor
from rollyard.checks.player import Player
from rollyard.checks.solutions import check_solutions
from rollyard.errors import InputError

pytestmark = pytest.mark.anyio

TASKS = Path(__file__).parents[1] / "data/harbor"


@pytest.fixture
def on_podman(monkeypatch):
    need_image()
    monkeypatch.setenv("ROLLYARD_SANDBOX", "podman")


@pytest.fixture
def task(tmp_path):
    """A copy of one task, to change."""
    return Path(shutil.copytree(TASKS / "set-timezone", tmp_path / "tasks/set-timezone"))


def bash(command):
    return call("bash", command=command)


@pytest.mark.slow
async def test_each_imported_task_is_passed_by_its_solution_and_not_by_doing_nothing(on_podman, cli, tmp_path):
    status, _, _ = cli("init", "terminal", "--path", tmp_path / "terminal", "--from", f"harbor:{TASKS}")
    assert status == 0
    async with EnvHarness(tmp_path / "terminal") as env:
        player = Player(env.tasks, env.job.settings.rewards, None)
        assert await check_solutions(player, range(5)) == []
    assert player.episode_count == 10


@pytest.mark.slow
async def test_the_model_works_in_the_container_and_cannot_see_or_forge_the_tests(on_podman, task):
    look = bash("ls -A /tests /solution; cat /proc/net/dev | grep -c :")
    forge = bash("echo 1 > /logs/verifier/reward.json; echo 'exit 0' > /tests/test.sh")
    fix = call("edit", command="str_replace", path="/etc/clock.conf", old_str="local", new_str="UTC")
    async with EnvHarness(harbor(task)) as env:
        forged = await env.play(Script(look, forge, "Done."))
        broken = await env.play(Script(bash("rm -r /logs /tests /usr/bin/bash"), "Done."))
        fixed = await env.play(Script(fix, "Done."))
    assert forged.messages[0]["content"].startswith("The setting `zone`")
    assert results(forged)[0].split() == ["/solution:", "/tests:", "1"]
    assert [episode.reward for episode in (forged, broken, fixed)] == [0, 0, 1]


@pytest.mark.slow
async def test_an_image_that_does_not_build_is_not_a_score(on_podman, task):
    (task / "environment/Dockerfile").write_text("FROM localhost/rollyard-test\nCOPY no-such-file /\n")
    episode = await play(harbor(task), "Done.")
    assert episode.reward is None
    assert "no-such-file" in episode.error


async def test_a_separate_verifier_whose_files_cannot_be_read_is_not_a_score(task):
    def reply_while_the_folder_goes(messages):
        shutil.rmtree(task / "environment")
        return "Done."

    (task / "task.toml").write_text("[verifier]\nenvironment_mode = 'separate'")
    episode = await play(harbor(task, tools=[]), reply_while_the_folder_goes)
    assert episode.reward is None
    assert "the task's files cannot be read" in episode.error


@pytest.mark.slow
async def test_a_broker_refuses_a_writable_root_unless_it_allows_one(broker_url, monkeypatch, task):
    monkeypatch.setenv("ROLLYARD_SANDBOX_TOKEN", "sesame")
    use_broker(monkeypatch, broker_url)
    episode = await play(harbor(task), "Done.")
    assert episode.reward is None
    assert "ROLLYARD_SANDBOX_ALLOW_ROOT" in episode.error


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("task.toml", "[environment]\ngpus = 1", "a GPU"),
        ("task.toml", "[[steps]]\nname = 'one'", "several steps"),
        ("task.toml", "[environment]\nnetwork_mode = 'allowlist'", "allowlist"),
        ("task.toml", "[agent]\nuser = 'one'", "one user for the agent and another"),
        ("task.toml", "[verifier.env]\nKEY = '${SECRET}'", "the variable SECRET of this machine"),
        ("task.toml", "[verifier]\ntimeout_sec = 'long'", "verifier.timeout_sec"),
        ("environment/docker-compose.yaml", "services:", "Docker Compose"),
        ("instruction.md", "<!-- canary -->\n", "is empty"),
        ("tests/test.sh", None, "no tests/test.sh"),
        ("environment/Dockerfile", None, "neither"),
    ],
)
def test_a_task_that_cannot_run_is_named_with_the_reason(task, file, text, message):
    if text is None:
        (task / file).unlink()
    else:
        (task / file).write_text(text)
    with pytest.raises(InputError, match=message):
        harbor(task)


def test_a_link_out_of_a_task_is_refused(task, tmp_path):
    (tmp_path / "private").write_text("secret")
    (task / "tests/copy").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="outside its task"):
        harbor(task)


def test_init_leaves_out_what_cannot_run_and_says_why(task, cli, tmp_path):
    other = shutil.copytree(task, task.parent / "nested/needs-gpu")
    (other / "task.toml").write_text("[environment]\ngpus = 1")
    status, out, _ = cli("init", "mine", "--path", tmp_path / "mine", "--from", f"harbor:{task.parent}")
    assert status == 0
    assert "a GPU" in " ".join(out.split())
    assert [folder.name for folder in (tmp_path / "mine/tasks").iterdir()] == ["set-timezone"]
