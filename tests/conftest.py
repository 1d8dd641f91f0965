import logging

import pytest
import tiny
import torch
from hypothesis import settings

torch.set_num_threads(1)  # tiny models gain nothing from more, and stall when another process has a core
settings.register_profile("rollyard", deadline=None, derandomize=True, database=None)
settings.load_profile("rollyard")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    yield tmp_path / "home"
    assert not logging.getLogger("rollyard").handlers


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder that loads as a chat model does."""
    folder = tmp_path_factory.mktemp("tiny-model")
    tiny.model("llama", vocab_size=len(tiny.tokenizer()), initializer_range=0.05).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, for its status, stdout and stderr."""
    from rollyard.cli.app import run

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return invoke
