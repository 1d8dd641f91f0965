"""Printing to the terminal.

Results go to stdout, and everything else to stderr.
Text from models and users is never interpreted as markup or as escape codes.
"""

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

from rollyard.base.escapes import spell_out

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

# A cell that starts with a number, such as "0.5", "3/10" or "1.2 GB", or the dash that stands for no value.
_NUMERIC_CELL = re.compile(r"-$|-?[\d.,/e+-]+( |$)")
_PIPE_WIDTH = 1000


def plain(text: object, style: str = "") -> Text:
    """Make literal text for rich, with control characters shown as escapes such as `\\x1b`."""
    return Text(spell_out(str(text)), style)


def say(text: object, style: str = "", *, to: Console = out) -> None:
    """Print a line of literal text. It is not wrapped, so that a path in it can be copied."""
    to.print(plain(text, style), soft_wrap=True)


def print_error(message: str) -> None:
    err.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr, including the file descriptor that child processes inherit."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


def print_json(value: object) -> None:
    sys.stdout.write(json.dumps(pydantic_core.to_jsonable_python(value), indent=2) + "\n")


def print_lines(lines: Iterable[str]) -> None:
    """Print lines as they arrive, bypassing rich, which is too slow for a long log."""
    for line in lines:
        print(spell_out(line), flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str = "") -> None:
    """Print a table or, if it has no rows and `empty` is given, that message."""
    table = build_table(headers, rows)
    if empty and not table.rows:
        say(empty, to=err)
    elif out.is_terminal:
        out.print(table)
    else:
        Console(width=_PIPE_WIDTH).print(table)  # a pipe has no width to fit


def build_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Build a table with numbers aligned to the right.

    On a narrow terminal cells wrap, except in the first column, which holds the ids.
    """
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    cells = [[format_value(cell) for cell in row] for row in rows]
    id_width = max(len(row[0]) for row in [headers, *cells])
    table.add_column(plain(headers[0]), justify="left", overflow="fold", min_width=id_width)
    for index, header in enumerate(headers[1:], start=1):
        is_numeric = all(_NUMERIC_CELL.match(row[index]) for row in cells)
        table.add_column(plain(header), justify="right" if is_numeric else "left", overflow="fold")
    for row in cells:
        table.add_row(*(plain(cell) for cell in row))
    return table


def print_fields(fields: Mapping[str, object]) -> None:
    """Print an aligned line of name and value for each field that is not empty."""
    width = max(len(name) for name in fields)
    for name, value in fields.items():
        if value not in (None, [], ""):
            text = ", ".join(value) if isinstance(value, list) else value
            say(f"{name:{width}}  {text}")


def format_value(value: object) -> str:
    """Format a value for a table: a float is rounded, and None is a dash."""
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 1e-3 else f"{value:.3f}"
    return "-" if value is None else str(value)


class _TerminalLogHandler(logging.Handler):
    """Prints log records to stderr, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", "yellow", to=err)
        else:
            say(record.getMessage(), to=err)


@contextmanager
def logging_to_terminal(level: int = logging.INFO, *, below: int = logging.CRITICAL + 1) -> Iterator[None]:
    """Print Rollyard's log records whose level is at least `level` and less than `below`."""
    logger = logging.getLogger("rollyard")
    handler = _TerminalLogHandler(level)
    handler.addFilter(lambda record: record.levelno < below)
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)
