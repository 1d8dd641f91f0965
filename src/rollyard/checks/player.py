"""Playing and recording the episodes of the checks that need no model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeAlias

from rollyard.base.concurrency import gather
from rollyard.checks.moves import MovesPolicy
from rollyard.checks.scripted_policies import TOOL_EXPLORER, ScriptedPolicy
from rollyard.config import RewardRules
from rollyard.env.environment import WORLD_REWARD, Environment
from rollyard.env.outcomes import final_reward
from rollyard.env.session import LocalTaskSet
from rollyard.errors import Unavailable
from rollyard.protocols.openenv.remote_session import RemoteTaskSet
from rollyard.records import EpisodeRecord, Group, InitialObservation, TaskSet
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner, initial_observation_of
from rollyard.rl.rollout.groups import with_group_rewards

AnyTaskSet: TypeAlias = LocalTaskSet | RemoteTaskSet
NamedPolicy: TypeAlias = ScriptedPolicy | MovesPolicy

SAMPLED_TASKS = 12
_ENDLESS_TASK_RANGE = 100
"""An endless task set is sampled from this many of its first tasks."""
_RETRY_DELAYS = (0.2,)


class Player:
    """Plays scripted policies on an environment's tasks, and keeps the episodes. Each is seeded by its task's index."""

    def __init__(self, tasks: AnyTaskSet, rules: RewardRules, system_prompt: str | None) -> None:
        self.tasks = tasks
        self.rules = rules
        self._system_prompt = system_prompt
        sample_size = min(tasks.size or SAMPLED_TASKS, SAMPLED_TASKS)
        self.sampled_tasks = Random(0).sample(range(tasks.size or _ENDLESS_TASK_RANGE), sample_size)
        self.played: list[tuple[NamedPolicy, EpisodeRecord]] = []
        """The episodes that were played with the run's own limits and rules."""
        self.episode_count = 0
        self.is_repeatable = True
        """Whether the same task, seed and replies have always got the same messages."""
        self.noisy_rewards: set[str] = set()
        """The names of the reward functions that have given two values for the same episode."""
        self.has_main_group_reward = False
        """Whether a group reward weighs as much as any other. Then a single episode's reward says little."""

    @property
    def environment(self) -> Environment | None:
        """The environment's definition, if it runs in this process."""
        return self.tasks.environment if isinstance(self.tasks, LocalTaskSet) else None

    @property
    def is_game(self) -> bool:
        """Whether the policy acts on a world: one has tools, or a step has been seen to give a reward."""
        if self.environment and (self.environment.world_functions or self.environment.openenv):
            return True
        return any(WORLD_REWARD in episode.reward_values for _, episode in self.played)

    @property
    def has_user(self) -> bool:
        """Whether an episode so far has had a simulated user."""
        return any(episode.simulated_user_from is not None for _, episode in self.played)

    async def play(self, policy: NamedPolicy, task: int, tasks: AnyTaskSet | None = None) -> EpisodeRecord:
        """Play and record one episode, without group rewards. `tasks` may come from another copy of the environment."""
        episode = await self._run(policy, tasks or self.tasks, task, self.rules)
        self.played.append((policy, episode))
        return episode

    async def play_all(self, policies: Iterable[NamedPolicy], tasks: Iterable[int]) -> list[EpisodeRecord]:
        """Play each policy on each task, concurrently."""
        task_list = list(tasks)
        return await gather(partial(self.play, policy, task) for policy in policies for task in task_list)

    async def play_with_turn_limit(self, turns: int, policy: NamedPolicy, task: int) -> EpisodeRecord:
        """Play an episode with another turn limit, at which it is scored. It is not recorded."""
        settings = self.tasks.settings
        rules = self.rules.model_copy(update={"turn_limit": "score"})
        limits = settings.limits.model_copy(update={"turns": turns})
        tasks = replace(self.tasks, settings=settings.model_copy(update={"limits": limits, "rewards": rules}))
        return await self._run(policy, tasks, task, rules)

    async def score_group(self, episodes: Sequence[EpisodeRecord]) -> Group:
        """Add the group rewards to episodes of one task that were played here, as if they were a group."""
        runner = self._runner(TOOL_EXPLORER, self.rules)  # scoring does not use the policy
        spec: GroupSpec[TaskSet] = GroupSpec(self.tasks, episodes[0].task, episodes[0].seed)
        return await with_group_rewards(runner, spec, episodes)

    async def initial_observation(self, task: int) -> InitialObservation | None:
        """How a task begins, or None if it fails to. The episodes report such a failure."""
        try:
            return await initial_observation_of(self.tasks, task, self._system_prompt)
        except Unavailable:
            return None

    def episodes_of_moves(self) -> list[EpisodeRecord]:
        """The recorded episodes that made moves or plainly quit. Junk is left out, as its rewards may be extreme."""
        return [episode for policy, episode in self.played if isinstance(policy, MovesPolicy)]

    def noiseless_reward(self, episode: EpisodeRecord) -> float:
        """An episode's reward without the noisy reward functions, for comparisons. NaN if it was dropped."""
        steady = {name: value for name, value in episode.reward_values.items() if name not in self.noisy_rewards}
        reward = final_reward(episode.outcome, steady, self.rules).reward
        return math.nan if reward is None else round(reward, 9)

    async def _run(self, policy: NamedPolicy, tasks: AnyTaskSet, task: int, rules: RewardRules) -> EpisodeRecord:
        self.episode_count += 1
        return await self._runner(policy, rules).play(GroupSpec(tasks, task, task), 0)

    def _runner(self, policy: NamedPolicy, rules: RewardRules) -> LocalRolloutRunner:
        return LocalRolloutRunner(policy, rules, self._system_prompt, retry_delays=_RETRY_DELAYS)


def ended_at_reset(episode: EpisodeRecord) -> bool:
    return not episode.turns and episode.outcome != "environment_failure"


def world_reward(episode: EpisodeRecord) -> float:
    """The sum of the rewards of an episode's steps."""
    reward_value = episode.reward_values.get(WORLD_REWARD)
    return reward_value.value if reward_value and isinstance(reward_value.value, float) else 0


def responses(episode: EpisodeRecord) -> list[str]:
    """The texts with which the environment answered the policy's replies."""
    if not episode.turns:
        return []
    from_first_reply = episode.messages[episode.turns[0].position :]
    return [message.get("content") or "" for message in from_first_reply if message["role"] != "assistant"]
