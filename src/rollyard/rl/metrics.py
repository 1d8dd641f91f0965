"""Summaries of episodes: the report of an evaluation, and the metrics of a training step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean, quantiles
from typing import Any

from rollyard.records import Call, EpisodeRecord, Group, Report, ToolUse, Turn
from rollyard.rl.callbacks import failure_cause
from rollyard.rl.estimates import values_by_reward
from rollyard.rl.training.updates import UpdateMetrics

_MAX_REPORTED_ERRORS = 5
_EVALUATION_ONLY_FIELDS = ("env", "step", "interval", "pass_at", "loss", "pass_all", "by", "id")


def summarise(episodes: Sequence[EpisodeRecord], *, env: str | None = None, step: int | None = None) -> Report:
    """Report the episodes' mean rewards, outcomes, tool use and commonest errors."""
    calls_by_tool = defaultdict(list)
    for episode in episodes:
        for call in episode.calls:
            calls_by_tool[call.name].append(call)
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    causes = Counter(failure_cause(episode) for episode in episodes if episode.error)
    return Report(
        episodes=len(episodes),
        dropped=len(episodes) - len(rewards),
        reward=fmean(rewards) if rewards else None,
        rewards={name: fmean(values) for name, values in values_by_reward(episodes).items()},
        outcomes=dict(Counter(episode.outcome for episode in episodes)),
        tools={name: _tool_use(calls) for name, calls in calls_by_tool.items()},
        errors=dict(causes.most_common(_MAX_REPORTED_ERRORS)),
        env=env,
        step=step,
    )


def step_metrics(
    step: int,
    version: int,
    groups: Sequence[Group],
    stale: Sequence[Group],
    update: UpdateMetrics,
    *,
    sampling_seconds: float,
    training_seconds: float,
) -> dict[str, Any]:
    """The metrics of one RL step.

    Stale groups appear only in the counts of `fates`, since they will be played again.
    """
    episodes = [episode for group in groups for episode in group]
    turns = [turn for episode in episodes for turn in episode.turns]
    logprobs = [logprob for turn in turns if turn.tokens for logprob in turn.tokens.logprobs]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    episodes_by_env = defaultdict(list)
    for episode in episodes:
        episodes_by_env[episode.env].append(episode)
    return {
        "step": step,
        "seconds": sampling_seconds + training_seconds,
        "sampling_seconds": sampling_seconds,
        "training_seconds": training_seconds,
        "environment_seconds": max(episode.seconds for episode in episodes),
        **_summary_metrics(episodes),
        "reward_range": [min(rewards), max(rewards)] if rewards else None,
        "reward_quartiles": quantiles(rewards, n=4, method="inclusive") if len(rewards) > 1 else None,
        "groups": len(groups),
        "groups_with_signal": sum(group.has_signal for group in groups),
        "envs": {env: _summary_metrics(env_episodes) for env, env_episodes in episodes_by_env.items()},
        "fates": dict(Counter(episode.fate for group in (*groups, *stale) for episode in group)),
        "version": version,
        "staleness": fmean(group.staleness(version) for group in groups),
        "retries": sum(episode.retries for episode in episodes),
        "turns": len(turns),
        "sampled_tokens": len(logprobs),
        "entropy": -fmean(logprobs) if logprobs else None,
        **_teacher_metrics(turns),
        **asdict(update),
    }


def _summary_metrics(episodes: Sequence[EpisodeRecord]) -> dict[str, Any]:
    """The episodes' report as a dict, without the fields that only an evaluation has."""
    report = asdict(summarise(episodes))
    return {key: value for key, value in report.items() if key not in _EVALUATION_ONLY_FIELDS}


def _teacher_metrics(turns: Sequence[Turn]) -> dict[str, float]:
    """An estimate of KL(policy || teacher) per token, if there is a teacher."""
    differences = [
        sampled_logprob - teacher_logprob
        for turn in turns
        if turn.tokens and turn.teacher_logprobs
        for sampled_logprob, teacher_logprob in zip(turn.tokens.logprobs, turn.teacher_logprobs, strict=True)
    ]
    return {"teacher_kl": fmean(differences)} if differences else {}


def _tool_use(calls: Sequence[Call]) -> ToolUse:
    return ToolUse(
        calls=len(calls),
        failures=sum(bool(call.error) for call in calls),
        seconds=sum(call.seconds for call in calls),
    )
