"""Builds the command that starts an instance: in bubblewrap or in a container."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import rollyard
from rollyard.base.home import home
from rollyard.base.venvs import HOST_PYTHON, INTERPRETER, Python
from rollyard.control.instances import packages
from rollyard.control.instances.packages import SOURCE_MOUNT, VENV_MOUNT
from rollyard.env.folder import Manifest
from rollyard.env.sandbox import bubblewrap, container, system_python
from rollyard.env.sandbox.bubblewrap import NOBODY
from rollyard.env.sandbox.link import ENVIRONMENT_VARIABLES, CannotStart
from rollyard.errors import InputError

FOLDER = "/environment"
"""Where the version's files are mounted inside the sandbox."""

_MAX_PROCESSES = 4096
_VARIABLES = ENVIRONMENT_VARIABLES | {"HOME": "/tmp", "ROLLYARD_HOME": "/tmp/rollyard", "PYTHONUNBUFFERED": "1"}
# The first code that runs in the sandbox. Root is dropped here and not earlier, because `nobody` could not reach an
# interpreter under /root. Python starts with -S, so no package's .pth file runs until root has been dropped.
_BOOT_PROGRAM = f"""
import os, resource, site, sys
if os.getuid() == 0:
    os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
for limit, maximum in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_NPROC, {_MAX_PROCESSES})):
    if not 0 <= resource.getrlimit(limit)[1] < maximum:
        resource.setrlimit(limit, (maximum, maximum))
site.main()
sys.path[:0] = [{SOURCE_MOUNT!r}, sys.argv[1]]
site.addsitedir(sys.argv[1])
from rollyard.control.instances.main import main
main()
"""


class Runtime(NamedTuple):
    """How a version runs on this machine: its Python and, unless it uses bubblewrap, a container engine and image."""

    python: Python
    engine: str | None = None
    image: str | None = None


class Command(NamedTuple):
    """The command line and environment variables that start an instance."""

    arguments: list[str]
    variables: dict[str, str] | None = None
    container: tuple[str, str] | None = None
    """If the command starts a container: the engine, and the container's name."""


def choose_runtime(manifest: Manifest) -> Runtime:
    """Choose bubblewrap, or else the first container engine that works.

    Bubblewrap is skipped if the manifest names an image, or if ROLLYARD_SANDBOX names an engine.
    """
    chosen = os.environ.get("ROLLYARD_SANDBOX", "")
    engines = [chosen] if chosen in container.ENGINES else container.ENGINES
    problems = []
    if not (manifest.image or chosen in container.ENGINES):
        problem = _bubblewrap_problem()
        if not problem:
            return Runtime(HOST_PYTHON)
        problems.append(f"\n  bubblewrap: {problem}")
    image = manifest.image or container.default_image()
    for engine in engines:
        try:
            return Runtime(_python_in(engine, image), engine, image)
        except CannotStart as error:
            problems.append(f"\n  {engine}: {error}")
    needs = f"its image {image} needs Podman or Docker" if manifest.image else "it needs bubblewrap, Podman or Docker"
    raise CannotStart(f"a deployed version runs only in a sandbox, and {needs}.{''.join(problems)}")


def build_command(manifest: Manifest, pins: Sequence[str], folder: Path, stack: ExitStack) -> Command:
    """Build the command that starts an instance of the version in `folder`.

    Its packages are installed if need be, and are kept until `stack` closes.
    """
    python, engine, image = choose_runtime(manifest)
    requirements = packages.venv_requirements(manifest.dependencies, pins)
    mounts = {packages.hold_venv(wanted, python, stack): target for target, wanted in requirements.items()}
    mounts |= {Path(rollyard.__file__).parent: f"{SOURCE_MOUNT}/rollyard", folder: FOLDER}
    python_arguments = ["-X", "utf8", "-P", "-S", "-c", _BOOT_PROGRAM, f"{VENV_MOUNT}/{python.site_packages}"]
    if engine and image:
        return _container_command(manifest, engine, image, mounts, python_arguments)
    return _bubblewrap_command(manifest, python, mounts, python_arguments)


def _container_command(
    manifest: Manifest, engine: str, image: str, mounts: dict[Path, str], python_arguments: list[str]
) -> Command:
    name = container.new_name()
    options = [
        *container.run_options(engine, name, network=manifest.network),
        *(f"--volume={source}:{target}:ro" for source, target in mounts.items()),
        *(f"--env={variable}={value}" for variable, value in _VARIABLES.items()),
        f"--memory={manifest.memory}",
        f"--memory-swap={manifest.memory}",
        f"--pids-limit={_MAX_PROCESSES}",
    ]
    if manifest.cpu:
        options.append(f"--cpus={manifest.cpu}")
    options.append(f"--tmpfs=/tmp:rw,exec,nosuid,nodev,mode=1777,size={manifest.memory}")
    options.append(f"--workdir={FOLDER}")
    arguments = [engine, "run", *options, "--entrypoint=python3", image, *python_arguments]
    return Command(arguments, container=(engine, name))


def _bubblewrap_command(
    manifest: Manifest, python: Python, mounts: dict[Path, str], python_arguments: list[str]
) -> Command:
    prefix = Path(sys.base_prefix)
    interpreter_folders = {prefix, prefix.resolve(), INTERPRETER.parent}
    for readable in (*interpreter_folders, Path("/usr")):
        if home().is_relative_to(readable):
            raise InputError(f"sandboxes can read {readable}, so ROLLYARD_HOME cannot be inside it")

    options = _namespace_options()
    if not manifest.network:
        options.append("--unshare-net")
    options += bubblewrap.system_mounts(network=manifest.network)
    options += ["--proc", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        options += ["--perms", "1777", "--size", str(manifest.memory // 2), "--tmpfs", scratch]

    host_paths = [path for path in sorted(interpreter_folders) if not path.is_relative_to("/usr")]
    if manifest.network:
        host_paths += [path for path in (Path("/etc/hosts"), Path("/etc/nsswitch.conf")) if path.exists()]
    mounts = mounts | {path: str(path) for path in host_paths}
    for source, target in mounts.items():
        options += ["--dir", str(Path(target).parent), "--ro-bind", str(source), target]
    options += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", FOLDER]

    arguments = [str(shutil.which("bwrap")), *options, "--", f"{VENV_MOUNT}/bin/python", *python_arguments]
    search_path = f"{VENV_MOUNT}/bin:{VENV_MOUNT}/{python.site_packages}/bin:{system_python.PATH}"
    return Command(arguments, _VARIABLES | {"PATH": search_path})


def _namespace_options() -> list[str]:
    """Bubblewrap's options for namespaces and privileges. Root keeps only the capabilities needed to drop root."""
    if os.getuid() == 0:
        privileges = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        privileges = ["--unshare-user"]
    namespaces = ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try", "--hostname", "instance"]
    return [*privileges, *namespaces, "--new-session", "--die-with-parent"]


def _bubblewrap_problem() -> str | None:
    """Try bubblewrap. Returns the reason why it does not work on this machine, or None if it does."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        return "it is not installed"
    options = [*_namespace_options(), "--unshare-net", *bubblewrap.system_mounts(network=False), "--proc", "/proc"]
    result = subprocess.run(
        [bwrap, *options, "true"], capture_output=True, text=True, env={"PATH": system_python.PATH}, check=False
    )
    if result.returncode == 0:
        return None
    return result.stderr.strip() or "it failed"


def _python_in(engine: str, image: str) -> Python:
    """An image's Python, which must be new enough to run Rollyard."""
    python = container.require_python(engine, image).python
    if tuple(map(int, python.version.split("."))) < (3, 11):
        raise InputError(f"the image {image} has Python {python.version}, and needs 3.11 or later")
    return python
