"""Helpers for the soak tests: a host whose disk can fill and whose processes can be killed, and checks of what is left."""

import json
import os
import shlex
import subprocess
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import torch
from processes import ROLLYARD, alive, eventually, free_port
from programs import need
from safetensors.torch import load_file

_DISK_BYTES = 256 << 20


class Host:
    """A bubblewrap sandbox to start commands in, with Rollyard's home on a small tmpfs.

    It has its own PID namespace, so every process in it can be found, even after its parent has died.
    """

    def __init__(self, home, venvs, *, has_network=True):
        home.mkdir()
        command = [need("bwrap"), "--dev-bind", "/", "/"]
        command += ["--size", _DISK_BYTES, "--tmpfs", home]
        command += ["--bind", venvs, home / "cache/venvs"]
        command += ["--unshare-pid", "--proc", "/proc", "--die-with-parent"]
        if not has_network:
            command.append("--unshare-net")
        # For root, bubblewrap covers parts of /proc, and the kernel then lets no sandbox inside mount one of its own.
        setup = "mount -t proc proc /proc" if os.getuid() == 0 else ":"
        command += ["sh", "-c", f'{setup}; while read -r line; do eval "exec $line" & done']
        variables = os.environ | {"ROLLYARD_HOME": str(home), "ROLLYARD_SANDBOX": "bubblewrap"}
        self._bwrap = subprocess.Popen([str(part) for part in command], stdin=subprocess.PIPE, bufsize=0, env=variables)
        [shell] = eventually(lambda: [process for process in self.processes() if process.name() == "sh"])
        self.home = Path(f"/proc/{shell.pid}/root{home}")
        """The tmpfs, as seen from outside the sandbox."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._bwrap.kill()
        self._bwrap.wait()

    def start(self, *command):
        self._bwrap.stdin.write(f"{shlex.join(map(str, command))}\n".encode())

    def processes(self, marker=None):
        """The live processes in the sandbox or, with `marker`, the Python ones whose command line contains it."""
        found = []
        for process in alive(psutil.Process(self._bwrap.pid).children(recursive=True)):
            with suppress(psutil.Error):
                if marker is None or (any(marker in part for part in process.cmdline()) and "python" in process.name()):
                    found.append(process)
        return found

    def kill(self, marker, rng):
        """Kill one of the processes that have this marker."""
        victim = rng.choice(eventually(lambda: self.processes(marker)))
        victim.kill()
        eventually(lambda: not alive([victim]))

    def fill_disk(self, seconds):
        with suppress(OSError):
            (self.home / "filler").write_bytes(bytes(_DISK_BYTES))
        time.sleep(seconds)
        (self.home / "filler").unlink()

    def assert_no_process_is_left(self):
        eventually(lambda: [process.name() for process in self.processes()] == ["bwrap", "sh"])


class FailingServer:
    """`rollyard server` on a `Host`, with its database in PostgreSQL."""

    _MARKER = "--slots"

    def __init__(self, host, model, postgres):
        port = free_port()
        self.host = host
        self.url = f"http://127.0.0.1:{port}"
        self._command = [*ROLLYARD, "server", "--port", port, "--slots", 3, "--model", model]
        self._postgres = postgres
        self._start()

    def inject_fault(self, fault, rng):
        """Restart "postgresql", fill the "disk" for a while, or kill and restart the "server"."""
        if fault == "postgresql":
            self._postgres.stop()
            time.sleep(1)
            self._postgres.start()
        elif fault == "disk":
            self.host.fill_disk(2)
        else:
            assert fault == "server"
            self.host.kill(self._MARKER, rng)
            self._start()

    def terminate(self):
        def only_server():
            found = self.host.processes(self._MARKER)
            return found[0] if len(found) == 1 else None

        eventually(only_server).terminate()

    def _start(self):
        def is_healthy():
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/v1/health").is_success

        self.host.start(*self._command)
        eventually(is_healthy, 90)


def shuffled(items, rng):
    return rng.sample(items, len(items))


def wait_for_two_more_steps(client, run_id):
    """Wait until a run has taken two more steps, resuming it whenever it ends. Returns the reasons why it ended."""
    end_reasons = []
    steps_taken = 0
    last_step = client.run(run_id).step

    def has_advanced():
        nonlocal steps_taken, last_step
        run = client.run(run_id)
        if run.state not in ("queued", "running"):
            end_reasons.append(run.reason)
            client.resume(run_id, detach=True)
        steps_taken += max(0, run.step - last_step)  # a resume goes back to the last checkpoint
        last_step = run.step
        if steps_taken >= 2:
            return True
        time.sleep(0.2)
        return False

    eventually(has_advanced, 240)
    return end_reasons


def intact_files(folder):
    """The files below a folder, once each has passed `_assert_is_intact`."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files:
        _assert_is_intact(file)
    return files


def _assert_is_intact(file):
    """Check that a file is not a leftover temporary one, and that it parses as the format that its suffix names."""
    assert file.suffix != ".partial"
    match file.suffix:
        case ".json":
            json.loads(file.read_text())
        case ".jsonl":
            for line in file.read_text().splitlines():
                json.loads(line)
        case ".toml":
            tomllib.loads(file.read_text())
        case ".safetensors":
            load_file(file)
        case ".pt":
            torch.load(file)
