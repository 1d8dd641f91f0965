"""Running a training job: build its components from its settings, run the step loop, and record how it ended.

`execute` is the entry point, and `_train` does the work. The step loop is `rl.training.loop.TrainingLoop`.
The settings and the environments are checked before the model is loaded.
"""

import logging
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import anyio

from rollyard.config import Settings
from rollyard.control.operation import LocalControlPlane, threaded
from rollyard.engine.learning.interface import Learner
from rollyard.errors import InputError, RollyardError, one_line
from rollyard.jobs import assembly
from rollyard.jobs.demonstrations import example_maker
from rollyard.jobs.loader import open_task_sets
from rollyard.jobs.planning import Job, system_prompt
from rollyard.jobs.ray.connection import connected
from rollyard.jobs.teacher import check_teacher_differs, open_teacher
from rollyard.records import Run, Sampler, TaskSet
from rollyard.rl.callbacks import Callback
from rollyard.rl.loggers.metric_logger import MetricLogger, Tracker
from rollyard.rl.loggers.tensorboard import TensorBoardTracker
from rollyard.rl.loggers.wandb import WandbTracker
from rollyard.rl.rollout.episode import LocalRolloutRunner
from rollyard.rl.teacher import Teacher
from rollyard.rl.training.custom_functions import load_functions
from rollyard.rl.training.early_stopping import EarlyStop
from rollyard.rl.training.loop import Components, TrainingLoop, TrainingMethod
from rollyard.rl.training.reinforcement import ReinforcementLearning
from rollyard.rl.training.weight_sync import publisher, vllm_sender
from rollyard.sft.dataset import Dataset
from rollyard.sft.method import SupervisedFineTuning
from rollyard.store.files import is_disk_full, write_text
from rollyard.store.runs import RunFolder

log = logging.getLogger(__name__)

_STOP_POLL_SECONDS = 0.2


class _TrainingResult(NamedTuple):
    """How training ended, if not by an error."""

    was_stopped: bool
    """True if a stop request cancelled it."""
    early_stop: EarlyStop | None = None
    """Why the loop ended before `max_steps`, or reached `max_steps` without learning."""


async def execute(control: LocalControlPlane, folder: RunFolder, job: Job | None, callback: Callback) -> Run:
    """Train the run that `folder` holds, and record its final state there. The folder's lock must be held.

    The settings are read from the folder. `job`, the job that created the run, supplies only what a file cannot hold:
    environments and functions that were given as Python objects.

    Any error marks the run as failed. Bad input and bugs are also raised.
    """
    try:
        with folder.logging():
            try:
                folder.begin()
                result = await _train_until_stopped(job, control, folder, callback)
            finally:
                await control.aclose()
    except anyio.get_cancelled_exc_class():
        folder.end("stopped", "Interrupted")
        raise
    except Exception as error:
        run = folder.end("failed", _failure_reason(error))
        if isinstance(error, InputError) or _is_bug(error):
            raise
        return run

    if result.was_stopped:
        return folder.end("stopped", "Stopped on request")
    if result.early_stop:
        return folder.end("failed" if result.early_stop.is_fault else "completed", result.early_stop.reason)
    return folder.end("completed", None)


async def _train(job: Job, control: LocalControlPlane, folder: RunFolder, callback: Callback) -> EarlyStop | None:
    """Build the run's components and its training method (RL or SFT), and run the step loop."""
    settings = job.settings
    for warning in settings.warnings():
        log.debug("Warning: %s", warning)  # for the run's log; whoever started the run has told the terminal
    custom_functions = await threaded(load_functions)(settings, job.functions)
    async with AsyncExitStack() as stack:
        components: Components[Any]
        if settings.cluster.address:
            teacher = await _teacher(settings, folder, callback, stack)  # first, as a cluster takes minutes to start
            callback.phase("Starting on the cluster")
            await stack.enter_async_context(connected(settings.cluster.address))
            from rollyard.jobs.ray.placement import cluster_components  # Ray must be imported after connecting

            components = await cluster_components(settings, control.caller, folder, stack)
        else:
            components = await _local_components(job, control, folder, callback, stack)
            teacher = await _teacher(settings, folder, callback, stack)

        method: TrainingMethod[Any]
        if settings.method == "sft":
            method = await _supervised_fine_tuning(settings, components, folder, callback)
        else:
            await check_teacher_differs(settings, components.runner, components.training_tasks)
            method = ReinforcementLearning(settings, components, folder, callback, custom_functions, teacher)

        log.info("Run %s, in %s", folder.id, folder.path)
        logger = _open_logger(settings, folder, stack)
        return await TrainingLoop(settings, components, method, folder, callback, logger).run()


async def _local_components(
    job: Job, control: LocalControlPlane, folder: RunFolder, callback: Callback, stack: AsyncExitStack
) -> Components[TaskSet]:
    """Open the environments, load the model, and build the rollout runner and the learner, all in this process."""
    settings = job.settings
    training, held_out = await open_task_sets(settings, job.env_objects, control, stack, holder=f"run {folder.id}")
    callback.phase(f"Loading {settings.model}")
    layout = await threaded(folder.weight_layout)()
    loaded = await assembly.load(settings, stack, trainable=True, start=folder.initial_weights, layout=layout)

    def components_with(sampler: Sampler, learner: Learner) -> Components[TaskSet]:
        policy = assembly.token_policy(loaded.tokenizer_info, sampler, settings)
        write_text(folder.tokenizer, policy.template.encoder.as_json())
        runner = LocalRolloutRunner(
            policy, settings.rewards, system_prompt(settings), show_examples=settings.show_examples
        )
        return Components(training, held_out, runner, learner)

    if settings.sampling.url:
        # A vLLM server has its own copy of the model, so new weights must be published to it.
        vllm = assembly.vllm_sampler(settings, stack, is_publisher=True)
        loaded = loaded._replace(tokenizer_info=await assembly.limited_to_vllm(loaded.tokenizer_info, vllm))
        learner = assembly.local_learner(loaded, settings)
        components = components_with(vllm, learner)
        return replace(components, publish=publisher(learner, vllm_sender(vllm, folder, settings, stack)))

    # The sampler and the learner share one model. In asynchronous RL, the learner pauses to let the sampler use it.
    sampler = assembly.local_sampler(loaded.model, settings)
    yield_to_sampler = sampler.yield_to_sampler if settings.max_staleness else None
    learner = assembly.local_learner(loaded, settings, yield_to_sampler=yield_to_sampler)
    clear_cache = partial(loaded.model.worker.run, loaded.model.drop_caches)
    return replace(components_with(sampler, learner), clear_cache=clear_cache)


async def _teacher(settings: Settings, folder: RunFolder, callback: Callback, stack: AsyncExitStack) -> Teacher | None:
    """Open the run's teacher, if it has one, from the run's own copies of other runs' weights."""
    start = folder.initial_weights if settings.checkpoints.start_from else None
    checkpoint = folder.teacher_weights if settings.teacher.is_checkpoint else None
    return await open_teacher(settings, callback, stack, start=start, checkpoint=checkpoint)


async def _supervised_fine_tuning(
    settings: Settings, components: Components[Any], folder: RunFolder, callback: Callback
) -> SupervisedFineTuning:
    """Build and prepare the SFT method, on the demonstrations in the run's folder."""
    maker = await example_maker(
        settings,
        components.runner.initial_observation,
        components.training_tasks or components.held_out_tasks,
        folder.initial_weights,
    )
    dataset = await threaded(Dataset)(folder.demonstrations, settings)
    method = SupervisedFineTuning(settings, dataset, maker, components.learner, callback)
    await method.prepare()
    return method


def _open_logger(settings: Settings, folder: RunFolder, stack: AsyncExitStack) -> MetricLogger:
    """Create a logger that closes with the stack. It reports a failure after an error, but not after a cancellation."""
    trackers: list[Tracker] = []
    if any(settings.wandb.model_dump().values()):
        trackers.append(WandbTracker(settings, folder))
    if settings.tensorboard.enabled or settings.tensorboard.log_dir:
        trackers.append(TensorBoardTracker(settings, folder))
    logger = MetricLogger(trackers)

    async def close(error_type: type[BaseException] | None, *_: object) -> None:
        await logger.close(failed=error_type is not None and issubclass(error_type, Exception))

    stack.push_async_exit(close)
    return logger


async def _train_until_stopped(
    given_job: Job | None, control: LocalControlPlane, folder: RunFolder, callback: Callback
) -> _TrainingResult:
    """Run `_train`, and cancel it if a stop request appears in the run's folder.

    Training runs in a task of its own, so that its shielded sections finish however the calling task is cancelled.
    """
    result = _TrainingResult(was_stopped=True)
    failure: Exception | None = None

    async def train() -> None:
        nonlocal result, failure
        try:
            job = replace(given_job, settings=folder.settings()) if given_job else Job(folder.settings())
            early_stop = await _train(job, control, folder, callback)
            result = _TrainingResult(was_stopped=False, early_stop=early_stop)
        except Exception as error:  # raised below, or the task group would wrap it in an ExceptionGroup
            failure = error
        task_group.cancel_scope.cancel()

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(train)
        while not folder.stop_request.exists():
            await anyio.sleep(_STOP_POLL_SECONDS)
        task_group.cancel_scope.cancel()
    if failure is not None:
        raise failure
    return result


def _failure_reason(error: Exception) -> str:
    """The text to store as the `reason` of a run that `error` ended."""
    reason = str(error) if isinstance(error, RollyardError) else one_line(error)
    if _is_out_of_memory(error):
        return f"Out of memory: lower micro_batch_tokens or limits.tokens ({reason:.300})"
    if isinstance(error, OSError) and is_disk_full(error):
        return f"The disk is full ({error}). Make room, and resume"
    return reason


def _is_bug(error: Exception) -> bool:
    return not (_is_out_of_memory(error) or isinstance(error, RollyardError | OSError))


def _is_out_of_memory(error: Exception) -> bool:
    # Torch's error is matched by name, so that this module need not import torch.
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
