"""Starting runs in background processes, which outlive the process that started them."""

import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, cast

from rollyard.base.home import home
from rollyard.base.locks import Lock
from rollyard.control import run_index
from rollyard.errors import RollyardError
from rollyard.store.runs import PROCESS_DIED, RunFolder

log = logging.getLogger(__name__)

_LAST_OUTPUT_SECONDS = 1


def start(folder: RunFolder, lock: Lock, *, on_server: bool) -> None:
    """Start a run's process, given the run's lock.

    The child inherits the lock, so there is no moment at which the run is `running` and nobody holds it.
    """
    command = [sys.executable, "-P", "-m", "rollyard.jobs.background", folder.id, str(lock.descriptor)]
    if on_server:
        command.append("server")
    try:
        folder.begin()
        # A server's run works in an empty folder, so that no model's name can be mistaken for a relative path.
        work_folder = folder.path / "work"
        work_folder.mkdir(exist_ok=True)
        writer = _start_log_writer(folder)
        with cast(IO[bytes], writer.stdin) as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.descriptor],
                cwd=work_folder if on_server else None,
                env=os.environ | {"ROLLYARD_HOME": str(home()), "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
    except OSError as error:
        folder.end("failed", f"Its process could not be started: {error}")
    else:
        threading.Thread(target=_record_crash, args=(folder, process, writer), daemon=True).start()


def fill_slots(slots: int) -> None:
    """Start queued runs, oldest first, while fewer than `slots` are running."""
    live = run_index.refresh()
    num_running = sum(run.state == "running" for run in live)
    free_slots = max(0, slots - num_running)
    queued = [run for run in live if run.state == "queued"]
    for run in queued[:free_slots]:
        folder = RunFolder(run.id)
        if lock := folder.claim():
            with lock:
                if folder.read().state == "queued":
                    log.info("Starting run %s", run.id)
                    start(folder, lock, on_server=True)


def _start_log_writer(folder: RunFolder) -> "subprocess.Popen[bytes]":
    """Start the process that appends its input to a run's log. It ends when that input does."""
    command = [sys.executable, "-P", "-m", "rollyard.control.log_writer"]
    with folder.log.open("ab") as output:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)


def _record_crash(folder: RunFolder, process: "subprocess.Popen[bytes]", writer: "subprocess.Popen[bytes]") -> None:
    """Wait for a run's process and, if it dies without ending the run, record how it died.

    Any reader can tell from the lock that the process has died. Only its parent, if still alive, can tell how.
    """
    status = process.wait()
    with suppress(subprocess.TimeoutExpired):  # a process that the run left behind may hold the pipe open
        writer.wait(_LAST_OUTPUT_SECONDS)
    if status == 0:
        return
    cause = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
    if status == -signal.SIGKILL:
        cause += "; the machine may have run out of memory"
    with suppress(OSError, RollyardError):
        if lock := folder.claim(wait=1):
            with lock:
                run = folder.read()
                if run.state == "running" or run.reason == PROCESS_DIED:
                    folder.end("failed", f"Its process {cause}")
