"""Input that exceeds a documented limit is rejected with a clear error, and without exhausting memory."""

import gzip
import json
import subprocess
import sys

import folders
import pytest
from scripted import play_tokens

from rollyard import Environment

CLI_WITH_1_GIB = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from rollyard.cli.app import main
main()
"""
ENVIRONMENT_SOURCE = "from rollyard import Environment\nenv = Environment(%r, rewards=[len])"


def gzip_bomb(start):
    """Gzipped data that unpacks to `start`, followed by 4 GiB without a line break."""
    return gzip.compress(start.encode()) + gzip.compress(b"a" * (16 << 20)) * 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tasks.jsonl.gz", lambda: gzip_bomb('{"prompt": "'), "line 1: has more than 16,777,216 characters"),
        ("tasks.csv.gz", lambda: gzip_bomb("prompt,answer\n"), "line 2: has more than 16,777,216 characters"),
        ("tasks.json.gz", lambda: gzip_bomb('[{"prompt": "'), "JSON Lines has no such limit"),
        ("tasks.jsonl", lambda: b'{"prompt": "a", "b": %s}' % (b"[" * 150 + b"]" * 150), "more than 100 levels deep"),
        ("tasks.json", lambda: b"[" * 1_000_000, "more than 100 levels deep"),
        ("train.toml", lambda: b"a = " + b"[" * 100_000, "nested too deeply"),
        ("train.toml", lambda: b"#" * (5 << 20), "more than 4,194,304 characters"),
        ("train.toml", lambda: rb'model = "C:\models\x"', "with / or in single quotes"),
    ],
    ids=range(8),
)
def test_a_file_past_a_limit_is_refused(tmp_path, name, content, message):
    folder = folders.write(tmp_path / "big", ENVIRONMENT_SOURCE % name)
    (folder / name).write_bytes(content())
    process = subprocess.run([sys.executable, "-c", CLI_WITH_1_GIB, "train", folder], capture_output=True, text=True)
    assert process.returncode == 2, process.stderr
    assert message in process.stderr


def test_a_row_that_is_wide_or_deep_but_within_the_limits_is_read(tmp_path):
    row = {"prompt": "[" * 500, "tests": [[1]] * 500, "tree": json.loads("[" * 90 + "]" * 90)}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    assert Environment(tmp_path / "tasks.jsonl", rewards=[len]).tasks._source == [row]


@pytest.mark.anyio
async def test_a_message_that_could_never_fit_is_not_tokenized():
    episode = await play_tokens(Environment([{"prompt": "a " * 50_000_000}], rewards=[len]))
    assert episode.reward is None
    assert "100,000,000 characters" in episode.error
