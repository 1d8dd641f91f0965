"""Running an environment's rewards again, on episodes of which only the transcripts are left."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NoReturn

from rollyard.config import RewardRules
from rollyard.env.boundary.calls import AuthorError
from rollyard.env.environment import WORLD_REWARD, Environment
from rollyard.env.group_rewards import compute_group_reward
from rollyard.env.outcomes import final_reward, rule_for
from rollyard.env.rewards import Reward, compute_reward, failure_value, timeout_value
from rollyard.env.session import token_count
from rollyard.env.task_rows import NOT_STORED, TaskFinder, row_of
from rollyard.env.tasks import Task
from rollyard.errors import InputError, RollyardError, Unavailable, message_of
from rollyard.records import EpisodeRecord, EpisodeSnapshot, Group, Message, Outcome, RewardValue


class _TranscriptEpisode:
    """The `Episode` that a reward is given. It notes any use of what is gone, which the reward may well catch."""

    def __init__(self, task: Task, seed: int, snapshot: EpisodeSnapshot, *, has_world: bool) -> None:
        self.task = task
        self.messages = snapshot.messages
        self.reply = snapshot.reply
        self.calls = snapshot.calls
        self.sampled_tokens_by_turn = snapshot.sampled_tokens_by_turn
        self.sampled_tokens = sum(snapshot.sampled_tokens_by_turn)
        self.missed: str | None = None
        self._rng = Random(seed)
        self._has_world = has_world

    @property
    def world(self) -> Any:
        return self._miss("world") if self._has_world else None

    @property
    def sandbox(self) -> NoReturn:
        self._miss("sandbox")

    @property
    def rng(self) -> Random:
        return self._miss("rng, from which the world has drawn") if self._has_world else self._rng

    def _miss(self, what: str) -> NoReturn:
        self.missed = what
        raise RollyardError(f"a stored episode has no {what}")


@dataclass(frozen=True)
class Rescorer:
    """Grades stored groups with an environment's rewards as they now are. Constraints are not checked again."""

    environment: Environment
    tasks: TaskFinder
    rules: RewardRules
    timeout: float
    keep: Collection[str]
    """The rewards that are not run, and keep their stored values. That of a world's steps always does."""

    async def rescore(self, group: Group) -> Group:
        """Raises `InputError` if a reward needs more than the transcript, or if the group's task is not known."""
        played = [episode for episode in group if _was_played_to_the_end(episode)]
        if not played:
            return Group(self._finished(episode, episode.outcome, episode.grades, episode.error) for episode in group)
        task = await self.tasks.find(played[0], self.timeout)
        rescored = [await self._with_own_rewards(episode, task) for episode in group]
        return Group(await self._with_group_rewards(rescored, task))

    async def _with_own_rewards(self, episode: EpisodeRecord, task: Task) -> EpisodeRecord:
        outcome = _outcome_before_rewards(episode)
        if not _was_played_to_the_end(episode):
            return self._finished(episode, episode.outcome, episode.grades, episode.error)
        snapshot = copy.deepcopy(self._snapshot(episode))
        has_world = bool(self.environment.world or self.environment.openenv)
        changed = episode.changed_fields or {}
        if lost := [name for name, value in changed.items() if value == NOT_STORED]:
            raise InputError(f'the environment set the task\'s "{lost[0]}" to something that could not be stored')
        view = _TranscriptEpisode(copy.deepcopy(Task(task | changed)), episode.seed, snapshot, has_world=has_world)
        episode = replace(episode, row=row_of(task))
        grades = {}
        needs = {}
        for reward in self.environment.rewards:
            try:
                grades[reward.name] = await self._value(reward, episode, view)
            except Unavailable as error:
                if rule_for(outcome, self.rules) == "score" and not view.missed:
                    return self._finished(episode, "environment_failure", episode.grades, str(error))
            if view.missed:
                needs[reward.name] = view.missed
                view.missed = None
        if needs:
            raise _needs_more_than_transcript(needs)
        if WORLD_REWARD in episode.grades:
            grades[WORLD_REWARD] = episode.grades[WORLD_REWARD]
        return self._finished(episode, outcome, grades)

    async def _value(self, reward: Reward, episode: EpisodeRecord, view: _TranscriptEpisode) -> RewardValue:
        if reward.name in self.keep:
            return _stored_value(reward, episode)
        try:
            return await compute_reward(reward, view, None, self.timeout)
        except TimeoutError:
            return timeout_value(reward, self.timeout)
        except AuthorError as error:
            if isinstance(error.raised, Unavailable):
                raise Unavailable(message_of(error.raised)) from None
            return failure_value(reward, error)

    async def _with_group_rewards(self, episodes: Sequence[EpisodeRecord], task: Task) -> list[EpisodeRecord]:
        """Add the group rewards to the episodes that take part: those that were scored by their own rewards."""
        members = [episode for episode in episodes if rule_for(episode.outcome, self.rules) == "score"]
        if not (members and self.environment.group_rewards):
            return list(episodes)
        snapshots = [self._snapshot(episode) for episode in members]
        grades = [dict(episode.grades) for episode in members]
        try:
            for reward in self.environment.group_rewards:
                values = await compute_group_reward(reward, task, members[0].seed, snapshots, self.timeout)
                for episode_grades, value in zip(grades, values, strict=True):
                    episode_grades[reward.name] = value
            scored = [self._finished(each, each.outcome, new) for each, new in zip(members, grades, strict=True)]
        except Unavailable as error:
            cause = f"the group could not be scored: {error}"
            scored = [self._finished(each, "environment_failure", each.grades, cause) for each in members]
        by_identity = {id(member): episode for member, episode in zip(members, scored, strict=True)}
        return [by_identity.get(id(episode), episode) for episode in episodes]

    def _snapshot(self, episode: EpisodeRecord) -> EpisodeSnapshot:
        """A stored episode as rewards see one: without the environment's examples."""
        messages = episode.messages if self.environment.agent else without_examples(episode)
        reply = episode.reply
        if reply is None:
            reply = episode.turns[-1].message["content"] if episode.turns else ""
        numbers = {name: grade.value for name, grade in episode.grades.items() if isinstance(grade.value, float)}
        lengths = [token_count(turn.message, turn.usage) for turn in episode.turns]
        return EpisodeSnapshot(messages, reply, episode.calls, lengths, numbers)

    def _finished(
        self, episode: EpisodeRecord, outcome: Outcome, grades: dict[str, RewardValue], error: str | None = None
    ) -> EpisodeRecord:
        final = final_reward(outcome, grades, self.rules)
        return replace(episode, outcome=final.outcome, reward=final.reward, error=error or final.error, grades=grades)


def without_examples(episode: EpisodeRecord) -> list[Message]:
    """An episode's system message, if it has one, and all that follows its preamble."""
    if episode.by_agent:  # its preamble is only what came before its last user message
        return list(episode.messages)
    preamble = episode.messages[: episode.preamble_length]
    system = [message for message in preamble[:1] if message["role"] == "system"]
    return [*system, *episode.messages[episode.preamble_length :]]


def _was_played_to_the_end(episode: EpisodeRecord) -> bool:
    """Whether the transcript is whole. A judge that was down fails an episode only after that."""
    return _outcome_before_rewards(episode) != "environment_failure"


def _outcome_before_rewards(episode: EpisodeRecord) -> Outcome:
    if episode.ended_by:
        return episode.ended_by
    if episode.outcome != "metric_failure":
        return episode.outcome
    return "token_limit" if any(turn.cut for turn in episode.turns) else "completed"  # the first release did not say


def _stored_value(reward: Reward, episode: EpisodeRecord) -> RewardValue:
    if reward.name not in episode.grades:
        raise InputError(f'reward "{reward.name}" cannot be kept: the stored episodes have no such reward')
    return replace(episode.grades[reward.name], weight=reward.weight, max=reward.max)


def _needs_more_than_transcript(needs: dict[str, str]) -> InputError:
    uses = "; ".join(f'reward "{name}" uses the episode\'s {what}' for name, what in needs.items())
    flags = " ".join(f"--keep {name}" for name in needs)
    return InputError(f"{uses}, which is not stored. Evaluate again, or keep the stored values with {flags}")
