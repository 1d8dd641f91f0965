"""The check of an environment's reference solution: it must earn full reward, and doing nothing must not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio

from rollyard.base.concurrency import gather
from rollyard.chat.messages import assistant_message
from rollyard.checks.player import Player
from rollyard.env.boundary.calls import call, guarded, raised_by
from rollyard.env.main_rewards import has_full_reward
from rollyard.env.outcomes import final_reward
from rollyard.env.session import LocalSession, LocalTaskSet
from rollyard.env.text import as_text
from rollyard.errors import Unavailable
from rollyard.records import Episode, EpisodeRecord, EpisodeResult, Finding, Missing

_MAX_CONCURRENT_TASKS = 4
"""A solution may compile a project, or build an image."""
_MAX_LISTED = 3
_MAX_REASON_CHARACTERS = 300


@dataclass(frozen=True)
class _Trial:
    """One task, played with its solution and with none."""

    solved: EpisodeRecord | None
    """None if the task has no solution."""
    untouched: EpisodeRecord


class _SolvingSession(LocalSession):
    """An episode in which a function acts in place of the policy, and of any agent."""

    async def play(self, task: int, solve: Callable[[Episode], Any] | None) -> EpisodeResult:
        await self.reset(task, task)
        text = ""
        if solve:
            job = partial(call, solve, self._episode, read=_read_reply, thread=self._worker)
            text = await guarded("the solution", self._timeout, job)
        reply = assistant_message(text)
        self.record_usage(reply, None)
        observation = await self.step(reply)
        return await self.finish(observation.outcome or "completed")


async def check_solutions(player: Player, tasks: Sequence[int]) -> list[Finding]:
    """Try the solution on each of the tasks. Only an environment in this process can have one."""
    task_set = player.tasks
    if not isinstance(task_set, LocalTaskSet) or not task_set.environment.solution:
        return []
    if not (task_set.environment.rewards or task_set.environment.world):  # group rewards cannot judge one episode
        return []
    limiter = anyio.Semaphore(_MAX_CONCURRENT_TASKS)

    async def try_task(task: int) -> _Trial:
        async with limiter:
            solved = await _play(task_set, task, task_set.environment.solution)
            untouched = await _play(task_set, task, None)
        assert untouched
        player.episode_count += 2 if solved else 1
        return _Trial(solved, untouched)

    trials = await gather(partial(try_task, task) for task in tasks)
    findings = []
    if failed := [trial.solved for trial in trials if trial.solved and not has_full_reward(trial.solved)]:
        message = "the reference solution does not earn full reward"
        remedy = "Correct the solution or the reward (declare its max, if that is not 1), or take those tasks out"
        findings.append(Finding("solution", "error", message, _evidence(failed, len(trials)), remedy))
    if passed := [trial.untouched for trial in trials if has_full_reward(trial.untouched)]:
        message = "doing nothing earns full reward"
        remedy = "Add a test that fails until the task is done, or take those tasks out"
        findings.append(Finding("solution", "error", message, _evidence(passed, len(trials)), remedy))
    if unsolved := [trial.untouched.task for trial in trials if not trial.solved]:
        message = "some tasks have no reference solution, so nothing shows that they can be passed"
        evidence = f"{len(unsolved)} of {len(trials)} tasks, such as task {unsolved[0]}"
        findings.append(Finding("solution", "warning", message, evidence, "Add one, or try them with `rollyard play`"))
    return findings


async def _play(tasks: LocalTaskSet, task: int, solve: Callable[[Episode], Any] | None) -> EpisodeRecord | None:
    """Play a task with a solution, or with none. Returns None if the solution says that it has none for this task."""
    dropped = EpisodeRecord(env=tasks.name, task=task, seed=task, outcome="environment_failure", reward=None)
    session = _SolvingSession(tasks)
    try:
        result = await session.play(task, solve)
    except Unavailable as error:
        if error.__cause__ and isinstance(raised_by(error.__cause__), NotImplementedError) and solve:
            return None
        return replace(dropped, error=str(error))
    finally:
        with anyio.CancelScope(shield=True):
            await session.close()
    final = final_reward(result.outcome, result.reward_values, tasks.settings.rewards)
    return replace(
        dropped, outcome=final.outcome, reward=final.reward, error=final.error, reward_values=result.reward_values
    )


def _read_reply(value: Any) -> str:
    return "" if value is None else as_text(value)


def _evidence(episodes: Sequence[EpisodeRecord], task_count: int) -> str:
    lines = [f"task {episode.task}: {_describe(episode)}" for episode in episodes[:_MAX_LISTED]]
    return "\n".join([f"{len(episodes)} of {task_count} tasks", *lines])


def _describe(episode: EpisodeRecord) -> str:
    """Why an episode was not scored, or else each of its rewards, with the end of its reason."""
    if episode.error or episode.outcome != "completed":
        return episode.error or episode.outcome
    parts = []
    for name, reward in episode.reward_values.items():
        if not isinstance(reward.value, Missing):
            reason = f" ({reward.why[-_MAX_REASON_CHARACTERS:]})" if reward.why else ""
            parts.append(f"{name} gave {reward.value:g}{reason}")
    return "; ".join(parts)
