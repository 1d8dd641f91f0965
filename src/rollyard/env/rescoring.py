"""Running an environment's rewards again, on episodes of which only the transcripts are left."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NoReturn

from rollyard.config import RewardRules
from rollyard.env.boundary.calls import AuthorError
from rollyard.env.environment import WORLD_REWARD, Environment
from rollyard.env.group_rewards import compute_group_rewards
from rollyard.env.outcomes import final_reward, rule_for
from rollyard.env.rewards import Reward, compute_reward, failure_value, numbers_of
from rollyard.env.session import token_count
from rollyard.env.task_fields import NOT_STORED, TaskFinder, fields_of
from rollyard.env.tasks import Task
from rollyard.errors import InputError, RollyardError, Unavailable, message_of
from rollyard.records import EpisodeRecord, EpisodeSnapshot, Group, Message, Outcome, RewardValue


class _TranscriptEpisode:
    """A stored episode as the `Episode` that a reward is given.

    Using a part that was not stored raises an error. Since the reward may catch that, the part is also recorded.
    """

    def __init__(self, task: Task, seed: int, snapshot: EpisodeSnapshot, *, has_world: bool) -> None:
        self.task = task
        self.messages = snapshot.messages
        self.reply = snapshot.reply
        self.calls = snapshot.calls
        self.sampled_tokens_by_turn = snapshot.sampled_tokens_by_turn
        self.sampled_tokens = sum(snapshot.sampled_tokens_by_turn)
        self.unstored_part: str | None = None
        """The part that a reward has tried to use, if any."""
        self._rng = Random(seed)
        self._has_world = has_world

    @property
    def world(self) -> Any:
        return self._refuse("world") if self._has_world else None

    @property
    def sandbox(self) -> NoReturn:
        self._refuse("sandbox")

    @property
    def rng(self) -> Random:
        return self._refuse("rng, from which the world has drawn") if self._has_world else self._rng

    def _refuse(self, part: str) -> NoReturn:
        self.unstored_part = part
        raise RollyardError(f"a stored episode has no {part}")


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
            return Group(
                self._finished(episode, episode.outcome, episode.reward_values, episode.error) for episode in group
            )
        task = await self.tasks.find(played[0], self.timeout)
        rescored = [await self._with_own_rewards(episode, task) for episode in group]
        return Group(await self._with_group_rewards(rescored, task))

    async def _with_own_rewards(self, episode: EpisodeRecord, task: Task) -> EpisodeRecord:
        outcome = _outcome_before_rewards(episode)
        if not _was_played_to_the_end(episode):
            return self._finished(episode, episode.outcome, episode.reward_values, episode.error)
        snapshot = copy.deepcopy(self._snapshot(episode))
        has_world = bool(self.environment.world or self.environment.openenv)
        changed = episode.changed_fields or {}
        if lost := [name for name, value in changed.items() if value == NOT_STORED]:
            raise InputError(f'the environment set the task\'s "{lost[0]}" to something that could not be stored')
        view = _TranscriptEpisode(copy.deepcopy(Task(task | changed)), episode.seed, snapshot, has_world=has_world)
        episode = replace(episode, task_fields=fields_of(task))
        reward_values = {}
        needs = {}
        for reward in self.environment.rewards:
            try:
                reward_values[reward.name] = await self._value(reward, episode, view)
            except Unavailable as error:
                if self._is_scored(outcome) and not view.unstored_part:
                    return self._finished(episode, "environment_failure", episode.reward_values, str(error))
            if view.unstored_part:
                needs[reward.name] = view.unstored_part
                view.unstored_part = None
        if needs:
            raise _needs_more_than_transcript(needs)
        if WORLD_REWARD in episode.reward_values:
            reward_values[WORLD_REWARD] = episode.reward_values[WORLD_REWARD]
        return self._finished(episode, outcome, reward_values)

    async def _value(self, reward: Reward, episode: EpisodeRecord, view: _TranscriptEpisode) -> RewardValue:
        if reward.name in self.keep:
            return _stored_value(reward, episode)
        try:
            return await compute_reward(reward, view, None, self.timeout)
        except AuthorError as error:
            if isinstance(error.raised, Unavailable):
                raise Unavailable(message_of(error.raised)) from None
            return failure_value(reward, error)

    async def _with_group_rewards(self, episodes: Sequence[EpisodeRecord], task: Task) -> list[EpisodeRecord]:
        """Add the group rewards to the episodes that take part: those that were scored by their own rewards."""
        members = [episode for episode in episodes if self._is_scored(episode.outcome)]
        if not (members and self.environment.group_rewards):
            return list(episodes)
        scored = iter(await self._score_group(members, task))
        return [next(scored) if self._is_scored(episode.outcome) else episode for episode in episodes]

    async def _score_group(self, members: Sequence[EpisodeRecord], task: Task) -> list[EpisodeRecord]:
        rewards = self.environment.group_rewards
        snapshots = [self._snapshot(episode) for episode in members]
        try:
            values = await compute_group_rewards(rewards, task, members[0].seed, snapshots, self.timeout)
        except Unavailable as error:
            cause = f"the group could not be scored: {error}"
            return [self._finished(episode, "environment_failure", episode.reward_values, cause) for episode in members]
        return [
            self._finished(episode, episode.outcome, episode.reward_values | group_values)
            for episode, group_values in zip(members, values, strict=True)
        ]

    def _is_scored(self, outcome: Outcome) -> bool:
        return rule_for(outcome, self.rules) == "score"

    def _snapshot(self, episode: EpisodeRecord) -> EpisodeSnapshot:
        """A stored episode as rewards see one: without the environment's examples."""
        messages = episode.messages if self.environment.agent else without_examples(episode)
        reply = episode.reply
        if reply is None:
            reply = episode.turns[-1].message["content"] if episode.turns else ""
        lengths = [token_count(turn.message, turn.usage) for turn in episode.turns]
        return EpisodeSnapshot(messages, reply, episode.calls, lengths, numbers_of(episode.reward_values))

    def _finished(
        self, episode: EpisodeRecord, outcome: Outcome, reward_values: dict[str, RewardValue], error: str | None = None
    ) -> EpisodeRecord:
        final = final_reward(outcome, reward_values, self.rules)
        return replace(
            episode, outcome=final.outcome, reward=final.reward, error=error or final.error, reward_values=reward_values
        )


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
    if episode.session_outcome:
        return episode.session_outcome
    if episode.outcome != "metric_failure":
        return episode.outcome
    # An episode of format 1 does not say, so its outcome is guessed.
    return "token_limit" if any(turn.is_truncated for turn in episode.turns) else "completed"


def _stored_value(reward: Reward, episode: EpisodeRecord) -> RewardValue:
    if reward.name not in episode.reward_values:
        raise InputError(f'reward "{reward.name}" cannot be kept: the stored episodes have no such reward')
    return replace(episode.reward_values[reward.name], weight=reward.weight, max=reward.max)


def _needs_more_than_transcript(needs: dict[str, str]) -> InputError:
    uses = "; ".join(f'reward "{name}" uses the episode\'s {what}' for name, what in needs.items())
    flags = " ".join(f"--keep {name}" for name in needs)
    return InputError(f"{uses}, which is not stored. Evaluate again, or keep the stored values with {flags}")
