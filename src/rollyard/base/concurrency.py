"""Running code that may block or hang, without blocking the event loop."""

import asyncio
import contextvars
import ctypes
import queue
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import anyio

from rollyard.base.deadlines import paused

T = TypeVar("T")


class Abandoned(BaseException):
    """Raised inside a thread whose caller has stopped waiting."""


def raise_in_thread(thread_id: int, error: type[BaseException]) -> None:
    """Make a thread raise an error at its next bytecode."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(error))


class _ThreadJob:
    """A function to run on a thread, and the future that receives its result or error.

    One is made for every step of a sync world, so it avoids `concurrent.futures.Future` and the cost of its locks.
    """

    __slots__ = ("abandoned", "function", "future")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function: Callable[[], Any] = partial(contextvars.copy_context().run, function)
        self.future: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.get_running_loop().create_future()
        self.abandoned = False

    def finish(self, result: Any, error: BaseException | None) -> None:
        if not self.future.done():
            self.future.set_result((result, error))


class _JobThread(threading.Thread):
    """A thread that runs queued jobs in order, until it is given None.

    Unlike the standard executors' threads it is a daemon, so a hung job cannot block exit.
    """

    def __init__(self) -> None:
        super().__init__(daemon=True, name="rollyard-worker")
        self.jobs: queue.SimpleQueue[_ThreadJob | None] = queue.SimpleQueue()
        self._current: _ThreadJob | None = None
        self._lock = threading.Lock()
        self.start()

    def run(self) -> None:
        while job := self.jobs.get():
            outcome: tuple[Any, BaseException | None]
            try:
                outcome = self._run(job), None
            except BaseException as error:
                outcome = None, error
            with suppress(RuntimeError):  # the loop has closed
                job.future.get_loop().call_soon_threadsafe(job.finish, *outcome)
            del job, outcome

    def _run(self, job: _ThreadJob) -> Any:
        try:
            self._current = job
            return None if job.abandoned else job.function()
        finally:
            with self._lock:
                self._current = None

    def interrupt(self, job: _ThreadJob) -> bool:
        """Abandon a job, and return whether it was running.

        A running job gets an exception at its next bytecode. Left alone, a busy loop would hog the GIL.
        """
        job.abandoned = True
        with self._lock:
            is_running = self._current is job
            if is_running:
                self._current = None
                raise_in_thread(self.ident or 0, Abandoned)
        return is_running


class WorkerThread:
    """Runs sync functions in order on one thread, which starts on first use. Cancelling a call interrupts it.

    Args:
        grace: Seconds that the next call waits for an interrupted one to end, before it moves to a new thread.
            The wait does not count against that call's `Deadline`.
    """

    def __init__(self, *, grace: float = 1) -> None:
        self._grace = grace
        self._thread: _JobThread | None = None
        self._interrupted = False

    async def run(self, function: Callable[[], T]) -> T:
        if self._interrupted:
            await self._recover_from_interrupt()
        if not self._thread:
            self._thread = _JobThread()
        thread = self._thread
        job = _ThreadJob(function)
        thread.jobs.put(job)
        try:
            result, error = await job.future
        except BaseException:
            self._interrupted |= thread.interrupt(job)
            raise
        if error is not None:
            if isinstance(error, StopIteration):  # a coroutine cannot propagate it
                raise RuntimeError("raised StopIteration")
            raise error
        return cast(T, result)

    async def _recover_from_interrupt(self) -> None:
        """Wait for an interrupted call to end, and abandon its thread if it does not."""
        if thread := self._thread:
            probe = _ThreadJob(lambda: None)
            thread.jobs.put(probe)
            with paused(), anyio.move_on_after(self._grace) as deadline:
                await probe.future
            if deadline.cancelled_caught and thread is self._thread:
                self.close()
        self._interrupted = False

    def close(self) -> None:
        """Let the thread exit after its queued jobs, without waiting for it. A later call starts a new one."""
        if self._thread:
            self._thread.jobs.put(None)
            self._thread = None


async def in_new_thread(function: Callable[[], T]) -> T:
    """Run a sync function on a daemon thread of its own. Cancelling the call interrupts it."""
    worker = WorkerThread()
    try:
        return await worker.run(function)
    finally:
        worker.close()


async def gather(jobs: Iterable[Callable[[], Awaitable[T]]]) -> list[T]:
    """Run jobs concurrently, and return their results in order.

    The first error cancels the other jobs, and is raised without an `ExceptionGroup` around it.
    """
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
