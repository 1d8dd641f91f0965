"""Calling an author's function, sync or async, so that nothing but a checked value or an `AuthorError` comes back."""

import asyncio
import inspect
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

from rollyard.base.concurrency import WorkerThread, in_new_thread
from rollyard.base.deadlines import Deadline, current_deadline
from rollyard.env.boundary import process_calls
from rollyard.env.boundary.async_loop import run_async
from rollyard.env.boundary.invocation import CURRENT, Invocation
from rollyard.errors import Unavailable, one_line, with_author_frames

T = TypeVar("T")

_MAX_INTERRUPTED_WAIT_SECONDS = 10
_MAX_CAUSES = 10


class AuthorError(Exception):
    """What an author's function raised. The message is that error's type and text, and the author's frames."""

    def __init__(self, raised: BaseException) -> None:
        self.raised = _unwrapped(raised)
        self.summary = one_line(self.raised)
        """The message without the frames."""
        super().__init__(with_author_frames(self.raised))


class _Ended(NamedTuple, Generic[T]):
    """How a call ended: with a value, an error, or an awaitable that has yet to be awaited."""

    value: T | None = None
    error: AuthorError | None = None
    awaitable: Awaitable[Any] | None = None
    was_late: bool = False
    """Whether its deadline had passed. Code that holds the GIL keeps the deadline's own timer from running."""


def name_of(function: Callable[..., Any]) -> str:
    """The name of a function, of the one that a `partial` wraps, or of a callable object's class."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _unchanged(value: Any) -> Any:
    return value


async def call(
    function: Callable[..., Any],
    *args: Any,
    keywords: Callable[[], dict[str, Any]] = dict,
    read: Callable[[Any], T] = _unchanged,
    thread: WorkerThread | None = None,
) -> T:
    """Call an author's function. Anything that it raises becomes an `AuthorError`, and cancelling the call stops it.

    Args:
        keywords: Makes the keyword arguments.
        read: Turns what the function returns into plain data. Like `keywords`, it can run more of the author's code,
            such as a generator or a validator, so it runs in the same place and under the same deadline.
        thread: Where a sync function runs. By default it gets a new thread.
    """
    process_calls.install()
    invocation = Invocation(name_of(function))

    def start() -> Any:
        return function(*args, **keywords())

    try:
        if inspect.iscoroutinefunction(function):
            ended = await run_async(invocation, partial(_finish_async, invocation, start, read))
        else:
            ended = await _run_sync(invocation, start, read, thread)
        if awaitable := ended.awaitable:
            ended = await run_async(invocation, partial(_finish_async, invocation, lambda: awaitable, read))
    finally:
        process_calls.cancel_alarm(invocation)

    deadline = current_deadline()
    if deadline and ended.was_late:
        await deadline.expire()
    if ended.error:
        raise ended.error
    return cast(T, ended.value)


async def call_method(instance: object, name: str, *args: Any, **options: Any) -> Any:
    """Like `call`, for a method of an author's object. Looking it up may run the author's code too."""
    method = inspect.getattr_static(instance, name, None)
    if inspect.iscoroutinefunction(method):
        return await call(getattr(instance, name), *args, **options)

    def look_up_and_call(*args: Any, **keywords: Any) -> Any:
        return getattr(instance, name)(*args, **keywords)

    look_up_and_call.__name__ = name
    return await call(look_up_and_call, *args, **options)


def has_method(instance: object, name: str) -> bool:
    """Like `hasattr`, but False if the object's own `__getattr__` raises any error, such as a `KeyError`."""
    try:
        return hasattr(instance, name)
    except Exception:
        return False


def state_thread(timeout: float) -> WorkerThread:
    """A thread for all the calls to one world or stateful tool, whose objects may work on no other.

    After a call times out, the next one waits some seconds for the thread, and only then moves to a new one.
    """
    return WorkerThread(grace=min(timeout, _MAX_INTERRUPTED_WAIT_SECONDS))


async def guarded(what: str, timeout: float, job: Callable[[], Awaitable[T]]) -> T:
    """Run a job of the environment's, and raise `Unavailable` if it fails or times out: the policy is not to blame.

    `what` is the job's name in error messages.
    """
    with Deadline(timeout), unavailable_on_error(what):
        return await job()
    raise timed_out(what, timeout)


@contextmanager
def unavailable_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Unavailable(f"{what} raised {describe(error)}") from error


def timed_out(what: str, timeout: float) -> Unavailable:
    return Unavailable(f"{what} did not return in {timeout:g} s")


def raised_by(error: BaseException) -> BaseException:
    """What the author's code raised, if this is an `AuthorError`. Otherwise, the error itself."""
    return error.raised if isinstance(error, AuthorError) else error


def is_failure_to_connect(error: BaseException) -> bool:
    """Whether the error, or one that led to it, is about a connection. Each HTTP client has classes of its own."""
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        if isinstance(cause, ConnectionError | socket.gaierror) or "Connect" in type(cause).__name__:
            return True
        cause = cause.__cause__ or cause.__context__
    return False


def describe(error: Exception) -> str:
    """An error's type and text, with the frames of an author's code."""
    return str(error) if isinstance(error, AuthorError) else with_author_frames(error)


async def _run_sync(
    invocation: Invocation, start: Callable[[], Any], read: Callable[[Any], T], thread: WorkerThread | None
) -> _Ended[T]:
    job = partial(invocation.run, partial(_finish_sync, invocation, start, read))
    try:
        return await (thread.run(job) if thread else in_new_thread(job))
    except asyncio.CancelledError:
        invocation.stop_in_background()
        raise


def _finish_sync(invocation: Invocation, start: Callable[[], Any], read: Callable[[Any], T]) -> _Ended[T]:
    CURRENT.set(invocation)  # in the thread's own copy of the context
    try:
        value = start()
        if inspect.isawaitable(value):
            return _Ended(awaitable=value)
        return _Ended(read(value), was_late=_is_late())
    except BaseException as error:
        return _Ended(error=AuthorError(error), was_late=_is_late())


async def _finish_async(invocation: Invocation, start: Callable[[], Any], read: Callable[[Any], T]) -> _Ended[T]:
    CURRENT.set(invocation)  # in the task's own copy of the context
    try:
        value = start()
        while inspect.isawaitable(value):
            value = await value
        return _Ended(read(value), was_late=_is_late())
    except BaseException as error:
        return _Ended(error=AuthorError(error), was_late=_is_late())


def _is_late() -> bool:
    deadline = current_deadline()
    return bool(deadline and deadline.has_passed())


def _unwrapped(error: BaseException) -> BaseException:
    """The error to report in place of a task group's wrapper, an exit or a cancellation."""
    if isinstance(error, BaseExceptionGroup):
        relevant = error.subgroup(Unavailable)
        if relevant or len(error.exceptions) == 1:
            return _unwrapped((relevant or error).exceptions[0])
    if isinstance(error, SystemExit):
        return RuntimeError(f"called exit({one_line(error).partition(': ')[2]})").with_traceback(error.__traceback__)
    if isinstance(error, asyncio.CancelledError):
        return RuntimeError("awaited something that was cancelled").with_traceback(error.__traceback__)
    return error
