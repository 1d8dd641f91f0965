"""How long the commands that people wait for take, with no runs and with 10,000, beside a bare `python -c pass`.

.venv/bin/python benchmarks/commands.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.resources import files

from machine import describe

from rollyard.config import Settings
from rollyard.control import runs
from rollyard.control.operation import Caller

RUNS, REPEATS = 10_000, 9
COMMANDS = ["--help", "runs list", "runs list --state failed", "runs show number-5000"]


def seconds(*arguments):
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return round(statistics.median(times), 3)


with tempfile.TemporaryDirectory() as home:
    os.environ.update(ROLLYARD_HOME=home, ROLLYARD_URL="")
    print(json.dumps(describe()))
    print(json.dumps({"bare": seconds("-c", "pass"), "runs list, no runs": seconds("-m", "rollyard", "runs", "list")}))
    env = [{"id": str(files("rollyard.examples") / "calculator")}]
    for number in range(RUNS):
        folder, lock = runs.create(Caller(), Settings(name=f"number-{number}", env=env), None)
        with lock:
            folder.end("failed" if number % 50 == 0 else "completed", None)
    print(json.dumps({f"{command}, {RUNS} runs": seconds("-m", "rollyard", *command.split()) for command in COMMANDS}))
