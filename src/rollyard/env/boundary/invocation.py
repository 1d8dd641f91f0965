"""One call of an author's function, and how another thread stops it once its caller has stopped waiting."""

import queue
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from inspect import getattr_static
from types import FrameType
from typing import Any, TypeVar

from rollyard.base.concurrency import Abandoned, raise_in_thread

T = TypeVar("T")

CLEANUP_SECONDS = 1
"""How long interrupted code gets to run its `finally` blocks."""
_THROTTLE_SLEEP_SECONDS = 0.5
_THROTTLE_RUN_SECONDS = 0.01
_MAX_ATTRIBUTE_DEPTH = 4
_CPU_SAMPLE_SECONDS = 0.2

CURRENT: ContextVar["Invocation | None"] = ContextVar("invocation", default=None)
"""The call that the running code belongs to. It is None outside an author's code."""


class Invocation:
    """One call of an author's function. A sync call runs once, and an async one runs again after each `await`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.alarm: threading.Timer | None = None
        """The timer that stands in for the call's `signal.alarm`."""
        self.alarm_due = 0.0
        self.alarm_handler: Any = None
        self.pending_error: BaseException | None = None
        """An alarm's error that came while the function was awaiting. It is raised when the function resumes."""
        self._thread_id: int | None = None
        self._native_thread_id = 0
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._thread_id is not None

    def run(self, function: Callable[[], T]) -> T:
        """Run the author's code on this thread, where it can be interrupted."""
        try:
            self._native_thread_id = threading.get_native_id()
            self._thread_id = threading.get_ident()
            return function()
        finally:
            with self._lock:
                self._thread_id = None

    def interrupt(self, error: type[BaseException]) -> bool:
        """Raise an error in the code, at its next bytecode. Returns whether it was running."""
        with self._lock:
            if self._thread_id is not None:
                raise_in_thread(self._thread_id, error)
            return self.is_running

    def stop_in_background(self) -> None:
        """Keep trying to stop code that has been interrupted once, so that it does not go on using a core."""
        if self.is_running:
            threading.Thread(target=self._stop, daemon=True, name="rollyard-stop").start()

    def _stop(self) -> None:
        self.end_blocking_call()
        time.sleep(CLEANUP_SECONDS)
        deliveries: queue.SimpleQueue[None] = queue.SimpleQueue()

        class Throttled(Abandoned):
            """Makes the thread sleep as it is raised, so that code which catches it and goes on is mostly idle."""

            def __init__(self) -> None:
                time.sleep(_THROTTLE_SLEEP_SECONDS)
                deliveries.put(None)

        while self.interrupt(Throttled):
            self.end_blocking_call()
            deliveries.get()
            time.sleep(_THROTTLE_RUN_SECONDS)

    def end_blocking_call(self) -> None:
        """End the SQLite query or the `subprocess.run` that the code is waiting for. No exception can reach those."""
        innermost = sys._current_frames().get(self._thread_id or 0)
        if not innermost:
            return
        connections = _sqlite_connections_named_in(innermost)
        if connections and _is_using_cpu(self._native_thread_id):  # one that only waits is not running the query
            for connection in connections:
                with suppress(sqlite3.ProgrammingError):  # it is closed
                    connection.interrupt()
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is subprocess.run.__code__ and "process" in frame.f_locals:
                _kill_with_descendants(frame.f_locals["process"].pid)


class InterruptibleExecutor(ThreadPoolExecutor):
    """The executor behind `asyncio.to_thread`. Each job has a daemon thread, and cancelling it interrupts it."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: _InterruptibleFuture[T] = _InterruptibleFuture()

        def run() -> None:
            try:
                future.set_result(future.invocation.run(partial(function, *args, **kwargs)))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True, name="rollyard-worker").start()
        return future


class _InterruptibleFuture(Future[T]):
    def __init__(self) -> None:
        super().__init__()
        self.invocation = Invocation("to_thread")

    def cancel(self) -> bool:
        self.invocation.interrupt(Abandoned)
        self.invocation.stop_in_background()
        return False


def _is_using_cpu(native_thread_id: int) -> bool:
    """Whether a thread of this process computes during a short wait. True if the system does not say."""
    import psutil

    def cpu_seconds() -> float:
        threads = [thread for thread in psutil.Process().threads() if thread.id == native_thread_id]
        return threads[0].user_time + threads[0].system_time if threads else time.monotonic()

    before = cpu_seconds()
    time.sleep(_CPU_SAMPLE_SECONDS)
    return cpu_seconds() > before


def _sqlite_connections_named_in(frame: FrameType) -> list[sqlite3.Connection]:
    """The connections that a function's code reaches through its variables and their attributes, as in `self.db`."""
    names = frame.f_code.co_names
    values = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    connections = []
    for _ in range(_MAX_ATTRIBUTE_DEPTH):
        connections += [value for value in values if type(value) is sqlite3.Connection]
        connections += [value.connection for value in values if type(value) is sqlite3.Cursor]
        attributes = [getattr_static(value, name, None) for value in values for name in names]
        values = list({id(attribute): attribute for attribute in attributes}.values())
    return connections


def _kill_with_descendants(pid: int) -> None:
    import psutil

    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.Error):
                process.kill()
