"""This machine's system Python, which runs the guest under bubblewrap, and in an image that has no Python."""

import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path, PurePath

from rollyard.env.sandbox.link import CannotStart

PATH = "/usr/local/bin:/usr/bin:/bin"
_MOUNT = "/opt/rollyard-python"


def executable() -> str:
    found = shutil.which("python3", path=PATH)
    if not found:
        raise CannotStart(f"there is no python3 in {PATH}")
    return found


@cache
def version() -> str:
    """Its major and minor version, such as "3.12"."""
    program = "import sys; print('%d.%d' % sys.version_info[:2])"
    return subprocess.check_output([executable(), "-I", "-c", program], text=True).strip()


@cache
def mount_in_container() -> tuple[list[str], list[str]]:
    """The `run` options that mount this machine's Python in a container, and the command that starts it there.

    It is started through this machine's own dynamic loader, so it uses none of the image's libraries.
    """
    if platform.system() != "Linux":
        raise CannotStart("the image has no python3, and only a Linux machine can lend its own")
    python = Path(executable()).resolve()
    libraries = subprocess.run(["ldd", python], capture_output=True, text=True, check=False).stdout
    paths = [Path(path).resolve() for path in re.findall(r"(/\S+) \(0x", libraries)]
    loader = next((path for path in paths if path.name.startswith("ld-")), None)
    if not loader or not all(path.is_relative_to("/usr") for path in [python, *paths]):
        raise CannotStart(f"the image has no python3, and {python} cannot be lent: it needs files outside /usr")
    folders = dict.fromkeys(_mounted(path.parent) for path in paths)
    command = [_mounted(loader), "--library-path", ":".join(folders), _mounted(python)]
    return [f"--volume=/usr:{_MOUNT}:ro"], command


def _mounted(path: Path) -> str:
    return str(PurePath(_MOUNT, path.relative_to("/usr")))
