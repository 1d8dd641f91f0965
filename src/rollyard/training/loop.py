"""The step loop: play groups, compare the episodes within each, and move towards the better ones.

It is GRPO without the division by a group's deviation, which would weigh tasks by how nearly settled they are, and
without the division by an episode's length, which would go easy on long wrong answers.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import anyio

from rollyard.config import Settings
from rollyard.errors import RollyardError, one_line
from rollyard.outcomes import assign_fates
from rollyard.records import EpisodeRecord, Lesson, Run, TaskSet, Trainer, Update
from rollyard.rollout.episode import Assignment, Player
from rollyard.rollout.groups import play_groups, training_order
from rollyard.store.runs import RunFolder
from rollyard.training.evaluation import evaluate
from rollyard.training.reports import step_metrics
from rollyard.training.stalls import Stall, StallDetector
from rollyard.training.watcher import Watcher


@dataclass(frozen=True)
class Training:
    settings: Settings
    mix: Sequence[tuple[TaskSet, float]]
    held_out: Sequence[TaskSet]
    player: Player
    trainer: Trainer
    folder: RunFolder
    watcher: Watcher

    async def run(self) -> Run:
        """Train to the end. However it ends, the folder says so, and holds what was learned."""
        try:
            try:
                stall = await self._steps()
            finally:
                await self._save()
        except anyio.get_cancelled_exc_class():
            self.folder.update(state="stopped", reason="Interrupted")
            raise
        except Exception as error:
            run = self.folder.update(
                state="failed", reason=str(error) if isinstance(error, RollyardError) else one_line(error)
            )
            if type(error) is RollyardError:
                return run
            raise
        return self.folder.update(
            state="failed" if stall and stall.is_fault else "completed", reason=stall and stall.reason
        )

    async def _steps(self) -> Stall | None:
        settings = self.settings
        order, stalls = training_order(self.mix, settings.seed), StallDetector(settings.patience)
        if settings.eval.base_model:
            await self._evaluate(0)
        for step in range(1, settings.max_steps + 1):
            groups = await self._step(step, list(islice(order, settings.groups_per_batch)))
            stall = stalls.observe(groups) or (stalls.conclude() if step == settings.max_steps else None)
            if stall and stall.is_fault:
                break
            if stall or step == settings.max_steps or step % (settings.eval.every or settings.max_steps) == 0:
                await self._evaluate(step)
            if stall:
                break
        return stall

    async def _step(self, step: int, assignments: Sequence[Assignment]) -> list[list[EpisodeRecord]]:
        settings, started = self.settings, time.monotonic()
        self.watcher.phase(f"Step {step}/{settings.max_steps}: playing", len(assignments) * settings.group_size)
        groups = await play_groups(self.player, assignments, settings.group_size, self.watcher.episode)
        groups = [assign_fates(group, remove_constant=settings.remove_constant_reward_groups) for group in groups]
        episodes, played = [episode for group in groups for episode in group], time.monotonic()

        self.watcher.phase(f"Step {step}/{settings.max_steps}: updating")
        update = await self._learn(episodes)

        metrics = step_metrics(step, episodes, update, sampling=played - started, training=time.monotonic() - played)
        self.folder.add_episodes(f"step-{step:06}", groups)
        self.folder.add_metrics(metrics)
        self.folder.update(step=step)
        self.watcher.step(metrics)
        return groups

    async def _learn(self, episodes: Sequence[EpisodeRecord]) -> Update:
        batch = [_lesson(episode) for episode in episodes if episode.fate == "trained" and episode.turns]
        if any(lesson.advantage or self.settings.kl_coefficient for lesson in batch):
            return await self.trainer.update(batch)
        # With no gradient, Adam's momentum alone would move the weights. The gap is still checked, on one group.
        sample = [_lesson(episode) for episode in episodes if episode.turns][: self.settings.group_size]
        return Update(logprob_gap=await self.trainer.logprob_gap(sample))

    async def _evaluate(self, step: int) -> None:
        for index, tasks in enumerate(self.held_out):
            report, groups = await evaluate(self.player, tasks, self.settings, self.watcher, step)
            self.folder.add_episodes(f"eval-{step:06}-{index}", groups)
            self.folder.update(evals=[*self.folder.read().evals, report])

    async def _save(self) -> None:
        weights = self.folder.path / ("adapter" if self.settings.lora_rank else "model")
        if self.folder.read().step:
            self.watcher.phase("Saving")
            with anyio.CancelScope(shield=True):
                await self.trainer.save(weights)
            self.folder.update(weights=str(weights))


def _lesson(episode: EpisodeRecord) -> Lesson:
    return Lesson([turn.trace for turn in episode.turns if turn.trace], episode.advantage or 0.0)
