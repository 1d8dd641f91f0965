"""The step loop: play groups, compare the episodes within each, and move towards the better ones.

It is GRPO without the division by a group's deviation, which would weigh tasks by how nearly settled they are, and
without the division by an episode's length, which would go easy on long wrong answers.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Generic

import anyio.lowlevel

from rollyard.config import Settings
from rollyard.errors import RollyardError, TrainerLost
from rollyard.outcomes import assign_fates
from rollyard.records import EpisodeRecord, Lesson, Trainer
from rollyard.rollout.episode import Plays, Tasks
from rollyard.rollout.groups import training_order
from rollyard.rollout.supply import Group, Supply
from rollyard.store.runs import RunFolder
from rollyard.training.checkpointing import Checkpointer, Progress
from rollyard.training.evaluation import evaluate
from rollyard.training.reports import step_metrics
from rollyard.training.stalls import Bests, Stall, StallDetector
from rollyard.training.tracking import Tracker
from rollyard.training.watcher import Watcher


@dataclass
class Parts(Generic[Tasks]):
    """What a run is made of, wherever each runs."""

    training: Sequence[Tasks]
    held_out: Sequence[Tasks]
    player: Plays[Tasks]
    trainer: Trainer
    publish: Callable[[], Awaitable[None]] = anyio.lowlevel.checkpoint
    """Sends the trainer's weights to samplers that have copies of their own."""


@dataclass
class Training(Generic[Tasks]):
    settings: Settings
    parts: Parts[Tasks]
    folder: RunFolder
    watcher: Watcher
    tracker: Tracker

    def __post_init__(self) -> None:
        self._checkpointer = Checkpointer(self.folder, self.parts.trainer, self.settings.checkpoints.keep)
        self._bests = Bests()
        self._progress: Progress | None = None
        """None while the weights are ahead of the records, when a checkpoint would not be that of any step."""

    async def run(self) -> Stall | None:
        """Train to the end, from the last checkpoint if there is one. However it ends, it checkpoints first."""
        try:
            while True:
                with suppress(TrainerLost):
                    return await self._steps()
                self._progress = None
        except BaseException:
            if self._progress:
                with suppress(RollyardError):  # what ended the run is the reason to give
                    await self._checkpointer.save(self._progress)
                    self._checkpointer.prune()
            raise

    async def _steps(self) -> Stall | None:
        settings = self.settings
        progress = self._progress = await self._checkpointer.restore([tasks.size for tasks in self.parts.training])
        await self.parts.publish()
        stalls = StallDetector(settings.patience, self._bests, learned=progress.learned)
        stall = progress.stall if progress.step == settings.max_steps else None  # with steps left, it gets another try
        await self._take_stock(progress, stall)
        async with self._supply(progress) as supply:
            while progress.step < settings.max_steps and not stall:
                step = progress.step + 1
                groups, has_moved = await self._step(step, progress.version, supply)
                version = progress.version + has_moved
                stall = stalls.observe(groups) or (stalls.conclude() if step == settings.max_steps else None)
                progress = self._progress = Progress(
                    step, version, supply.begun, supply.pending, stalls.learned, progress.tasks, stall
                )
                if has_moved:
                    await self.parts.publish()
                await self._take_stock(progress, stall)
        return stall

    async def _step(self, step: int, version: int, supply: Supply) -> tuple[list[Group], bool]:
        """Returns its groups, and whether it has changed the weights."""
        settings, started = self.settings, time.monotonic()
        self.watcher.phase(
            f"Step {step}/{settings.max_steps}: playing", settings.groups_per_batch * settings.group_size
        )
        groups, stale = await self._gather(step, version, supply)
        episodes, played = [episode for group in groups for episode in group], time.monotonic()

        self.watcher.phase(f"Step {step}/{settings.max_steps}: updating")
        batch = [_lesson(episode) for episode in episodes if episode.fate == "trained" and episode.turns]
        gap = await self._spot_check(batch, [*episodes, *supply.finished()], version)
        update = await self.parts.trainer.update(batch)

        self._progress = None
        update = update if gap is None else replace(update, logprob_gap=gap)
        metrics = step_metrics(
            step, version, groups, stale, update, sampling=played - started, training=time.monotonic() - played
        )
        metrics["perfect"] = self._bests.count_perfect(episodes)
        self.folder.episodes.add(step, [*groups, *stale])
        self.folder.add_metrics(metrics)
        self.folder.update(step=step)
        self.watcher.step(metrics)
        self.tracker.step(metrics)
        return groups, update.grad_norm is not None

    async def _gather(self, step: int, version: int, supply: Supply) -> tuple[list[Group], list[Group]]:
        """A step's groups, with their fates, and the stale ones that turned up meanwhile."""
        settings, groups, stale = self.settings, list[Group](), list[Group]()
        wanted = size = settings.groups_per_batch
        ahead = size * min(settings.max_staleness, settings.max_steps - step)
        is_ending = settings.max_steps - step <= settings.max_staleness
        while wanted > 0:
            fresh, old = await supply.take(wanted, version=version, ahead=ahead, is_ending=is_ending)
            groups += (assign_fates(group, remove_constant=settings.remove_constant_reward_groups) for group in fresh)
            stale += ([replace(episode, fate="stale") for episode in group] for group in old)
            with_signal = sum(any(episode.advantage for episode in group) for group in groups)
            wanted = min(size - with_signal, size + settings.refill - len(groups))
        return groups, stale

    async def _spot_check(
        self, batch: Sequence[Lesson], episodes: Sequence[EpisodeRecord], version: int
    ) -> float | None:
        """An update compares sampler and trainer on the current tokens that it computes. If it has none, this does."""

        def is_current(lesson: Lesson) -> bool:
            return any(version in trace.versions for trace in lesson.traces)

        if any(is_current(lesson) for lesson in batch if lesson.advantage or self.settings.kl_coefficient):
            return None
        return await self.parts.trainer.logprob_gap(list(islice(filter(is_current, map(_lesson, episodes)), 1)))

    def _supply(self, progress: Progress) -> Supply:
        mix = [(tasks, ref.weight) for tasks, ref in zip(self.parts.training, self.settings.env, strict=True)]
        return Supply(
            self.parts.player,
            training_order(mix, self.settings.seed),
            self.watcher.episode,
            size=self.settings.group_size,
            max_staleness=self.settings.max_staleness,
            workers=self.settings.cluster.rollout_workers,
            begun=progress.groups,
            pending=progress.pending,
        )

    async def _take_stock(self, progress: Progress, stall: Stall | None) -> None:
        """Checkpoint and evaluate, if either is due."""
        settings, step = self.settings, progress.step
        is_last = bool(stall) or step == settings.max_steps
        is_due = is_last or step % (settings.eval.every or settings.max_steps) == 0
        evaluating = (is_due if step else settings.eval.base_model) and not (stall and stall.is_fault)
        if is_last or step % settings.checkpoints.every == 0 or (evaluating and self.parts.held_out):
            await self._checkpointer.save(progress)
            if evaluating:
                await self._evaluate(step)
            self._checkpointer.prune()

    async def _evaluate(self, step: int) -> None:
        done = sum(report.step == step for report in self.folder.read().evals)  # before the run was resumed
        for index, tasks in islice(enumerate(self.parts.held_out), done, None):
            report, groups = await evaluate(self.parts.player, tasks, self.settings, self.watcher, step)
            self.folder.episodes.add(step, groups, evaluation=index)
            self.folder.update(evals=[*self.folder.read().evals, report])
            self.tracker.evaluation(report)


def _lesson(episode: EpisodeRecord) -> Lesson:
    return Lesson([turn.trace for turn in episode.turns if turn.trace], episode.advantage or 0.0)
