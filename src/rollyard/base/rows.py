"""Reading the rows of a task file or a corpus: JSON Lines, JSON, CSV, TSV or Parquet, optionally gzipped."""

import csv
import gzip
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from rollyard.base.csv_layout import find_layout, names_a_column
from rollyard.base.textfiles import ENCODING, read_all, reading
from rollyard.errors import InputError, TooLarge

log = logging.getLogger(__name__)

Rows = Iterator[tuple[str, Any]]
"""Pairs of a row's location in its file, such as "line 7", and the row."""

MAX_FILE_CHARACTERS = 256 << 20
"""The max characters of a file that has to be read into memory at once."""
_MAX_ROW_CHARACTERS = 16 << 20
_MAX_DEPTH = 100
_TOTALS_OR_UNITS = re.compile(r"(grand |sub)?totals?:?|sum:?|[-%]|[(\[].{1,12}[)\]]", re.IGNORECASE)
"""The first value in a spreadsheet's row of totals or of units, which also has empty cells."""


def read_rows(path: Path, *columns: str) -> Rows:
    """Read a file's rows, in the format that its suffix names.

    Args:
        columns: Lower-case column names. In a CSV or TSV file, the first row that has one of them is the header.
    """
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    opener: Any = gzip.open if name.endswith(".gz") else open
    read_csv = partial(_read_csv, columns=columns)
    readers: dict[str, Callable[[Any, Path], Rows]] = {
        ".jsonl": _read_json_lines,
        ".ndjson": _read_json_lines,
        ".json": _read_json,
        ".csv": read_csv,
        ".tsv": read_csv,
        ".parquet": _read_parquet,
    }
    if suffix not in readers:
        raise InputError(f"{path}: must be a .jsonl, .json, .csv, .tsv or .parquet file, which may be gzipped")
    mode = {"mode": "rb"} if suffix == ".parquet" else {"mode": "rt", "encoding": ENCODING}
    with reading(path), opener(path, **mode) as file:
        yield from readers[suffix](file, path)


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    """Iterate over a file's lines from its start, and raise `TooLarge` at one that is too long."""
    file.seek(0)
    read_line = partial(file.readline, _MAX_ROW_CHARACTERS + 2)  # room for the newline, and one more to detect excess
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > _MAX_ROW_CHARACTERS + 1:
            raise TooLarge(f"{path} line {number}: has more than {_MAX_ROW_CHARACTERS:,} characters")
        yield line


def _parse_json(text: str, where: object) -> Any:
    """Parse JSON, and raise `TooLarge` if it is deeply nested: the code that copies and stores rows is recursive."""
    with suppress(RecursionError):
        value = json.loads(text)
        has_few_brackets = text.count("[") + text.count("{") <= _MAX_DEPTH
        if has_few_brackets or not _is_too_deep(value):
            return value
    raise TooLarge(f"{where}: is nested more than {_MAX_DEPTH} levels deep")


def _is_too_deep(value: Any) -> bool:
    """Whether a JSON value is nested beyond `_MAX_DEPTH`. It descends one level at a time, without recursion."""
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        children: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                children += item.values()
            elif isinstance(item, list):
                children += item
        level = children
    return bool(level)


def _read_json_lines(file: IO[str], path: Path) -> Rows:
    for number, line in enumerate(_lines(file, path), 1):
        if not line.isspace():
            try:
                yield f"line {number}", _parse_json(line, f"{path} line {number}")
            except ValueError as error:
                raise InputError(
                    f"{path} line {number}: not valid JSON ({getattr(error, 'msg', error)}) in {line.strip()[:40]!r}; "
                    "each line must hold one whole object"
                ) from None


def _read_json(file: IO[str], path: Path) -> Rows:
    text = read_all(file, path, MAX_FILE_CHARACTERS, "; JSON Lines has no such limit")
    try:
        rows = _parse_json(text, path) if text.strip() else []
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # pandas and Hugging Face write JSON Lines under this suffix
            yield from _read_json_lines(file, path)
            return
        around = " ".join(text[max(0, error.pos - 20) : error.pos + 20].split())
        raise InputError(f"{path} line {error.lineno}: not valid JSON ({error.msg}) near {around!r}") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(rows, list):
        raise InputError(f"{path}: must hold a list of objects: [{{...}}, {{...}}]")
    yield from ((f"item {number}", row) for number, row in enumerate(rows, 1))


def _read_csv(file: IO[str], path: Path, columns: Collection[str]) -> Rows:
    """Read a CSV or TSV file, skipping blank rows and repeats of the header. Values stay text: 007 stays 007."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_CHARACTERS))
    delimiter, rows_above_header, space_after_delimiter = find_layout(partial(_lines, file, path), path, columns)
    lines = _lines(file, path)
    for _ in islice(csv.reader(lines, delimiter=delimiter), rows_above_header):
        pass
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=space_after_delimiter)
    header: list[str] = []
    repeats: list[str] = []
    unnamed: list[str] = []
    totals_or_units: list[str] = []
    next_line = rows_above_header + 1
    try:
        for cells in reader:
            where = f"line {next_line}"
            next_line = rows_above_header + reader.line_num + 1
            stripped = [cell.strip() for cell in cells]
            if not any(stripped):
                continue
            if stripped == header:
                repeats.append(where)
            elif not header:
                header = stripped
                _check_unique_names(header, f"{path} {where}")
            elif any(stripped[len(header) :]) or any(header[len(cells) :]):  # extra values, or missing ones
                raise InputError(
                    f"{path} {where}: {len(cells)} values under {len(header)} column names; "
                    f"a value that holds {delimiter!r} must be in double quotes"
                )
            else:
                # A first column with no name is an index, as pandas writes it.
                if any(value and not name for name, value in zip(header[1:], stripped[1:], strict=False)):
                    unnamed.append(where)
                if "" in stripped and _TOTALS_OR_UNITS.fullmatch(next(filter(None, stripped))):
                    totals_or_units.append(where)
                yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise InputError(
            f"{path} line {next_line}: the quotes do not match ({error}); quote the whole value, doubling any in it"
        ) from None
    if unnamed and not names_a_column(header, columns):  # then the wrong row may have been taken for the header
        raise InputError(f"{path} {unnamed[0]}: a value's column has no name; put one row of column names first")
    if unnamed:
        log.warning("%s: values in a column that has no name are skipped, from %s", path, unnamed[0])
    if totals_or_units:
        log.warning("%s %s is read as data. If it holds totals or units, remove it", path, totals_or_units[0])
    if repeats:
        log.warning("%s: %d row(s) that repeat the header are skipped, from %s", path, len(repeats), repeats[0])


def _check_unique_names(header: list[str], where: str) -> None:
    for name, count in Counter(map(str.casefold, header)).items():
        if name and count > 1:
            raise InputError(f'{where}: two columns are named "{name}"')


def _read_parquet(file: IO[Any], path: Path) -> Rows:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(file).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file ({error})") from None
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
