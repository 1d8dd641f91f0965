"""The scores, tables and sentences that describe runs and evaluations in a terminal, the dashboard and notebooks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from rollyard.base.numbers import NumberFormat, format_number
from rollyard.records import Report, Run

if TYPE_CHECKING:
    from rollyard.rl.comparison import Comparison

Formatter = Callable[[float | None], str]


class RunScore(NamedTuple):
    """The latest held-out result of a run on one environment, or on its demonstrations."""

    env: str | None
    """None for the loss on demonstrations."""
    metric: Literal["reward", "loss"]
    before: float | None
    """The result of the starting weights, if they were evaluated and this is a later one."""
    value: float | None
    caveat: str
    """Says if the value is from an earlier step or an unfinished evaluation, or leaves episodes out. Else empty."""


def run_scores(run: Run) -> list[RunScore]:
    """A run's headline scores: one for each environment or, with no rewards, the loss on demonstrations.

    They are never averaged, since environments have scales of their own.
    """
    with_episodes = [report for report in run.evals if report.episodes]
    scores = []
    for env, reports in reports_by_env(with_episodes or run.evals).items():
        first = reports[0]
        latest = reports[-1]
        has_baseline = first.step == 0 and first is not latest
        caveat = _caveat(run, latest)
        if latest.loss is None:
            scores.append(RunScore(env, "reward", first.reward if has_baseline else None, latest.reward, caveat))
        else:
            scores.append(RunScore(None, "loss", first.loss if has_baseline else None, latest.loss, caveat))
    return scores


def _caveat(run: Run, report: Report) -> str:
    dropped = f"{report.dropped} of {report.episodes} episodes dropped" if report.dropped else ""
    return ", ".join(filter(None, [_timing_caveat(run, report), dropped]))


def _timing_caveat(run: Run, report: Report) -> str:
    if run.method == "eval":
        return f"{run.step} of {run.max_steps} tasks" if run.step < run.max_steps else ""
    if not report.step:
        return "before training"
    return f"at step {report.step}" if report.step != run.step else ""


def checkpoint_score_label(run: Run, steps: Collection[int]) -> str:
    """The name of the score that ranks the checkpoints of these steps."""
    envs = {report.env for report in run.evals if report.step in steps and report.reward is not None}
    if len(envs) > 1:
        return f"held-out reward, mean of {len(envs)} environments"
    return "held-out reward" if envs else "training reward, of one batch"


def reports_by_env(reports: Iterable[Report]) -> dict[str | None, list[Report]]:
    by_env: dict[str | None, list[Report]] = {}
    for report in reports:
        by_env.setdefault(report.env, []).append(report)
    return by_env


def first_and_latest(reports: Sequence[Report]) -> list[Report]:
    """The evaluations that fit side by side in a table: the first, and the latest three."""
    first, *later = reports
    return [first, *later[-3:]]


def evaluation_label(report: Report) -> str:
    """Say when in a run an evaluation took place."""
    if report.step is None:
        return "result"
    return f"after step {report.step}" if report.step else "before"


def report_rows(reports: Sequence[Report], formatter: Formatter | None = None) -> list[list[str]]:
    """The rows of a table with a column for each report. A row that is part of the one above begins with two spaces."""

    def row(label: str, values: Sequence[float | None]) -> list[str]:
        return [label, *map(formatter or NumberFormat(values), values)]

    if all(report.loss is not None for report in reports):
        return [row("loss", [report.loss for report in reports])]
    rows = [row("reward", [report.reward for report in reports])]
    if any(report.interval for report in reports):
        rows.append(["  95% interval", *(format_interval(report.interval, formatter) for report in reports)])
    for name in all_keys(report.rewards for report in reports):
        rows.append(row(f"  {name}", [report.rewards.get(name) for report in reports]))
    rows += (row(label, values) for label, values in _pass_rates(reports))

    rows.append(["episodes", *(str(report.episodes) for report in reports)])
    for name in all_keys(report.outcomes for report in reports):
        rows.append([f"  {name}", *(str(report.outcomes.get(name, 0)) for report in reports)])
    rows.append(["dropped", *(str(report.dropped) for report in reports)])
    for name in all_keys(report.tools for report in reports):
        uses = [report.tools.get(name) for report in reports]
        rows.append([f"calls to {name}", *(f"{use.calls} ({use.failures} failed)" if use else "0" for use in uses)])
    return rows


def _pass_rates(reports: Sequence[Report]) -> Iterator[tuple[str, list[float | None]]]:
    """The values of pass@k, and then of pass^k. At k = 1 both are the mean, which is left out."""
    by_symbol = {"@": [report.pass_at for report in reports], "^": [report.pass_all for report in reports]}
    for symbol, rates in by_symbol.items():
        for name in all_keys(rates):
            curves = [rate.get(name, {}) for rate in rates]
            for k in all_keys(curves):
                if k != "1":
                    yield f"  {name}, pass{symbol}{k}", [curve.get(k) for curve in curves]


def subset_rows(report: Report, field: str, formatter: Formatter | None = None) -> list[list[str]]:
    """The table of a report's means by one field of the tasks. The first row is its header."""
    subsets = report.by[field]
    names = all_keys(subset.rewards for subset in subsets.values())
    number = formatter or NumberFormat(subset.reward for subset in subsets.values())
    rows = [[field, "tasks", "reward", "95% interval", *names]]
    for value, subset in subsets.items():
        means = [number(subset.rewards.get(name)) for name in names]
        rows.append(
            [value, str(subset.tasks), number(subset.reward), format_interval(subset.interval, formatter), *means]
        )
    return rows


def format_interval(interval: tuple[float, float] | None, formatter: Formatter | None = None) -> str:
    number = formatter or NumberFormat(interval or ())
    return " to ".join(map(number, interval)) if interval else number(None)


def verdict(comparison: "Comparison", a: str = "A", b: str = "B") -> str:
    """What a comparison shows, in a sentence or two. `a` and `b` are what to call its sides."""
    difference = format_number(comparison.difference, signed=True)
    tally = f"{len(comparison.won)} won and {len(comparison.lost)} lost of {comparison.tasks} tasks"
    if comparison.interval is None or comparison.p_value is None:
        return f"Too few tasks to tell {b} from {a}: {difference}, with {tally}."
    low, high = comparison.interval
    figures = f"95% interval {format_interval(comparison.interval)}, p = {comparison.p_value:.2g}"
    evidence = f"{difference} ({figures}), with {tally}"
    if low > 0:
        return f"{b} is better than {a}: {evidence}."
    if high < 0:
        return f"{b} is worse than {a}: {evidence}."
    return f"No clear difference between {b} and {a}: {evidence}. To detect a small one, evaluate on more tasks."


def verdict_on_training(comparison: "Comparison") -> str:
    """What the comparison of a run's latest evaluation with its first shows."""
    sentence = verdict(comparison, "the start", f"step {comparison.b.partition('@')[2]}")
    return sentence[0].upper() + sentence[1:]


def all_keys(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    """The keys of all the mappings, in order of first appearance."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))
