"""The `search` tool, over a local corpus and over a retrieval service."""

import json
import logging

import pytest
from scripted import call, play, results

from rollyard import Environment, Tool
from rollyard.errors import InputError
from rollyard.jobs.settings_files import load_settings

pytestmark = pytest.mark.anyio


async def play_searches(*queries, **options):
    """An episode that searches for all the queries in its first turn."""
    env = Environment([{"prompt": "Go."}], tools=[Tool("search", **options)], rewards=[lambda episode: 1])
    return await play(env, "".join(call("search", query=query) for query in queries), "Done.")


async def search(*queries, **options):
    """The result of each query. The episode must have got some."""
    episode = await play_searches(*queries, **options)
    assert results(episode), episode.error
    return results(episode)


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes/deep/.git").mkdir(parents=True)
    (tmp_path / "notes/deep/.git/hidden.txt").write_text("kettle")
    (tmp_path / "notes/photo.png").write_bytes(b"\x89\xff kettle")
    (tmp_path / "notes/deep/TEA.MD").write_bytes("\ufeffBoil the kettle.\r\n\r\nThé at gate 7.".encode())
    (tmp_path / "notes/long.txt").write_text("filler " * 400 + "\n\nThe kettle is in the shed, behind the ladder.")
    return tmp_path / "notes"


async def test_a_folder_is_cut_into_passages_and_ranked(notes):
    kettle, ladder, gate, *nothing = await search("Kettle?", "ladder", "7", "zebra", "the", "", corpus=notes)
    assert kettle.startswith("[1] deep/TEA.MD\nBoil the kettle. Thé at gate 7.\n\n[2] long.txt\n")
    assert "[3]" not in kettle
    assert len(ladder.split()) < 160
    assert "TEA.MD" in gate
    assert nothing == ["Nothing was found."] * 3


async def test_the_index_is_built_once_and_again_when_a_file_changes(notes, caplog):
    caplog.set_level(logging.INFO, "rollyard")
    assert await search("zebra", corpus=notes) == await search("zebra", corpus=notes)
    assert caplog.text.count("Indexing") == 1
    (notes / "long.txt").write_text("A zebra.")
    assert await search("zebra", corpus=notes) == ["[1] long.txt\nA zebra."]


async def test_a_corpus_of_rows(tmp_path):
    rows = [{"Title": "Owls", "Text": "They hunt mice."}, {"id": 1, "contents": "Mice eat grain. Mice hide."}]
    (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert await search("mice", "owls", corpus=tmp_path / "c.jsonl", top_k=1) == [
        "[1] Mice eat grain. Mice hide.",
        "[1] Owls\nThey hunt mice.",
    ]


@pytest.mark.parametrize(
    ("text", "message"), [(None, "no such corpus"), ("", "holds no text"), ('{"body": "x"}', 'line 1: no "text"')]
)
async def test_a_bad_corpus_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "c.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        await search("x", corpus=tmp_path / "c.jsonl")


def test_a_corpus_in_the_settings_is_relative_to_the_settings_file(tmp_path):
    (tmp_path / "train.toml").write_text('[tools.search]\ncorpus = "notes"')
    assert load_settings(tmp_path / "train.toml", {}).tools == {"search": {"corpus": str(tmp_path / "notes")}}


async def test_a_retrieval_service(serve, monkeypatch):
    def answer(request):
        assert request["topk"] == 2
        assert request["return_scores"] is True
        assert request["key"] == "Bearer secret"
        return 200, {
            "result": [[{"document": {"contents": f"On {query}"}, "score": 1}] for query in request["queries"]]
        }

    monkeypatch.setenv("KEY", "secret")
    assert await search('a "b"&c', url=serve(answer), top_k=2, token_env="KEY") == ['[1] On a "b"&c']


@pytest.mark.parametrize("answer", [(503, {}), (403, {}), (200, {"hits": []})])
async def test_a_failing_service_is_not_the_models_fault(serve, answer):
    episode = await play_searches("x", url=serve(lambda request: answer), timeout=1e-6)
    assert results(episode) == []
    assert episode.outcome == "environment_failure"
