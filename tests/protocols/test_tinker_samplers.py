"""The pool of samplers behind `rollyard tinker`, with a stand-in for the model."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import anyio
import pytest

from rollyard.protocols.tinker.samplers import SamplerPool, Snapshot
from rollyard.store.tinker_checkpoints import AdapterShape

pytestmark = pytest.mark.anyio


class FakeModel:
    """A model that only remembers the folder that its weights came from. It is its own worker."""

    def __init__(self):
        self.worker = self
        self.folder = None

    async def run(self, function):
        await asyncio.sleep(0)
        return function()

    def drop_caches(self):
        pass

    def restore(self, folder):
        self.folder = folder


async def with_adapter(shape):
    return FakeModel()


async def test_requests_that_are_cancelled_while_they_wait_for_a_sampler_hold_up_no_other(tmp_path):
    pool = SamplerPool(SimpleNamespace(model=FakeModel(), with_adapter=with_adapter, make_sampler=lambda model: None))

    def snapshot(name):
        (tmp_path / name).mkdir()
        return Snapshot(tmp_path / name, AdapterShape(4, True, True, True))

    async def folder_sampled_from(name):
        async with pool.lend(snapshot(name)) as loaded:
            return loaded.model.folder

    async with AsyncExitStack() as in_use:
        for name in "abc":
            await in_use.enter_async_context(pool.lend(snapshot(name)))
        for name in "def":
            cancelled = asyncio.create_task(folder_sampled_from(name))
            await anyio.wait_all_tasks_blocked()
            cancelled.cancel()
        waiting = asyncio.create_task(folder_sampled_from("g"))
        await anyio.wait_all_tasks_blocked()
        assert not waiting.done()
    assert await asyncio.wait_for(waiting, 5) == tmp_path / "g"
