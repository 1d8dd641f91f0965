"""Container images: building one, and finding out what it holds."""

import base64
import hashlib
import json
import subprocess
import threading
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from rollyard.env.sandbox.link import CannotStart
from rollyard.env.sandbox.spec import WritableContainer

PULL_TIMEOUT_SECONDS = 900
_MAX_ERROR_CHARACTERS = 1500

_build_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
_built: set[tuple[str, str]] = set()


class ImageConfig(NamedTuple):
    """How an image says that it is to be run."""

    user: str
    folder: str
    entrypoint: list[str]


def build(engine: str, root: WritableContainer) -> str:
    """Build the image of a Dockerfile, unless the engine has it already, and return its name."""
    context = base64.b64decode(root.build_context or "")
    image = f"localhost/rollyard-task:{hashlib.sha256(context).hexdigest()[:32]}"
    with _build_locks[image]:  # the episodes of a group all ask at once
        if (engine, image) not in _built and not _exists(engine, image):
            network = [] if root.build_has_network else ["--network=none"]
            command = [engine, "build", "--force-rm", f"--tag={image}", *network, "-"]
            _run(command, "building the image", root.build_timeout, context)
        _built.add((engine, image))
    return image


@cache
def config_of(engine: str, image: str) -> ImageConfig:
    """Read an image's configuration, pulling the image if need be."""
    if not _exists(engine, image):
        _run([engine, "pull", image], f"pulling {image}", PULL_TIMEOUT_SECONDS)
    [description] = json.loads(_run([engine, "image", "inspect", image], f"inspecting {image}", PULL_TIMEOUT_SECONDS))
    config = description.get("Config") or {}
    return ImageConfig(config.get("User") or "", config.get("WorkingDir") or "/", config.get("Entrypoint") or [])


def _exists(engine: str, image: str) -> bool:
    return subprocess.run([engine, "image", "inspect", image], capture_output=True, check=False).returncode == 0


def _run(command: list[str], what: str, timeout: float, stdin: bytes = b"") -> bytes:
    """Run an engine's command, and return its stdout. Raises `CannotStart`, with the end of its output, if it fails."""
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        raise CannotStart(f"{what} took more than {timeout:g} s") from None
    if result.returncode:
        output = (result.stdout + result.stderr).decode(errors="replace").strip()
        raise CannotStart(f"{what} failed:\n{output[-_MAX_ERROR_CHARACTERS:]}")
    return result.stdout
