"""Running code that may block or hang, beside episodes that must not wait for it."""

import asyncio
import concurrent.futures
import contextvars
import ctypes
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.from_thread

from rollyard.errors import Unavailable, with_author_frames

T = TypeVar("T")
_Job = tuple[Callable[[], Any], concurrent.futures.Future[Any]]


class _Abandoned(BaseException):
    """Raised inside a thread whose caller has stopped waiting."""


class _Thread(threading.Thread):
    """Runs jobs in order. Unlike the standard executors' threads it is a daemon, so a hung job cannot block exit."""

    def __init__(self) -> None:
        super().__init__(daemon=True, name="rollyard-worker")
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._current: object = None
        self._lock = threading.Lock()
        self.start()

    def run(self) -> None:
        while job := self.jobs.get():
            function, future = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result((self._run(function, future), None))
                except BaseException as error:
                    future.set_result((None, error))
            del job, function, future

    def _run(self, function: Callable[[], Any], future: object) -> Any:
        try:
            self._current = future
            return function()
        finally:
            with self._lock:
                self._current = None

    def interrupt(self, future: object) -> None:
        """Break into the job at its next bytecode. Left alone, a spinning job would take the GIL from everyone."""
        with self._lock:
            if self._current is future:
                self._current = None
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self.ident or 0), ctypes.py_object(_Abandoned)
                )


class Worker:
    """One thread, started on first use, for calls that must share it. Cancelling a call interrupts it."""

    def __init__(self, *, grace: float = 1) -> None:
        """After an interrupted call has kept the thread for `grace` seconds more, the next call gets a new one."""
        self._grace = grace
        self._thread: _Thread | None = None
        self._interrupted: concurrent.futures.Future[Any] | None = None

    async def run(self, function: Callable[[], T]) -> T:
        await self.settle()
        thread = self._thread = self._thread or _Thread()
        future: concurrent.futures.Future[tuple[T, BaseException | None]] = concurrent.futures.Future()
        thread.jobs.put((partial(contextvars.copy_context().run, function), future))
        try:
            result, error = await asyncio.wrap_future(future)
        finally:
            if not future.cancel() and not future.done():
                thread.interrupt(future)
                self._interrupted = future
        if error:
            # A coroutine cannot pass StopIteration on as it is.
            raise RuntimeError("raised StopIteration") if isinstance(error, StopIteration) else error
        return result

    async def settle(self) -> None:
        """Wait for an interrupted call to end, and give its thread up if it does not."""
        if future := self._interrupted:
            with anyio.move_on_after(self._grace):
                await asyncio.wrap_future(future)
            self._interrupted = None
            if not future.done():
                self.close()

    def close(self) -> None:
        if self._thread:
            self._thread.jobs.put(None)
            self._thread = None


async def call(worker: Worker | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an author's function, sync or async. A sync one runs on the worker, or else on a thread of its own."""
    try:
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        runner = worker or Worker()
        try:
            result = await runner.run(partial(function, *args, **kwargs))
        finally:
            if runner is not worker:
                runner.close()
        return await result if inspect.isawaitable(result) else result
    except ExceptionGroup as group:  # from a task group of the author's
        found: BaseException | None = group.subgroup(Unavailable)
        while isinstance(found, ExceptionGroup):
            found = found.exceptions[0]
        raise found or group from None
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("awaited something that was cancelled").with_traceback(error.__traceback__) from None
    except SystemExit as error:
        raise RuntimeError(f"called exit({error.code!r})").with_traceback(error.__traceback__) from None


async def guarded(what: str, timeout: float, job: Callable[[], Awaitable[T]]) -> T:
    """Run an author's code whose failure, or silence, is the environment's fault and never the policy's."""
    try:
        with anyio.move_on_after(timeout):
            return await job()
    except Exception as error:
        raise Unavailable(f"{what} raised {with_author_frames(error)}") from error
    raise Unavailable(f"{what} did not return in {timeout:g} s")


async def gather(jobs: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run jobs at once, for their results in order. The first error cancels the rest, and is raised as it is."""
    results: dict[int, T] = {}
    errors: list[Exception] = []

    async def run(index: int, job: Callable[[], Awaitable[T]]) -> None:
        try:
            results[index] = await job()
        except Exception as error:
            errors.append(error)
            group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for index, job in enumerate(jobs):
            group.start_soon(run, index, job)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]


def block_on(job: Callable[[], Awaitable[T]]) -> T:
    """Run a job from sync code, even where a loop is already running, as in a notebook.

    Ctrl-C cancels the job, and waits while it cleans up.
    """
    with anyio.from_thread.start_blocking_portal() as portal:
        future = portal.start_task_soon(job)
        try:
            return future.result()
        finally:
            with suppress(RuntimeError):
                future.cancel()
