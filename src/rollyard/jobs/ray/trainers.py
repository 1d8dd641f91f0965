"""Data-parallel training on a cluster: `RayLearner` on the driver, and a `TrainerRank` in each trainer actor."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

import anyio
import ray

from rollyard.base.concurrency import gather
from rollyard.config import Settings
from rollyard.control.operation import threaded
from rollyard.engine.learning.interface import AdamParameters, ForwardResult, Objective, TrainingExample
from rollyard.errors import RollyardError, TrainerLost
from rollyard.jobs import assembly
from rollyard.jobs.ray.actors import PING, Actor, ActorCrashed, ActorDied
from rollyard.jobs.ray.bundle import Files, fetch_model, fetch_start_tokenizer, read_files, temp_folder, write_files
from rollyard.store.adapters import WeightLayout

log = logging.getLogger(__name__)

_MAX_DEATHS_PER_CHECKPOINT = 4
_PING_TIMEOUT_SECONDS = 60


class TrainerRank:
    """The service in a trainer actor: a `LocalLearner` that is one rank of a process group.

    Batches and files arrive as object refs, so that the driver serialises them once for all the ranks.
    """

    def __init__(
        self,
        stack: AsyncExitStack,
        settings: Settings,
        layout: WeightLayout | None,
        fetched_model: str | None,
        rank: int,
        start: Path,
    ) -> None:
        from rollyard.engine.learning.process_group import ProcessGroup

        self._stack = stack
        self._settings = settings
        self._layout = layout
        self._fetched_model = fetched_model
        self._start = start
        self._process_group = ProcessGroup(rank, settings.cluster.trainers, is_sharded=settings.cluster.shard)

    async def host_rendezvous(self) -> tuple[str, int] | None:
        """On rank 0, open the process group's rendezvous. Returns its address and port, or None for a single rank."""
        if self._process_group.size <= 1:
            return None
        address = ray.util.get_node_ip_address()
        return address, self._process_group.host(address)

    async def join(self, rendezvous: tuple[str, int] | None) -> None:
        """Load the model, join the process group, and build the learner."""
        from rollyard.engine.model.hardware import pick_device

        settings = self._settings
        process_group = self._process_group
        loaded = await assembly.load(
            settings,
            self._stack,
            trainable=True,
            to_shard=process_group.is_sharded,
            source=self._fetched_model,
            start=self._start,
            layout=self._layout,
        )
        if rendezvous:
            own_address = ray.util.get_node_ip_address()
            device = pick_device(settings.device)
            await loaded.model.worker.run(
                partial(process_group.join, *rendezvous, own_address=own_address, device=device)
            )
        self._learner = await loaded.model.worker.run(
            partial(assembly.local_learner, loaded, settings, process_group=process_group)
        )

    async def logprobs(self, examples_ref: Any, temperature: float, without_adapter: bool) -> list[list[float]]:
        return await self._learner.logprobs(await examples_ref, temperature, without_adapter=without_adapter)

    async def forward_backward(self, examples_ref: Any, objective: Objective) -> ForwardResult:
        return await self._learner.forward_backward(await examples_ref, objective)

    async def optim_step(self, adam: AdamParameters, version: int) -> float:
        return await self._learner.optim_step(adam, version)

    async def set_reference(self) -> None:
        await self._learner.set_reference()

    async def save(self) -> Files:
        """Return the files that `Learner.save` writes."""
        async with AsyncExitStack() as stack:
            folder = temp_folder(stack)
            await self._learner.save(folder)
            return await threaded(read_files)(folder)

    async def export(self) -> tuple[int, Files]:
        """Return the weights' version, and the files that `Learner.export` writes."""
        async with AsyncExitStack() as stack:
            folder = temp_folder(stack)
            version = await self._learner.export(folder)
            return version, await threaded(read_files)(folder)

    async def restore(self, files_ref: Any, version: int) -> None:
        async with AsyncExitStack() as stack:
            folder = await threaded(write_files)(await files_ref, temp_folder(stack))
            await self._learner.restore(folder, version)


async def open_trainer_rank(
    stack: AsyncExitStack, settings: Settings, layout: WeightLayout | None, coordinator: Actor, rank: int
) -> TrainerRank:
    """A trainer actor's `ServiceFactory`. It fetches the model if this node lacks it, but leaves loading to `join`."""
    fetched_model = await fetch_model(settings.model, coordinator, stack)
    start = await fetch_start_tokenizer(coordinator, stack)
    return TrainerRank(stack, settings, layout, fetched_model, rank, start)


class RayLearner:
    """The `Learner` that forwards each call to all the trainer actors.

    The ranks depend on each other in every call. So when one dies, all are killed and `TrainerLost` is raised; the next
    `start` replaces them.
    """

    def __init__(self, place_ranks: Callable[[], list[Actor]]) -> None:
        self._place_ranks = place_ranks
        self._ranks: list[Actor] = []
        self._deaths_since_checkpoint = 0

    async def start(self) -> None:
        """Start the trainer actors and form their process group, unless they are running."""
        if not self._ranks:
            self._ranks = self._place_ranks()
            await self._gather(partial(rank.ready, restarts=False) for rank in self._ranks)
            [rendezvous] = await self._gather([partial(self._ranks[0].call, "host_rendezvous")])
            await self._call_all("join", rendezvous)

    async def logprobs(
        self, examples: Sequence[TrainingExample], temperature: float = 1, *, without_adapter: bool = False
    ) -> list[list[float]]:
        return cast(
            list[list[float]], await self._collective("logprobs", ray.put(examples), temperature, without_adapter)
        )

    async def forward_backward(self, examples: Sequence[TrainingExample], objective: Objective) -> ForwardResult:
        return cast(ForwardResult, await self._collective("forward_backward", ray.put(examples), objective))

    async def optim_step(self, adam: AdamParameters, version: int) -> float:
        return cast(float, await self._collective("optim_step", adam, version))

    async def set_reference(self) -> None:
        await self._collective("set_reference")

    async def save(self, folder: Path) -> None:
        files = await self._collective("save")
        await threaded(write_files)(files, folder)
        self._deaths_since_checkpoint = 0

    async def export(self, folder: Path) -> int:
        version, files = await self._collective("export")
        await threaded(write_files)(files, folder)
        return cast(int, version)

    async def restore(self, folder: Path, version: int) -> None:
        files_ref = ray.put(await threaded(read_files)(folder))
        await self._call_all("restore", files_ref, version)

    async def _collective(self, method: str, *args: Any) -> Any:
        """Call a method on every rank, and return rank 0's result.

        This cannot be cancelled: ranks that stopped at different points would wait for each other for ever.
        """
        with anyio.CancelScope(shield=True):
            results = await self._call_all(method, *args)
        return results[0]

    async def _call_all(self, method: str, *args: Any) -> list[Any]:
        return await self._gather(partial(rank.call, method, *args) for rank in self._ranks)

    async def _gather(self, calls: Iterable[Callable[[], Awaitable[Any]]]) -> list[Any]:
        """Make calls to the ranks concurrently. If a rank dies or crashes, kill them all and raise."""
        ranks = self._ranks
        if not ranks:
            raise RollyardError("the trainers are gone")
        try:
            return await gather(calls)
        except (ActorDied, ActorCrashed) as error:
            if isinstance(error, ActorCrashed) and len(ranks) == 1:
                raise  # no other rank is waiting for this one, so it is kept, and can still write a checkpoint
            self._ranks = []
            dead_name = str(error) if isinstance(error, ActorDied) else await _find_dead_rank(ranks)
            await gather(partial(rank.close, at_once=True) for rank in ranks)
            if not dead_name:
                raise
        self._deaths_since_checkpoint += 1
        if self._deaths_since_checkpoint >= _MAX_DEATHS_PER_CHECKPOINT:
            raise RollyardError(
                f"trainers died {_MAX_DEATHS_PER_CHECKPOINT} times since the last checkpoint; the last was "
                f"{dead_name}. If memory ran out, lower micro_batch_tokens, or set cluster.shard"
            )
        log.warning("%s has died. The run goes back to its last checkpoint", dead_name.capitalize())
        raise TrainerLost(dead_name)


async def _find_dead_rank(ranks: Sequence[Actor]) -> str | None:
    """Ping the ranks. Returns the name of one that has died, or None if they all respond.

    A rank can crash on a broken connection before Ray reports the death of the rank at its other end.
    """
    try:
        with anyio.fail_after(_PING_TIMEOUT_SECONDS):
            await gather(partial(rank.call, PING) for rank in ranks)
    except (ActorDied, TimeoutError) as error:
        return str(error) or "a trainer"
    return None
