"""The examples in the docs run, and the links lead somewhere."""

import re
import tomllib
from pathlib import Path

import pytest
from paths import ROOT

from rollyard import Client
from rollyard.base.validation import validate
from rollyard.config import Settings
from rollyard.env.folder import Manifest
from rollyard.tuning.plan import TuneFile

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def pages_with(language):
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for page in PAGES if blocks(page, language)]


@pytest.mark.real_model
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, tmp_path, monkeypatch, cli, deploys):
    monkeypatch.chdir(tmp_path)
    cli("init", "sums")
    Path("tasks.jsonl").write_text('{"prompt": "What is 4821 times 377?", "answer": "1817517"}')
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(block, names)


@pytest.mark.parametrize("page", pages_with("toml"))
def test_settings_examples_are_valid(page):
    for block in blocks(page, "toml"):
        kind = {"# environment.toml": Manifest, "# tune.toml": TuneFile}.get(block.partition("\n")[0], Settings)
        validate(kind, tomllib.loads(block))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_pages_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings


@pytest.mark.long
def test_the_tutorial_learns(tmp_path, monkeypatch, cli):
    page = ROOT / "docs/tutorial.md"
    monkeypatch.chdir(tmp_path)
    Path("parcels").mkdir()
    for block in blocks(page, "(?:toml|python)"):
        Path("parcels", block.split()[1]).write_text(block)
    [transcripts] = blocks(page, "jsonl")
    Path("parcels/transcripts.jsonl").write_text(transcripts)
    for command in re.findall(r"(?m)^rollyard ((?:check|eval|train|compare|runs) [^#\n]*)", page.read_text()):
        assert cli(*command.split())[0] == 0
    base, warm, tuned = (Client().run(name).evals[-1].reward for name in ("base", "warm", "tuned"))
    print(base, warm, tuned)
    assert base < warm < tuned
    assert tuned > 0.8
