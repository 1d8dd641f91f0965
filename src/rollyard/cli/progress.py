"""Live progress of a run or an evaluation."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from rollyard.cli.terminal import err, stdout_to_stderr
from rollyard.client.control_plane import run_and_close
from rollyard.control.operation import ControlPlane
from rollyard.records import EpisodeRecord
from rollyard.rl.callbacks import Callback

T = TypeVar("T")


class ProgressDisplay(Callback):
    """A callback that shows a progress bar for the current phase, if stderr is a terminal."""

    def __init__(self) -> None:
        super().__init__()
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn("{task.completed}/{task.total}"),
            TimeElapsedColumn(),
        )
        self._bar = Progress(*columns, console=err, transient=True, refresh_per_second=4, disable=not err.is_terminal)
        self._task: TaskID | None = None

    def run(self, control: ControlPlane, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` with the bar showing, and then close the control plane.

        Meanwhile stdout goes to stderr, so that what an environment's code prints cannot mix with the results.
        """
        with stdout_to_stderr(), self._bar:
            return run_and_close(control, work)

    def phase(self, label: str, episodes: int | None = None) -> None:
        if self._task is not None:
            self._bar.remove_task(self._task)
        self._task = self._bar.add_task(label, total=episodes)

    def episode(self, record: EpisodeRecord) -> None:
        super().episode(record)
        if self._task is not None:
            self._bar.advance(self._task)
