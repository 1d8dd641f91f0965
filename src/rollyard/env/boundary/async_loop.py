"""The event loop on which authors' async functions run.

It is not the loop that plays the episodes. So a function that blocks can be timed out, and cannot stall the sampler.
"""

import asyncio
import contextvars
import logging
import threading
import time
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import anyio

from rollyard.base.concurrency import Abandoned
from rollyard.base.deadlines import Stopwatch, current_deadline
from rollyard.env.boundary.invocation import CLEANUP_SECONDS, InterruptibleExecutor, Invocation
from rollyard.errors import Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_BLOCKED_SECONDS = 2
"""How long the loop may stay blocked after an interruption, before a new loop takes its place."""
_MAX_CANCELLING_SECONDS = 10
"""How long a function that ignores its cancellation is still resumed."""

_loops: dict[asyncio.AbstractEventLoop, "_AuthorLoop"] = {}
"""The authors' loop that serves each calling loop."""


class LoopBlocked(Unavailable):
    """Another function blocked the loop that this one was running on, for good."""


class _NotStarted(Exception):
    """The loop was replaced before the function had begun, so it can run on the new one."""


def use_running_loop() -> None:
    """Have the running loop run async functions itself. A user's own loop may hold objects that they need."""
    loop = asyncio.get_running_loop()
    if loop not in _loops:
        _loops[loop] = _AuthorLoop(loop, loop)


async def run_async(invocation: Invocation, function: Callable[[], Awaitable[T]]) -> T:
    """Await an author's function, which must not raise. The time that other functions hold the loop is not timed."""
    calling_loop = asyncio.get_running_loop()
    while True:
        if calling_loop not in _loops:
            _loops[calling_loop] = _AuthorLoop(calling_loop, asyncio.new_event_loop())
        with suppress(_NotStarted):
            return cast(T, await _loops[calling_loop].run(_Job(invocation, function)))


class _Job:
    """One call of an async function, and its progress."""

    def __init__(self, invocation: Invocation, function: Callable[[], Awaitable[Any]]) -> None:
        self.invocation = invocation
        self.function = function
        self.result: Future[Any] = Future()
        """In the running state once the function has begun."""
        self.task: asyncio.Task[None] | None = None
        self.running_time = Stopwatch()
        self.cancelled_at: float | None = None

    def has_ignored_cancellation(self) -> bool:
        return self.cancelled_at is not None and time.monotonic() - self.cancelled_at > _MAX_CANCELLING_SECONDS


class _AuthorLoop:
    """An event loop on a daemon thread. It ends with the calling loop, which does not wait for it."""

    def __init__(self, calling_loop: asyncio.AbstractEventLoop, loop: asyncio.AbstractEventLoop) -> None:
        self._calling_loop = calling_loop
        self._loop = loop
        self._stopped = self._loop.create_future()
        self._jobs: set[_Job] = set()
        """The jobs that have not ended. It also keeps their tasks from being garbage-collected."""
        self._running_time = Stopwatch()
        """The time that any job's code has held the loop."""
        self._stopper = calling_loop.create_task(self._stop_when_cancelled(), context=contextvars.Context())
        if loop is not calling_loop:
            loop.set_default_executor(InterruptibleExecutor())
            threading.Thread(target=self._run_until_stopped, daemon=True, name="rollyard-async").start()

    async def run(self, job: _Job) -> Any:
        """Run a job, and wait for its result on the calling loop."""
        if deadline := current_deadline():
            before = self._running_time.seconds()
            deadline.exclude(lambda: self._running_time.seconds() - before - job.running_time.seconds())
        self._jobs.add(job)
        self._loop.call_soon_threadsafe(self._start, job)
        result = asyncio.wrap_future(job.result)
        try:
            await asyncio.wait([result])
        except asyncio.CancelledError:
            with anyio.CancelScope(shield=True):
                await self._cancel(job, result)
            raise
        if result.cancelled():
            raise _NotStarted
        return result.result()

    async def _cancel(self, job: _Job, result: asyncio.Future[Any]) -> None:
        """Cancel a job. If it blocks the loop, interrupt it, and if that does not free the loop, replace the loop."""
        result.add_done_callback(lambda _: result.cancelled() or result.exception())  # so that asyncio logs no error
        if result.done():
            return
        job.cancelled_at = time.monotonic()
        has_begun = not job.result.cancel()
        if has_begun:
            self._loop.call_soon_threadsafe(lambda: job.task and job.task.cancel())
            await asyncio.wait([result], timeout=CLEANUP_SECONDS)
            if result.done():
                return
            job.invocation.interrupt(Abandoned)
            job.invocation.stop_in_background()
        if not await self._answers_in(_MAX_BLOCKED_SECONDS):
            blocker = next((other for other in list(self._jobs) if other.invocation.is_running), None)
            if not blocker or blocker.cancelled_at:  # any other has a timeout of its own
                self._replace(f'"{blocker.invocation.name}"' if blocker else "a background task")

    async def _answers_in(self, seconds: float) -> bool:
        probe = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop)
        done, _ = await asyncio.wait([asyncio.wrap_future(probe)], timeout=seconds)
        return bool(done)

    def _replace(self, blocker: str) -> None:
        """Give up on a blocked loop. Jobs that have not begun move to a new one, and the others fail."""
        if _loops.get(self._calling_loop) is not self:
            return
        del _loops[self._calling_loop]
        message = f"The event loop of the environment's async functions is blocked by {blocker}"
        log.warning("%s. Await what takes time, or define the function without `async`", message)
        for job in list(self._jobs):
            if not job.result.cancel():
                with suppress(InvalidStateError):
                    job.result.set_exception(LoopBlocked(message))
        self._stopper.cancel()

    async def _stop_when_cancelled(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            if _loops.get(self._calling_loop) is self:
                del _loops[self._calling_loop]
            self._loop.call_soon_threadsafe(self._stopped.set_result, None)

    # The rest runs on this loop's own thread.

    def _run_until_stopped(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # on exit, it cancels the tasks that are left
            asyncio.set_event_loop(self._loop)
            while not self._stopped.done():
                with suppress(SystemExit, KeyboardInterrupt):  # from a task that an author started
                    self._loop.run_until_complete(self._stopped)

    def _start(self, job: _Job) -> None:
        if job.result.set_running_or_notify_cancel():
            job.task = self._loop.create_task(self._run_job(job))
        else:
            self._jobs.discard(job)

    async def _run_job(self, job: _Job) -> None:
        try:
            value = await self._resume_until_done(job)
            with suppress(InvalidStateError):  # the loop has been replaced
                job.result.set_result(value)
        except BaseException as error:  # an interruption that came just as the function returned
            with suppress(InvalidStateError):
                job.result.set_exception(Unavailable(f"it was interrupted by {type(error).__name__}"))
        finally:
            self._jobs.discard(job)

    @types.coroutine
    def _resume_until_done(self, job: _Job) -> Generator[Any, Any, Any]:
        """Do what `await` does, but time each stretch of the function's code, and let it be interrupted."""
        coroutine = job.function().__await__()
        resume: Callable[[], Any] = partial(coroutine.send, None)
        while not job.has_ignored_cancellation():
            if job.invocation.pending_error:
                resume = partial(coroutine.throw, job.invocation.pending_error)
                job.invocation.pending_error = None
            try:
                with self._running_time.running(), job.running_time.running():
                    awaited = job.invocation.run(resume)
            except StopIteration as returned:
                return returned.value
            try:
                resume = partial(coroutine.send, (yield awaited))
            except BaseException as error:
                resume = partial(coroutine.throw, error)
        while True:  # never end, since the garbage collector would then resume the function to close it
            with suppress(asyncio.CancelledError):
                yield from self._loop.create_future()
