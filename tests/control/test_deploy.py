"""Deploying, listing and deleting versions, on both SQLite and PostgreSQL."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from cli_output import json_output, status_of, stderr_of, stdout_of
from folders import GAME, letters, run_in_lease, write
from programs import IMAGE, need_image

from rollyard import Client, RollyardError
from rollyard.store import database as tables

pytestmark = [pytest.mark.usefixtures("deploys"), pytest.mark.slow]


@pytest.fixture
def client():
    with Client() as client:
        yield client


def test_the_migrations_make_the_tables_that_the_code_expects(database):
    with tables.transaction() as connection:
        context = MigrationContext.configure(connection)
        assert connection.dialect.name == database
        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '99'"))
    tables._engine.cache_clear()
    with pytest.raises(RollyardError, match="newer Rollyard"):
        Client().runs()


def test_versions_count_up_and_unchanged_content_is_the_same_version(database, cli, client, tmp_path):
    folder = write(tmp_path / "game")

    def deploy(*flags):
        deployed = json_output(cli, "deploy", folder, *flags)
        return {key: deployed[key] for key in ("project", "name", "version", "digest")}

    first = deploy()
    assert first["project"] == "default"
    assert first["name"] == "game"
    assert first["version"] == 1
    write(folder, **{"train.toml": "max_steps = 1", ".env": "KEY=1"})
    assert deploy() == first
    write(folder, GAME.replace("Play.", "Play well."))
    assert deploy()["version"] == 2
    write(folder)
    assert deploy() == first | {"version": 3}, "the latest is always what was deployed last"
    assert deploy("--project", "acme") == first | {"project": "acme"}
    assert deploy() == first | {"project": "acme"}, "the folder remembers its last project"

    assert [str(version) for version in client.environments()] == ["acme/game@1", "default/game@3"]
    shown = json_output(cli, "envs", "show", "default/game")
    assert [version["version"] for version in shown["versions"]] == [3, 2, 1]
    with client.lease("default/game@2") as lease:
        assert lease.reset().messages[0]["content"] == "Play well."
    assert 'did you mean "game"' in stderr_of(cli, "envs", "show", "default/gmae")
    assert status_of(cli, "deploy", folder, "--project", "Not Valid") == 2


def test_a_deleted_version_frees_its_files_but_never_its_number(database, cli, client, tmp_path, home):
    folder = write(tmp_path / "game")
    digest = client.deploy(folder, project="acme").digest
    client.deploy(folder, project="default")
    with client.lease("default/game") as lease:
        with pytest.raises(RollyardError, match="is leased"):
            client.delete_environment("default/game")
        lease.reset()
    assert status_of(cli, "envs", "delete", "default/game@1", "--force") == 0
    assert (home / "versions" / digest).exists(), "the other project still has it"
    with pytest.raises(RollyardError, match="was deleted"), client.lease("default/game@1"):
        pass
    client.delete_environment("acme/game")
    assert client.environments() == []
    assert not (home / "versions" / digest).exists()
    assert client.deploy(folder).version == 2


def test_concurrent_deploys_get_distinct_numbers(database, client, tmp_path):
    folders = [write(tmp_path / str(index) / "game", f"{GAME}# {index}") for index in range(3)]
    with ThreadPoolExecutor() as pool:
        assert sorted(deployed.version for deployed in pool.map(client.deploy, folders)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("source", "manifest", "message"),
    [
        ("print('about to fail')\nimport absent_package", "", 'environment.py", line 2'),
        ("import posix; print('last words'); posix._exit(3)", "", "ended with status 3\nlast words"),
        (GAME.replace("randrange(1000)", "randrange(0)"), "", "does not reset: world.reset raised ValueError"),
        ("import torch", "", "No module named 'torch'"),
        ("hog = b'x' * (400 << 20)\nimport time; time.sleep(60)", 'memory = "200MiB"', "memory limit of 200.0MiB"),
        (GAME, 'secrets = ["UNSET_KEY"]', "set the variable UNSET_KEY"),
        (GAME, 'secrets = ["KEY=sk-1"]', "never its value"),
        (GAME, 'image = "${UNSET_REGISTRY}/x"', "UNSET_REGISTRY, which is not set"),
        (GAME, 'dependencies = ["pydantic<1"]', "cannot be installed"),
        (GAME, 'dependencies = ["--index-url=x"]', "is not a requirement"),
        (GAME, 'dependencies = ["x @ file:///etc"]', "is a URL or a file"),
        (GAME, 'dependencies = ["Rollyard"]', "leave rollyard out"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_version_that_does_not_start_and_reset_is_refused(cli, client, tmp_path, home, source, manifest, message):
    status, _, err = cli("deploy", write(tmp_path / "bad", source, manifest))
    assert status == 2
    assert client.environments() == []
    assert list(home.glob("versions/*/")) == []
    assert message in err


@pytest.mark.parametrize("path", ["'rates.csv'", "Path(__file__).parent / 'rates.csv'"])
def test_the_error_names_a_needed_file_that_the_deploy_ignored(cli, tmp_path, path):
    files = {"rates.csv": "1", ".gitignore": "*.csv"}
    folder = write(tmp_path / "game", f"from pathlib import Path\nopen({path}).close()\n{GAME}", **files)
    assert "write !rates.csv in .rollyardignore" in stderr_of(cli, "deploy", folder)
    (folder / ".rollyardignore").write_text("!rates.csv")
    assert status_of(cli, "deploy", folder) == 0


def test_dependencies_go_into_the_versions_own_venv(client, tmp_path):
    deployed = client.deploy(write(tmp_path / "game", manifest='dependencies = ["six==1.16.0", "tenacity<9"]'))
    assert "six==1.16.0" in deployed.packages
    client.deploy(write(tmp_path / "plain"))
    program = (
        "import importlib.metadata as m; print(m.version('six'), m.version('tenacity')[0], bool(m.version('mcp')))"
    )
    with client.lease("default/game") as with_dependencies, client.lease("default/plain") as plain:
        child = f"import subprocess, sys; result = subprocess.check_output([sys.executable, '-c', {program!r}], env={{}}, text=True)"
        assert run_in_lease(with_dependencies, child).split() == ["1.16.0", "8", "True"]
        find_packages = "import importlib.util as u; result = u.find_spec('six'), u.find_spec('torch')"
        assert run_in_lease(plain, find_packages) == "(None, None)"


def test_an_image_version_runs_in_a_container_and_can_make_sandboxes(client, tmp_path, monkeypatch):
    need_image()
    monkeypatch.setenv("REGISTRY", IMAGE.partition("/")[0])
    deployed = client.deploy(write(tmp_path / "game", manifest='image = "${REGISTRY}/rollyard-test"\ncpu = 1'))
    assert deployed.manifest["image"] == IMAGE
    with client.lease("default/game") as lease:
        assert run_in_lease(lease, "result = open('/marker').read(), os.getuid()") == "('from the image\\n', 65534)"
        for image, has_marker in ((None, False), (IMAGE, True)):
            code = f"""
                from rollyard import Sandbox
                with Sandbox(image={image!r}).sync as box:
                    result = box.python("import os; print(os.path.exists('/marker'), os.path.exists('/environment'))").output
            """
            assert run_in_lease(lease, code).split() == [str(has_marker), "False"]


def test_training_pins_the_version_and_learns_as_the_folder_does(
    database, cli, client, tmp_path, tiny_model, monkeypatch
):
    folder = letters(tmp_path / "letters", tiny_model)
    monkeypatch.chdir(folder)
    assert "has not been deployed" in stderr_of(cli, "train")
    local_run = client.train(folder)
    cli("deploy")
    assert "edited" not in stderr_of(cli, "train", "--dry-run")
    write(folder, "raise SystemExit('the folder has moved on')")
    status, out, err = cli("train", "-o", "json")
    run = client.run(json.loads(out)["id"])
    assert status == 0
    assert run.envs == ["default/letters@1"]
    assert "Using default/letters@1" in err
    assert "environment.py has been edited since" in err
    local_rewards = [step["reward"] for step in client.metrics(local_run.id)]
    assert [step["reward"] for step in client.metrics(run.id)] == local_rewards
    assert run.evals[-1].reward > run.evals[0].reward
    assert json_output(cli, "eval", "default/letters", "-m", run.id)["reward"] == run.evals[-1].reward

    for name in ("letters", "default/letters", "default/letters@1"):
        assert [listed.id for listed in client.runs(env=name)] == [run.id]
        assert client.episodes(run.id, env=name) == client.episodes(run.id)
    with pytest.raises(RollyardError, match=f"{run.id} trained on"):
        client.delete_environment("default/letters@1")
    client.delete_environment("default/letters@1", force=True)
    assert "was deleted" in stderr_of(cli, "runs", "resume", run.id, "--max-steps", 9)


def test_args_and_tools_reach_a_version_with_their_paths_inside_it(cli, client, tmp_path, monkeypatch):
    source = GAME.replace("env(bonus=0):", "env(bonus_file='zero.txt'):\n    bonus = int(open(bonus_file).read())")
    settings = '[[env]]\nid = "."\nargs = { bonus_file = "seven.txt" }\n[tools.search]\ncorpus = "notes"'
    files = {"zero.txt": "0", "seven.txt": "7", "notes/a.md": "Otters hold hands.", "train.toml": settings}
    monkeypatch.chdir(write(tmp_path / "game", source, **files))
    client.deploy()
    reader, writer = os.pipe()
    os.write(writer, b'/search {"query": "otters"}\nend a0\n')
    os.close(writer)
    with os.fdopen(reader) as typed:
        monkeypatch.setattr("sys.stdin", typed)
        out = stdout_of(cli, "play", "default/game")
    assert "Otters hold hands." in out
    assert "bonus 7.000" in out


@pytest.mark.real_model
def test_deployed_code_rl_takes_a_step(cli, client, tmp_path, monkeypatch):
    cli("init", "code", "--path", tmp_path / "code", "--template", "code_rl")
    monkeypatch.chdir(tmp_path / "code")
    client.deploy()
    sizes = {"num_tasks": 4, "group_size": 4, "groups_per_batch": 1, "lora_rank": 32, "max_steps": 1}
    evaluation = {"base_model": False, "num_tasks": 1, "group_size": 1}
    run = client.train("default/code", **sizes, loss="importance_sampling", seed=42, eval=evaluation)
    [step] = client.metrics(run.id)
    assert run.state == "completed"
    assert step["episodes"] == 4
    assert step["dropped"] == 0
    assert step["logprob_gap"] < 1e-3
