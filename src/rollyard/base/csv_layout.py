"""Finding the delimiter and the header of a CSV or TSV file. A file that can be read in two ways is refused."""

import csv
import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rollyard.errors import InputError

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
"""Stands in for the delimiter of a file with one column. It is ASCII's unit separator, which text does not hold."""
_ROWS_TO_FIND_HEADER = 50
_COLUMN_NAME = re.compile(r"[^\W\d][\w .-]*")
_EXCEL_DELIMITER_LINE = re.compile("sep=.")

_Row = list[str]


class CsvLayout(NamedTuple):
    """How a CSV or TSV file is written."""

    delimiter: str = ","
    rows_above_header: int = 0
    space_after_delimiter: bool = False


class _Reading(NamedTuple):
    """A file's first rows under one delimiter, and the one among them that is taken for the header."""

    delimiter: str
    rows: list[_Row]
    header_index: int

    @property
    def header(self) -> _Row:
        return self.rows[self.header_index]

    @property
    def titles(self) -> list[_Row]:
        """The rows above the header that are not blank."""
        return [row for row in self.rows[: self.header_index] if _values(row)]

    @property
    def body(self) -> list[_Row]:
        """The rows below the header that are not blank."""
        return [row for row in self.rows[self.header_index + 1 :] if _values(row)]


def find_layout(lines: Callable[[], Iterator[str]], path: Path, columns: Collection[str]) -> CsvLayout:
    """Find a file's layout from its first rows, and warn of any that it skips.

    Args:
        lines: Iterates over the file's lines from its start.
        columns: Lower-case names, one of which the header is expected to have.
    """
    if next(lines(), "").startswith("```"):
        raise InputError(f"{path} line 1: is a Markdown code fence; remove it, and the one at the end")
    readings = {delimiter: _read(lines(), delimiter, columns) for delimiter in _DELIMITERS}
    candidates = [reading for reading in readings.values() if reading]
    if not candidates:
        return CsvLayout()
    reading = max(candidates, key=lambda candidate: _score(candidate, columns))

    if names_a_column(reading.header, columns):
        if len(reading.header) == 1:
            reading = reading._replace(delimiter=_NO_DELIMITER)
    else:
        standard = readings["\t" if ".tsv" in path.name.lower() else ","] or reading
        reading = _without_known_header(reading, standard, path)

    if titles := reading.titles:
        skipped = reading.delimiter.join(titles[0])
        log.warning("%s: %d row(s) above the header are skipped as titles, from %.60r", path, len(titles), skipped)
    is_spaced = len(reading.header) > 1 and all(cell.startswith(" ") for cell in reading.header[1:])
    return CsvLayout(reading.delimiter, reading.header_index, is_spaced)


def names_a_column(row: _Row, columns: Collection[str]) -> bool:
    """Whether a row has one of the expected column names, which proves that it is the header."""
    return any(value.casefold() in columns for value in _values(row))


def _read(lines: Iterator[str], delimiter: str, columns: Collection[str]) -> _Reading | None:
    """Read the first rows with a delimiter. The header is the first of those that look most like one."""
    rows: list[_Row] = []
    with suppress(csv.Error):  # under the wrong delimiter, a quote may run on past the limit
        rows += islice(csv.reader(lines, delimiter=delimiter), _ROWS_TO_FIND_HEADER)
    if rows and _EXCEL_DELIMITER_LINE.fullmatch(delimiter.join(rows[0])):
        rows[0] = []
    scores = [_header_score(row, columns) for row in rows]
    return _Reading(delimiter, rows, scores.index(max(scores))) if any(scores) else None


def _score(reading: _Reading, columns: Collection[str]) -> tuple[int, int]:
    """The best header wins. On a tie, the delimiter that gives the most rows as wide as its header."""
    rows_as_wide = sum(len(row) == len(reading.header) for row in reading.rows)
    return _header_score(reading.header, columns), rows_as_wide


def _header_score(row: _Row, columns: Collection[str]) -> int:
    """How much a row looks like the header, from 0 for a blank row to 3 for one that names an expected column."""
    if names_a_column(row, columns):
        return 3
    return min(len(_values(row)), 2)  # a single value may be a title


def _without_known_header(best: _Reading, standard: _Reading, path: Path) -> _Reading:
    """Choose between the best reading, and one column under the first row, for a header that has no expected name.

    Single values above a row of several are either titles above a table, or the start of a column whose later values
    hold the delimiter. `standard` is the reading with the delimiter that the file's suffix stands for.
    """
    reading = best
    if best.titles and not _has_clear_titles(best, standard):
        is_mostly_table = len(best.body) >= len(best.titles)
        if _has_wide_body(best) and (is_mostly_table or _has_column_names(best.header)):
            raise InputError(
                f"{path}: the header may be {_values(best.titles[0])[0]!r:.60} or "
                f"{best.delimiter.join(best.header)!r:.60}. Remove any title and name every column or, "
                f"if there is one column, put each value that holds {best.delimiter!r} in double quotes"
            )
        reading = best if len(best.titles[0]) > 1 else standard
        reading = reading._replace(header_index=next(index for index, row in enumerate(reading.rows) if _values(row)))

    rows_below = reading.rows[reading.header_index + 1 :]
    is_double_spaced = not any(_values(row) for row in rows_below[::2])
    stands_apart = not is_double_spaced and not _values(rows_below[0])
    is_lone_phrase = len(_values(reading.header)) == 1 and not _has_column_names(reading.header)
    if stands_apart or is_lone_phrase:
        header = reading.delimiter.join(reading.header)
        log.warning("%s: %.60r is taken for the header. If it is a title, remove it", path, header)
    return reading


def _has_clear_titles(reading: _Reading, standard: _Reading) -> bool:
    """Whether the rows above the header can only be titles."""
    if not _has_wide_body(reading):
        return False
    is_padded = all(len(title) > 1 for title in reading.titles)  # as a spreadsheet writes a title
    is_set_apart = not _values(reading.rows[reading.header_index - 1])
    if is_padded and (is_set_apart or all(title[0].strip() for title in reading.titles)):
        return True
    could_be_one_column = all(len(_values(row)) <= 1 for row in standard.rows)
    return _has_column_names(reading.header) and (is_set_apart or not could_be_one_column)


def _has_wide_body(reading: _Reading) -> bool:
    """Whether most rows below the header have several cells."""
    return 2 * sum(len(row) > 1 for row in reading.body) > len(reading.body)


def _has_column_names(row: _Row) -> bool:
    """Whether a row's cells are plain names, unlike the parts of a sentence or a formula that holds the delimiter."""
    return all(_COLUMN_NAME.fullmatch(cell) for cell in row if cell)


def _values(row: _Row) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]
