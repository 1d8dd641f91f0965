"""Reading a home whose disk is full or read-only."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from programs import need

pytestmark = pytest.mark.slow

PROGRAM = """
import contextlib, json, pathlib, shutil, sys
from rollyard import Client

source, home, target = map(pathlib.Path, sys.argv[1:])
if source != home:
    shutil.copytree(source, home, dirs_exist_ok=True)
    with contextlib.suppress(OSError):
        (home / "filler").write_bytes(bytes(8 << 20))
client = Client()
print(json.dumps({
    "failed": [run.name for run in client.runs(state="failed")],
    "running": client.runs(state="running"),
    "diagnosis": [diagnosis.name for diagnosis in client.diagnosis("first")],
    "episodes": len(client.episodes("first")),
    "exported": (client.export("first", target) / "adapter_model.safetensors").exists(),
}))
"""


@pytest.mark.parametrize("disk", ["full", "read-only"])
def test_a_run_that_died_can_be_read_and_exported_though_nothing_can_be_written(tmp_path, home, disk):
    source = home if disk == "read-only" else tmp_path / "source"
    shutil.copytree(Path(__file__).parents[1] / "data/format-1/home", source)
    [record] = source.glob("runs/*/run.json")
    record.write_text(record.read_text().replace('"completed"', '"running"'))
    with closing(sqlite3.connect(source / "rollyard.db")) as database, database:
        database.execute("UPDATE runs SET state = 'running'")
    home.mkdir(exist_ok=True)
    mount = ["--ro-bind", home, home] if disk == "read-only" else ["--size", str(4 << 20), "--tmpfs", home]
    command = [need("bwrap"), "--dev-bind", "/", "/", *mount, sys.executable, "-c", PROGRAM, source, home]
    assert json.loads(subprocess.check_output([*command, tmp_path / "out"])) == {
        "failed": ["first"],
        "running": [],
        "diagnosis": ["truncated"],
        "episodes": 16,
        "exported": True,
    }
