"""The back ends that start one process per sandbox: a Podman or Docker container, or, by opt-in, no isolation."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rollyard.env.sandbox.bubblewrap import NOBODY, VARIABLES
from rollyard.env.sandbox.link import (
    CannotStart,
    Link,
    SandboxSpec,
    SocketLink,
    guest_limits,
    python_arguments,
    send_handshake,
    wait_until_ready,
)

ENGINES = ("podman", "docker")
START_TIMEOUT_SECONDS = 900
"""The seconds that a container may take to start, which can include pulling its image."""
_EXIT_TIMEOUT_SECONDS = 10
_GUEST_MEMORY_BYTES = 64 << 20


def default_image() -> str:
    return os.environ.get("ROLLYARD_SANDBOX_IMAGE") or "python:3.12-slim"


def run_options(engine: str, name: str, *, network: bool) -> list[str]:
    """The `run` options that every container started by Rollyard has."""
    flags = ["--rm", "--interactive", f"--name={name}", "--hostname=sandbox", "--log-driver=none"]
    flags += [f"--user={NOBODY}:{NOBODY}", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--read-only"]
    if not network:
        flags.append("--network=none")
    if engine == "podman":
        # Podman would pass the host's proxy variables in, and mount more writable folders, of no fixed size.
        flags += ["--http-proxy=false", "--read-only-tmpfs=false", "--stop-timeout=0"]
    return flags


def remove(engine: str, name: str) -> None:
    """Kill and remove a container, ignoring any failure."""
    with suppress(OSError):
        subprocess.run([engine, "rm", "--force", name], capture_output=True, check=False)


def start(engine: str, spec: SandboxSpec) -> Link:
    """Start a sandbox in a new container. `engine` is one of `ENGINES`."""
    if not shutil.which(engine):
        raise CannotStart("it is not installed")
    name = f"rollyard-{secrets.token_hex(8)}"
    # The guest enforces `spec.memory`, so that it can report it. The kernel's limit is a backstop. It also has to
    # cover the bytes in /work and /tmp, which are held in memory.
    memory = spec.memory + 2 * spec.disk + _GUEST_MEMORY_BYTES
    entry = "import os; os.chdir('/work'); guest.serve_standard_streams()"
    command = [engine, "run", *run_options(engine, name, network=spec.network)]
    command += [f"--tmpfs={folder}:rw,exec,nosuid,nodev,mode=1777,size={spec.disk}" for folder in ("/work", "/tmp")]
    command += [f"--memory={memory}", f"--memory-swap={memory}", f"--pids-limit={spec.processes + 1}"]
    command += [f"--env={variable}={value}" for variable, value in VARIABLES.items()]
    command += ["--entrypoint=python3", spec.image or default_image(), *python_arguments(entry, "guest")]

    def remove_if_left(exited_cleanly: bool) -> None:
        if not exited_cleanly:
            remove(engine, name)

    return spawn_guest(command, spec, remove_if_left)


def start_unsafe(spec: SandboxSpec) -> Link:
    """Start the guest with no isolation: as a plain process with this user's rights, in a temporary folder."""
    if spec.image:
        raise CannotStart("it cannot run an image")
    folder = tempfile.TemporaryDirectory(prefix="rollyard-", ignore_cleanup_errors=True)
    variables = {**VARIABLES, "HOME": folder.name, "PATH": os.environ.get("PATH", os.defpath)}
    command = [sys.executable, *python_arguments("guest.serve_standard_streams()", "guest")]
    return spawn_guest(command, spec, lambda exited_cleanly: folder.cleanup(), cwd=folder.name, env=variables)


def spawn_guest(command: Sequence[str], spec: SandboxSpec, on_close: Callable[[bool], None], **popen: Any) -> Link:
    """Run a command that starts the guest on its stdin and stdout, and wait until the guest is ready.

    Args:
        on_close: Called when the link closes, with whether the command has exited with status 0.
        popen: More arguments for `subprocess.Popen`.
    """
    host_end, guest_end = socket.socketpair()

    def clean_up() -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT_SECONDS)
        on_close(process.returncode == 0)
        process.kill()
        process.wait()

    with tempfile.TemporaryFile() as stderr:
        with guest_end:
            descriptor = guest_end.fileno()
            process = subprocess.Popen(
                command, stdin=descriptor, stdout=descriptor, stderr=stderr, start_new_session=True, **popen
            )

        def read_stderr() -> str:
            stderr.seek(0)
            return stderr.read().decode(errors="replace").strip()[-1000:]

        link = send_handshake(SocketLink(host_end, clean_up), guest_limits(spec))
        return wait_until_ready(link, START_TIMEOUT_SECONDS, read_stderr)
