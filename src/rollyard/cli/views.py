"""Printing reports, runs, metrics and transcripts for people to read."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.table import Table

from rollyard.chat.tool_calls import describe_call
from rollyard.checks.diagnosis import Diagnosis, time_spent
from rollyard.cli.terminal import err, format_value, out, plain, print_fields, print_table, say
from rollyard.records import InitialObservation, Message, Report, Run
from rollyard.rl.summaries import (
    all_keys,
    evaluation_label,
    first_and_latest,
    report_rows,
    reports_by_env,
    run_scores,
    subset_rows,
)

if TYPE_CHECKING:
    from rollyard.checks.demonstrations import DemonstrationsReport

_ROLE_STYLES = {"system": "dim", "user": "cyan", "assistant": "green", "tool": "magenta"}
_MAX_PREVIEW_CHARS = 600
_MAX_PREVIEW_MESSAGES = 4
_MAX_PREVIEW_TOOLS = 10


def show_reports(columns: Mapping[str, Report]) -> None:
    """Print reports side by side, each in a column under its key, and then their errors."""
    reports = list(columns.values())
    title = "held-out demonstrations" if reports[0].loss is not None else reports[0].env or ""
    print_table([title, *columns], report_rows(reports, format_value))
    for label, report in columns.items():
        for cause, count in report.errors.items():
            say(f"{label}: {count} x {cause}", "yellow")


def show_subsets(report: Report) -> None:
    """Print a report's means by each field of the tasks that it has them for."""
    from rollyard.rl.subsets import NO_VALUE

    for field, subsets in report.by.items():
        if list(subsets) == [NO_VALUE]:
            say(f'No task has a field "{field}".', "yellow", to=err)
        else:
            header, *rows = subset_rows(report, field, format_value)
            say("")
            print_table(header, rows)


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
        parts += [plain(describe_call(call), "bold") for call in message.get("tool_calls", ())]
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
    if episode["constraint"]:
        say(f'It broke the constraint "{episode["constraint"]}".', "yellow")
    failed = {name: reward for name, reward in episode["grades"].items() if reward["value"] is None}
    errors = [episode["error"], *(f'reward "{name}" {reward["why"]}' for name, reward in failed.items())]
    for error in dict.fromkeys(filter(None, errors)):
        say(error, "yellow")


def _format_reward(name: str, reward: Mapping[str, Any]) -> str:
    if reward["value"] is None:
        return f"{name} missing"
    text = f"{name} {format_value(reward['value'])}"
    if reward["why"]:
        text += f" ({reward['why']})"
    return text


def show_episode(episode: Mapping[str, Any], *, title: str = "", full: bool = False) -> None:
    """Print a stored episode's transcript and result. With `full`, include the system prompt and the examples."""
    from rollyard.store.episodes import is_evaluation

    if not title:
        place = f"Step {episode['step']}"
        if is_evaluation(episode["id"]):
            place = (
                f"Evaluation after step {episode['step']}" if episode["step"] else "Evaluation of the starting weights"
            )
        title = f"{place}, {episode['env']} task {episode['task']}: {episode['fate']}"
        if episode["advantage"]:
            title += f", advantage {format_value(episode['advantage'])}"
    say(f"\n{title}", "bold underline")
    start = 0 if full else episode["preamble"]
    show_messages(episode["messages"][start:])
    show_result(episode)


def show_evaluations(reports: Sequence[Report]) -> None:
    """Print a table for each environment, with its first evaluation and the latest few."""
    for of_env in reports_by_env(reports).values():
        shown = first_and_latest(of_env)
        say("")
        show_reports({evaluation_label(report): report for report in shown})


def show_run(run: Run) -> None:
    print_fields(
        {
            "id": run.id,
            "name": run.name,
            "state": run.state,
            "reason": run.reason,
            "tasks" if run.method == "eval" else "step": f"{run.step} of {run.max_steps}",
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
    names = all_keys(breakdowns)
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
    envs = all_keys(step["envs"] for step in steps)
    if len(envs) <= 1:
        return [step["rewards"] for step in steps]
    return [{env: metrics["reward"] for env, metrics in step["envs"].items()} for step in steps]


def held_out_scores(run: Run) -> str | None:
    """The scores that stand for a run, each with its environment if there are several."""
    scores = run_scores(run)
    texts = []
    for score in scores:
        words = [
            score.env if len(scores) > 1 else "",
            "loss" if score.metric == "loss" else "",
            format_value(score.value),
        ]
        if score.caveat:
            words.append(f"({score.caveat})")
        texts.append(" ".join(word for word in words if word))
    return ", ".join(texts) or None


def short_envs(run: Run) -> str:
    """A run's environments, with each folder shortened to its name."""
    return ", ".join(env.rpartition("/")[2] if env.startswith("/") else env for env in run.envs)
