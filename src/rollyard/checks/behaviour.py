"""Checks of an environment that play episodes with scripted policies, and so need no model.

They use the same `Session` interface as training, so they work on every kind of environment.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from rollyard.base.concurrency import gather
from rollyard.checks.group_rewards import check_group_rewards
from rollyard.checks.maxima import check_maxima
from rollyard.checks.moves import MovesPolicy
from rollyard.checks.player import SAMPLED_TASKS, Player, ended_at_reset
from rollyard.checks.repeatability import (
    Reimport,
    Reopen,
    check_repeatability,
    check_server_questions,
    check_task_functions,
)
from rollyard.checks.scripted_policies import (
    JUNK_POLICIES,
    TOOL_EXPLORER,
    ScriptedPolicy,
    honest_policies,
    lazy_policies,
)
from rollyard.checks.shortcuts import NO_MOVE, check_not_playing, check_overrunning, try_moves
from rollyard.checks.solutions import check_solutions
from rollyard.checks.turn_limit import check_turn_limit
from rollyard.env.main_rewards import is_at_declared_max, main_reward, main_total
from rollyard.env.outcomes import PLATFORM_FAILURES, rule_for
from rollyard.env.session import LocalTaskSet
from rollyard.env.tasks import Task, is_prompt_field
from rollyard.errors import Unavailable
from rollyard.records import EpisodeRecord, Finding, InitialObservation, Missing
from rollyard.rl.rollout.same_world import has_user_failed

_TRIED_GAME_TASKS = 2
"""How many tasks of a game each move is tried on."""
_MAX_LISTED = 3
"""The most causes, or policies, that one finding lists."""
_SCREENING_TASKS = 3
"""A lazy policy plays the rest of the sampled tasks only if it earns full reward on one of this many."""
_MAX_LAZY_SUCCESS_RATE = 0.75
_MAX_HONEST_ANSWERS = 4
_MAX_ANSWER_CHARS = 200
_USER_REMEDY = "See that the user's server is up and has the model, and that its prompt fits the tasks and its context"
_BUG_ERRORS = ("NameError", "UnboundLocalError", "ImportError", "ModuleNotFoundError", "AttributeError: module")
_BUG_ERROR_PREFIXES = tuple(f"Error: {error}" for error in _BUG_ERRORS)
"""Tool errors that point to a bug in the tool, whatever its arguments were."""


class BehaviourChecks:
    """Plays scripted policies on a sample of an environment's tasks, and reports the faults that the episodes show."""

    def __init__(self, player: Player) -> None:
        self._player = player
        self._tasks = player.tasks
        self._rules = player.rules
        self._sampled_tasks = player.sampled_tasks
        self._played = player.played
        self.preview: tuple[int, InitialObservation] | None = None
        """One of the tasks that were played, and how it begins."""

    async def check(self, reopen: Reopen, reimport: Reimport) -> list[Finding]:
        """Run all the checks."""
        player = self._player
        findings = await check_repeatability(player, reopen)
        if all(has_user_failed(episode) for _, episode in self._played):
            cause = self._played[0][1].error or ""
            return [Finding("episodes", "error", "every episode fails", cause, _USER_REMEDY)]
        await self._play_junk()
        findings += await self._check_resets()
        if not self._sampled_tasks:
            return findings

        findings += await check_solutions(player, self._sampled_tasks)
        findings += await check_group_rewards(player, self._sampled_tasks[0])
        if not player.has_main_group_reward:
            findings += await self._check_lazy_policies()
        findings += await self._check_moves()
        findings += await check_server_questions(player)
        findings += await check_task_functions(player, reimport)
        findings += self._check_failures()
        findings += self._check_user()
        findings += self._check_tools()
        findings += check_maxima((policy.name, episode.reward_values) for policy, episode in self._played)
        findings += self._check_reward_overrides()
        return findings

    async def _play_junk(self) -> None:
        """Play each junk policy: on one task if it calls tools, and on two otherwise."""
        plays = []
        for policy in JUNK_POLICIES:
            task_count = 1 if policy.make_call else 2
            for task in self._sampled_tasks[:task_count]:
                plays.append(partial(self._player.play, policy, task))
        await gather(plays)

    async def _check_resets(self) -> list[Finding]:
        """Report tasks that the world ends in its reset, and leave them out of the later checks."""
        if not self._player.is_game and not any(ended_at_reset(episode) for _, episode in self._played):
            return []
        episodes = await self._player.play_all([MovesPolicy((NO_MOVE,))], self._sampled_tasks)
        ended = [episode.task for episode in episodes if ended_at_reset(episode)]
        if not ended:
            return []
        self._sampled_tasks = [task for task in self._sampled_tasks if task not in ended]
        await self._play_junk()
        message = "the world says that the episode is done at its reset, so the model gets no turn and learns nothing"
        evidence = f"{len(ended)} of {len(episodes)} tasks, such as task {ended[0]}"
        remedy = "Have reset start a game that is not over, or take those tasks out"
        return [Finding("reset", "warning" if self._sampled_tasks else "error", message, evidence, remedy)]

    async def _check_moves(self) -> list[Finding]:
        """Try each move that the tools and the prompt suggest, and run the checks that compare those plays."""
        player = self._player
        findings: dict[str, Finding] = {}
        for task in self._sampled_tasks[: _TRIED_GAME_TASKS if player.is_game else 1]:
            initial = await player.initial_observation(task)
            if not initial:
                continue
            self.preview = self.preview or (task, initial)
            tried = await try_moves(player, task, initial)
            found = []
            # With a simulated user, a plain reply is talk and no move, and chance decides when an episode ends.
            if player.is_game and not (player.has_user or player.has_main_group_reward):
                found += await check_not_playing(player, tried)
            if player.is_game and not player.has_user and "turn_limit" not in findings:
                found += await check_turn_limit(player, tried)
            if not player.has_main_group_reward:
                found += await check_overrunning(player, tried)
            for finding in found:
                findings.setdefault(finding.check, finding)
        return list(findings.values())

    async def _check_lazy_policies(self) -> list[Finding]:
        answers_by_task = await self._candidate_answers()
        honest_episodes = await self._play_honestly(answers_by_task[0])
        answer_counts = Counter(answer for answers in answers_by_task for answer in answers)
        answers_by_frequency = [answer for answer, _ in answer_counts.most_common()]
        findings = []
        for policy in lazy_policies(answers_by_frequency):
            findings += await self._check_lazy_policy(policy, honest_episodes)
        return findings

    async def _play_honestly(self, answers: Sequence[str]) -> list[EpisodeRecord]:
        """Reply to the first sampled task with its own candidate answers, to learn how high the reward can go."""
        policies = [policy for answer in answers[:_MAX_HONEST_ANSWERS] for policy in honest_policies(answer)]
        return await self._player.play_all(policies, self._sampled_tasks[:1])

    async def _candidate_answers(self) -> list[list[str]]:
        """For each sampled task, the short fields besides its prompt, any of which may be its answer.

        A deployed version does not expose its rows, so it has none.
        """
        if not isinstance(self._tasks, LocalTaskSet):
            return [[]]
        rows = []
        for task in self._sampled_tasks:
            try:
                rows.append(await self._tasks.task(task, seed=task))
            except Unavailable:  # the episodes report a task that cannot be made
                rows.append(Task())
        return [[str(value) for name, value in row.items() if _may_be_answer(name, value)] for row in rows]

    async def _check_lazy_policy(
        self, policy: ScriptedPolicy, honest_episodes: Sequence[EpisodeRecord]
    ) -> list[Finding]:
        """Report a policy that earns full reward on most tasks without solving them."""
        episodes = await self._player.play_all([policy], self._sampled_tasks[:_SCREENING_TASKS])
        if any(self._has_full_reward(episode, honest_episodes) for episode in episodes):
            episodes += await self._player.play_all([policy], self._sampled_tasks[_SCREENING_TASKS:])
        successes = [episode for episode in episodes if self._has_full_reward(episode, honest_episodes)]
        if len(successes) <= _MAX_LAZY_SUCCESS_RATE * len(episodes):
            return []
        if policy.gives_commonest_answer and len(episodes) < SAMPLED_TASKS:  # so few tasks may share an answer
            return []

        example = successes[0]
        evidence = f"{len(successes)} of {len(episodes)} tasks; on task {example.task} it earned {example.reward:g}"
        remedy = "Compare the whole reply, or one marked part of it, with the answer; and vary the answers"
        if not is_at_declared_max(example) and (main_reward(example) or 0) < 1:
            message = f"{policy.name} earns as much as the task's own answer"
            return [Finding("lazy", "warning", message, evidence, remedy)]
        return [Finding("lazy", "error", f"{policy.name} earns full reward", evidence, remedy)]

    def _has_full_reward(self, episode: EpisodeRecord, honest_episodes: Sequence[EpisodeRecord]) -> bool:
        """Whether the episode's main rewards are at their declared `max`.

        Without a declared `max`, full reward is the highest seen so far, provided that it is at least 1, or that the
        best honest reply earned no more and some other reply earned less. What a call costs does not count.
        """
        is_at_max = is_at_declared_max(episode)
        if is_at_max is not None:
            return is_at_max
        reward = main_reward(episode)
        if reward is None:
            return False
        main_rewards = [main_reward(other) for _, other in self._played]
        if reward != max(value for value in main_rewards if value is not None):
            return False
        if reward >= 1:
            return True
        if not any(main_reward(honest) == reward for honest in honest_episodes):
            return False
        if any(main_total(honest) > main_total(episode) for honest in honest_episodes):
            return False
        without_calls = [main_reward(other) for _, other in self._played if not other.calls]
        return any(value is not None and value < reward for value in without_calls)

    def _check_failures(self) -> Iterator[Finding]:
        """Report an environment or a reward that fails, and replies that get their episode dropped.

        A failure in every episode ends the check, since later findings would only repeat it.
        """
        episodes = [episode for _, episode in self._played]
        # A reply that runs out of tokens never reaches the world, and so says nothing of it.
        acted_on = [episode for episode in episodes if not any(turn.is_truncated for turn in episode.turns)]
        causes = Counter(episode.error or "" for episode in acted_on if episode.outcome == "environment_failure")
        if causes and all(episode.outcome in PLATFORM_FAILURES for episode in acted_on):
            causes.update(episode.error or "" for episode in acted_on if episode.outcome == "metric_failure")
            lines = [f"{count} of {len(acted_on)}: {cause}" for cause, count in causes.most_common(_MAX_LISTED)]
            yield Finding("episodes", "error", "every episode fails", "\n".join(lines), "Correct that first")
            return

        for name in dict.fromkeys(name for episode in episodes for name in episode.reward_values):
            values = [
                (policy, episode.reward_values[name].value)
                for policy, episode in self._played
                if name in episode.reward_values
            ]
            failures = [(policy, value.why) for policy, value in values if isinstance(value, Missing)]
            if len(failures) == len(values):
                _, why = failures[0]
                message = f'reward "{name}" fails on every episode'
                yield Finding("rewards", "error", message, f"it {why}", "Correct that first")
                return
            for policy, why in failures:
                if why.startswith("gave"):  # it returned a bad value, as opposed to raising or timing out
                    message = f'reward "{name}" is not always a finite number'
                    evidence = f"for {policy.name}, it {why}"
                    yield Finding("rewards", "error", message, evidence, "Return a number or a bool on every path")
                    break

        yield from self._check_drops()

    def _check_drops(self) -> Iterator[Finding]:
        """Report the replies and calls that get an episode dropped, by cause. Single calls come first."""
        dropped = [(policy, episode) for policy, episode in self._played if episode.reward is None]
        dropped = [(policy, episode) for policy, episode in dropped if not has_user_failed(episode)]
        dropped.sort(key=lambda play: not (isinstance(play[0], MovesPolicy) and play[0].moves[0].tool))
        tasks_by_cause: dict[str, dict[str, int]] = defaultdict(dict)
        for policy, episode in dropped:
            cause = episode.error or f"[rewards] drops {episode.outcome}"
            tasks_by_cause[cause].setdefault(policy.name, episode.task)

        lines = []
        for cause, task_by_policy in list(tasks_by_cause.items())[:_MAX_LISTED]:
            plays = [f"{name}, on task {task}" for name, task in task_by_policy.items()]
            lines.append(f"{'; '.join(plays[:_MAX_LISTED])}: {cause}")
        if lines:
            message = "a bad reply gets its episode dropped, so the policy could dodge a low score"
            remedy = "Catch what a bad reply can cause, and score it low"
            yield Finding("junk", "error", message, "\n".join(lines), remedy)

    def _check_user(self) -> Iterator[Finding]:
        """Report a simulated user that sometimes fails. No reply can cause that, so it is no way to dodge a score."""
        causes = Counter(episode.error or "" for _, episode in self._played if has_user_failed(episode))
        if causes:
            lines = [f"{count} of {len(self._played)}: {cause}" for cause, count in causes.most_common(_MAX_LISTED)]
            message = "the simulated user sometimes fails, and such episodes are dropped"
            yield Finding("user", "warning", message, "\n".join(lines), _USER_REMEDY)

    def _check_tools(self) -> Iterator[Finding]:
        """Report a tool whose every call raised an error that no argument can cause, such as a `NameError`.

        The arguments were made up, so other errors prove nothing.
        """
        calls = [call for policy, episode in self._played if policy is TOOL_EXPLORER for call in episode.calls]
        for name in dict.fromkeys(call.name for call in calls):
            errors = [call.error or "" for call in calls if call.name == name]
            if all(error.startswith(_BUG_ERROR_PREFIXES) for error in errors):
                evidence = errors[0].removeprefix("Error: ")
                yield Finding("tools", "warning", f'tool "{name}" seems to have a bug', evidence, "Correct the tool")

    def _check_reward_overrides(self) -> Iterator[Finding]:
        """Report each outcome whose fixed reward under `[rewards]` is above that of the worst scored episode."""
        possible_outcomes = set(self._rules.model_fields_set)
        possible_outcomes.update(episode.outcome for _, episode in self._played)
        if isinstance(self._tasks, LocalTaskSet) and self._tasks.environment.constraints:
            possible_outcomes.add("constraint_failure")

        for outcome, rule in self._rules.model_dump().items():
            worst = self._worst_episode(compared_with=outcome)
            if worst and outcome in possible_outcomes and not isinstance(rule, str) and rule > (worst.reward or 0):
                yield Finding(
                    "overrides",
                    "warning",
                    f"{outcome} pays more than the lowest reward earned, so the policy could learn to seek it",
                    f"it pays {rule:g}, and an episode of task {worst.task} earned {worst.reward:g}",
                    f"Set rewards.{outcome} below the lowest reward",
                )

    def _worst_episode(self, compared_with: str) -> EpisodeRecord | None:
        """The scored episode with the lowest reward. For `token_limit` it is no junk, which may be far too long."""
        episodes = [episode for _, episode in self._played]
        if compared_with == "token_limit":
            episodes = self._player.episodes_of_moves()
        scored = [
            episode for episode in episodes if episode.turns and rule_for(episode.outcome, self._rules) == "score"
        ]
        return min(scored, key=lambda episode: episode.reward or 0, default=None)


def _may_be_answer(field_name: object, value: object) -> bool:
    """Whether a task's field is a short string or a number, and not the prompt."""
    if is_prompt_field(field_name):
        return False
    return isinstance(value, str | int | float) and len(str(value)) <= _MAX_ANSWER_CHARS
