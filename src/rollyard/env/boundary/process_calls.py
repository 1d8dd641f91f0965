"""Making `signal.alarm` and `os._exit` act on one call of an author's function, and not on the whole process.

Graders such as math-verify time themselves out with SIGALRM, which Python allows only on the main thread. The error is
often swallowed, and every answer then scores 0. So those functions are wrapped. Outside an author's code, and in a
forked child, the wrappers call the originals.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

from rollyard.env.boundary.invocation import CURRENT, Invocation

_latest_handler: Any = None
"""The SIGALRM handler that any call has set most recently. A module sets one on import, for its functions to use."""


@cache
def install() -> None:
    """Wrap the functions, once per process."""
    _wrap(os, "_exit", _exit)
    _wrap(signal, "alarm", _alarm)
    _wrap(signal, "setitimer", _setitimer, only_for=signal.ITIMER_REAL)
    _wrap(signal, "signal", _set_handler, only_for=signal.SIGALRM)


def cancel_alarm(invocation: Invocation) -> float:
    """Cancel a call's alarm, and return the seconds that were left of it."""
    timer = invocation.alarm
    if not timer:
        return 0
    invocation.alarm = None
    timer.cancel()
    return max(0, invocation.alarm_due - time.monotonic())


def _wrap(module: ModuleType, name: str, replacement: Callable[..., Any], only_for: int | None = None) -> None:
    """Have a function call `replacement` in an author's code. With `only_for`, only for that first argument."""
    original = getattr(module, name)
    process_id = os.getpid()

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        invocation = CURRENT.get()
        applies = only_for is None or args[:1] == (only_for,)
        if invocation and applies and os.getpid() == process_id:
            return replacement(invocation, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(module, name, wrapper)


def _exit(invocation: Invocation, status: int) -> None:
    raise SystemExit(status)


def _set_handler(invocation: Invocation, signal_number: int, handler: Any) -> Any:
    global _latest_handler
    previous = _handler_of(invocation)
    invocation.alarm_handler = handler
    if callable(handler):
        _latest_handler = handler
    return previous


def _handler_of(invocation: Invocation) -> Any:
    handlers = (invocation.alarm_handler, _latest_handler, signal.getsignal(signal.SIGALRM))
    return next((handler for handler in handlers if handler is not None), signal.SIG_DFL)


def _alarm(invocation: Invocation, seconds: int) -> int:
    seconds_left, _ = _setitimer(invocation, signal.ITIMER_REAL, seconds)
    return math.ceil(seconds_left)


def _setitimer(invocation: Invocation, which: int, seconds: float, interval: float = 0) -> tuple[float, float]:
    """Start a call's alarm, which goes off once. 0 seconds only cancels it."""
    seconds_left = cancel_alarm(invocation)
    if seconds:
        invocation.alarm_due = time.monotonic() + seconds
        invocation.alarm = threading.Timer(seconds, _fire, [invocation])
        invocation.alarm.daemon = True
        invocation.alarm.start()
    return seconds_left, 0


def _fire(invocation: Invocation) -> None:
    """Run the handler on the timer's thread, and raise in the author's code whatever it raises."""
    handler = _handler_of(invocation)
    try:
        if handler == signal.SIG_DFL:
            raise TimeoutError("the alarm went off, and SIGALRM has no handler")
        if callable(handler):
            handler(signal.SIGALRM, None)
    except BaseException as error:
        if invocation.alarm is not threading.current_thread():  # it was cancelled meanwhile
            return
        if invocation.interrupt(_class_that_makes(error)):
            invocation.end_blocking_call()
        else:
            invocation.pending_error = error


def _class_that_makes(error: BaseException) -> type[BaseException]:
    """A class whose every instance is this error. Only a class can be raised in another thread."""
    return type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
