"""The main program of a background run, which `control.supervision` starts in a process of its own."""

import os
import signal
import sys
import threading
import time
import traceback

import anyio

from rollyard.base.locks import Lock
from rollyard.base.startup import reduce_gc_frequency
from rollyard.control.operation import Caller, LocalControlPlane
from rollyard.errors import RollyardError
from rollyard.jobs.training import execute
from rollyard.rl.callbacks import Callback
from rollyard.store.runs import RunFolder

STOP_GRACE_SECONDS = 90
"""Seconds that a run gets to stop before it is killed: enough to interrupt a model pass and for a logger to finish."""


def main(run_id: str, lock_descriptor: str, *flags: str) -> None:
    """Train a run, and then kill this process's group. SIGTERM, as at a shutdown, asks the run to stop.

    `lock_descriptor` is the inherited file descriptor of the run's lock. The only flag is "server", which says that a
    server started the run. The process's output goes to the run's log.
    """
    reduce_gc_frequency()
    folder = RunFolder(run_id)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: folder.stop_request.touch())
    threading.Thread(target=_kill_if_hung, args=[folder], daemon=True).start()
    with Lock(int(lock_descriptor)):
        try:
            anyio.run(execute, LocalControlPlane(Caller(on_server=bool(flags))), folder, None, Callback())
        except Exception as error:
            if not isinstance(error, RollyardError):  # a RollyardError is in the log already
                traceback.print_exc()
        finally:
            _kill_process_group()


def _kill_if_hung(folder: RunFolder) -> None:
    """Kill the process if it outlasts a stop request by `STOP_GRACE_SECONDS`, but not during a checkpoint.

    This runs on a thread, because an environment's code can block the event loop that polls for the request.
    """
    seconds_since_request = 0
    while seconds_since_request < STOP_GRACE_SECONDS or folder.checkpoints.is_writing():
        time.sleep(1)
        seconds_since_request = seconds_since_request + 1 if folder.stop_request.exists() else 0
    try:
        folder.end(
            "stopped",
            f"It hung for {STOP_GRACE_SECONDS} s after it was asked to stop, so it was ended with no new checkpoint",
        )
    finally:
        _kill_process_group()


def _kill_process_group() -> None:
    """Kill this process and any that an environment's code has left behind, without waiting for threads."""
    os.killpg(os.getpid(), signal.SIGKILL)  # this process was started as its group's leader


if __name__ == "__main__":
    main(*sys.argv[1:])
