"""Progress and results in a Jupyter notebook. Anywhere else, this does nothing."""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from html import escape
from importlib import import_module
from typing import Any

from rollyard.records import EpisodeRecord, Report, Run
from rollyard.rl.callbacks import Callback
from rollyard.rl.comparison import Comparison
from rollyard.rl.summaries import evaluation_label, first_and_latest, report_rows, reports_by_env, subset_rows, verdict

_REDRAW_SECONDS = 0.5
_MAX_LINES = 8
_MAX_WARNINGS = 20


@contextmanager
def progress() -> Iterator[Callback]:
    """The callback for a job that Python starts. In a notebook, it shows a progress bar and the latest log lines."""
    if not show_results_as_tables():
        yield Callback()
        return
    display = _Display()
    logger = logging.getLogger("rollyard")
    handler = _DisplayHandler(display)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
    try:
        yield display
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        display.phase("")


def show_results_as_tables() -> bool:
    """Have a notebook show runs, reports and comparisons as HTML. Returns whether this is a notebook."""
    shell: Any = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not getattr(shell, "kernel", None):
        return False
    formatter = shell.display_formatter.formatters["text/html"]
    formatter.for_type(Run, _run_html)
    formatter.for_type(Report, _report_html)
    formatter.for_type(Comparison, _comparison_html)
    return True


class _Display(Callback):
    """One output of the current cell, which is redrawn as the job goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque(maxlen=_MAX_LINES)
        self._warnings: deque[str] = deque(maxlen=_MAX_WARNINGS)
        self._label = "Starting"
        self._done = 0
        self._total: int | None = None
        self._drawn_at = 0.0
        self._handle = import_module("IPython.display").display(self._bundle(), raw=True, display_id=True)

    def phase(self, label: str, episodes: int | None = None) -> None:
        self._label = label
        self._done = 0
        self._total = episodes
        self._draw()

    def episode(self, record: EpisodeRecord) -> None:
        super().episode(record)
        self._done += 1
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw()

    def add_line(self, text: str, *, is_warning: bool) -> None:
        (self._warnings if is_warning else self._lines).append(text)
        self._draw()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._handle.update(self._bundle(), raw=True)

    def _bundle(self) -> dict[str, str]:
        """The output, by MIME type."""
        text = "\n".join([*(f"Warning: {warning}" for warning in list(self._warnings)), *list(self._lines)])
        status = self._label
        bar = "<progress></progress>" if self._label else ""
        if self._total:
            done = min(self._done, self._total)
            status += f": {done} of {self._total} episodes"
            bar = f'<progress value="{done}" max="{self._total}"></progress>'
        return {"text/html": f"<pre>{escape(text)}</pre>{bar} {escape(status)}", "text/plain": f"{text}\n{status}"}


class _DisplayHandler(logging.Handler):
    def __init__(self, display: _Display) -> None:
        super().__init__(logging.INFO)
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        self._display.add_line(record.getMessage(), is_warning=record.levelno >= logging.WARNING)


def _run_html(run: Run) -> str:
    kind, unit = ("Evaluation", "task") if run.method == "eval" else ("Run", "step")
    parts = [_paragraph(f"{kind} {run.name or run.id} is {run.state}, at {unit} {run.step} of {run.max_steps}.")]
    if run.reason:
        parts.append(_paragraph(run.reason))
    for env, of_env in reports_by_env(run.evals).items():
        shown = first_and_latest(of_env)
        parts.append(_table([[env or "", *map(evaluation_label, shown)], *report_rows(shown)]))
    if run.weights:
        parts.append(_paragraph(f"The weights are in {run.weights}"))
    return "".join(parts)


def _report_html(report: Report) -> str:
    parts = [_table([[report.env or "", evaluation_label(report)], *report_rows([report])])]
    parts += (_table(subset_rows(report, field)) for field in report.by)
    parts += (_paragraph(f"{count} x {cause}") for cause, count in report.errors.items())
    if report.id:
        parts.append(_paragraph(f"Stored as {report.id}"))
    return "".join(parts)


def _comparison_html(comparison: Comparison) -> str:
    texts = [f"A is {comparison.a}, and B is {comparison.b}.", verdict(comparison), *comparison.notes]
    return "".join(map(_paragraph, texts))


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header, and whose first column labels the rows."""
    lines = []
    for index, (label, *cells) in enumerate(rows):
        tag = "td" if index else "th"
        first = f'<{tag} style="text-align: left; white-space: pre">{escape(label)}</{tag}>'
        lines.append(f"<tr>{first}{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>")
    return f"<table>{''.join(lines)}</table>"
