"""The back ends that start one process per sandbox: a Podman or Docker container, or, by opt-in, no isolation."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple

from rollyard.base.venvs import Python
from rollyard.env.sandbox import dependencies, images, system_python
from rollyard.env.sandbox.bubblewrap import NOBODY
from rollyard.env.sandbox.link import (
    ENVIRONMENT_VARIABLES,
    CannotStart,
    Link,
    SocketLink,
    guest_program,
    guest_setup,
    wait_until_ready,
)
from rollyard.env.sandbox.spec import SandboxSpec, WritableContainer

ENGINES = ("podman", "docker")
_EXIT_TIMEOUT_SECONDS = 10
_GUEST_MEMORY_BYTES = 64 << 20
_OLDEST_GUEST_PYTHON = (3, 8)
_PYTHON_PROBE = (
    "import platform, sys; print('%d.%d' % sys.version_info[:2], platform.machine(), *platform.libc_ver()); "
    "print(sys.executable)"
)
# The guest's program arrives as the first line of stdin. As an argument, `ps` would show all of it inside.
GUEST_ARGUMENTS = ["-I", "-X", "utf8", "-c", "exec(eval(input()))"]
# What installing packages and changing users takes. It leaves out, among others, raw sockets, devices and chroot.
_ROOT_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETGID", "SETUID")


class ImagePython(NamedTuple):
    """An image's `python3`."""

    python: Python
    executable: str


class _Container(NamedTuple):
    """How to run a sandbox's container: its image, its `run` options, and the guest's command and setup."""

    image: str
    options: list[str]
    python: list[str]
    setup: dict[str, Any]


def default_image() -> str:
    return os.environ.get("ROLLYARD_SANDBOX_IMAGE") or "python:3.12-slim"


def new_name() -> str:
    return f"rollyard-{secrets.token_hex(8)}"


def run_options(engine: str, name: str, *, network: bool, as_root: bool = False) -> list[str]:
    """The `run` options that every container started by Rollyard has. The image is writable only if `as_root`."""
    flags = ["--rm", "--interactive", f"--name={name}", "--hostname=sandbox", "--log-driver=none"]
    flags += ["--cap-drop=ALL", "--security-opt=no-new-privileges"]
    if as_root:
        flags += ["--user=0:0", *(f"--cap-add={capability}" for capability in _ROOT_CAPABILITIES)]
    else:
        flags += [f"--user={NOBODY}:{NOBODY}", "--read-only"]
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
    _require_engine(engine)
    name = new_name()
    with ExitStack() as cleanups:
        if spec.writable_container:
            container = _writable_container(engine, spec, spec.writable_container)
        else:
            container = _read_only_container(engine, spec, cleanups)
        command = [
            engine,
            "run",
            *run_options(engine, name, network=spec.network, as_root=bool(spec.writable_container)),
        ]
        command += [*container.options, f"--pids-limit={spec.processes + 1}", f"--entrypoint={container.python[0]}"]
        command += [container.image, *container.python[1:], *GUEST_ARGUMENTS]
        return spawn_guest(command, container.setup, cleanups.pop_all(), container=(engine, name))


def start_unsafe(spec: SandboxSpec) -> Link:
    """Start the guest with no isolation: as a plain process with this user's rights, in a temporary folder."""
    if spec.needs_container:
        raise CannotStart("it cannot run an image")
    if spec.dependencies:
        raise CannotStart("a sandbox without isolation cannot have dependencies: it has this Python's packages")
    cleanups = ExitStack()
    folder = cleanups.enter_context(tempfile.TemporaryDirectory(prefix="rollyard-", ignore_cleanup_errors=True))
    variables = {**ENVIRONMENT_VARIABLES, "HOME": folder, "PATH": os.environ.get("PATH", os.defpath)}
    setup = guest_setup(spec) | {"folder": folder}
    return spawn_guest([sys.executable, *GUEST_ARGUMENTS], setup, cleanups, env=variables)


@cache
def require_python(engine: str, image: str) -> ImagePython:
    """Run an image once, to find its Python. Raises `CannotStart` if it has none, or does not run."""
    _require_engine(engine)
    name = new_name()
    options = run_options(engine, name, network=False)
    probe = [engine, "run", *options, "--entrypoint=python3", image, "-c", _PYTHON_PROBE]
    try:
        result = subprocess.run(
            probe, input="", capture_output=True, text=True, timeout=images.PULL_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        remove(engine, name)
        raise CannotStart(f"the image did not start in {images.PULL_TIMEOUT_SECONDS} s") from None
    platform_line, _, executable = result.stdout.strip().partition("\n")
    match platform_line.split():
        case [version, machine, *libc] if version.replace(".", "", 1).isdigit() and machine.isidentifier():
            # uv knows only some glibc versions by name. Wheels for 2.28 are the ones that projects publish.
            platform = f"{machine}-manylinux_2_28" if "glibc" in libc else f"{machine}-unknown-linux-musl"
            return ImagePython(Python(version, platform), executable)
    raise CannotStart(result.stderr.strip()[-1000:] or "its python3 did not answer")


def _require_engine(engine: str) -> None:
    if not shutil.which(engine):
        raise CannotStart("it is not installed")


def _read_only_container(engine: str, spec: SandboxSpec, cleanups: ExitStack) -> _Container:
    """An ordinary sandbox's container, in which only /work and /tmp can be written."""
    image = spec.image or default_image()
    options = [f"--tmpfs={folder}:rw,exec,nosuid,nodev,mode=1777,size={spec.disk}" for folder in ("/work", "/tmp")]
    options += _memory_options(spec.memory + 2 * spec.disk)  # those two folders are held in memory
    # Root owns /work, and git refuses a repository in another user's folder.
    trust_work = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": "/work"}
    options += [f"--env={variable}={value}" for variable, value in (ENVIRONMENT_VARIABLES | trust_work).items()]
    venv = None
    if spec.dependencies:
        folder = dependencies.hold_venv(spec.dependencies, *require_python(engine, image), cleanups)
        options.append(f"--volume={folder}:{dependencies.MOUNT}:ro")
        venv = dependencies.MOUNT
    return _Container(image, options, ["python3"], guest_setup(spec, venv=venv))


def _writable_container(engine: str, spec: SandboxSpec, options: WritableContainer) -> _Container:
    """A container that runs as its image intends. The guest starts as root, and then becomes the image's user."""
    image = images.build(engine, options) if options.build_context else spec.image or default_image()
    config = images.config_of(engine, image)
    mounts, python = ([], ["python3"]) if _can_run_guest(engine, image) else system_python.mount_in_container()
    setup = guest_setup(spec) | {
        "folder": options.folder or config.folder,
        "user": options.user or config.user,
        "shared_folders": options.shared_folders,
        "entrypoint": config.entrypoint and [*config.entrypoint, "sh", "-c", "sleep infinity"],
    }
    return _Container(image, [*mounts, *_memory_options(spec.memory)], python, setup)


@cache
def _can_run_guest(engine: str, image: str) -> bool:
    try:
        version = require_python(engine, image).python.version
    except CannotStart:
        return False
    return tuple(map(int, version.split("."))) >= _OLDEST_GUEST_PYTHON


def _memory_options(max_bytes: int) -> list[str]:
    """The kernel's limit on memory, as a backstop. The guest enforces the sandbox's own, so that it can report it."""
    limit = max_bytes + _GUEST_MEMORY_BYTES
    return [f"--memory={limit}", f"--memory-swap={limit}"]


def spawn_guest(
    command: Sequence[str],
    setup: dict[str, Any],
    cleanups: ExitStack,
    *,
    container: tuple[str, str] | None = None,
    env: dict[str, str] | None = None,
) -> Link:
    """Run a command that ends with `GUEST_ARGUMENTS`, send it the guest, and wait until that is ready.

    Args:
        setup: What the guest is told to set up, which starts from `guest_setup`.
        cleanups: Closed with the link.
        container: The engine and the name of the container that the command starts, if it does.
    """
    # Each direction has its own socket. If the host died with a reply unread, a shared one would be reset. Podman does
    # not take a reset for the end of its input, and would leave the container running.
    outgoing, guest_stdin = socket.socketpair()
    incoming, guest_stdout = socket.socketpair()

    def clean_up() -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_TIMEOUT_SECONDS)
        if container and process.returncode != 0:
            remove(*container)
        process.kill()
        process.wait()
        cleanups.close()

    with tempfile.TemporaryFile() as stderr:
        with guest_stdin, guest_stdout:
            process = subprocess.Popen(
                command,
                stdin=guest_stdin.fileno(),
                stdout=guest_stdout.fileno(),
                stderr=stderr,
                start_new_session=True,
                env=env,
            )

        def read_stderr() -> str:
            stderr.seek(0)
            return stderr.read().decode(errors="replace").strip()[-1000:]

        program = guest_program(f"guest.main.serve_standard_streams({setup!a})")
        with suppress(OSError):  # `wait_until_ready` will say why
            outgoing.settimeout(images.PULL_TIMEOUT_SECONDS)
            outgoing.sendall(f"{program!a}\n".encode())
        link = SocketLink(outgoing=outgoing, incoming=incoming, clean_up=clean_up)
        return wait_until_ready(link, images.PULL_TIMEOUT_SECONDS, read_stderr)
