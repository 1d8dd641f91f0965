"""No log file holds a character that would control the terminal of whoever prints it."""

import logging
import subprocess
import sys

import pytest
from processes import eventually

from rollyard.cli.terminal import plain
from rollyard.control import supervision
from rollyard.store.logs import read_page
from rollyard.store.runs import RunFolder
from rollyard.store.searches import Search, SearchFolder, Trial

RAW = "a\x1b[2J\x1b]0;title\x07 b\x9b2J c\rd\x08 \u202ee\u2066\tcafé مرحبا"
SPELLED = r"a\x1b[2J\x1b]0;title\x07 b\x9b2J c\x0dd\x08 \u202ee\u2066" + "\tcafé مرحبا"


@pytest.fixture
def folder():
    folder = RunFolder("run")
    folder.path.mkdir(parents=True)
    folder.log.touch()
    return folder


def text_of(path):
    return path.read_bytes().decode()


def shown_lines(folder):
    return read_page(folder.log, 0, search=None, over=True).lines


def test_the_terminal_gets_them_spelled_out():
    assert plain(RAW).plain == SPELLED


def test_a_warning_is_spelled_out_in_the_log(folder):
    with folder.logging():
        logging.getLogger("rollyard").warning("%s", RAW)
    assert text_of(folder.log).endswith(f"Warning: {SPELLED}\n")


def test_the_reason_why_a_run_ended_is_spelled_out_and_replaces_a_half_drawn_bar(folder):
    folder.log.write_text(r"\x0d 10%")
    folder.add_to_log("Failed: \x1b[2J")
    [line] = shown_lines(folder)
    assert "10%" not in line
    assert line.endswith(r"Failed: \x1b[2J")


def test_what_a_background_run_and_its_children_print_is_spelled_out(folder):
    writer = supervision._start_log_writer(folder)
    with writer:
        subprocess.run([sys.executable, "-S", "-c", f"import os; os.write(1, {RAW.encode()})"], stdout=writer.stdin)
        eventually(lambda: text_of(folder.log))
        writer.terminate()  # as at a shutdown, when the run has yet to write its checkpoint
        writer.stdin.write(b"\n\xff\x1b[31mred\x1b[0m\r\n 10%\r100%\r\x1b[K\n")
    assert text_of(folder.log).split("\n")[0] == SPELLED
    assert shown_lines(folder)[1:] == ["\ufffdred", "100%"]


def test_a_trials_output_is_spelled_out():
    search = Search(id="", file="", agent="grid", params=[], log_params=[], metrics=[], budget=1)
    with SearchFolder.resume_or_make("digest", search, fresh=True) as folder:
        folder.finish(Trial(number=0, params={}, outcome="completed", reward=1, metrics={}, observation=[]), RAW)
    assert text_of(folder.path / "output/0.txt") == SPELLED
