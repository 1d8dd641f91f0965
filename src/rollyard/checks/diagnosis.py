"""Diagnoses of why a run does or does not learn, from its recorded metrics and episodes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice, takewhile
from statistics import fmean, median
from typing import Any, Literal

from rollyard.env.outcomes import exceeds_maximum
from rollyard.records import Run
from rollyard.store.episodes import Episodes, is_evaluation

Row = Mapping[str, Any]
"""One step's metrics, or one episode, as stored."""

NOTHING_LEARNED = "Nothing was learned"
"""How the diagnosis `nothing_learned` begins, as does the reason of a run that stops early for that."""
_RECENT_STEPS = 5
_MIN_GROUPS = 8
"""While a run is going, fewer groups than this are too few to judge its signal."""
_MIN_TOOL_CALLS = 8
_MASTERY_FRACTION = 0.9
"""With this fraction of episodes at the best reward, a run has mastered its tasks or reached a plateau."""
_MAX_HARMLESS_LOGPROB_GAP = 1e-3
_EXAMPLE_EPISODES = 3
"""How many episodes a diagnosis points to."""
_MAX_SCANNED_PER_STEP = 256
_MAX_SCANNED_PER_EVALUATION = 500


@dataclass(frozen=True)
class Diagnosis:
    """A problem that a run's metrics show, or a note about them, with a remedy."""

    name: str
    level: Literal["warning", "note"]
    message: str
    remedy: str
    episodes: list[str]
    """The ids of a few episodes that show it."""


def time_spent(steps: Sequence[Row]) -> dict[str, float]:
    """The seconds that the steps spent on sampling, on waiting for the environment, and on training.

    The environment's time is that of each step's slowest episode, during which the model may have been busy too.
    """
    if steps and "epoch" in steps[0]:  # supervised fine-tuning samples nothing
        return {"training": _total(steps, "training_seconds")}
    waiting = sum(min(step["environment_seconds"], step["sampling_seconds"]) for step in steps)
    return {
        "sampling": _total(steps, "sampling_seconds") - waiting,
        "environment": waiting,
        "training": _total(steps, "training_seconds"),
    }


def diagnose(run: Run, steps: Sequence[Row], episodes: Episodes) -> list[Diagnosis]:
    """All the diagnoses that apply to a run, given the metrics of each of its steps."""
    if not steps:
        return []
    if run.method == "sft":
        return list(_diagnose_sft(run, steps))
    diagnoser = _RLDiagnoser(run, steps, episodes)
    return [
        *diagnoser.failing_episodes(),  # first, since it can cause any of the others
        *diagnoser.quitting(),
        *diagnoser.turn_limit(),
        *diagnoser.lack_of_signal(),
        *diagnoser.truncation(),
        *diagnoser.failing_tools(),
        *diagnoser.entropy_collapse(),
        *diagnoser.growing_logprob_gap(),
        *diagnoser.overfitting(),
        *diagnoser.slow_environment(),
        *_note_curriculum(steps),
    ]


def _note_curriculum(steps: Sequence[Row]) -> Iterator[Diagnosis]:
    if "curriculum_tasks" in steps[-1]:
        message = "the curriculum favours half-solved tasks, so training reward cannot be compared from step to step"
        yield Diagnosis("curriculum", "note", message, "Judge the run by its held-out reward", [])


def _diagnose_sft(run: Run, steps: Sequence[Row]) -> Iterator[Diagnosis]:
    """Report a training loss that has doubled or, failing that, a held-out loss that is 10% above its best."""
    losses = [step["loss"] for step in steps]
    if len(losses) >= 2 * _RECENT_STEPS:
        first = losses[0]  # not a mean, since the loss may diverge within the first few steps
        last = fmean(losses[-_RECENT_STEPS:])
        if last > 2 * first:
            message = f"the training loss has risen from {first:.3g} to {last:.3g}"
            yield Diagnosis("diverged", "warning", message, "Lower learning_rate, or set optimizer.warmup_steps", [])
            return

    held_out_losses = {report.step: report.loss for report in run.evals if report.loss is not None}
    if held_out_losses:
        best_step = min(held_out_losses, key=lambda step: held_out_losses[step])
        best = held_out_losses[best_step]
        latest = list(held_out_losses.values())[-1]
        if latest > 1.1 * best:
            message = f"the held-out loss has risen from {best:.3g} at step {best_step} to {latest:.3g}"
            yield Diagnosis("overfitting", "warning", message, "Lower sft.epochs, add rows, or use RUN@best", [])


class _RLDiagnoser:
    """Diagnoses an RL run. Each public method looks for one kind of problem, mostly in the last few steps."""

    def __init__(self, run: Run, steps: Sequence[Row], episodes: Episodes) -> None:
        self._run = run
        self._steps = steps
        self._episodes = episodes
        self._episodes_by_step: dict[int, list[Row]] = {}

        recent = steps[-_RECENT_STEPS:]
        self._recent_steps = recent
        self._period = f"in the last {len(recent)} steps" if len(recent) > 1 else "in the only step"
        self._episode_count = _total(recent, "episodes")
        self._outcome_counts = _merged_counts(recent, "outcomes")
        self._best_reward = max((step["reward_range"][1] for step in recent if step["reward_range"]), default=0)
        self._fraction_at_best = _total(recent, "perfect") / self._episode_count
        # Unless the rewards declare their maxima, a best reward below 1 may be partial credit.
        best_is_full_reward = self._best_reward >= 1 or all(step.get("max_declared") for step in recent)
        self._fraction_at_full_reward = self._fraction_at_best if best_is_full_reward else 0

    def lack_of_signal(self) -> Iterator[Diagnosis]:
        """Explain why groups have equal rewards: the tasks are mastered, the reward is stuck, or they are too hard."""
        groups = _total(self._recent_steps, "groups")
        with_signal = _total(self._recent_steps, "groups_with_signal")
        if groups < _MIN_GROUPS and self._run.state == "running":
            return
        if _total(self._recent_steps, "dropped") > self._episode_count / 2:
            return

        examples = self._find_examples(lambda episode: episode["advantage"] == 0)
        had_signal = bool(_total(self._steps, "groups_with_signal"))
        if not _total(self._recent_steps, "turns") and set(self._outcome_counts) == {"completed"}:
            message = f"the world ended every episode at its reset {self._period}, so the model had no turn"
            yield Diagnosis("no_turns", "warning", message, "Have reset start a game that is not over", examples)
        elif self._fraction_at_best >= _MASTERY_FRACTION and not had_signal:
            message = (
                f"{NOTHING_LEARNED}: does the reward depend on the reply? No group has had unequal rewards, "
                f"and {self._fraction_at_best:.0%} of episodes earned the best reward {self._period}"
            )
            remedy = "See with `rollyard play` that a wrong answer earns less. If it does, add harder tasks"
            yield Diagnosis("nothing_learned", "warning", message, remedy, examples)
        elif self._fraction_at_full_reward >= _MASTERY_FRACTION:
            message = f"{self._fraction_at_full_reward:.0%} of episodes earned full reward {self._period}"
            yield Diagnosis("mastered", "note", message, "Add harder tasks to go on", examples)
        elif self._fraction_at_best >= _MASTERY_FRACTION:
            yield self._plateau(examples)
        elif with_signal <= 0.1 * groups and not any(self.failing_episodes()):  # which may have dropped the successes
            without_signal = groups - with_signal
            message = f"{without_signal} of {groups} groups had equal rewards {self._period}, and so taught nothing"
            remedy = "Start from demonstrations, add partial credit, or check that the reward depends on the reply"
            earned = {name for step in self._steps for name, mean in step["rewards"].items() if mean}
            if unearned := [f'"{name}"' for name in self._recent_steps[-1]["rewards"] if name not in earned]:
                message += f"; no step has earned anything from {' or '.join(unearned)}"
            yield Diagnosis("too_hard", "warning", message, remedy, examples)

    def _plateau(self, examples: list[str]) -> Diagnosis:
        best_step = max(
            (step for step in self._steps if step["reward_range"]), key=lambda step: step["reward_range"][1]
        )
        highest = best_step["reward_range"][1]
        message = f"the reward has settled at {self._best_reward:.3g}"
        if exceeds_maximum(highest, self._best_reward):
            message += f", though an episode of step {best_step['step']} earned {highest:.3g}"
            remedy = "Start from demonstrations, or lower learning_rate so that the model explores for longer"
        else:
            message += ", the best that the run has seen"
            remedy = "If that is full reward, add harder tasks. If not, start from demonstrations"
        return Diagnosis("plateau", "warning", message, remedy, examples)

    def quitting(self) -> Iterator[Diagnosis]:
        """Report that most of the last step's episodes end at once with nothing earned, which has beaten playing."""
        episodes = self._training_episodes(self._steps[-1])
        quits = sum(_has_quit(episode) for episode in episodes)
        if quits > len(episodes) / 2 and (evidence := self._beats_playing(_has_quit)):
            message = f"{quits} of {len(episodes)} episodes of the last step quit at their first reply, and {evidence}"
            remedy = (
                "Give quitting a lower reward than playing earns: in the world's step method, "
                "or with OpenEnv(url, quit_reward=...)"
            )
            yield Diagnosis("quitting", "warning", message, remedy, self._find_examples(_has_quit))

    def _beats_playing(self, is_shortcut: Callable[[Row], bool]) -> str | None:
        """Describe a group in which a shortcut that earned nothing beat an episode that paid for its moves."""
        with_costs = [step for step in self._steps if step["groups_with_signal"] and step["reward_range"][0] < 0]
        for step in reversed(with_costs[-_RECENT_STEPS:]):
            episodes = [episode for episode in self._training_episodes(step) if episode["reward"] is not None]
            for _, members in groupby(episodes, key=lambda episode: episode["group"]):
                group = list(members)
                shortcuts = [episode["reward"] for episode in group if is_shortcut(episode) and episode["reward"] <= 0]
                played = [episode["reward"] for episode in group if _has_played(episode)]
                if shortcuts and played and min(shortcuts) > min(played):
                    return f"in step {step['step']} that earned {min(shortcuts):.3g}, and playing {min(played):.3g}"
        return None

    def turn_limit(self) -> Iterator[Diagnosis]:
        """Report that most episodes reach the turn limit, unless some win sooner, or the tasks are solved anyway."""
        from rollyard.env.environment import WORLD_REWARD  # slow to import, and every command imports this module

        stopped = self._outcome_counts["turn_limit"]
        if stopped <= self._episode_count / 2:
            return
        has_steps = WORLD_REWARD in self._recent_steps[-1]["rewards"]
        if self._fraction_at_full_reward >= 0.5 and not has_steps:
            return
        episodes = [episode for step in self._recent_steps for episode in self._training_episodes(step)]
        at_limit = [episode for episode in episodes if episode["outcome"] == "turn_limit"]
        best_at_limit = max((episode["reward"] or 0 for episode in at_limit), default=0)
        completed = [episode["reward"] or 0 for episode in episodes if episode["outcome"] == "completed"]
        if not at_limit or any(reward > max(best_at_limit, 0) for reward in completed):
            return
        limit = len(at_limit[-1]["turns"])
        message = (
            f"{stopped} of {self._episode_count} episodes reached the turn limit of {limit} {self._period}, "
            "and none won in fewer turns"
        )
        remedy = "See with `rollyard play` whether good play fits in it. If not, raise limits.turns"
        examples = self._find_examples(partial(_has_outcome, "turn_limit"))
        yield Diagnosis("turn_limit", "warning", message, remedy, examples)

    def truncation(self) -> Iterator[Diagnosis]:
        """Report that most episodes run out of tokens, and whether that has paid."""
        truncated = self._outcome_counts["token_limit"]
        if truncated > self._episode_count / 2:
            is_truncated = partial(_has_outcome, "token_limit")
            message = f"{truncated} of {self._episode_count} episodes ran out of tokens {self._period}"
            remedy = "Raise sampling.max_tokens or the limits"
            if evidence := self._beats_playing(is_truncated):
                message += f", and {evidence}"
                remedy = "Set rewards.token_limit below the lowest reward: a reply that is cut skips its step's cost"
            yield Diagnosis("truncated", "warning", message, remedy, self._find_examples(is_truncated))

    def failing_tools(self) -> Iterator[Diagnosis]:
        """Report each tool whose calls nearly all fail."""
        for name in dict.fromkeys(name for step in self._recent_steps for name in step["tools"]):
            uses = [step["tools"].get(name, {}) for step in self._recent_steps]
            calls = sum(use.get("calls", 0) for use in uses)
            failures = sum(use.get("failures", 0) for use in uses)
            if calls >= _MIN_TOOL_CALLS and failures >= 0.95 * calls and name != "(unknown)":
                message = f'{failures} of {calls} calls to "{name}" failed {self._period}'
                remedy = "Read its errors: the tool may be broken, or hard to call"
                examples = self._find_examples(partial(_has_failed_call, name))
                yield Diagnosis("tool_fails", "warning", message, remedy, examples)

    def failing_episodes(self) -> Iterator[Diagnosis]:
        """Report a reward function, or the environment, that fails in at least a tenth of the episodes."""
        for outcome, name in [("metric_failure", "reward_fails"), ("environment_failure", "environment_fails")]:
            failed = self._outcome_counts[outcome]
            if failed < max(2, 0.1 * self._episode_count) or self._has_stopped_failing(outcome):
                continue
            message = f"{failed} of {self._episode_count} episodes ended in {outcome} {self._period}"
            cause = self._commonest_error(from_reward=outcome == "metric_failure")
            if cause is not None:
                message += f": {cause}"
            remedy = "Fix the error. If bad replies cause it, their episodes are dropped and not penalised"
            examples = self._find_examples(partial(_has_outcome, outcome))
            yield Diagnosis(name, "warning", message, remedy, examples)

    def _has_stopped_failing(self, outcome: str) -> bool:
        """Whether the last step was free of a failure that was too frequent for that to be luck, as after a fix."""
        last_step = self._recent_steps[-1]
        if outcome in last_step["outcomes"]:
            return False
        failure_rate = self._outcome_counts[outcome] / self._episode_count
        chance_of_no_failure: float = (1 - failure_rate) ** last_step["groups"]
        return chance_of_no_failure < 0.05

    def _commonest_error(self, *, from_reward: bool) -> str | None:
        """The commonest recent error among those from reward functions, or among the others."""
        for error, _ in _merged_counts(self._recent_steps, "errors").most_common():
            if error.startswith("reward") == from_reward:
                return error
        return None

    def entropy_collapse(self) -> Iterator[Diagnosis]:
        """Report entropy that has fallen far while the tasks are still unsolved.

        Low entropy is harmless once the tasks are solved. Before that, learning stops when a group's episodes stop
        differing, which happens well before the entropy is gone.
        """
        entropies = [step["entropy"] for step in self._steps if step["entropy"] is not None]
        if len(entropies) < 6 or self._fraction_at_full_reward >= 0.5:
            return
        first = fmean(entropies[:3])
        last = fmean(entropies[-3:])
        groups = _total(self._recent_steps, "groups")
        without_signal = groups - _total(self._recent_steps, "groups_with_signal")
        if last < 0.1 * first or (last < 0.25 * first and without_signal > groups / 2):
            message = (
                f"entropy has fallen from {first:.2g} to {last:.2g} with the tasks unsolved, so little new is tried: "
                f"{without_signal} of {groups} groups had equal rewards {self._period}"
            )
            remedy = (
                'Start from demonstrations (method = "sft"): RL only reinforces what the model already does sometimes. '
                "If you have, lower learning_rate or set kl_coefficient"
            )
            yield Diagnosis("entropy_collapse", "warning", message, remedy, self._find_examples(lambda _: True))

    def growing_logprob_gap(self) -> Iterator[Diagnosis]:
        """Report a gap between the sampler's and the learner's log-probabilities that has grown fivefold."""
        gaps = [step["logprob_gap"] for step in self._steps if step["logprob_gap"] is not None]
        if len(gaps) < 4:
            return
        first = median(gaps[: min(3, len(gaps) // 2)])
        last = median(gaps[-3:])
        if last > max(_MAX_HARMLESS_LOGPROB_GAP, 5 * first):
            message = f"logprob_gap, between sampler and learner, has grown from {first:.1g} to {last:.1g}"
            remedy = 'Check that the sampler gets each new version; in bfloat16, lower learning_rate or try "float32"'
            yield Diagnosis("logprob_gap", "warning", message, remedy, self._find_examples(lambda _: True))

    def overfitting(self) -> Iterator[Diagnosis]:
        """Report each environment whose held-out reward has fallen from its best while training reward has risen."""
        for env in dict.fromkeys(report.env for report in self._run.evals):
            reports = [report for report in self._run.evals if report.env == env and report.reward is not None]
            if len(reports) < 2:
                continue
            last = reports[-1]
            if not last.interval:  # too few tasks to tell
                continue
            best = max(reports[:-1], key=lambda report: report.reward or 0)
            low, high = last.interval
            margin = (high - low) / 2
            has_fallen = (last.reward or 0) < (best.reward or 0) - margin

            steps_between = [step for step in self._steps if (best.step or 0) < step["step"] <= (last.step or 0)]
            training_rewards = [step["reward"] for step in steps_between if step["reward"] is not None]
            if not has_fallen or not training_rewards:
                continue
            third = max(1, len(training_rewards) // 3)
            early = fmean(training_rewards[:third])
            late = fmean(training_rewards[-third:])
            if late > early:
                message = (
                    f"training reward has risen from {early:.3g} to {late:.3g} since step {best.step}, "
                    f"while held-out reward on {env} has fallen from {best.reward:.3g} to {last.reward:.3g}"
                )
                remedy = "Look for a loophole in the reward, add tasks, or use RUN@best"
                yield Diagnosis("overfitting", "warning", message, remedy, self._worst_evaluated(env, last.step))

    def slow_environment(self) -> Iterator[Diagnosis]:
        """Report an environment that takes most of the time, and more than a second per step."""
        seconds = time_spent(self._recent_steps)
        total_seconds = sum(seconds.values())
        if seconds["environment"] > max(len(self._recent_steps), total_seconds / 2):
            fraction = seconds["environment"] / total_seconds
            message = f"{fraction:.0%} of the time went on waiting for the environment {self._period}"
            remedy = "Raise max_staleness, so that steps do not wait for their slowest episode"
            slow_seconds = self._recent_steps[-1]["environment_seconds"] / 2
            examples = self._find_examples(lambda episode: episode["seconds"] >= slow_seconds)
            yield Diagnosis("slow_environment", "note", message, remedy, examples)

    def _training_episodes(self, step: Row) -> list[Row]:
        """The first of a step's episodes, without those of its evaluation. Each step is read once."""
        number = step["step"]
        if number not in self._episodes_by_step:
            episodes = takewhile(lambda episode: not is_evaluation(episode["id"]), self._episodes.read(step=number))
            self._episodes_by_step[number] = list(islice(episodes, _MAX_SCANNED_PER_STEP))
        return self._episodes_by_step[number]

    def _find_examples(self, matches: Callable[[Row], bool]) -> list[str]:
        """The ids of the latest few training episodes that match, each from a different group."""
        id_by_group: dict[tuple[int, int], str] = {}
        for step in reversed(self._recent_steps):
            for episode in self._training_episodes(step):
                if matches(episode):
                    id_by_group.setdefault((episode["step"], episode["group"]), episode["id"])
                if len(id_by_group) == _EXAMPLE_EPISODES:
                    return list(id_by_group.values())
        return list(id_by_group.values())

    def _worst_evaluated(self, env: str | None, step: int | None) -> list[str]:
        """The ids of the few episodes with the lowest rewards in one evaluation."""
        episodes = self._episodes.read(step=step)
        evaluated = (episode for episode in episodes if episode["fate"] == "evaluated" and episode["env"] == env)
        worst_first = sorted(islice(evaluated, _MAX_SCANNED_PER_EVALUATION), key=lambda episode: episode["reward"])
        return [episode["id"] for episode in worst_first[:_EXAMPLE_EPISODES]]


def _total(steps: Sequence[Row], metric: str) -> Any:
    return sum(step[metric] for step in steps)


def _merged_counts(steps: Sequence[Row], metric: str) -> Counter[str]:
    """The sum over the steps of a metric that maps names to counts."""
    counts: Counter[str] = Counter()
    for step in steps:
        counts += Counter(step[metric])
    return counts


def _has_outcome(outcome: str, episode: Row) -> bool:
    return bool(episode["outcome"] == outcome)


def _has_quit(episode: Row) -> bool:
    """Whether an episode ended at its first reply, with no call and nothing earned."""
    ended_at_once = episode["outcome"] == "completed" and len(episode["turns"]) == 1 and not episode["calls"]
    return bool(ended_at_once and episode["reward"] is not None and episode["reward"] <= 0)


def _has_played(episode: Row) -> bool:
    """Whether an episode made moves, and ended without a failure or a lack of tokens."""
    has_moved = bool(episode["calls"]) or len(episode["turns"]) > 1
    return has_moved and episode["outcome"] in ("completed", "turn_limit")


def _has_failed_call(tool_name: str, episode: Row) -> bool:
    return any(call["name"] == tool_name and call["error"] for call in episode["calls"])
