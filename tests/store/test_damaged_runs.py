"""A run's folder whose files are cut, emptied, changed, deleted or copied. One tiny run is trained, and then copied."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import anyio
import folders
import httpx
import pytest
import tiny
from starlette.testclient import TestClient

from rollyard import AsyncClient, Client, RollyardError
from rollyard.config import Settings
from rollyard.control import admission, results, runs
from rollyard.control.operation import Caller, LocalControlPlane
from rollyard.server.app import build_app
from rollyard.store import checkpoints
from rollyard.store.runs import RunFolder
from rollyard.store.verification import inspect_checkpoint, verify_folder

pytestmark = pytest.mark.slow

LAST = "checkpoints/step-000002"
ADAPTER = f"{LAST}/adapter_model.safetensors"
OPTIMIZER = f"{LAST}/optimizer.pt"
FIRST_RELEASE = Path(__file__).parents[1] / "data/format-1"


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def empty(file):
    file.write_bytes(b"")


def change(file):
    data = bytearray(file.read_bytes())
    data[-len(data) // 3] ^= 1
    file.write_bytes(data)


def delete(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def copy(path, name):
    copier = shutil.copytree if path.is_dir() else shutil.copyfile
    return Path(copier(path, path.with_name(name)))


def contents(folder):
    """A run's files, but for the summary of its groups, whose loss costs only time."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "groups.jsonl")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_model):
    """A home with the completed run "r", of two steps with a checkpoint each, and a token."""
    root = tmp_path_factory.mktemp("original")
    (root / "prompt.txt").write_text("Write in lower case.")
    env = folders.letters(root / "letters", tiny_model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLYARD_HOME", str(root / "home"))
        sizes = {"max_steps": 2, "group_size": 4, "groups_per_batch": 1, "eval": {"num_tasks": 2, "base_model": False}}
        Client().train(env, name="r", checkpoints={"every": 1}, system_prompt_file=root / "prompt.txt", **sizes)
        (root / "home/token").write_text(Client().create_token("tests").token)
    return root / "home"


@pytest.fixture
def fresh(original, home):
    """Makes this test's home a new copy of the original, and returns the run's folder."""

    def restore():
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(original, home)
        return next((home / "runs").iterdir())

    return restore


@pytest.fixture
def folder(fresh):
    return fresh()


@pytest.fixture(scope="module")
def app():
    return build_app(Caller(on_server=True))


@pytest.fixture
def browser(app, folder, home):
    """A client that has signed in to the dashboard of a server in this process."""
    browser = TestClient(app)
    browser.post("/sign-in", data={"token": (home / "token").read_text()})
    return browser


@pytest.fixture
def remote(app, folder, home, monkeypatch):
    """The SDK's client of a server in this process."""
    client = AsyncClient("http://127.0.0.1:1", (home / "token").read_text())

    async def send(method, url, request):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.request(method, url, **request)

    monkeypatch.setattr(client.control, "_send", send)
    return client


def reopen(reference):
    """Do all that resuming does before it loads the model."""
    _, lock = runs.reopen(Caller(), reference, 3, None)
    lock.close()


def file_diagnoses():
    found = Client().diagnosis("r")
    return {diagnosis.name: diagnosis.message for diagnosis in found if diagnosis.name.endswith("_files")}


def test_a_whole_run_has_no_damaged_or_stray_file(folder):
    assert file_diagnoses() == {}


@pytest.mark.parametrize("harm", [cut, delete])
def test_the_summary_of_groups_is_made_up_for_by_the_episodes(folder, browser, harm):
    def tasks():
        return browser.get("/runs/r/tasks").text.partition("<main")[2]

    whole = tasks()
    harm(folder / "groups.jsonl")
    assert "training task" in whole
    assert tasks() == whole


def test_each_emptied_file_is_named(folder):
    for name, data in contents(folder).items():
        empty(folder / name)
        assert name in file_diagnoses().get("damaged_files", "lock")
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("harm", [cut, delete])
def test_each_damaged_file_is_named_and_costs_only_itself(fresh, cli, browser, tmp_path, monkeypatch, harm):
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("rollyard.base.charts.Chart.svg", lambda _: "")  # drawing takes most of a page's time
    folder = fresh()
    whole = contents(folder)
    names = [name for name in whole if name != "lock" and not name.startswith("checkpoints/step-000001/")]
    if harm is delete:
        names += ["episodes", LAST]
    episode_files = {
        episode["id"]: f"episodes/{episode['id'].partition(':')[0]}.jsonl" for episode in Client().episodes("r")
    }
    for number, name in enumerate(names):
        folder = fresh()
        harm(folder / name)

        assert [run.name for run in Client().runs()] == ["r"], name
        assert name in file_diagnoses().get("damaged_files", ""), name
        assert name.lower() in browser.get("/runs/r").text.lower(), name
        assert list(Client().logs("r")), name
        assert len(Client().metrics("r")) == 2 or name == "metrics.jsonl", name
        assert Client().checkpoints("r")[0].damaged == {}, name
        elsewhere = {id for id, file in episode_files.items() if not file.startswith(name)}
        assert {episode["id"] for episode in Client().episodes("r")} >= elsewhere, name

        if not name.startswith(f"{LAST}/") or name.endswith("checkpoint.json"):
            for page in ("settings", "log", "held-out", "episodes", "episodes/step-000002:3/tokens"):
                response = browser.get(f"/runs/r/{page}")
                assert response.status_code == 200 or name in response.text, (name, page)
            assert cli("runs", "show", "r")[0] == 0, name

        is_exported = name.startswith(LAST) and not name.endswith(("optimizer.pt", "checkpoint.json"))
        target = tmp_path / f"export-{number}"
        if is_exported:
            with pytest.raises(RollyardError, match=f"{Path(name).name} .* use {folder.name}@1"):
                Client().export("r", target)
        else:
            assert contents(Client().export("r", target))["adapter_model.safetensors"] == whole[ADAPTER], name

        resumed_parts = ("adapter_config.json", "safetensors", "optimizer.pt", "checkpoint.json", LAST)
        if name.endswith(resumed_parts) or name in ("settings.toml", "system_prompt.txt"):
            with pytest.raises(RollyardError, match=Path(name).name):
                reopen("r")
            assert Client().run("r").state == "completed", name
        else:
            reopen("r")
            assert f"Warning: {name}" in (folder / "log.txt").read_text(), name
            Client().stop("r")

        Client().delete_run("r")
        assert not folder.exists(), name


def test_copies_of_each_file_and_folder_are_named_and_never_used_or_deleted(folder, cli, browser, tmp_path):
    def views():
        commands = ("metrics", "episodes", "checkpoints", "logs")
        return [Client().runs(), *(cli("runs", command, "r", "-o", "json")[:2] for command in commands)]

    before = views()
    exported = contents(Client().export("r", tmp_path / "before"))
    own = contents(folder)
    for path in sorted([folder, *folder.rglob("*")], reverse=True):
        stem, suffix = path.stem, path.suffix
        for name in (f"{stem} copy{suffix}", f"{stem} (1){suffix}", f"{stem}-v2{suffix}", f"{path.name}.bak"):
            if path.is_dir():
                shutil.copytree(
                    path, path.with_name(name), ignore=shutil.ignore_patterns("* *", "*-v2*", "*.bak", ".*")
                )
            else:
                copy(path, name)
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07")
        path.with_name(".DS_Store").write_bytes(b"\x00\x00\x00\x01Bud1")
    copy(folder / LAST, "step-2")
    copy(folder / LAST, "step-000003")
    copy(folder / LAST, "step-000009")
    copies = [data for name, data in contents(folder).items() if name not in own and "/." not in name]

    assert views() == before
    assert contents(Client().export("r", tmp_path / "after")) == exported
    assert list(file_diagnoses()) == ["stray_files"]
    for page in ("", "/settings", "/log", "/held-out", "/episodes", "/episodes/step-000002:3/tokens"):
        assert browser.get(f"/runs/r{page}").status_code == 200

    assert Client().resume("r", max_steps=4).state == "completed"
    assert 1 not in [checkpoint.step for checkpoint in Client().checkpoints("r")]
    kept = list(contents(folder).values())
    assert [data for data in set(copies) if kept.count(data) < copies.count(data)] == []
    Client().delete_run("r")
    assert folder.with_name(f"{folder.name} copy").is_dir()


@pytest.mark.parametrize("name", ["run.json", LAST, ADAPTER, "episodes/step-000001.jsonl", "."])
def test_a_stray_is_named_wherever_it_is(folder, name):
    stray = copy(folder / name, f"{(folder / name).name} copy")
    assert stray.name in file_diagnoses()["stray_files"]


def test_a_changed_byte_in_any_file_of_a_checkpoint_is_found(folder):
    for file in sorted((folder / LAST).iterdir()):
        whole = file.read_bytes()
        change(file)
        assert list(inspect_checkpoint(folder / LAST, thorough=True).damage) == [file.name]
        file.write_bytes(whole)


def test_listing_checkpoints_computes_no_checksum_of_a_file(folder, monkeypatch):
    monkeypatch.delattr("hashlib.file_digest")
    cut(folder / ADAPTER)
    damaged = [list(checkpoint.damaged) for checkpoint in Client().checkpoints("r")]
    assert damaged == [[], ["adapter_model.safetensors"]]


@pytest.mark.parametrize("use", ["export", "eval", "serve", "start_from", "resume"])
def test_changed_weights_are_refused_for_every_use_and_an_earlier_checkpoint_is_offered(folder, cli, original, use):
    change(folder / ADAPTER)
    env = original.parent / "letters"
    commands = {
        "export": ["runs", "export", "r", folder.parent / "out"],
        "eval": ["eval", env, "--model", "r"],
        "serve": ["serve", "r", "--port", 0],
        "start_from": ["train", env, "--checkpoints.start-from", "r"],
        "resume": ["runs", "resume", "r", "--max-steps", 3],
    }
    status, _, error = cli(*commands[use])
    assert status == 1
    assert re.search(f"adapter_model.safetensors has changed.*{folder.name}@1", " ".join(error.split()))


@pytest.mark.parametrize("flags", [("eval", "--model"), ("train", "--checkpoints.start-from")])
def test_a_checkpoint_that_is_named_by_its_folder_is_verified_too(folder, cli, original, flags):
    change(folder / ADAPTER)
    error = cli(flags[0], original.parent / "letters", flags[1], folder / LAST)[2]
    assert "adapter_model.safetensors has changed" in " ".join(error.split())


@pytest.mark.parametrize("harm", [cut, change, delete])
def test_a_server_refuses_a_damaged_file_to_its_client_and_to_a_plain_download(folder, remote, tmp_path, harm):
    harm(folder / ADAPTER)
    with pytest.raises(RollyardError, match=r"adapter_model.safetensors .*@1"):
        anyio.run(remote.export, "r", tmp_path / "out")
    with pytest.raises(RollyardError, match=r"adapter_model.safetensors .*@1"):
        anyio.run(remote.control.call, results.read_checkpoint_file, "r", "2", "adapter_model.safetensors")


def test_a_file_that_is_too_large_for_the_server_to_hash_is_verified_after_its_download(
    folder, remote, tmp_path, monkeypatch
):
    monkeypatch.setattr(results, "_MAX_CHUNK_BYTES", (folder / ADAPTER).stat().st_size - 1)
    change(folder / ADAPTER)
    with pytest.raises(RollyardError, match=r"adapter_model.safetensors has changed.*@1"):
        anyio.run(remote.export, "r", tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_servers_client_is_warned_of_lost_episodes_and_metrics(folder, remote, caplog):
    for name in ("episodes/step-000001.jsonl", "metrics.jsonl"):
        first, *_, last = (folder / name).read_text().splitlines(keepends=True)
        (folder / name).write_text(first if name == "metrics.jsonl" else first + last)
    assert len(anyio.run(remote.metrics, "r")) == 1
    assert len(anyio.run(remote.episodes, "r")) == 2 + 4 + 2
    assert caplog.messages == ["metrics.jsonl has lost step 2", "episodes/step-000001.jsonl has 2 of its 4 episodes"]


def test_a_damaged_line_costs_only_its_own_episode(folder, cli):
    file = folder / "episodes/step-000001.jsonl"
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([lines[0], bytes(50) + lines[1][50:], *lines[2:]]))
    _, out, error = cli("runs", "episodes", "r", "--step", 1, "-o", "json")
    assert [episode["id"] for episode in json.loads(out)] == ["step-000001:0", "step-000001:2", "step-000001:3"]
    assert "step-000001.jsonl is damaged in line 2" in error


def test_settings_that_are_cut_after_any_line_are_refused(folder):
    lines = (folder / "settings.toml").read_text().splitlines(keepends=True)
    for count in range(len(lines)):
        (folder / "settings.toml").write_text("".join(lines[:count]))
        with pytest.raises(RollyardError, match=r"settings\.toml"):
            Client().settings("r")


def test_resuming_from_an_earlier_checkpoint_deletes_nothing(folder):
    cut(folder / OPTIMIZER)
    before = contents(folder)
    run = Client().resume("r@1")
    assert run.state == "completed"
    assert [step["step"] for step in Client().metrics("r")] == [1, 2]
    assert file_diagnoses() == {}
    after = contents(folder).values()
    assert [name for name, data in before.items() if data not in after] == ["log.txt"]


def test_a_run_with_no_whole_checkpoint_offers_its_weights_and_a_new_start(folder):
    for optimizer in folder.glob("checkpoints/*/optimizer.pt"):
        delete(optimizer)
    with pytest.raises(RollyardError, match=f"resume {folder.name}@0.*start_from can take {folder.name}@2"):
        reopen("r")
    reopen("r@0")
    assert Client().run("r").step == 0


def test_a_run_resumes_without_its_record_its_metrics_and_its_episodes(folder):
    for name in ("run.json", "metrics.jsonl", "episodes", "tokenizer.json", "log.txt"):
        delete(folder / name)
    with pytest.raises(RollyardError, match="the best checkpoint is not known"):
        Client().export("r@best", folder.parent / "out")
    run = Client().resume("r", max_steps=3)
    assert (run.name, run.state, run.step) == ("r", "completed", 3)


def test_a_damaged_checkpoint_does_not_push_out_a_whole_one(folder):
    cut(folder / LAST / "tokenizer.json")
    Client().resume("r", max_steps=3)
    assert [checkpoint.step for checkpoint in Client().checkpoints("r")] == [1, 2, 3]


def test_a_run_does_not_begin_again_from_damaged_starting_weights(folder, original):
    second = Client().train(original.parent / "letters", checkpoints={"start_from": "r"}, max_steps=1, group_size=2)
    delete(Path(second.folder, "start/adapter_model.safetensors"))
    with pytest.raises(RollyardError, match=r"start/adapter_model.safetensors is missing"):
        reopen(f"{second.id}@0")
    reopen(second.id)


@pytest.mark.parametrize("harm", [cut, empty, delete])
def test_a_checkpoint_of_the_first_release_is_verified_by_its_structure(tmp_path, harm):
    [whole] = FIRST_RELEASE.glob("home/runs/*/checkpoints/*")
    assert inspect_checkpoint(whole, thorough=True).damage == {}
    for file in whole.iterdir():
        damaged = shutil.copytree(whole, tmp_path / file.name)
        harm(damaged / file.name)
        assert list(inspect_checkpoint(damaged, thorough=False).damage) == [file.name]


def test_a_whole_model_without_checksums_must_have_every_shard(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path, max_shard_size="30KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    shard = min(tmp_path.glob("model-*"))
    delete(shard)
    assert set(inspect_checkpoint(tmp_path, thorough=True).damage) == {shard.name, "optimizer.pt", "checkpoint.json"}


def misspell(file, key):
    file.write_text(file.read_text().replace(f'"{key}"', '"other"', 1))


@pytest.mark.parametrize(("name", "key"), [("run.json", "state"), ("run.json", "evals"), ("metrics.jsonl", "step")])
def test_a_checkpoint_whose_score_is_lost_is_never_pruned(folder, name, key):
    misspell(folder / name, key)
    Client().resume("r", max_steps=3)
    assert [checkpoint.step for checkpoint in Client().checkpoints("r")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "key"),
    [("metrics.jsonl", "step"), ("metrics.jsonl", "fates"), ("episodes/step-000002.jsonl", "turns")],
)
def test_a_line_that_lacks_a_key_is_damaged(folder, tmp_path, name, key):
    misspell(folder / name, key)
    Client().export("r", tmp_path / "out")
    assert name in file_diagnoses()["damaged_files"]


def test_the_shape_of_an_adapter_is_inherited_without_its_runs_settings(folder, tiny_model):
    rank = Client().settings("r")["lora_rank"]
    cut(folder / "settings.toml")
    settings, _ = admission.resolve_start_from(Caller(), Settings(checkpoints={"start_from": "r"}))
    assert (settings.model, settings.lora_rank) == (tiny_model, rank)


def test_a_servers_client_exports_a_run_whose_settings_are_cut_with_its_system_prompt(folder, remote, tmp_path):
    cut(folder / "settings.toml")
    anyio.run(remote.export, "r", tmp_path / "out")
    assert json.loads((tmp_path / "out/rollyard.json").read_text())["system_prompt"] == "Write in lower case."


def test_settings_are_found_to_be_cut_whichever_key_is_last(folder, monkeypatch):
    run = RunFolder(folder.name)
    monkeypatch.setattr(Settings, "as_toml", lambda _: "[cluster]\nshard = false\nsamplers = 1\n")
    run.save_settings(run.settings(), None)
    run.settings_file.write_text(run.settings_file.read_text().partition("samplers")[0])
    with pytest.raises(RollyardError, match="cut short"):
        run.settings()


@pytest.mark.parametrize("is_first_release", [True, False])
def test_a_copy_of_a_checkpoint_needs_no_tokenizer(folder, tmp_path, is_first_release):
    source = next(FIRST_RELEASE.glob("home/runs/*/checkpoints/*")) if is_first_release else folder / LAST
    for name in ("adapter_config.json", "adapter_model.safetensors", "checkpoint.json"):
        shutil.copy(source / name, tmp_path)
    verify_folder(tmp_path)
    cut(tmp_path / "adapter_model.safetensors")
    with pytest.raises(RollyardError, match="adapter_model"):
        verify_folder(tmp_path)


@pytest.mark.parametrize(("key", "damaged"), [("base_model_name_or_path", []), ("r", ["adapter_config.json"])])
def test_only_the_place_of_an_adapters_base_model_may_be_edited(folder, key, damaged):
    config = folder / LAST / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: "/elsewhere"}))
    assert list(inspect_checkpoint(folder / LAST, thorough=True).damage) == damaged


def test_a_page_of_episodes_checks_only_the_files_that_it_spans(folder):
    delete(folder / "episodes/step-000002.jsonl")
    call = LocalControlPlane().call
    first = anyio.run(partial(call, results.list_episodes, "r", limit=1))
    assert first.damaged == []
    rest = anyio.run(partial(call, results.list_episodes, "r", cursor=first.next))
    assert rest.damaged == ["episodes/step-000002.jsonl is missing"]


def test_reading_a_run_opens_only_its_last_checkpoint(folder, monkeypatch):
    opened = []
    monkeypatch.setattr(checkpoints, "read_progress", lambda path: opened.append(path) or {})
    RunFolder(folder.name).read()
    assert opened == [folder / LAST]


def test_the_list_of_checkpoints_names_their_damage_without_a_diagnosis(folder, cli, monkeypatch):
    monkeypatch.delattr(results, "diagnose")
    delete(folder / OPTIMIZER)
    assert "Step 2: optimizer.pt is missing" in cli("runs", "checkpoints", "r")[2]


def test_a_folder_of_rescued_files_is_no_stray(folder):
    (folder / "checkpoints/step-000001/notes.txt").touch()
    RunFolder(folder.name).keep_checkpoints([2])
    assert len(list(folder.glob("checkpoints/*/notes.txt"))) == 1
    assert file_diagnoses() == {}


@pytest.mark.parametrize("options", [{"search": "banana"}, {"tail": 0}])
def test_a_part_of_a_damaged_log_has_only_the_lines_that_were_asked_for(folder, options):
    cut(folder / "log.txt")
    assert list(Client().logs("r", **options)) == []


def test_a_damaged_database_is_named(folder, cli, home):
    (home / "rollyard.db").write_bytes(b"\xff" * 4096)
    assert "the database is damaged" in cli("runs", "list")[2]
