"""The training loop, shared by RL and SFT.

Each step gets a batch from the `TrainingMethod`, updates the weights on it, and records the metrics. Between steps,
the loop publishes the new weights to the samplers, and checkpoints and evaluates when those are due.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

import anyio
import anyio.lowlevel

from rollyard.config import Settings
from rollyard.engine.learning.interface import AdamParameters, Learner
from rollyard.errors import RollyardError, TrainerLost
from rollyard.records import Report
from rollyard.rl.callbacks import Callback
from rollyard.rl.evaluation import play_tasks, report_of
from rollyard.rl.loggers.metric_logger import MetricLogger
from rollyard.rl.rollout.episode import RolloutRunner, TaskSetT
from rollyard.rl.training.checkpointing import Checkpointer, Progress
from rollyard.rl.training.early_stopping import EarlyStop
from rollyard.rl.training.updates import Minibatch, Update, adam_parameters
from rollyard.store.runs import RunFolder


async def _do_nothing() -> None:
    await anyio.lowlevel.checkpoint()  # which lets a cancellation through


@dataclass
class Components(Generic[TaskSetT]):
    """The tasks, rollout runner and learner of a run, whether they are in this process or on a cluster."""

    training_tasks: Sequence[TaskSetT]
    """The training tasks of each environment."""
    held_out_tasks: Sequence[TaskSetT]
    """The evaluation tasks of each environment that is evaluated."""
    runner: RolloutRunner[TaskSetT]
    learner: Learner
    publish: Callable[[], Awaitable[None]] = _do_nothing
    """Sends the learner's weights to samplers that have copies of their own."""
    start_learner: Callable[[], Awaitable[None]] = _do_nothing
    """Replaces the learner's processes if they have died."""
    clear_cache: Callable[[], Awaitable[None]] = _do_nothing
    """Empties the KV cache of a sampler in this process, as an update does."""


class Batch(Protocol):
    """The training data of one step."""

    @property
    def minibatches(self) -> Sequence[Minibatch]:
        """One minibatch per optimiser update. Empty if the batch has nothing to learn from."""


BatchT = TypeVar("BatchT", bound=Batch)


class TrainingMethod(Protocol[BatchT]):
    """The source of a run's batches: rollouts for RL, or demonstrations for SFT."""

    samples_from_policy: bool
    """Whether batches are sampled from the policy, so that the samplers need every step's weights."""

    def running_from(self, progress: Progress) -> AbstractAsyncContextManager[None]:
        """A context inside which `next_batch` continues from `progress`."""

    async def next_batch(self, step: int, version: int) -> BatchT:
        """The batch for a step, counted from 1. `version` is the current policy version."""

    def record(self, batch: BatchT, updates: Sequence[Update], before: Progress) -> tuple[dict[str, Any], Progress]:
        """Store what the method keeps of a finished step, such as its episodes.

        Returns the step's metrics, and `before` with the method's fields updated. The loop sets `step` and `version`.
        """

    async def held_out_loss(self, step: int) -> Report | None:
        """A report of the loss on the method's own held-out data, or None if it has no such data."""


@dataclass
class TrainingLoop:
    """Runs the steps of one run, with its checkpoints and evaluations."""

    settings: Settings
    components: Components[Any]
    method: TrainingMethod[Any]
    folder: RunFolder
    callback: Callback
    logger: MetricLogger

    def __post_init__(self) -> None:
        self._checkpointer = Checkpointer(self.folder, self.components.learner, self.settings)
        self._savable_progress: Progress | None = None
        """The progress that matches the learner's weights. None from a step's first update until it is recorded."""
        self._published_version: int | None = None

    async def run(self) -> EarlyStop | None:
        """Train to the end, from the last checkpoint if there is one.

        Returns an `EarlyStop` if the run ended before `max_steps`, or reached `max_steps` without learning.

        If a trainer's process dies, training goes back to the last checkpoint. On any other error, or a cancellation,
        the last finished step is checkpointed first, provided that the weights are still those of that step.
        """
        try:
            while True:
                with suppress(TrainerLost):
                    return await self._train()
                self._savable_progress = None
                self._published_version = None
        except BaseException:
            if self._savable_progress:
                with suppress(RollyardError, OSError):  # a failure to save must not hide what ended the run
                    await self._checkpointer.save(self._savable_progress)
                    self._checkpointer.prune()
            raise

    async def _train(self) -> EarlyStop | None:
        """Take steps from the last checkpoint until `max_steps` or an early stop."""
        self.folder.record_held_out([tasks.name for tasks in self.components.held_out_tasks])
        progress = await self._restore()
        async with self.method.running_from(progress):
            while True:
                if self.method.samples_from_policy:
                    await self._publish(progress.version)
                await self._checkpoint_and_evaluate(progress)
                early_stop = progress.early_stop
                if early_stop or progress.step >= self.settings.max_steps:
                    return early_stop
                progress = await self._step(progress)
                self._savable_progress = progress

    async def _step(self, before: Progress) -> Progress:
        """Get a batch, update the weights on it, and record the step."""
        step = before.step + 1
        adam = adam_parameters(self.settings, step)

        batch = await self.method.next_batch(step, before.version)

        self.callback.phase(f"Step {step}/{self.settings.max_steps}: updating")
        updates = await self._update(batch.minibatches, adam, before.version)
        if not updates:  # an update empties the cache; without one, it would grow with every step
            await self.components.clear_cache()

        metrics, after = self.method.record(batch, updates, before)
        metrics["learning_rate"] = adam.learning_rate
        self._add_metrics(step, metrics)

        version = before.version + 1 if updates else before.version
        return replace(after, step=step, version=version)

    async def _update(self, minibatches: Sequence[Minibatch], adam: AdamParameters, version: int) -> list[Update]:
        """Make one optimiser update per minibatch. The last update advances the policy version.

        Once the first update is made, the rest cannot be cancelled.
        """
        learner = self.components.learner
        updates: list[Update] = []
        for minibatch in minibatches:
            is_last = minibatch is minibatches[-1]
            with anyio.CancelScope(shield=bool(updates)):
                result = await learner.forward_backward(minibatch.examples, minibatch.objective)
                grad_norm = await learner.optim_step(adam, version + 1 if is_last else version)
                self._savable_progress = None
                updates.append(Update(minibatch, result, grad_norm))
        return updates

    async def _restore(self) -> Progress:
        """Start the learner from the last checkpoint, or from the run's initial weights."""
        await self.components.start_learner()
        progress = await self._checkpointer.restore([tasks.size for tasks in self.components.training_tasks])
        if progress.step < self.settings.max_steps:  # a run that stopped early gets another try
            progress = replace(progress, early_stop=None)
        self._savable_progress = progress
        return progress

    async def _publish(self, version: int) -> None:
        """Send the weights to the samplers, unless they already have this version."""
        if version != self._published_version:
            await self.components.publish()
            self._published_version = version

    async def _checkpoint_and_evaluate(self, progress: Progress) -> None:
        """Save a checkpoint and evaluate, if either is due. Every evaluation comes with a checkpoint."""
        is_last_step = bool(progress.early_stop) or progress.step == self.settings.max_steps
        is_checkpoint_due = is_last_step or progress.step % self.settings.checkpoints.every == 0
        is_evaluation_due = self._is_evaluation_due(progress, is_last_step)
        has_held_out_data = bool(self.components.held_out_tasks or self.settings.sft.held_out_rows)
        if is_checkpoint_due or (is_evaluation_due and has_held_out_data):
            await self._checkpointer.save(progress)
            if is_evaluation_due:
                await self._evaluate(progress)
            self._checkpointer.prune()

    def _is_evaluation_due(self, progress: Progress, is_last_step: bool) -> bool:
        if progress.early_stop and progress.early_stop.is_fault:
            return False
        if progress.step == 0:
            return self.settings.eval.base_model  # a flag: whether to evaluate before training
        interval = self.settings.eval.every or self.settings.max_steps
        return is_last_step or progress.step % interval == 0

    async def _evaluate(self, progress: Progress) -> None:
        """Evaluate on each environment's held-out tasks, and then on the method's own held-out data.

        A resumed run skips the evaluations of this step that it already has reports for.
        """
        step = progress.step
        held_out = self.components.held_out_tasks
        already_done = sum(report.step == step for report in self.folder.read().evals)
        for index, tasks in islice(enumerate(held_out), already_done, None):
            await self._publish(progress.version)
            groups = await play_tasks(self.components.runner, tasks, self.settings, self.callback)
            self.folder.episodes.add(step, groups, evaluation=index)
            self._add_report(report_of(groups, tasks.name, step))
        if already_done <= len(held_out):
            loss_report = await self.method.held_out_loss(step)
            if loss_report:
                self._add_report(loss_report)

    def _add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        self.folder.add_metrics(metrics)
        self.folder.update(step=step)
        self.callback.step(metrics)
        self.logger.step(metrics)

    def _add_report(self, report: Report) -> None:
        self.folder.update(evals=[*self.folder.read().evals, report])
        self.callback.evaluation(report)
        self.logger.evaluation(report)
