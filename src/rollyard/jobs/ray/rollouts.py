"""The driver's side of rollouts: assigning groups to rollout workers and samplers, and retrying when one dies."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from rollyard.base.concurrency import gather
from rollyard.engine.sampling.vllm import VllmAdapter
from rollyard.errors import RollyardError
from rollyard.jobs.ray.actors import Actor, ActorDied
from rollyard.jobs.ray.samplers import PublishedWeights
from rollyard.jobs.ray.workers import WorkerTaskSetInfo
from rollyard.records import EpisodeRecord, InitialObservation
from rollyard.rl.rollout.episode import GroupSpec

log = logging.getLogger(__name__)

_MAX_DEATHS_PER_EPISODE = 6
_PUBLISH_TIMEOUT_SECONDS = 10
_RESTART_POLL_SECONDS = 0.1


@dataclass
class _GroupPlacement:
    """The actors that play one group. Its episodes stay on one sampler, so that they share a prefix tree."""

    worker: Actor
    sampler: Actor | None
    """None if a vLLM server does the sampling."""
    running_episodes: int = 0


class RayRolloutRunner:
    """The `RolloutRunner` that plays episodes on a cluster's rollout workers."""

    def __init__(self, workers: Sequence[Actor], samplers: Sequence[Actor]) -> None:
        self._workers = workers
        self._samplers = samplers
        self._placements: dict[GroupSpec[WorkerTaskSetInfo], _GroupPlacement] = {}
        self._unscored: dict[GroupSpec[WorkerTaskSetInfo], Actor] = {}
        """The worker that played each group that waits for its group rewards."""
        self._dead: dict[Actor, asyncio.Task[None]] = {}
        """Each dead actor, with the task that waits for Ray to restart it."""
        self._weights = PublishedWeights()

    async def play(self, spec: GroupSpec[WorkerTaskSetInfo], seed: int) -> EpisodeRecord:
        """Play one episode. If its worker or sampler dies, play it again from the start, with the same seeds."""
        for _ in range(_MAX_DEATHS_PER_EPISODE):
            placement = await self._place_episode(spec)
            sampler_index = self._samplers.index(placement.sampler) if placement.sampler else 0
            try:
                record: EpisodeRecord = await placement.worker.call("play", spec, seed, sampler_index, self._weights)
                if record.awaits_group_rewards:
                    self._unscored[spec] = placement.worker
                return record
            except ActorDied as error:
                dead_actor = placement.worker
                if placement.sampler and placement.sampler.name == str(error):
                    dead_actor = placement.sampler
                self._mark_dead(dead_actor)
            finally:
                placement.running_episodes -= 1
                if not placement.running_episodes and self._placements.get(spec) is placement:
                    del self._placements[spec]
        raise RollyardError(
            f"processes died {_MAX_DEATHS_PER_EPISODE} times in an episode of {spec.tasks.name}, task {spec.task}; "
            f"the last was {dead_actor.name}. Look for a lack of memory, or a crash in the environment's code"
        )

    async def score_group(
        self, spec: GroupSpec[WorkerTaskSetInfo], episodes: Sequence[EpisodeRecord]
    ) -> list[EpisodeRecord]:
        """Add the group rewards on the worker that played the group, which has its task. If that dies, on another."""
        worker = self._unscored.pop(spec, self._workers[0])
        for _ in range(_MAX_DEATHS_PER_EPISODE):
            while not (live_workers := self._live_actors(self._workers)):
                await anyio.sleep(_RESTART_POLL_SECONDS)
            if worker not in live_workers:
                worker = live_workers[0]
            try:
                scored: list[EpisodeRecord] = await worker.call("score_group", spec, episodes)
                return scored
            except ActorDied:
                self._mark_dead(worker)
        raise RollyardError(
            f"workers died {_MAX_DEATHS_PER_EPISODE} times in the group rewards of {spec.tasks.name}, "
            f"task {spec.task}. Look for a lack of memory, or a crash in the environment's code"
        )

    async def initial_observation(self, tasks: WorkerTaskSetInfo, task: int) -> InitialObservation:
        observation: InitialObservation = await self._workers[0].call("initial_observation", tasks, task)
        return observation

    async def publish(self, version: int, *, files_ref: Any = None, adapter: VllmAdapter | None = None) -> None:
        """Tell the live workers where the new weights are. A dead one is told with its next episode."""

        async def notify(worker: Actor) -> None:
            try:
                with anyio.move_on_after(_PUBLISH_TIMEOUT_SECONDS):
                    await worker.call("update_weights", self._weights)
            except ActorDied:
                self._mark_dead(worker)

        self._weights = PublishedWeights(self._weights.serial + 1, version, files_ref, adapter)
        await gather(partial(notify, worker) for worker in self._workers if worker not in self._dead)

    def close(self) -> None:
        """Stop waiting for dead actors to restart."""
        for restart_task in self._dead.values():
            restart_task.cancel()

    async def _place_episode(self, spec: GroupSpec[WorkerTaskSetInfo]) -> _GroupPlacement:
        """Count an episode into its group's placement. A group with no live one gets the least loaded actors."""
        while not self._can_play():
            await anyio.sleep(_RESTART_POLL_SECONDS)
        placement = self._placements.get(spec)
        if not placement or placement.worker in self._dead or placement.sampler in self._dead:
            group_counts = Counter(
                actor for other in self._placements.values() for actor in (other.worker, other.sampler)
            )
            worker = min(self._live_actors(self._workers), key=group_counts.__getitem__)
            sampler = min(self._live_actors(self._samplers), key=group_counts.__getitem__, default=None)
            placement = _GroupPlacement(worker, sampler)
            self._placements[spec] = placement
        placement.running_episodes += 1
        return placement

    def _can_play(self) -> bool:
        """Whether a worker is alive, and a sampler too if the run has any."""
        return all(self._live_actors(actors) for actors in (self._workers, self._samplers) if actors)

    def _live_actors(self, actors: Sequence[Actor]) -> list[Actor]:
        """The actors that are not dead. If all have failed to restart, this raises the first one's error."""
        if actors and all(actor in self._dead and self._dead[actor].done() for actor in actors):
            self._dead[actors[0]].result()
        return [actor for actor in actors if actor not in self._dead]

    def _mark_dead(self, actor: Actor) -> None:
        """Give the actor no more work until Ray has restarted it."""

        async def wait_for_restart() -> None:
            await actor.ready()
            log.info("%s is back", actor.name.capitalize())
            del self._dead[actor]

        if actor not in self._dead:
            log.warning("%s has died. Its episodes are played again", actor.name.capitalize())
            self._dead[actor] = asyncio.create_task(wait_for_restart())
