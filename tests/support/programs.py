"""The external programs that tests need. If one is missing its tests are skipped, except in CI, where they fail."""

import os
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec

import pytest
from paths import PEERS

FILESYSTEM_SERVER = PEERS / "node_modules/.bin/mcp-server-filesystem"
OPENENV = PEERS / ".openenv/bin"
IMAGE = "localhost/rollyard-test"


def missing(why):
    """Skip the test because something that it needs is missing. In CI, fail it."""
    if os.environ.get("CI"):
        pytest.fail(why)
    pytest.skip(why)


def need_package(module):
    """Require that a Python module can be imported."""
    if not find_spec(module):
        missing(f"{module} is missing: .ci/run installs it")


def need(program, remedy="install it"):
    """Require that a program is installed, and return `program` as a string."""
    if not shutil.which(program):
        missing(f"{program} is missing: {remedy}")
    return str(program)


def need_image():
    """Require the test image, and a Podman that can run it."""
    need("podman")
    if subprocess.run(["podman", "image", "exists", IMAGE]).returncode:
        missing("the test image is missing: run .ci/make-image")
    if error := _podman_error():
        missing(f"Podman starts no container. Try CONTAINERS_CONF=$PWD/.ci/containers.conf: {error}")


@cache
def _podman_error():
    """What Podman says if it cannot run the test image, and otherwise nothing."""
    result = subprocess.run(["podman", "run", "--rm", "--network=none", IMAGE, "echo"], capture_output=True, text=True)
    return result.stderr.strip() if result.returncode else ""
