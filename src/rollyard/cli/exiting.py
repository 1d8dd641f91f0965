"""How the `rollyard` process ends, whatever an environment's code has left running in it."""

import atexit
import gc
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from rollyard.cli.terminal import print_error

_MAX_THREAD_WAIT_SECONDS = 2

_exit_now = os._exit


def fail_on_early_exit() -> None:
    """Make `os._exit` on a thread that an environment has started end the command as a failure, with the cause."""
    process_id = os.getpid()

    def exit_as_failure(status: int) -> NoReturn:
        if os.getpid() != process_id:  # a forked child ends this way
            _exit_now(status)
        print_error(f"the environment's code called os._exit({status}), so the command did not finish")
        _exit_now(status % 256 or 1)

    os._exit = exit_as_failure


def exit_without_threads(status: int) -> NoReturn:
    """Exit as usual, but wait only briefly for threads. Python would wait for ever, as for a hung tool's executor."""
    threads_ended = threading.Event()
    atexit.register(threads_ended.set)  # Python runs this first, once it has joined the threads

    def exit_if_stuck() -> None:
        if threads_ended.wait(_MAX_THREAD_WAIT_SECONDS):
            return
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        _exit_now(status)

    threading.Thread(target=exit_if_stuck, daemon=True).start()
    gc.freeze()  # skips a slow garbage collection at exit
    sys.exit(status)
