"""Reports and transcripts, for people."""

from collections.abc import Iterable, Mapping

from rich.table import Table

from rollyard.cli.terminal import number, out, plain, print_table, say
from rollyard.records import EpisodeRecord, Message, Missing, Report

_STYLES = {"system": "dim", "user": "cyan", "assistant": "green", "tool": "magenta"}


def show_reports(columns: Mapping[str, Report]) -> None:
    """Reports side by side."""
    reports = columns.values()
    rows: list[list[object]] = [["reward", *(report.reward for report in reports)]]
    rows += (
        [f"  {name}", *(report.rewards.get(name) for report in reports)] for name in _keys(r.rewards for r in reports)
    )
    rows.append(["episodes", *(report.episodes for report in reports)])
    rows += (
        [f"  {name}", *(report.outcomes.get(name, 0) for report in reports)]
        for name in _keys(r.outcomes for r in reports)
    )
    rows.append(["dropped", *(report.dropped for report in reports)])
    for name in _keys(report.tools for report in reports):
        uses = (report.tools.get(name) for report in reports)
        rows.append([f"calls to {name}", *(f"{use.calls} ({use.failures} failed)" if use else 0 for use in uses)])
    print_table([next(iter(reports)).env or "", *columns], rows)
    for label, report in columns.items():
        for cause, count in report.errors.items():
            say(f"{label}: {count} x {cause}", "yellow")


def show_messages(messages: Iterable[Message]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(min_width=len("assistant"), no_wrap=True)
    grid.add_column(overflow="fold")
    for message in messages:
        calls = (call["function"] for call in message.get("tool_calls", ()))
        parts = [plain(message.get("reasoning_content") or "", "dim italic"), plain(message.get("content") or "")]
        parts += (plain(f"{call['name']}({call['arguments']})", "bold") for call in calls)
        grid.add_row(plain(message["role"], _STYLES.get(message["role"], "")), plain("\n").join(filter(None, parts)))
    out.print(grid)


def show_result(episode: EpisodeRecord) -> None:
    grades = [
        f"{name} {'missing' if isinstance(grade.value, Missing) else number(grade.value)}"
        + f" ({grade.why})" * bool(grade.why)
        for name, grade in episode.grades.items()
    ]
    reward = "dropped" if episode.reward is None else f"reward {number(episode.reward)}"
    say(f"{episode.outcome}, {reward}" + f": {', '.join(grades)}" * bool(grades), "bold")
    if episode.error:
        say(episode.error, "yellow")


def _keys(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))
