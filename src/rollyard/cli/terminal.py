"""Results go to stdout, and everything else to stderr. Text from models and users is never read as markup or codes."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout

import pydantic_core
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object, style: str = "") -> Text:
    return Text(_CONTROLS.sub(_spelled_out, str(text)), style)


def _spelled_out(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def say(text: object, style: str = "", *, to: Console = out) -> None:
    """Without wrapping, so that a path can be copied."""
    to.print(plain(text, style), soft_wrap=True)


def complain(message: str) -> None:
    err.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Down to the descriptor, which child processes inherit."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def print_json(value: object) -> None:
    sys.stdout.write(json.dumps(pydantic_core.to_jsonable_python(value), indent=2) + "\n")


def print_lines(lines: Iterable[str]) -> None:
    """Past rich, which is too slow for a long log."""
    for line in lines:
        print(_CONTROLS.sub(_spelled_out, line), flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "") -> None:
    if not (drawn := table(headers, rows)).rows and empty:
        return say(empty, to=err)
    return (out if out.is_terminal else Console(width=1000)).print(drawn)  # a pipe has no width to fit


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """On a narrow terminal, cells fold; but never the first column's, which hold the ids."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    cells = [[number(cell) for cell in row] for row in rows]
    for index, header in enumerate(headers):
        is_figures = index and all(re.match(r"-$|-?[\d.,/e+-]+( |$)", row[index]) for row in cells)
        width = None if index else max(len(row[0]) for row in [headers, *cells])
        table.add_column(plain(header), justify="right" if is_figures else "left", overflow="fold", min_width=width)
    for row in cells:
        table.add_row(*map(plain, row))
    return table


def print_fields(fields: Mapping[str, object]) -> None:
    """A line for each that has a value."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, [], ""):
            say(f"{name:{width}}  {', '.join(value) if isinstance(value, list) else value}")


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.3f}"
    return "-" if value is None else str(value)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        say(f"{'Warning: ' * warning}{record.getMessage()}", "yellow" if warning else "", to=err)


@contextmanager
def logging_to_terminal(level: int = logging.INFO, *, below: int = logging.CRITICAL + 1) -> Iterator[None]:
    logger, handler = logging.getLogger("rollyard"), _Handler(level)
    handler.addFilter(lambda record: record.levelno < below)
    before = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
        logger.removeHandler(handler)
