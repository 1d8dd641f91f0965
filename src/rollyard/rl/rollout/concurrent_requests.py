"""Sampling the replies to one agent's concurrent requests together.

The episode loop takes an agent's requests one by one, which keeps its limits and its transcript in one order. While it
waits for one reply, the replies to the requests behind it are begun, so that they are ready when their turns come.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeAlias

import anyio

from rollyard.records import ContextOverflow, PolicyRequest, Session, Turn

Reply: TypeAlias = Turn | ContextOverflow

# A remote session can speak only when it is asked, so it is polled: soon at first, and then less and less often.
_FIRST_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 1.0


class _Sampling(NamedTuple):
    """A request whose reply has been begun."""

    request: PolicyRequest
    task: asyncio.Task[Reply]


class ConcurrentReplies:
    """Gets the policy's replies for one episode. On exit, it cancels those that the episode has ended without."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._begun: list[_Sampling] = []

    async def __aenter__(self) -> "ConcurrentReplies":
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [sampling.task for sampling in self._begun]
        for task in tasks:
            task.cancel()
        if tasks:
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*tasks, return_exceptions=True)

    async def reply(
        self,
        request: PolicyRequest,
        sample: Callable[[PolicyRequest], Coroutine[Any, Any, Reply]],
        *,
        max_concurrent: int,
    ) -> Reply:
        """The reply to `request`, from `sample`. At most `max_concurrent` replies are under way or ready."""
        current = next((sampling for sampling in self._begun if sampling.request == request), None)
        if not current and max_concurrent == 1:
            return await sample(request)

        def begin(request: PolicyRequest) -> _Sampling:
            self._begun.append(_Sampling(request, asyncio.create_task(sample(request))))
            return self._begun[-1]

        current = current or begin(request)
        delay = _FIRST_POLL_SECONDS
        while not current.task.done():
            await asyncio.wait([current.task], timeout=delay)
            delay = min(2 * delay, _MAX_POLL_SECONDS)
            if not current.task.done() and len(self._begun) < max_concurrent:
                for waiting in (await self._not_begun(current))[: max_concurrent - len(self._begun)]:
                    begin(waiting)
        self._begun.remove(current)
        return current.task.result()

    async def _not_begun(self, current: _Sampling) -> list[PolicyRequest]:
        """The waiting requests whose replies have not been begun. Equal requests each get a reply of their own."""
        waiting = await self._session.waiting_requests()
        for sampling in self._begun:
            if sampling is not current and sampling.request in waiting:
                waiting.remove(sampling.request)
        return waiting
