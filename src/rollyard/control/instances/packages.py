"""The Python packages of an instance, installed by uv and cached.

A version's venv holds its own dependencies and the few that Rollyard requires. The libraries of the built-in tools are
in a second venv, which all versions share. It comes later on `sys.path`, so a version can have its own `mcp` or NumPy.
Rollyard itself is mounted rather than installed, and torch is left out.
"""

import hashlib
import logging
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from importlib.metadata import requires
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rollyard.base.home import home
from rollyard.base.locks import lock, try_lock
from rollyard.errors import InputError

log = logging.getLogger(__name__)

CORE = ("anyio", "docstring-parser", "platformdirs", "pydantic", "tomli-w")
"""The packages that Rollyard needs in every version's venv."""
TOOLS = (
    "bm25s",
    "httpx",
    "jsonschema",
    "mcp",
    "numpy",
    "psutil",
    "pyarrow",
    "starlette",
    "tenacity",
    "uvicorn",
    "websockets",
)
"""The packages of the built-in tools, which go in the shared venv."""
HOST = ("cyclopts", "fastapi", "packaging", "rich", "uvloop")
"""The packages that `rollyard host` needs in addition to `CORE` and `TOOLS`."""

# Where an instance finds its own venv, the shared venv and Rollyard's source.
VENV_MOUNT = "/rollyard/venv"
SHARED_MOUNT = "/rollyard/shared"
SOURCE_MOUNT = "/rollyard/source"

_CACHE_FORMAT = 1
_MAX_INSTALL_SECONDS = 1800


class Python(NamedTuple):
    """The interpreter that packages are installed for. Its `repr` is part of a cached venv's key."""

    version: str
    platform: str | None = None
    """A platform name that uv knows, or None for this machine's own interpreter."""

    @property
    def site_packages(self) -> str:
        """The path of site-packages, relative to a venv."""
        return f"lib/python{self.version}/site-packages"


HOST_PYTHON = Python(".".join(platform.python_version_tuple()[:2]))
INTERPRETER = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
"""This process's Python executable, outside any venv."""


def requirements(names: Sequence[str]) -> list[str]:
    """Rollyard's own requirements, with their version ranges, for these packages."""
    unconditional = [line for line in requires("rollyard") or () if ";" not in line]
    return [line for line in unconditional if _package_name(line) in names]


def resolve(dependencies: Sequence[str], python: Python) -> list[str]:
    """Resolve dependencies to exact versions, so that a version's venv can be rebuilt as it was.

    The core packages are left unpinned, because they must follow the installed Rollyard.
    """
    pins = _run_uv("compile", [*requirements(CORE), *dependencies], python, "--no-header", "--no-annotate").split()
    return [pin for pin in pins if _package_name(pin) not in (*CORE, "pydantic-core")]


def venv_requirements(dependencies: Sequence[str], pins: Sequence[str]) -> dict[str, list[str]]:
    """The requirements of the two venvs of a version's instance, by where each is mounted."""
    return {VENV_MOUNT: [*requirements(CORE), *dependencies, *pins], SHARED_MOUNT: requirements(TOOLS)}


def venv_folder(wanted: Sequence[str], python: Python) -> Path:
    """Where the venv that has the `wanted` requirements is cached, once it is built."""
    key = repr((_CACHE_FORMAT, sorted(wanted), python, None if python.platform else INTERPRETER))
    return _cache() / hashlib.sha256(key.encode()).hexdigest()[:24]


def hold_venv(wanted: Sequence[str], python: Python, stack: ExitStack) -> Path:
    """The folder of a cached venv, which is built on first use, and cannot be removed until `stack` closes.

    Its `.lock` file guards building and removing it. Those who use it share a lock on the folder itself.
    """
    folder = venv_folder(wanted, python)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with lock(folder.with_suffix(".lock")):
        if not folder.exists():
            _build_venv(folder, wanted, python)
        stack.enter_context(lock(folder, shared=True))
    return folder


def remove_venvs(*, keep: Collection[Path]) -> int:
    """Remove the other cached venvs, unless they are in use, and any half-built ones. Returns how many venvs went."""
    removed = 0
    for folder in {path.with_suffix("") for path in _cache().glob("*") if path.is_dir()}:
        if guard := try_lock(folder.with_suffix(".lock")):
            with guard:
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                if folder not in keep and folder.is_dir() and (unused := try_lock(folder)):
                    with unused:
                        shutil.rmtree(folder.rename(partial))  # renamed, so that half a venv is never taken for one
                    removed += 1
    return removed


def _cache() -> Path:
    return home() / "cache" / "venvs"


def _build_venv(folder: Path, wanted: Sequence[str], python: Python) -> None:
    log.info("Installing %s", ", ".join(map(_package_name, wanted)))
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    site_packages = partial / python.site_packages
    # Install with --target and write the venv's files by hand. Given a venv, uv would start its Python, which would run
    # the packages' .pth files outside the sandbox.
    options = ["--target", str(site_packages)]
    if python.version == HOST_PYTHON.version:
        options.append("--compile-bytecode")
    _run_uv("install", wanted, python, *options)
    (site_packages / "rollyard.pth").write_text(f"{SOURCE_MOUNT}\n{SHARED_MOUNT}/{python.site_packages}\n")
    (partial / "pyvenv.cfg").write_text(f"home = {INTERPRETER.parent}\ninclude-system-site-packages = false\n")
    (partial / "bin").mkdir()
    for name in ("python", "python3"):
        (partial / "bin" / name).symlink_to(INTERPRETER)
    for path in (partial, partial / "bin", partial / "pyvenv.cfg", site_packages / "rollyard.pth"):
        path.chmod(0o755)  # an instance may run as another user
    partial.rename(folder)


def _run_uv(command: str, wanted: Sequence[str], python: Python, *options: str) -> str:
    """Run `uv pip install` or `uv pip compile` on the `wanted` requirements, and return its output.

    Only wheels are allowed, because building a source package would run its code outside any sandbox.
    """
    from uv import find_uv_bin

    source = ["--requirements", "wanted.txt"] if command == "install" else ["wanted.txt"]
    target = ["--python-version", python.version, "--python-platform", python.platform] if python.platform else []
    arguments = ["pip", command, *source, "--only-binary", ":all:", "--python", str(INTERPRETER), *target, *options]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "wanted.txt").write_text("\n".join(wanted), encoding="utf-8")
        try:
            result = subprocess.run(
                [find_uv_bin(), "--color=never", "--no-progress", *arguments],
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_MAX_INSTALL_SECONDS,
                umask=0o022,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"the dependencies were not installed in {_MAX_INSTALL_SECONDS} s") from None
    if result.returncode:
        raise InputError(f"the dependencies cannot be installed from wheels:\n{result.stderr.strip()[-2000:]}")
    return result.stdout


def _package_name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)
