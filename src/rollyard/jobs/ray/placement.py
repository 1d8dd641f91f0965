"""Starting a training run's actors on the cluster, and wrapping them as the step loop's `Components`."""

import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollyard.base.concurrency import gather
from rollyard.config import Cluster, Settings
from rollyard.control.operation import Caller, threaded
from rollyard.engine.sampling.vllm import VllmAdapter
from rollyard.errors import InputError
from rollyard.jobs import assembly
from rollyard.jobs.planning import system_prompt
from rollyard.jobs.ray.actors import Actor, ActorFactory
from rollyard.jobs.ray.bundle import bundle_environments, read_files
from rollyard.jobs.ray.connection import LOCAL
from rollyard.jobs.ray.coordinator import open_coordinator
from rollyard.jobs.ray.rollouts import RayRolloutRunner
from rollyard.jobs.ray.samplers import open_sampler_replica
from rollyard.jobs.ray.trainers import RayLearner, open_trainer_rank
from rollyard.jobs.ray.workers import WorkerTaskSetInfo, open_worker
from rollyard.rl.training.loop import Components
from rollyard.rl.training.weight_sync import publisher, vllm_sender
from rollyard.store.files import write_text
from rollyard.store.runs import RunFolder

log = logging.getLogger(__name__)

_FORWARDED_ENV_VARS = ("HF_TOKEN", "VLLM_API_KEY")


async def cluster_components(
    settings: Settings, caller: Caller, folder: RunFolder, stack: AsyncExitStack
) -> Components[WorkerTaskSetInfo]:
    """Start the coordinator, samplers, rollout workers and trainers, and wait until they are ready."""
    cluster = settings.cluster
    environments = await threaded(bundle_environments)(settings, caller)
    has_gpus = "GPU" in ray.cluster_resources() if settings.device == "auto" else settings.device.startswith("cuda")
    settings = settings.model_copy(update={"device": "cuda" if has_gpus else "cpu"})
    env_vars = {name: os.environ[name] for name in _FORWARDED_ENV_VARS if name in os.environ}
    factory = ActorFactory(settings.timeouts.cluster, env_vars)
    place = partial(factory.place, stack)

    has_rollouts = bool(settings.env_ids)  # SFT with no environment needs only trainers
    num_workers = cluster.rollout_workers if has_rollouts else 0
    num_samplers = cluster.samplers if has_rollouts and not settings.sampling.url else 0
    gpus_per_actor = _gpus_per_actor(cluster, num_samplers) if has_gpus else 0
    log.info("Samplers and trainers are on %s", "GPUs" if has_gpus else 'CPUs; device = "cuda" would wait for GPUs')

    def resources(num_of_same_kind: int) -> dict[str, Any]:
        """The GPUs and threads of one sampler or trainer."""
        # Samplers and trainers take turns on the cores, except in asynchronous RL, where all of them run at once.
        num_running = num_samplers + cluster.trainers if settings.max_staleness else num_of_same_kind
        return {"num_gpus": gpus_per_actor, "threads": _threads_per_process(num_running)}

    layout = await threaded(folder.weight_layout)()

    def place_trainers() -> list[Actor]:
        options = resources(cluster.trainers) | {"max_restarts": 0}  # `RayLearner` replaces them all together
        return [
            place(f"trainer {rank}", open_trainer_rank, settings, layout, coordinator, rank, **options)
            for rank in range(cluster.trainers)
        ]

    on_driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    coordinator = place(
        "the coordinator",
        open_coordinator,
        factory,
        environments,
        settings.model,
        folder.initial_weights,
        settings.timeouts.environment,
        scheduling_strategy=on_driver_node,
        max_restarts=0,
    )
    samplers = [
        place(f"sampler {number}", open_sampler_replica, settings, layout, coordinator, **resources(num_samplers))
        for number in range(num_samplers)
    ]
    prompt = system_prompt(settings)
    worker_names = [f"rollout worker {number}" for number in range(num_workers)]
    workers = [
        place(name, open_worker, name, settings, prompt, environments, coordinator, samplers) for name in worker_names
    ]

    learner = RayLearner(place_trainers)
    runner = RayRolloutRunner(workers, samplers)
    stack.callback(runner.close)
    await gather([learner.start, *(actor.ready for actor in workers + samplers)])
    if not has_rollouts:
        return Components([], [], runner, learner, start_learner=learner.start)

    publish = _weight_publisher(learner, runner, settings, folder, stack)
    write_text(folder.tokenizer, await workers[0].call("tokenizer_json"))
    log.info("Tool format: %s", await workers[0].call("tool_format"))
    training, held_out = await workers[0].call("task_set_infos")
    return Components(training, held_out, runner, learner, publish, learner.start)


def _weight_publisher(
    learner: RayLearner, runner: RayRolloutRunner, settings: Settings, folder: RunFolder, stack: AsyncExitStack
) -> Callable[[], Awaitable[None]]:
    """Build the function that sends the learner's weights to the sampler actors, or else to the vLLM server."""

    async def send_to_sampler_actors(exported: Path, version: int) -> None:
        files = await threaded(read_files)(exported)
        await runner.publish(version, files_ref=ray.put(files))

    async def announce_vllm_adapter(adapter: VllmAdapter) -> None:
        await runner.publish(adapter.version, adapter=adapter)

    if settings.sampling.url:
        vllm = assembly.vllm_sampler(settings, stack, is_publisher=True)
        return publisher(learner, vllm_sender(vllm, folder, settings, stack, announce_vllm_adapter))
    return publisher(learner, send_to_sampler_actors)


def _gpus_per_actor(cluster: Cluster, num_samplers: int) -> float:
    """The GPUs that each sampler and trainer reserves: one, or a fraction if they share this machine's only GPU."""
    available = ray.cluster_resources().get("GPU", 0)
    needed = num_samplers + cluster.trainers
    if cluster.address != LOCAL or available >= needed:  # an existing cluster may still grow
        return 1
    if available == 1 and cluster.trainers == 1:  # NCCL does not allow two trainers on one device
        percent = 100 // needed
        return percent / 100
    raise InputError(f"cluster.samplers and cluster.trainers need {needed} GPUs, and this machine has {available:g}")


def _threads_per_process(num_processes: int) -> int:
    """An even share of the cluster's cores, or OMP_NUM_THREADS if that is set.

    Torch slows down badly with more threads than free cores, so the share is never more than the smallest node has.
    """
    live_nodes = [node for node in ray.nodes() if node["Alive"]]
    cores_per_node = [node["Resources"]["CPU"] for node in live_nodes if "CPU" in node["Resources"]] or [1]
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit():
        return int(requested)
    even_share = sum(cores_per_node) // num_processes
    return max(1, int(min(*cores_per_node, even_share)))
