"""Timeouts whose clock can be stopped, so that waiting for something else does not count against them."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import anyio
import anyio.lowlevel

_MIN_RECHECK_SECONDS = 0.01

_innermost: ContextVar["Deadline | None"] = ContextVar("deadline", default=None)


class Stopwatch:
    """The total time during which at least one `running` block was open. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_blocks = 0
        self._started_at = 0.0
        self._total = 0.0

    def seconds(self) -> float:
        with self._lock:
            return self._total + (time.monotonic() - self._started_at if self._open_blocks else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._lock:
            if not self._open_blocks:
                self._started_at = time.monotonic()
            self._open_blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                if not self._open_blocks:
                    self._total += time.monotonic() - self._started_at


class Deadline:
    """A context manager that cancels its block after `seconds`, like `anyio.move_on_after`.

    Time inside `paused()` does not count, nor does time that is passed to `exclude`.
    """

    def __init__(self, seconds: float) -> None:
        self.pauses = Stopwatch()
        self._seconds = seconds
        self._excluded: list[Callable[[], float]] = [self.pauses.seconds]
        self._scope = anyio.CancelScope()
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._started_at = time.monotonic()
        self._token = _innermost.set(self)
        self._scope.__enter__()
        self._check_in(self._seconds)
        return self

    def __exit__(self, *error: Any) -> bool:
        if self._timer:
            self._timer.cancel()
        _innermost.reset(self._token)
        return self._scope.__exit__(*error)

    def elapsed(self) -> float:
        """The seconds that have counted so far."""
        return max(0, time.monotonic() - self._started_at - self.excluded())

    def excluded(self) -> float:
        """The seconds that have not counted so far."""
        return sum(seconds() for seconds in self._excluded)

    def has_passed(self) -> bool:
        return self.elapsed() >= self._seconds

    async def expire(self) -> None:
        """Cancel the block now."""
        self._scope.cancel()
        await anyio.lowlevel.checkpoint()

    def exclude(self, seconds: Callable[[], float]) -> None:
        """Leave more time out. `seconds` gives how much so far."""
        self._excluded.append(seconds)

    def _check_in(self, seconds: float) -> None:
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        seconds_left = self._seconds - self.elapsed()
        if seconds_left > 0:
            self._check_in(max(seconds_left, _MIN_RECHECK_SECONDS))
        else:
            self._scope.cancel()


def current_deadline() -> Deadline | None:
    """The innermost `Deadline` around this code, also on a thread or an event loop that inherited its context."""
    return _innermost.get()


@contextmanager
def paused() -> Iterator[None]:
    """Stop the clock of the current deadline, if there is one, during the block."""
    deadline = current_deadline()
    with (deadline.pauses if deadline else Stopwatch()).running():
        yield
