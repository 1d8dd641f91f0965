"""Running a user's program with a timeout, and killing every process that it leaves behind."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import anyio

from rollyard.base.concurrency import in_new_thread

_MAX_OUTPUT_BYTES = 1 << 20


class ProgramResult(NamedTuple):
    """How a program ended, with the last MiB of each of its output streams."""

    fault: str | None
    """What went wrong, such as "exited with status 1", or None on success."""
    stdout: str = ""
    stderr: str = ""


def search_path() -> str:
    """`PATH` with this interpreter's folder appended, so that `python` is found even if no venv is activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


async def run_program(
    arguments: Sequence[str], variables: Mapping[str, str], timeout: float, folder: Path
) -> ProgramResult:
    """Run a program in `folder`, with `variables` added to its environment, until it exits or times out.

    The program joins the process group of a guard process. The guard kills the whole group when its stdin closes,
    which also happens if this process is killed.
    """
    guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0)
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        with guard:
            try:
                process = subprocess.Popen(  # uvloop cannot start one in a given group
                    arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=folder,
                    env={**os.environ, "PATH": search_path(), **variables},
                    process_group=guard.pid,
                )
            except (OSError, ValueError) as error:
                return ProgramResult(f"could not start: {error}")
            try:
                with anyio.move_on_after(timeout) as deadline:
                    await in_new_thread(process.wait)
            finally:
                process.kill()  # it may have left the group
                process.wait()
        if deadline.cancelled_caught:
            return ProgramResult(f"timed out after {timeout:g} s", _tail(stdout), _tail(stderr))
        return ProgramResult(_describe_failure(process.returncode), _tail(stdout), _tail(stderr))


def _describe_failure(returncode: int | None) -> str | None:
    if not returncode:
        return None
    if returncode < 0:
        return f"was killed by signal {-returncode}"
    return f"exited with status {returncode}"


def _tail(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _MAX_OUTPUT_BYTES))
    return file.read().decode(errors="replace")
