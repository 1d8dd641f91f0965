"""Live progress of a run or an evaluation."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from rollyard.cli.terminal import err, number, say, stdout_to_stderr
from rollyard.concurrency import block_on
from rollyard.records import EpisodeRecord, Report
from rollyard.training.watcher import Watcher

T = TypeVar("T")


class Display(Watcher):
    """A line for each step, and on a terminal a bar for what is under way."""

    def __init__(self) -> None:
        super().__init__()
        self.evaluations: list[tuple[Report, Sequence[EpisodeRecord]]] = []
        """The first and the latest of each environment, with their episodes."""
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self._bar = Progress(*columns, console=err, transient=True, refresh_per_second=4, disable=not err.is_terminal)
        self._task: TaskID | None = None

    def watch(self, job: Callable[[], Awaitable[T]]) -> T:
        """What an author's code prints must not end up among the results."""
        with stdout_to_stderr(), self._bar:
            return block_on(job)

    def phase(self, label: str, episodes: int | None = None) -> None:
        if self._task is not None:
            self._bar.remove_task(self._task)
        self._task = self._bar.add_task(label, total=episodes)

    def episode(self, record: EpisodeRecord) -> None:
        super().episode(record)
        if self._task is not None:
            self._bar.advance(self._task)

    def step(self, metrics: dict[str, Any]) -> None:
        fates = ", ".join(f"{count} {fate}" for fate, count in sorted(metrics["fates"].items(), reverse=True))
        say(f"step {metrics['step']:<4} {_rewards(metrics)}  {metrics['seconds']:5.1f} s  {fates}", to=err)

    def evaluation(self, report: Report, episodes: Sequence[EpisodeRecord]) -> None:
        if report.step is not None:
            say(f"eval {report.step:<4} {_rewards(vars(report))}  {report.episodes} held-out episodes", "bold", to=err)
        superseded = [each for each in self.evaluations if each[0].env == report.env and each[0].step]
        self.evaluations = [each for each in self.evaluations if each not in superseded] + [(report, episodes)]


def _rewards(summary: dict[str, Any]) -> str:
    return "  ".join(
        f"{name} {number(value)}" for name, value in [("reward", summary["reward"]), *summary["rewards"].items()]
    )
