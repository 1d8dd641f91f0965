"""Retrying after transient failures, and waiting out rate limits."""

import logging
import math
import random
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import anyio
import tenacity

from rollyard.base.deadlines import paused
from rollyard.errors import Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

_NO_WAIT = tenacity.wait_none()
_RATE_LIMIT_SECONDS = 120
"""How long to wait for a rate limit while no request gets through. It is well over the minute that most limits span."""
_JITTER = random.SystemRandom()  # tenacity's random waits would change the state of `random`, which is the caller's


@dataclass(frozen=True)
class Backoff:
    """Waits that double from `first` to `longest` seconds. Each is cut by up to half, so that clients spread out."""

    first: float
    longest: float

    def seconds(self, failures: int) -> float:
        """The wait after this many failures."""
        doublings = min(failures - 1, 32)
        return min(self.longest, self.first * 2.0**doublings) * _JITTER.uniform(0.5, 1)

    def __call__(self, state: tenacity.RetryCallState) -> float:
        return self.seconds(state.attempt_number)


_RATE_LIMIT_BACKOFF = Backoff(0.25, 15)


class _RetryableError(Unavailable):
    """An error with `retry_after`: the wait in seconds that the server asked for, if any."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class TransientError(_RetryableError):
    """A failure that a retry may fix."""


class RateLimited(_RetryableError):
    """A refusal that only time can lift."""


class RateLimitWaiter:
    """Waits out the rate limit of one server, for all the requests to it.

    A request waits for as long as others get through. Once one has waited `_RATE_LIMIT_SECONDS` in which none did,
    refusals are final until a request succeeds, so that a queue of requests does not repeat that wait for each.
    """

    def __init__(self) -> None:
        self._successes = 0
        self._has_given_up = False
        self._has_warned = False

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Call `attempt` until it does not raise `RateLimited`."""
        successes_seen = self._successes
        waited = 0.0
        refusals = 0
        while True:
            try:
                result = await attempt()
            except RateLimited as error:
                if self._successes > successes_seen:
                    successes_seen = self._successes
                    waited = 0
                if self._has_given_up or waited >= _RATE_LIMIT_SECONDS:
                    self._has_given_up = True
                    raise Unavailable(
                        f"{error}; no request got through in {_RATE_LIMIT_SECONDS} s of waiting"
                    ) from None
                self._warn_once(error)
                refusals += 1
                seconds = max(error.retry_after or 0, _RATE_LIMIT_BACKOFF.seconds(refusals))
                with paused():
                    await anyio.sleep(seconds)
                waited += seconds
            else:
                self._successes += 1
                self._has_given_up = False
                return result

    def _warn_once(self, error: RateLimited) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("Waiting for a rate limit: %s", error)


async def retry(
    attempt: Callable[[], Awaitable[T]],
    *,
    on: type[Exception] = TransientError,
    attempts: int = sys.maxsize,
    seconds: float = math.inf,
    wait: Callable[[tenacity.RetryCallState], float] = _NO_WAIT,
    before_retry: Callable[[BaseException | None], None] | None = None,
) -> T:
    """Call `attempt` until it does not raise `on`. The last error is raised once `attempts` or `seconds` are spent.

    Args:
        wait: How long to wait between attempts, unless the error has a `retry_after`.
        before_retry: Called with each error that is followed by another attempt.
    """

    def seconds_to_wait(state: tenacity.RetryCallState) -> float:
        error = _error_of(state)
        if isinstance(error, TransientError) and error.retry_after is not None:
            return error.retry_after
        return wait(state)

    def before_sleep(state: tenacity.RetryCallState) -> None:
        if before_retry:
            before_retry(_error_of(state))

    retrying = tenacity.AsyncRetrying(
        sleep=anyio.sleep,
        retry=tenacity.retry_if_exception_type(on),
        stop=tenacity.stop_after_attempt(attempts) | tenacity.stop_before_delay(seconds),
        wait=seconds_to_wait,
        before_sleep=before_sleep,
        reraise=True,
    )
    result: T = await retrying(attempt)
    return result


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
