"""The local sampler: episodes await their replies while one thread decodes for them all."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import anyio

from rollyard.base.concurrency import WorkerThread
from rollyard.engine.sampling.sequences import SequenceState
from rollyard.errors import RollyardError
from rollyard.records import Sample, SampleRequest


class Decoder(Protocol):
    """Runs a model on a batch of sequences, and appends sampled tokens to them."""

    def advance(self, sequences: Sequence[SequenceState]) -> None:
        """Make progress on unfinished sequences, which come oldest first."""


class LocalSampler:
    """The `Sampler` for a model in this process. It batches all concurrent requests."""

    def __init__(self, decoder: Decoder, worker: WorkerThread, *, timeout: float = 600) -> None:
        self._decoder = decoder
        self._worker = worker
        self._timeout = timeout
        self._futures: dict[SequenceState, asyncio.Future[Sample]] = {}
        self._decoding_task: asyncio.Task[None] | None = None

    async def sample(self, request: SampleRequest) -> Sample:
        sequence = SequenceState(request)
        self._futures[sequence] = asyncio.get_running_loop().create_future()
        if not self._decoding_task or self._decoding_task.done():
            self._decoding_task = asyncio.create_task(self._decode_loop())
        return await self._futures[sequence]

    async def yield_to_sampler(self, seconds: float) -> None:
        """Wait while there is sampling to do, for at most `seconds`. A learner that shares the model calls this."""
        if self._decoding_task and not self._decoding_task.done():
            await asyncio.wait([self._decoding_task], timeout=seconds)

    async def _decode_loop(self) -> None:
        """Run the decoder until no request is left.

        Requests join and leave between forward passes, while no other thread is using the sequences.
        """
        try:
            while sequences := self._resolve_finished():
                with anyio.CancelScope() as deadline:
                    await self._worker.run(partial(self._advance, sequences, asyncio.get_running_loop(), deadline))
                if deadline.cancelled_caught:
                    raise RollyardError(
                        f"the sampler made no progress in {self._timeout:g} s, with {len(sequences)} episodes waiting "
                        "for it; if the machine is just slow, raise timeouts.sampler"
                    )
        except Exception as error:
            for sequence, future in self._futures.items():
                sequence.abandoned = True
                if not future.done():
                    future.set_exception(error)
            self._futures.clear()

    def _advance(
        self, sequences: Sequence[SequenceState], loop: asyncio.AbstractEventLoop, cancel_scope: anyio.CancelScope
    ) -> None:
        """Run one step of the decoder, on the model's thread.

        The timeout starts here, so that time spent queued behind the learner does not count as a hang.
        """
        loop.call_soon_threadsafe(setattr, cancel_scope, "deadline", loop.time() + self._timeout)
        self._decoder.advance(sequences)

    def _resolve_finished(self) -> list[SequenceState]:
        """Give finished sequences to their callers, and drop cancelled ones. Returns the unfinished rest."""
        for sequence, future in list(self._futures.items()):
            sequence.abandoned = future.cancelled()
            if sequence.done:
                del self._futures[sequence]
                if sequence.abandoned:
                    continue
                if sequence.error:
                    future.set_exception(sequence.error)
                else:
                    future.set_result(sequence.to_sample())
        return list(self._futures)
