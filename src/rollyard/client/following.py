"""Following a run that executes in another process, by polling."""

from collections.abc import AsyncIterator

import anyio

from rollyard.control import results, runs
from rollyard.control.operation import ControlPlane
from rollyard.records import LIVE_STATES, Run

_POLL_SECONDS = 0.3


async def log_pages(
    control: ControlPlane,
    run: str,
    *,
    offset: int = 0,
    tail: int | None = None,
    search: str | None = None,
    follow: bool,
) -> AsyncIterator[list[str]]:
    """Yield a run's log, a page of lines at a time. With `follow`, continue until the run ends.

    Pages are read by offset, so that no line is lost or repeated, whatever happens to the connection.
    """
    run_id = (await control.call(runs.get_run, run)).id  # resolved once, as a later run might take the same name
    page = await control.call(results.read_logs, run_id, offset, tail, search)
    while True:
        yield page.lines
        if page.ended or not (follow or page.more):
            return
        await anyio.sleep(0 if page.more else _POLL_SECONDS)
        page = await control.call(results.read_logs, run_id, page.offset, None, search)


async def wait(control: ControlPlane, run: str) -> Run:
    """Wait until a run has ended, and return it."""
    current = await control.call(runs.get_run, run)
    while current.state in LIVE_STATES:
        await anyio.sleep(_POLL_SECONDS)
        current = await control.call(runs.get_run, current.id)
    return current
