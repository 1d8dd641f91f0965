"""Printing reports, runs, metrics and transcripts for people to read."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.table import Table

from rollyard.checks.diagnosis import Diagnosis, time_spent
from rollyard.cli.terminal import format_value, out, plain, print_fields, print_table, say
from rollyard.records import InitialObservation, Message, Report, Run

if TYPE_CHECKING:
    from rollyard.checks.demonstrations import DemonstrationsReport

_ROLE_STYLES = {"system": "dim", "user": "cyan", "assistant": "green", "tool": "magenta"}
_MAX_LATER_EVALUATIONS = 3
_MAX_PREVIEW_CHARS = 600
_MAX_PREVIEW_MESSAGES = 4
_MAX_PREVIEW_TOOLS = 10


def show_reports(columns: Mapping[str, Report]) -> None:
    """Print reports side by side, each in a column under its key, and then their errors."""
    reports = list(columns.values())
    if all(report.loss is not None for report in reports):
        losses = [report.loss for report in reports]
        print_table(["held-out demonstrations", *columns], [["loss", *losses]])
        return
    rows = [*_reward_rows(reports), *_outcome_rows(reports), *_tool_rows(reports)]
    print_table([reports[0].env or "", *columns], rows)
    for label, report in columns.items():
        for cause, count in report.errors.items():
            say(f"{label}: {count} x {cause}", "yellow")


def _reward_rows(reports: Sequence[Report]) -> Iterator[list[object]]:
    yield ["reward", *(report.reward for report in reports)]
    if any(report.interval for report in reports):
        yield ["  95% interval", *(_format_interval(report.interval) for report in reports)]
    for name in _all_keys(report.rewards for report in reports):
        yield [f"  {name}", *(report.rewards.get(name) for report in reports)]
    for name in _all_keys(report.pass_at for report in reports):
        curves = [report.pass_at.get(name, {}) for report in reports]
        for k in _all_keys(curves):
            if k != "1":  # pass@1 is the mean, which has its row above
                yield [f"  {name}, pass@{k}", *(curve.get(k) for curve in curves)]


def _format_interval(interval: tuple[float, float] | None) -> str | None:
    if not interval:
        return None
    low, high = interval
    return f"{format_value(low)} to {format_value(high)}"


def _outcome_rows(reports: Sequence[Report]) -> Iterator[list[object]]:
    yield ["episodes", *(report.episodes for report in reports)]
    for name in _all_keys(report.outcomes for report in reports):
        yield [f"  {name}", *(report.outcomes.get(name, 0) for report in reports)]
    yield ["dropped", *(report.dropped for report in reports)]


def _tool_rows(reports: Sequence[Report]) -> Iterator[list[object]]:
    for name in _all_keys(report.tools for report in reports):
        uses = [report.tools.get(name) for report in reports]
        cells = [f"{use.calls} ({use.failures} failed)" if use else 0 for use in uses]
        yield [f"calls to {name}", *cells]


def show_demonstrations(report: "DemonstrationsReport") -> None:
    """Print the size of a set of demonstrations, and the first one with its trained tokens marked."""
    say(f"Demonstrations: {report.rows:,}. Trained tokens: {report.trained_tokens:,}.")
    say("The first, as the model will see it, with the trained tokens between ⟦ and ⟧:")
    for spans in report.first_row:
        parts = (plain(f"⟦{span.text}⟧", "green") if span.trained else plain(span.text) for span in spans)
        say("")
        out.print(plain("").join(parts), soft_wrap=True)
    say("")


def show_preview(task: int, initial: InitialObservation) -> None:
    """Print, shortened, the messages and tools that the model is first shown in a task."""
    from rollyard.errors import shorten

    say(f"What the model sees in task {task}, with a turn limit of {initial.limits.turns}:", "bold")
    system = [message for message in initial.messages[:1] if message["role"] == "system"]
    start = max(initial.preamble_length, len(system))
    shown = [*system, *initial.messages[start:][-_MAX_PREVIEW_MESSAGES:]]
    show_messages(
        {"role": message["role"], "content": shorten(message.get("content") or "", _MAX_PREVIEW_CHARS)}
        for message in shown
    )
    if left_out := len(initial.messages) - len(shown):
        say(f"Not shown: {left_out} earlier messages, such as examples.", "dim")
    for tool in initial.tools[:_MAX_PREVIEW_TOOLS]:
        function = tool["function"]
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        say(f"Tool {function['name']}: {shorten(function.get('description') or '', _MAX_PREVIEW_CHARS)}")
        say(f"  {shorten(parameters, _MAX_PREVIEW_CHARS)}", "dim")
    if others := initial.tools[_MAX_PREVIEW_TOOLS:]:
        say(f"Other tools: {', '.join(tool['function']['name'] for tool in others)}")
    say("")


def show_messages(messages: Iterable[Message]) -> None:
    """Print a transcript: each message's role, beside its reasoning, text and tool calls."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(min_width=len("assistant"), no_wrap=True)
    grid.add_column(overflow="fold")
    for message in messages:
        parts = [plain(message.get("reasoning_content") or "", "dim italic"), plain(message.get("content") or "")]
        for call in message.get("tool_calls", ()):
            function = call["function"]
            parts.append(plain(f"{function['name']}({function['arguments']})", "bold"))
        role = plain(message["role"], _ROLE_STYLES.get(message["role"], ""))
        body = plain("\n").join(part for part in parts if part)
        grid.add_row(role, body)
    out.print(grid)


def show_result(episode: Mapping[str, Any]) -> None:
    """Print a stored episode's outcome, its rewards and any error."""
    total = "dropped" if episode["reward"] is None else f"reward {format_value(episode['reward'])}"
    line = f"{episode['outcome']}, {total}"
    if episode["grades"]:
        line += ": " + ", ".join(_format_reward(name, reward) for name, reward in episode["grades"].items())
    say(line, "bold")
    if episode["error"]:
        say(episode["error"], "yellow")


def _format_reward(name: str, reward: Mapping[str, Any]) -> str:
    if reward["value"] is None:
        return f"{name} missing"
    text = f"{name} {format_value(reward['value'])}"
    if reward["why"]:
        text += f" ({reward['why']})"
    return text


def show_episode(episode: Mapping[str, Any], *, title: str = "", full: bool = False) -> None:
    """Print a stored episode's transcript and result. With `full`, include the system prompt and the examples."""
    if not title:
        title = f"Step {episode['step']}, {episode['env']} task {episode['task']}: {episode['fate']}"
        if episode["advantage"]:
            title += f", advantage {format_value(episode['advantage'])}"
    say(f"\n{title}", "bold underline")
    start = 0 if full else episode["preamble"]
    show_messages(episode["messages"][start:])
    show_result(episode)


def show_evaluations(reports: Sequence[Report]) -> None:
    """Print a table for each environment, with its first evaluation and the latest few."""
    for env in dict.fromkeys(report.env for report in reports):
        first, *later = (report for report in reports if report.env == env)
        shown = [first, *later[-_MAX_LATER_EVALUATIONS:]]
        say("")
        show_reports({evaluation_label(report): report for report in shown})


def evaluation_label(report: Report) -> str:
    """Say when in a run an evaluation took place."""
    return f"after step {report.step}" if report.step else "before"


def show_run(run: Run) -> None:
    print_fields(
        {
            "id": run.id,
            "name": run.name,
            "state": run.state,
            "reason": run.reason,
            "step": f"{run.step} of {run.max_steps}",
            "model": run.model,
            "envs": run.envs,
            "project": run.project,
            "created": run.created,
            "folder": run.folder,
            "weights": run.weights,
        }
    )
    show_evaluations(run.evals)


def show_diagnosis(diagnoses: Sequence[Diagnosis], run_id: str, steps: Sequence[Mapping[str, Any]]) -> None:
    """Print where the steps' time went, and then each diagnosis with a command that shows an example."""
    seconds_by_phase = time_spent(steps)
    total = sum(seconds_by_phase.values())
    if total:
        shares = ", ".join(f"{seconds / total:.0%} {phase}" for phase, seconds in seconds_by_phase.items())
        say(f"\nSteps took {total:,.0f} s: {shares}")
    for diagnosis in diagnoses:
        style = "yellow" if diagnosis.level == "warning" else ""
        say(f"\n{diagnosis.name}: {diagnosis.message}. {diagnosis.remedy}.", style)
        if diagnosis.episodes:
            say(f"  rollyard runs episodes {run_id} --group {diagnosis.episodes[0]}", "dim")


def show_metrics(steps: Sequence[Mapping[str, Any]]) -> None:
    """Print a run's metrics, one row per step."""
    is_supervised = bool(steps) and "epoch" in steps[0]
    if is_supervised:
        keys = ["step", "epoch", "loss", "grad_norm", "learning_rate", "trained_tokens", "seconds"]
        print_table(keys, ([step[key] for key in keys] for step in steps))
        return
    breakdowns = _reward_breakdowns(steps)
    names = _all_keys(breakdowns)
    headers = ["step", "reward", *names, "trained", "dropped", "entropy", "logprob_gap", "seconds"]
    rows = (
        [
            step["step"],
            step["reward"],
            *(breakdown.get(name) for name in names),
            step["fates"].get("trained", 0),
            step["dropped"],
            step["entropy"],
            step["logprob_gap"],
            f"{step['seconds']:.1f}",
        ]
        for step, breakdown in zip(steps, breakdowns, strict=True)
    )
    print_table(headers, rows, empty="No step yet.")


def _reward_breakdowns(steps: Sequence[Mapping[str, Any]]) -> list[Mapping[str, float | None]]:
    """Each step's reward by environment if the run has several, or else by reward function."""
    envs = _all_keys(step["envs"] for step in steps)
    if len(envs) <= 1:
        return [step["rewards"] for step in steps]
    return [{env: metrics["reward"] for env, metrics in step["envs"].items()} for step in steps]


def held_out_score(run: Run) -> float | str | None:
    """The mean reward of a run's last evaluation or, if that has no reward, its loss."""
    last_reports = [report for report in run.evals if report.step == run.evals[-1].step]
    if rewards := [report.reward for report in last_reports if report.reward is not None]:
        return sum(rewards) / len(rewards)
    for report in last_reports:
        if report.loss is not None:
            return f"loss {format_value(report.loss)}"
    return None


def short_envs(run: Run) -> str:
    """A run's environments, with each folder shortened to its name."""
    return ", ".join(env.rpartition("/")[2] if env.startswith("/") else env for env in run.envs)


def _all_keys(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    """The keys of all the mappings, in order of first appearance."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))
