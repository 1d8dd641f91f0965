import gc
import json
import logging
import os
import shutil
import signal
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
import torch
from hypothesis import settings
from processes import Postgres, RollyardServer, share_venvs
from programs import need

from rollyard.base.startup import reduce_gc_frequency

reduce_gc_frequency()
torch.set_num_threads(1)  # tiny models gain nothing from more, and stall when another process has a core
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
settings.register_profile("rollyard", deadline=None, derandomize=True, database=None)
settings.load_profile("rollyard")

LONGEST_FILES = {"test_examples.py", "test_ray.py", "test_verifiers.py"}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests of the engine put their models, such as cuda")


def pytest_configure(config):
    """Hide CUDA unless `--device` asks for it. A run would take it by default, and compute in bfloat16."""
    if config.getoption("device") == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left running one alone at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_collection_finish():
    """Spare the garbage collector from scanning the imported modules again."""
    gc.freeze()


@pytest.fixture(scope="session")
def venvs(tmp_path_factory):
    """A cache of instances' venvs. All of xdist's workers share it, since Rollyard locks a venv to build it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    folder = root / "venvs"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def deploys(home, venvs):
    """For a test that starts instances. Their packages are installed once for all such tests."""
    need("bwrap")
    share_venvs(home, venvs)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv("ROLLYARD_DATABASE_URL", request.getfixturevalue("postgres").new_database())
    return request.param


@pytest.fixture
def server(tmp_path, venvs, monkeypatch):
    """Starts `rollyard server` on a home of its own, and points this process at it."""
    need("bwrap")
    share_venvs(tmp_path / "server-home", venvs)
    with ExitStack() as stack:

        def start(*flags, **variables):
            started = stack.enter_context(RollyardServer(tmp_path / "server-home", *flags, **variables))
            monkeypatch.setenv("ROLLYARD_URL", started.url)
            monkeypatch.setenv("ROLLYARD_TOKEN", started.token)
            return started

        yield start


@pytest.fixture(autouse=True)
def home(request, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_HOME", str(tmp_path / "home"))
    if not request.node.get_closest_marker("long"):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as above, for the processes that a test starts
    for name in ("OPENAI_API_KEY", "ROLLYARD_URL", "ROLLYARD_TOKEN", "ROLLYARD_DATABASE_URL", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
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


@pytest.fixture(scope="session")
def terse_model(tmp_path_factory, tiny_model):
    """`tiny_model` with a third of its tokens as end tokens, so that it finishes its replies and gets further turns."""
    folder = tmp_path_factory.mktemp("terse-model")
    shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
    end_tokens = [tiny.tokenizer().eos_token_id, *range(20, len(tiny.tokenizer()), 3)]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_tokens}))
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


@pytest.fixture
def serve():
    """Starts a JSON server on loopback, from a function of the request to a status and a body."""
    servers = []

    def serve(answer, *, allow_get=False):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if allow_get:
                    self.respond({})
                else:
                    self.send_error(501)

            def do_POST(self):
                self.respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

            def respond(self, request):
                status, body = answer(request | {"path": self.path, "key": self.headers["Authorization"]})
                with suppress(ConnectionError):  # the client has given up
                    self.send_response(status)
                    self.send_header("Retry-After", "0")
                    self.end_headers()
                    self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            def log_message(self, *_):
                pass

        servers.append(type("Server", (ThreadingHTTPServer,), {"request_queue_size": 128})(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01]).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/v1"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()
