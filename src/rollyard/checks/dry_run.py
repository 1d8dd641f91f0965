"""The dry run of `rollyard check`: play one batch with the real model, run a backward pass, and check the measurements.

The run's own advantages and teacher say which groups have signal, but in that pass every advantage is 1. The weights do
not change.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from rollyard.config import Settings
from rollyard.engine.learning.interface import Learner
from rollyard.env.main_rewards import main_function_values
from rollyard.errors import RollyardError
from rollyard.records import EpisodeRecord, Finding, Group, TaskSet
from rollyard.rl.advantages import AdvantageFunction, centered
from rollyard.rl.callbacks import Callback
from rollyard.rl.rollout.episode import LocalRolloutRunner
from rollyard.rl.rollout.groups import play_groups, training_order
from rollyard.rl.teacher import Teacher
from rollyard.rl.training.logprob_check import describe_excess, logprob_differences
from rollyard.rl.training.policy_gradient import (
    example_with_uniform_advantage,
    objective_for,
    turn_tokens_of,
    with_advantages,
)

if TYPE_CHECKING:
    from rollyard.engine.model.language_model import LanguageModel

_MAX_MEMORY_FRACTION = 0.9
_MIN_VALID_CALL_FRACTION = 0.2


@dataclass(frozen=True)
class DryRunMeasurements:
    """What a dry run measured."""

    groups_with_signal: float
    """The fraction of groups that have an advantage to learn from."""
    valid_calls: float | None
    """The fraction of tool calls that gave no error, or None if there was no call."""
    tree_gap: float | None
    """The largest difference in log-probability between prefix sharing and the model's own forward pass."""
    logprob_gap: float | None
    """The largest difference in log-probability between the sampler and the learner."""
    step_seconds: float
    step_bytes: int
    tool_format: str
    """The format of calls that was chosen for the model, and whether its tools are prompted."""


async def dry_run(
    settings: Settings,
    model: "LanguageModel",
    learner: Learner,
    runner: LocalRolloutRunner,
    tasks: TaskSet,
    callback: Callback,
    functions: Mapping[str, Callable[..., Any]],
    tool_format: str,
    teacher: Teacher | None,
) -> tuple[list[Finding], DryRunMeasurements]:
    """Play one step's episodes and compute their gradient, leaving the weights as they are.

    `functions` holds the user's own functions, if any, under the keys "loss" and "advantage".
    """
    from rollyard.engine.learning.tree_check import tree_gaps
    from rollyard.engine.model.hardware import memory_use

    callback.phase("Playing a step", settings.groups_per_batch * settings.group_size)
    started = time.monotonic()
    group_specs = list(islice(training_order([(tasks, 1)], settings.seed), settings.groups_per_batch))
    played = await play_groups(runner, group_specs, settings.group_size, callback.episode)
    groups, findings = _with_advantages(played, settings, functions.get("advantage"))
    if teacher:
        groups = await teacher.teach(groups, learner)
    episodes = [episode for group in groups for episode in group]

    callback.phase("Computing its gradient")
    turns_by_episode = [turn_tokens_of(episode) for episode in episodes if episode.turns]
    # Every episode gets an advantage of 1, so that the step costs as much as a step can.
    batch = [example_with_uniform_advantage(turns, advantage=1) for turns in turns_by_episode]
    sampled_tokens = sum(len(turn.sampled) for turns in turns_by_episode for turn in turns)
    objective = objective_for(
        settings, episodes=len(batch), tokens=max(sampled_tokens, 1), custom_loss=functions.get("loss")
    )
    result = await learner.forward_backward(batch, objective)
    logprob_gaps: list[float] = []
    for turns, logprobs in zip(turns_by_episode, result.logprobs, strict=True):
        logprob_gaps.extend(gap for _, gap in logprob_differences(turns, logprobs))
    seconds = time.monotonic() - started
    used_bytes, total_bytes = memory_use(model.device)
    gaps_in_tree = await model.worker.run(partial(tree_gaps, model, batch, settings.sampling.temperature))

    calls = [call for episode in episodes for call in episode.calls]
    measured = DryRunMeasurements(
        groups_with_signal=sum(group.has_signal for group in groups) / len(groups),
        valid_calls=sum(not call.error for call in calls) / len(calls) if calls else None,
        tree_gap=max(gaps_in_tree, default=None),
        logprob_gap=max(logprob_gaps, default=None),
        step_seconds=seconds,
        step_bytes=used_bytes,
        tool_format=tool_format,
    )
    has_tools = False
    if with_turns := next((episode for episode in episodes if episode.turns), None):
        initial_observation = await runner.initial_observation(tasks, with_turns.task)
        has_tools = bool(initial_observation.tools)

    findings += _check_logprobs(model, gaps_in_tree, logprob_gaps)
    failures = list(_check_failures(episodes))
    findings += failures or _check_signal(groups, measured)  # dropped episodes would explain a lack of signal
    if has_tools:
        findings += _check_calls(episodes, measured)
    findings += _check_truncation(episodes)
    findings += _check_memory(used_bytes, total_bytes)
    return findings, measured


def _with_advantages(
    groups: Sequence[Group], settings: Settings, advantage: AdvantageFunction | None
) -> tuple[list[Group], list[Finding]]:
    """The groups with their advantages. If the function fails, that is a finding, and the default takes its place."""
    try:
        return [with_advantages(group, settings, advantage) for group in groups], []
    except RollyardError as error:
        finding = Finding("advantage", "error", "the advantage function fails", str(error), "Correct the function")
        return [with_advantages(group, settings, centered) for group in groups], [finding]


def _check_logprobs(
    model: "LanguageModel", tree_gaps: Sequence[float], logprob_gaps: Sequence[float]
) -> Iterator[Finding]:
    """Report a model that cannot use prefix sharing, and log-probabilities that should agree but do not."""
    if model.needs_padding:
        message = "this model cannot share tokens in a tree when it trains"
        yield Finding("tree", "warning", message, str(model.why_padded), "Nothing is wrong, but it is slower")

    remedy = 'Do not train this model as it is: try dtype = "float32", or another model'
    comparisons = [
        ("tree", "the tree and the model's own pass disagree", tree_gaps),
        ("logprobs", "the sampler and the learner disagree", logprob_gaps),
    ]
    for check, message, gaps in comparisons:
        if excess := describe_excess(gaps, is_float32=model.is_float32):
            yield Finding(check, "error", message, excess, remedy)


def _check_failures(episodes: Sequence[EpisodeRecord]) -> Iterator[Finding]:
    """Report a reward function that failed. The model's episodes reach code that scripted ones do not."""
    if failed := [episode for episode in episodes if episode.outcome == "metric_failure"]:
        evidence = f"{len(failed)} of {len(episodes)} episodes; on task {failed[0].task}: {failed[0].error}"
        remedy = "Correct it: such episodes are dropped, so nothing is learned from them"
        yield Finding("rewards", "error", "a reward fails on the model's episodes", evidence, remedy)


def _check_signal(groups: Sequence[Group], measured: DryRunMeasurements) -> Iterator[Finding]:
    """Report a step that would teach nothing, or nothing about its main reward."""
    episodes = [episode for group in groups for episode in group]
    unequal = [group for group in groups if not group.has_equal_rewards]
    if unequal and not measured.groups_with_signal:
        yield Finding(
            "signal",
            "warning",
            "the advantage function gives no group any signal, so this step would teach nothing",
            f"it gives only zeros for the rewards {unequal[0].rewards}",
            "Correct the function",
        )
    elif not measured.groups_with_signal:
        rewards = sorted({f"{episode.reward:.3g}" for episode in episodes if episode.reward is not None})
        yield Finding(
            "signal",
            "warning",
            "no group has signal, so this step would teach nothing",
            f"within each group the rewards are equal: {', '.join(rewards) or 'all were dropped'}",
            "If the tasks are too hard, start from demonstrations or add worked examples; if too easy, add harder ones",
        )
    elif unearned := _unearned_main_reward(episodes):
        yield Finding(
            "signal",
            "warning",
            f'reward "{unearned}" is never earned, so this step would teach only the others',
            f"it is 0 in each of {len(episodes)} episodes",
            "See with `rollyard play` that a right answer earns it",
        )


def _unearned_main_reward(episodes: Sequence[EpisodeRecord]) -> str | None:
    """The name of a main reward function that is 0 in every episode, if there is one."""
    rewards = [item for episode in episodes for item in main_function_values(episode).items()]
    earned = {name for name, reward in rewards if reward.value != 0}
    # An episode with a fixed reward has no group rewards, so its own main reward may be a minor one.
    max_weight = max((reward.weight for _, reward in rewards), default=0)
    return next((name for name, reward in rewards if reward.weight == max_weight and name not in earned), None)


def _check_calls(episodes: Sequence[EpisodeRecord], measured: DryRunMeasurements) -> Iterator[Finding]:
    """Report a model that makes no tool calls, or hardly any that work."""
    if (measured.valid_calls or 0) >= _MIN_VALID_CALL_FRACTION:
        return
    errors = [call.error for episode in episodes for call in episode.calls if call.error]
    if errors:
        evidence = f"{measured.valid_calls:.0%} work; one got: {errors[0]}"
    else:
        evidence = f"{len(episodes)} episodes made no call"
    remedy = "Unless the tool itself is at fault, give two correct examples, or set sampling.tool_format"
    yield Finding("calls", "warning", "the model hardly ever makes a call that works", evidence, remedy)


def _check_truncation(episodes: Sequence[EpisodeRecord]) -> Iterator[Finding]:
    truncated = sum(episode.outcome == "token_limit" for episode in episodes)
    if truncated > len(episodes) / 2:
        evidence = f"{truncated} of {len(episodes)}"
        remedy = "Raise sampling.max_tokens or the limits, or ask for short replies"
        yield Finding("truncation", "warning", "most episodes run out of tokens", evidence, remedy)


def _check_memory(used_bytes: int, total_bytes: int) -> Iterator[Finding]:
    if used_bytes > _MAX_MEMORY_FRACTION * total_bytes:
        evidence = f"{used_bytes / 1e9:.1f} of {total_bytes / 1e9:.1f} GB"
        remedy = "Lower micro_batch_tokens or limits.tokens"
        yield Finding("memory", "warning", "a step takes nearly all the memory", evidence, remedy)
