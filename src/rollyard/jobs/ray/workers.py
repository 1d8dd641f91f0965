"""Rollout workers: the actors that hold the environments, with their sandboxes and leases, and play episodes."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

from rollyard.base.home import ensure_home
from rollyard.config import Settings
from rollyard.control import versions
from rollyard.control.operation import LocalControlPlane, threaded
from rollyard.engine.sampling.vllm import VllmSampler
from rollyard.jobs import assembly
from rollyard.jobs.loader import open_task_sets
from rollyard.jobs.ray import tools
from rollyard.jobs.ray.actors import Actor
from rollyard.jobs.ray.bundle import (
    EnvironmentBundle,
    fetch_model,
    fetch_start_tokenizer,
    relocate_settings,
    temp_folder,
)
from rollyard.jobs.ray.samplers import PublishedWeights
from rollyard.records import EpisodeRecord, InitialObservation, Sample, SampleRequest, TaskSet
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner
from rollyard.rl.rollout.token_policy import TokenPolicy


@dataclass(frozen=True)
class WorkerTaskSetInfo:
    """The driver's `TaskSetInfo` for a task set that every rollout worker has open."""

    name: str
    size: int | None
    position: int
    """The task set's index among a worker's: first the training ones, then the held-out ones."""


@dataclass
class _LatestWeights:
    """A mutable cell with the latest weights that a worker knows of, which its sampler proxies share."""

    weights: PublishedWeights


@dataclass(frozen=True)
class _SamplerProxy:
    """A `Sampler` that forwards each request to a sampler actor, naming the weights to sample with."""

    actor: Actor
    latest: _LatestWeights

    async def sample(self, request: SampleRequest) -> Sample:
        sample: Sample = await self.actor.call("sample", request, self.latest.weights)
        return sample


@dataclass(frozen=True)
class RolloutWorker:
    """The service in a rollout worker's actor."""

    training: Sequence[TaskSet]
    held_out: Sequence[TaskSet]
    runners: Sequence[LocalRolloutRunner]
    """One runner per sampler actor, or a single one for the vLLM server."""
    policy: TokenPolicy
    latest: _LatestWeights
    vllm: VllmSampler | None

    async def task_set_infos(self) -> tuple[list[WorkerTaskSetInfo], list[WorkerTaskSetInfo]]:
        """Describe the training task sets and the held-out ones, for the driver."""
        task_sets = [*self.training, *self.held_out]
        infos = [WorkerTaskSetInfo(tasks.name, tasks.size, position) for position, tasks in enumerate(task_sets)]
        num_training = len(self.training)
        return infos[:num_training], infos[num_training:]

    async def tool_format(self) -> str:
        return self.policy.template.describe_tool_format()

    async def tokenizer_json(self) -> str:
        return self.policy.template.encoder.as_json()

    async def update_weights(self, weights: PublishedWeights) -> None:
        """Sample with `weights` from here on, unless the worker knows of newer ones."""
        if weights.serial > self.latest.weights.serial:
            self.latest.weights = weights
            if self.vllm and weights.adapter:
                self.vllm.adapter = weights.adapter

    async def play(
        self, spec: GroupSpec[WorkerTaskSetInfo], seed: int, sampler_index: int, weights: PublishedWeights
    ) -> EpisodeRecord:
        """Play one episode on the given sampler, with `weights` or newer ones."""
        await self.update_weights(weights)
        return await self.runners[sampler_index].play(self._local_spec(spec), seed)

    async def score_group(
        self, spec: GroupSpec[WorkerTaskSetInfo], episodes: Sequence[EpisodeRecord]
    ) -> list[EpisodeRecord]:
        return await self.runners[0].score_group(self._local_spec(spec), episodes)

    async def initial_observation(self, tasks: WorkerTaskSetInfo, task: int) -> InitialObservation:
        return await self.runners[0].initial_observation(self._task_set(tasks), task)

    def _local_spec(self, spec: GroupSpec[WorkerTaskSetInfo]) -> GroupSpec[TaskSet]:
        return GroupSpec(self._task_set(spec.tasks), spec.task, spec.seed)

    def _task_set(self, tasks: WorkerTaskSetInfo) -> TaskSet:
        return [*self.training, *self.held_out][tasks.position]


async def open_worker(
    stack: AsyncExitStack,
    name: str,
    settings: Settings,
    system_prompt: str | None,
    environments: EnvironmentBundle,
    coordinator: Actor,
    sampler_actors: Sequence[Actor],
) -> RolloutWorker:
    """A rollout worker's `ServiceFactory`: unpack and open the environments, and build a runner per sampler."""
    moves = await environments.unpack_folders(temp_folder(stack))
    await _install_versions(environments, stack)
    control = LocalControlPlane()
    stack.push_async_callback(control.aclose)
    build_shared_tool = partial(tools.build_proxy, coordinator, name, moves)
    training, held_out = await open_task_sets(
        relocate_settings(settings, moves), {}, control, stack, holder=name, build_shared_tool=build_shared_tool
    )

    fetched_model = await fetch_model(settings.model, coordinator, stack, weights=False)
    start = await fetch_start_tokenizer(coordinator, stack)
    tokenizer_info = await assembly.read_tokenizer_info(fetched_model or settings.model, start)
    latest = _LatestWeights(PublishedWeights())
    vllm = None if sampler_actors else assembly.vllm_sampler(settings, stack, is_publisher=False)
    if vllm:
        tokenizer_info = await assembly.limited_to_vllm(tokenizer_info, vllm)
    samplers = [vllm] if vllm else [_SamplerProxy(actor, latest) for actor in sampler_actors]
    policy = assembly.token_policy(tokenizer_info, samplers[0], settings)
    runners = [
        LocalRolloutRunner(
            replace(policy, sampler=sampler), settings.rewards, system_prompt, show_examples=settings.show_examples
        )
        for sampler in samplers
    ]
    return RolloutWorker(training, held_out, runners, policy, latest, vllm)


async def _install_versions(environments: EnvironmentBundle, stack: AsyncExitStack) -> None:
    """Install the run's deployed versions in a temporary ROLLYARD_HOME, from which this worker leases instances.

    That home links to the cache in the node's own home, so that what is cached outlives the worker.
    """
    if not environments.versions:
        return
    node_cache = ensure_home() / "cache"
    node_cache.mkdir(exist_ok=True)
    home = temp_folder(stack)
    (home / "cache").symlink_to(node_cache)
    os.environ.update(ROLLYARD_HOME=str(home), ROLLYARD_DATABASE_URL="")
    for version, archive_ref in environments.versions:
        await threaded(versions.import_version)(version, await archive_ref)
