"""The sandboxes of a Harbor task: the agent's, and that of a separate verifier."""

import base64
import io
import tarfile
import time
from functools import lru_cache, partial
from pathlib import Path

from rollyard.base.validation import validate
from rollyard.env.harbor.task_toml import Container, Healthcheck
from rollyard.env.harbor.tasks import HarborTask, reading_task_files, with_defaults
from rollyard.env.sandbox import folders
from rollyard.env.sandbox.client import GuestClient
from rollyard.env.sandbox.guest.files import walk
from rollyard.env.sandbox.sandbox import Sandbox, sandbox_of
from rollyard.env.sandbox.spec import SandboxSpec
from rollyard.errors import Unavailable

_DEFAULT_MEMORY_BYTES = 2 << 30
_DEFAULT_STORAGE_BYTES = 10 << 30
_MAX_PROCESSES = 512
_LOG_FOLDERS = ["/logs/agent", "/logs/verifier", "/logs/artifacts"]


def agent_sandbox(task: HarborTask, *, allow_network: bool) -> Sandbox:
    toml = task.toml
    network = allow_network and toml.agent_network == "public"
    image = toml.environment.docker_image
    return _sandbox(task, toml.environment, task.folder / "environment", image, toml.agent.user, network=network)


def verifier_sandbox(task: HarborTask, *, allow_network: bool) -> Sandbox:
    """A separate verifier's sandbox. Without an image of its own, it has the agent's."""
    toml = task.toml
    network = allow_network and toml.verifier_network == "public"
    if task.tests_are_in_image:
        context = task.folder / "tests"
        image = toml.verifier.environment.docker_image if toml.verifier.environment else None
    else:
        context = task.folder / "environment"
        image = toml.environment.docker_image
    return _sandbox(task, toml.verifier_container, context, image, toml.verifier.user, network=network)


def _sandbox(
    task: HarborTask, container: Container, context: Path, image: str | None, user: str | None, *, network: bool
) -> Sandbox:
    """A sandbox of a ready `image`, or else of the Dockerfile in the folder `context`."""
    root = {
        "build_context": None if image else _build_context(context),
        "build_timeout": container.build_timeout_sec,
        "user": user,
        "folder": container.workdir,
        "shared_folders": [*_LOG_FOLDERS, "/tests", "/solution"],
    }
    spec = {
        "image": image,
        "memory": container.memory_bytes or _DEFAULT_MEMORY_BYTES,
        "disk": container.storage_bytes or _DEFAULT_STORAGE_BYTES,
        "processes": _MAX_PROCESSES,
        "network": network,
        "keep_processes": True,
        "variables": with_defaults(container.env),
        "writable_container": root,
    }
    # With a ready image and no Dockerfile, environment/ holds files for the working folder.
    has_files = context.name == "environment" and context.is_dir() and not (context / "Dockerfile").exists()
    prepare = partial(_prepare, context if has_files else None, container.healthcheck)
    return sandbox_of(GuestClient(validate(SandboxSpec, spec, task.folder / "task.toml"), prepare))


def _prepare(files: Path | None, healthcheck: Healthcheck | None, guest: GuestClient) -> None:
    if files:
        guest.unpack(folders.pack(files, guest.spec.disk), ".")
    if healthcheck:
        _wait_until_healthy(guest, healthcheck)


def _wait_until_healthy(guest: GuestClient, check: Healthcheck) -> None:
    """Run the check until it passes. Failures count only after its start period."""
    counts_from = time.monotonic() + check.start_period_sec
    failures = 0
    while not (result := guest.run(check.command, check.timeout_sec)).ok:
        is_starting = time.monotonic() < counts_from
        if not is_starting:
            failures += 1
        if failures and failures >= check.retries:
            raise Unavailable(f"its healthcheck failed {failures} times: {result.output[-300:]}")
        time.sleep(check.start_interval_sec if is_starting else check.interval_sec)


def _build_context(folder: Path) -> str:
    """A folder as a tar file, in base64."""
    with reading_task_files():
        found = tuple((name, status.st_size, status.st_ctime_ns) for name, status in walk(str(folder)))
        return _tar_of(folder, found)


@lru_cache(maxsize=16)
def _tar_of(folder: Path, found: tuple[tuple[str, int, int], ...]) -> str:
    """A tar file of the paths in `found`, in base64. Their sizes and times serve only as the cache's key.

    It leaves out owners and times, which differ between machines, since the image is named by its hash.
    """

    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = 0
        entry.gid = 0
        entry.uname = ""
        entry.gname = ""
        entry.mtime = 0
        return entry

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, _, _ in found:
            archive.add(folder / name, name, recursive=False, filter=anonymous)
    return base64.b64encode(buffer.getvalue()).decode()
