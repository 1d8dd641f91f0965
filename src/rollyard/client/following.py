"""Following a run that another process carries out."""

from collections.abc import AsyncIterator

import anyio

from rollyard.control import results, runs
from rollyard.control.operation import Backend
from rollyard.control.run_index import LIVE
from rollyard.records import Run

_PAUSE = 0.3


async def log_pages(
    backend: Backend, run: str, *, offset: int = 0, tail: int | None = None, search: str | None = None, follow: bool
) -> AsyncIterator[list[str]]:
    """By offset, so that no line is lost or repeated, whatever happens to the connection."""
    id = (await backend.call(runs.get_run, run)).id  # a name might come to mean a second run
    page = await backend.call(results.read_logs, id, offset, tail, search)
    while True:
        yield page.lines
        if page.ended or not (follow or page.more):
            return
        await anyio.sleep(0 if page.more else _PAUSE)
        page = await backend.call(results.read_logs, id, page.offset, None, search)


async def wait(backend: Backend, run: str) -> Run:
    found = await backend.call(runs.get_run, run)
    while found.state in LIVE:
        await anyio.sleep(_PAUSE)
        found = await backend.call(runs.get_run, found.id)
    return found
