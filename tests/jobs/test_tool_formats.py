"""A run says which tool format it chose, and keeps it when a later release detects more formats."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from folders import write

from rollyard import Client, train
from rollyard.engine.sampling.sampler import LocalSampler
from rollyard.jobs import prompting
from rollyard.store.tinker_checkpoints import AdapterShape, TinkerCheckpoint, TinkerCheckpoints

FIRST_RELEASE = Path(__file__).parents[1] / "data/format-1"
ENV = '''
from rollyard import Environment

def calc(text: str) -> str:
    """Does sums."""
    return "2"

env = Environment([{"prompt": "Go."}], tools=[calc], rewards=[lambda episode: len(set(episode.reply))])
'''
ONE_STEP = {"max_steps": 1, "groups_per_batch": 1, "group_size": 2, "lora_rank": 2}


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the sampler."""
    texts = []
    sample = LocalSampler.sample

    async def recording(self, request):
        texts.append(tiny.tokenizer().decode(request.prompt))
        return await sample(self, request)

    monkeypatch.setattr(LocalSampler, "sample", recording)
    return texts


@pytest.fixture
def served_format(cli, monkeypatch):
    """Gives the tool format with which `rollyard serve` would serve a model."""
    formats = []

    async def record(settings, *_):
        formats.append(settings.sampling.tool_format)

    def serve(model):
        assert cli("serve", model, "--port", 0)[0] == 0
        return formats.pop()

    monkeypatch.setattr("rollyard.jobs.serve.serve", record)
    return serve


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "is_old", "logged", "served"),
    [
        ("auto", False, "glm", "auto"),
        ("auto", True, "hermes, with prompted tools", "auto_v1"),
        ("written", True, "hermes, with prompted tools", "written"),
    ],
)
def test_a_run_resumes_and_serves_with_the_format_that_it_was_stored_with(
    tiny_model, tmp_path, prompts, served_format, given, is_old, logged, served
):
    folder = write(tmp_path / "env", ENV)
    sampling = {
        "max_tokens": 2,
        "tool_format": given,
        "template": {"chat_template": tiny.tokenizer("glm4_7").chat_template},
    }
    run = train(folder, name="run", model=tiny_model, sampling=sampling, **ONE_STEP)
    if is_old:
        settings = Path(run.folder, "settings.toml")
        settings.write_text(settings.read_text().replace("# tool_formats = 2\n", ""))
    client = Client()
    run = client.resume("run", max_steps=2)
    assert ("<arg_key>" in prompts[-1]) == (logged == "glm")
    assert ("To use one, write" in prompts[-1]) == (logged != "glm")
    assert [line for line in client.logs("run") if "Tool format" in line][-1].endswith(f"Tool format: {logged}")
    copy = shutil.copytree(run.weights, tmp_path / "copy")
    export = client.export("run", tmp_path / "export")
    assert [served_format(model) for model in ("run", copy, export)] == [served] * 3


def test_weights_of_earlier_releases_are_served_with_the_formats_of_those(tmp_path, monkeypatch, served_format):
    shutil.copytree(FIRST_RELEASE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)  # the stored run names its model by a relative path
    copy = shutil.copytree(Client().run("first").weights, tmp_path / "copy")
    export = Client().export("first", tmp_path / "export")
    assert [served_format(model) for model in ("first", copy, export)] == ["auto_v1"] * 3

    (export / "rollyard.json").write_text(json.dumps({"format": 1, "tool_format": "auto"}))
    assert served_format(export) == "auto_v1"

    (export / "rollyard.json").unlink()  # the first release wrote only a model card
    settings = (FIRST_RELEASE / "home/runs/261225-b7c67d11/settings.toml").read_text()
    for stored, served in [("auto", "auto_v1"), ("written", "written")]:
        block = settings.replace('tool_format = "auto"', f'tool_format = "{stored}"')
        (export / "README.md").write_text(f"---\ntags: [rollyard]\n---\n\n## Settings\n\n```toml\n{block}```\n")
        assert served_format(export) == served
    assert served_format(tmp_path / "model") == "auto"


@pytest.mark.anyio
async def test_weights_that_a_tinker_client_saved_are_not_taken_for_those_of_the_first_release(tmp_path, caplog):
    shape = AdapterShape(rank=2, train_attn=True, train_mlp=True, train_unembed=False)
    checkpoint = TinkerCheckpoint(
        path="tinker://run/weights/first", base_model="tiny", shape=shape, created="2026-01-01"
    )
    checkpoints = TinkerCheckpoints(tmp_path)
    with checkpoints.staging(checkpoint):
        pass
    trained = await prompting.of_folder(str(checkpoints.folder(checkpoint.path)))
    assert trained.tool_format == "auto"
    assert not caplog.records
