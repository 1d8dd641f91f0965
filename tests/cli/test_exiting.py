"""The command ends, with a true status, whatever an environment has left running."""

import subprocess
import sys

import pytest
from folders import write

from rollyard.cli import training

LEAVES_THREADS = """
import atexit, concurrent.futures, threading
from rollyard import Environment

def reward(episode):
    threading.Thread(target=threading.Event().wait, daemon=False).start()
    concurrent.futures.ThreadPoolExecutor(1).submit(threading.Event().wait)
    atexit.register(print, "cleaned up")
    return 1

env = Environment([{"prompt": "Go."}], rewards=[reward])
"""
EXITS_ON_A_THREAD = """
import concurrent.futures, os
from rollyard import Environment

def reward(episode):
    return concurrent.futures.ThreadPoolExecutor(1).submit(os._exit, 0).result()

env = Environment([{"prompt": "Go."}], rewards=[reward])
"""


def play(folder):
    command = [sys.executable, "-m", "rollyard", "play", folder]
    return subprocess.run(command, input="Hello.\n", capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_threads_that_never_end_do_not_keep_the_command_from_exiting(tmp_path):
    done = play(write(tmp_path / "env", LEAVES_THREADS))
    assert done.returncode == 0
    assert "completed" in done.stdout
    assert "cleaned up" in done.stdout


@pytest.mark.slow
def test_an_early_exit_is_not_a_success(tmp_path):
    done = play(write(tmp_path / "env", EXITS_ON_A_THREAD))
    assert done.returncode == 1
    assert "called os._exit(0)" in done.stderr


def test_ctrl_c_is_not_an_error(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "overrides_from_flags", interrupt)
    status, _, err = cli("train", "anything")
    assert status == 130
    assert err == "Interrupted.\n"


@pytest.mark.parametrize("flag", [["--lr", "1e-4"], ["--lr=1e-4"], ["-lr", "1e-4"]])
def test_lr_suggests_learning_rate(cli, flag):
    status, _, err = cli("train", "anything", *flag)
    assert status == 2
    assert "Did you mean --learning-rate?" in err


def test_lr_in_a_file_suggests_learning_rate(cli, tmp_path):
    status, _, err = cli("train", write(tmp_path / "env", **{"train.toml": "lr = 1e-4"}))
    assert status == 2
    assert 'did you mean "learning_rate"?' in err
