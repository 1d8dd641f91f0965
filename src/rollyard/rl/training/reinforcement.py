"""Reinforcement learning: play groups of episodes, compare the rewards within each, and reinforce the better episodes.

The default is an importance-weighted policy gradient with a group-mean baseline, no clipping and no KL term. Unlike in
GRPO, advantages are not divided by the group's standard deviation, which would give more weight to tasks that are
nearly always solved or nearly always failed. Nor is an episode's loss divided by its length, which would penalise long
wrong answers less than short ones.
"""

import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rollyard.config import Settings
from rollyard.records import EpisodeRecord, Group, Report
from rollyard.rl.callbacks import Callback
from rollyard.rl.curriculum import Curriculum
from rollyard.rl.metrics import step_metrics
from rollyard.rl.rollout.buffer import RolloutBuffer
from rollyard.rl.rollout.groups import training_order
from rollyard.rl.task_results import append_group_summaries
from rollyard.rl.teacher import Teacher
from rollyard.rl.training import policy_gradient
from rollyard.rl.training.checkpointing import Progress
from rollyard.rl.training.early_stopping import EarlyStopping, all_rewards_declare_max
from rollyard.rl.training.logprob_check import check_vllm_logprobs, describe_excess, logprob_differences
from rollyard.rl.training.loop import Components
from rollyard.rl.training.policy_gradient import (
    EpisodeMinibatch,
    example_for_logprobs,
    turn_tokens_of,
    with_advantages,
)
from rollyard.rl.training.updates import Minibatch, Update, update_metrics
from rollyard.store.runs import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RolloutBatch:
    """The `Batch` of one RL step: its groups, and the minibatches that were made from them."""

    groups: list[Group]
    stale_groups: list[Group]
    """Groups that were sampled too many policy versions ago to be trained on."""
    episode_minibatches: list[EpisodeMinibatch]
    spot_check_gaps: list[float]
    """Log-probability gaps between sampler and learner, from an extra forward pass. That pass is made only if the first
    minibatch has no token that the current weights sampled."""
    started_at: float
    sampling_ended_at: float

    @property
    def minibatches(self) -> list[Minibatch]:
        return [minibatch for minibatch, _ in self.episode_minibatches]


class ReinforcementLearning:
    """The `TrainingMethod` that learns from rewards."""

    samples_from_policy = True

    def __init__(
        self,
        settings: Settings,
        components: Components[Any],
        folder: RunFolder,
        callback: Callback,
        functions: Mapping[str, Callable[..., Any]],
        teacher: Teacher | None = None,
    ) -> None:
        """`functions` holds the user's own functions, if any, under the keys "loss" and "advantage"."""
        self._settings = settings
        self._components = components
        self._folder = folder
        self._callback = callback
        self._teacher = teacher
        self._custom_loss = functions.get("loss")
        self._custom_advantage = functions.get("advantage")
        self._has_warned_of_gaps = False

    @asynccontextmanager
    async def running_from(self, progress: Progress) -> AsyncIterator[None]:
        """Open the rollout buffer at the place in the task order where `progress` left it."""
        settings = self._settings
        mix = [(tasks, env.weight) for tasks, env in zip(self._components.training_tasks, settings.env, strict=True)]
        self._early_stopping = EarlyStopping(settings.patience, progress.stopping, had_signal=progress.had_signal)
        self._curriculum = Curriculum(
            progress.curriculum, explore=settings.curriculum.explore, groups_per_batch=settings.groups_per_batch
        )
        order = training_order(mix, settings.seed)
        self._buffer = RolloutBuffer(
            self._components.runner,
            self._curriculum.order(order, progress.groups_started) if settings.curriculum.enabled else order,
            self._callback.episode,
            group_size=settings.group_size,
            max_staleness=settings.max_staleness,
            workers=settings.cluster.rollout_workers,
            groups_started=progress.groups_started,
            pending=progress.pending,
        )
        async with self._buffer:
            yield

    async def next_batch(self, step: int, version: int) -> RolloutBatch:
        """Collect groups with their advantages, make minibatches of them, and check the sampler's log-probabilities."""
        started_at = time.monotonic()
        groups, stale_groups = await self._collect_groups(step, version)
        sampling_ended_at = time.monotonic()

        if self._teacher:
            groups = await self._teacher.teach(groups, self._components.learner)
        minibatches = policy_gradient.minibatches(groups, self._settings, self._custom_loss)

        await self._check_vllm(minibatches, version)
        spot_check_gaps = await self._spot_check(groups, minibatches, version)
        return RolloutBatch(groups, stale_groups, minibatches, spot_check_gaps, started_at, sampling_ended_at)

    def record(
        self, batch: RolloutBatch, updates: Sequence[Update], before: Progress
    ) -> tuple[dict[str, Any], Progress]:
        """Decide whether to stop early, compute the step's metrics, and store its episodes."""
        step = before.step + 1
        early_stop = self._early_stopping.observe(batch.groups)
        if not early_stop and step == self._settings.max_steps:
            early_stop = self._early_stopping.conclude()

        metrics = self._metrics(batch, updates, step, before.version)
        self._folder.episodes.add(step, [*batch.groups, *batch.stale_groups])
        append_group_summaries(self._folder, step, batch.groups)
        if self._settings.curriculum.enabled:
            self._curriculum.observe(batch.groups, self._buffer.pending)

        after = replace(
            before,
            groups_started=self._buffer.groups_started,
            pending=self._buffer.pending,
            had_signal=self._early_stopping.had_signal,
            stopping=self._early_stopping.state,
            curriculum=self._curriculum.state,
            early_stop=early_stop,
        )
        return metrics, after

    async def held_out_loss(self, step: int) -> Report | None:
        return None

    async def _collect_groups(self, step: int, version: int) -> tuple[list[Group], list[Group]]:
        """Take a step's groups from the buffer and compute their advantages. Also returns any stale groups.

        Groups without signal are made up for by further groups, up to `refill` of them (dynamic sampling).
        """
        settings = self._settings
        batch_size = settings.groups_per_batch
        steps_left = settings.max_steps - step
        ahead = batch_size * min(settings.max_staleness, steps_left)
        is_run_ending = steps_left <= settings.max_staleness
        self._callback.phase(f"Step {step}/{settings.max_steps}: playing", batch_size * settings.group_size)

        groups: list[Group] = []
        stale_groups: list[Group] = []
        wanted = batch_size
        while wanted > 0:
            fresh, stale = await self._buffer.take(wanted, version=version, ahead=ahead, is_run_ending=is_run_ending)
            groups += [with_advantages(group, settings, self._custom_advantage) for group in fresh]
            for group in stale:
                stale_groups.append(Group(replace(episode, fate="stale") for episode in group))

            still_needed = batch_size - sum(map(self._will_have_signal, groups))
            still_allowed = batch_size + settings.refill - len(groups)
            wanted = min(still_needed, still_allowed)
        return groups, stale_groups

    def _will_have_signal(self, group: Group) -> bool:
        """Whether a group has signal from its rewards or, once it is taught, from the teacher."""
        return group.has_signal or bool(self._teacher and group.rewards)

    async def _check_vllm(self, minibatches: Sequence[EpisodeMinibatch], version: int) -> None:
        """If a vLLM server did the sampling, raise unless it sampled from this version of the policy."""
        sampling = self._settings.sampling
        if not sampling.url:
            return
        episodes = [episode for minibatch in minibatches for episode in minibatch.episodes]
        turns = [turn for episode in episodes for turn in turn_tokens_of(episode)]
        await check_vllm_logprobs(self._components.learner, turns, version, sampling.temperature, sampling.url)

    async def _spot_check(
        self, groups: Sequence[Group], minibatches: Sequence[EpisodeMinibatch], version: int
    ) -> list[float]:
        """The gaps between the sampler's and the learner's log-probabilities on one episode of this policy version.

        Usually the first update measures those gaps at no cost, and this returns nothing. The extra forward pass is
        only made if that update has no token of this version.
        """

        def is_current(episode: EpisodeRecord) -> bool:
            return any(version in turn.versions for turn in turn_tokens_of(episode))

        if minibatches and any(is_current(episode) for episode in minibatches[0].episodes):
            return []
        candidates = [episode for group in groups for episode in group]
        candidates += self._buffer.finished_episodes()
        episode = next(filter(is_current, candidates), None)
        if episode is None:
            return []
        turns = turn_tokens_of(episode)
        temperature = self._settings.sampling.temperature
        [logprobs] = await self._components.learner.logprobs([example_for_logprobs(turns)], temperature)
        return [gap for token_version, gap in logprob_differences(turns, logprobs) if token_version == version]

    def _metrics(self, batch: RolloutBatch, updates: Sequence[Update], step: int, version: int) -> dict[str, Any]:
        episodes = [episode for group in batch.groups for episode in group]
        metrics = step_metrics(
            step,
            version,
            batch.groups,
            batch.stale_groups,
            update_metrics(updates),
            sampling_seconds=batch.sampling_ended_at - batch.started_at,
            training_seconds=time.monotonic() - batch.sampling_ended_at,
        )
        gaps, drifts = _gaps_and_drifts(batch, updates, version)  # on-policy and off-policy differences
        self._warn_of_gaps(gaps)
        metrics |= {"logprob_gap": max(gaps, default=None), "drift": fmean(drifts) if drifts else None}
        # "perfect" counts the episodes with full reward. Unless "max_declared" is true, full reward is a guess.
        metrics["perfect"] = sum(self._early_stopping.is_perfect(episode) for episode in episodes)
        metrics["max_declared"] = all_rewards_declare_max(episodes)
        if self._settings.curriculum.enabled:
            metrics["curriculum_tasks"] = sum(map(len, self._curriculum.state.scores.values()))
        return metrics

    def _warn_of_gaps(self, gaps: Sequence[float]) -> None:
        """Warn, once, if the sampler and the learner disagree by more than rounding in bfloat16 could explain."""
        if not self._has_warned_of_gaps and (excess := describe_excess(gaps, is_float32=False)):
            self._has_warned_of_gaps = True
            log.warning(
                'The sampler and the learner disagree: %s. Run `rollyard check`, or try dtype = "float32"', excess
            )


def _gaps_and_drifts(batch: RolloutBatch, updates: Sequence[Update], version: int) -> tuple[list[float], list[float]]:
    """How far the learner's log-probabilities are from the sampler's, token by token.

    Gaps are on tokens where both had the same weights, so they should be near 0. Drifts are on all other tokens, which
    are off-policy.
    """
    gaps = list(batch.spot_check_gaps)
    drifts = []
    for update_index, (minibatch, update) in enumerate(zip(batch.episode_minibatches, updates, strict=True)):
        for episode, logprobs in zip(minibatch.episodes, update.result.logprobs, strict=True):
            for token_version, difference in logprob_differences(turn_tokens_of(episode), logprobs):
                if update_index == 0 and token_version == version:
                    gaps.append(difference)
                else:
                    drifts.append(difference)
    return gaps, drifts
