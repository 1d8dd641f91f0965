"""Turning what an author's code returns into text for the model."""

import dataclasses
import datetime
import decimal
import enum
import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from contextlib import suppress
from fractions import Fraction
from types import MappingProxyType, SimpleNamespace
from typing import Any

import pydantic_core

_MAX_ITERATED_ITEMS = 100_000
"""How many items are taken from all of a value's iterators and tables together. An iterator may be endless."""
_MAX_DEPTH = 200
_MAX_DIGITS = 100_000
"""The longest integer that is written out. The time for that is quadratic, and no timeout can interrupt it."""
_MAX_JSON_INTEGER = 10**sys.int_info.default_max_str_digits
_SURROGATE = re.compile("[\ud800-\udfff]")
_DEFAULT_REPR = re.compile(r" at 0x[0-9a-fA-F]+[>;,]")


def as_text(value: Any) -> str:
    """A value as the model sees it: a string as it is, and anything else as JSON.

    This may run an author's code, such as a generator's, and raises what an iterator raises.
    """
    text = value if isinstance(value, str) else json.dumps(_JsonConverter().convert(value), ensure_ascii=False)
    return _SURROGATE.sub("\ufffd", str.__str__(text))


class _JsonConverter:
    """Converts one value, with all that it holds, to the types that `json.dumps` takes."""

    def __init__(self) -> None:
        self._items_left = _MAX_ITERATED_ITEMS
        self._depth = 0
        self._not_to_repeat: dict[int, Any] = {}
        """By id, the values that are being converted, and those that held a cycle."""
        self._repeat_count = 0

    def convert(self, value: Any) -> Any:
        if isinstance(value, int):
            return value if abs(value) < _MAX_JSON_INTEGER else _digits(value)
        if value is None or isinstance(value, str | float):
            return value
        if id(value) in self._not_to_repeat:
            self._repeat_count += 1
            return f"<{type(value).__name__} shown above>"
        if self._depth >= _MAX_DEPTH:
            return "<nested too deeply>"

        self._not_to_repeat[id(value)] = value
        repeats_before = self._repeat_count
        self._depth += 1
        converted = self._convert_contents(value)
        self._depth -= 1
        # Following every path through objects that refer to each other would take exponential time.
        if self._repeat_count == repeats_before:
            del self._not_to_repeat[id(value)]
        return converted

    def _convert_contents(self, value: Any) -> Any:
        if _is_pydantic(value):
            # A model's own serialisers apply. They fail on a cycle, or on bytes that are not UTF-8.
            with suppress(ValueError):
                return pydantic_core.to_jsonable_python(value, fallback=self.convert)
        plain = value if type(value) in (dict, list, tuple) else _simplify(value)
        if isinstance(plain, dict):
            return dict(zip(_labels(plain), map(self.convert, plain.values()), strict=True))
        if isinstance(plain, list | tuple):
            return list(map(self.convert, plain))
        if isinstance(plain, set | frozenset):
            return _sorted(list(map(self.convert, plain)))
        if isinstance(plain, Iterator):
            return self._convert_items(plain)
        return self.convert(plain)

    def _convert_items(self, iterator: Iterator[Any]) -> list[Any]:
        items: list[Any] = []
        for item in iterator:
            if not self._items_left:
                return [*items, "<more items not shown>"]
            self._items_left -= 1
            items.append(self.convert(item))
        return items


def _simplify(value: Any) -> Any:
    """A value's data as a built-in container, an iterator or a scalar. What it holds is left as it is."""
    if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
        return getattr(value, "__name__", "<function>")
    for module, class_name, simplify in _LIBRARY_TYPES:
        # A value can only be of a library's type if the author has imported that library.
        if module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name, ())):
            return simplify(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Fraction):
        return f"{_digits(value.numerator)}/{_digits(value.denominator)}".removesuffix("/1")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | complex | re.Pattern):
        return pydantic_core.to_jsonable_python(value)
    if _is_pydantic(value):
        return _read(value, [name for name, field in value.__pydantic_fields__.items() if not field.exclude])
    if dataclasses.is_dataclass(value):
        return _read(value, [field.name for field in dataclasses.fields(value)])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _record(value._fields, value)
    if isinstance(value, dict | list | tuple | set | frozenset | Iterator):
        return value
    if inspect.isasyncgen(value):
        raise TypeError("the result is an async generator: collect its items, and return them")
    if hasattr(type(value), "tolist"):
        return value.tolist()
    return _simplify_object(value)


def _simplify_object(value: Any) -> Any:
    """An object's own text, if it has one. Otherwise its items, or its public attributes."""
    cls: Any = type(value)
    has_own_str = cls.__str__ is not object.__str__ and cls is not MappingProxyType
    # The repr of these only wraps their data in Python's syntax.
    is_data = isinstance(value, Mapping | MappingView | Sequence | Set | SimpleNamespace)
    if has_own_str or not (is_data or hasattr(cls, "__attrs_attrs__")):
        with suppress(Exception):
            text = str(value)
            if has_own_str or not _DEFAULT_REPR.search(text):
                return text
    if isinstance(value, Mapping):
        return dict(value)
    attributes = _public_attributes(value)
    if isinstance(value, Iterable):
        return attributes | {"items": iter(value)} if attributes and not is_data else iter(value)
    return attributes or f"<{type(value).__name__}>"


def _public_attributes(value: Any) -> dict[str, Any]:
    """The data that an object stores under public names, or behind properties of those names."""
    cls = type(value)
    slots = [name for name, _ in inspect.getmembers_static(cls, inspect.ismemberdescriptor)]
    # SQLAlchemy loads a mapped object's columns when they are read.
    columns = cls.__mapper__.column_attrs.keys() if hasattr(cls, "__mapper__") else []
    names = [name.lstrip("_") for name in [*columns, *getattr(value, "__dict__", ()), *slots]]
    return {name: item for name, item in _read(value, names).items() if not inspect.isroutine(item)}


def _read(value: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named attributes that can be read."""
    attributes = {}
    for name in names:
        with suppress(Exception):
            attributes[name] = getattr(value, name)
    return attributes


def _is_pydantic(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_serializer__")


def _digits(number: int) -> str:
    """An integer in decimal, also past the length at which `str` refuses it."""
    length = round(number.bit_length() * math.log10(2))
    return str(decimal.Decimal(number)) if length <= _MAX_DIGITS else f"<an integer of about {length} digits>"


def _sorted(items: list[Any]) -> list[Any]:
    """A set's converted items in order. Its own order differs from one process to the next."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=json.dumps)


def _labels(keys: Iterable[Any]) -> list[str]:
    """Keys as distinct strings. A repeated one is numbered, as in `id` and `id (2)`."""
    labels: dict[str, int] = {}
    for key in keys:
        label = first = key if type(key) is str else _label(_JsonConverter().convert(key))
        while label in labels:
            labels[first] += 1
            label = f"{first} ({labels[first]})"
        labels[label] = 1
    return list(labels)


def _label(key: Any) -> str:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, list):
        return ",".join(map(_label, key))
    return "None" if key is None else json.dumps(key, ensure_ascii=False)


def _record(names: Iterable[Any], values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(_labels(names), values, strict=True))


def _records(names: Iterable[Any], columns: Iterable[Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """A table as one dict per row."""
    labels = _labels(names)
    return (dict(zip(labels, row, strict=True)) for row in zip(*columns, strict=True))


def _has_row_labels(table: Any) -> bool:
    """Whether a pandas index says more than each row's position."""
    index = table.index
    return index.name is not None or not index.equals(sys.modules["pandas"].RangeIndex(len(index)))


def _pandas_frame(frame: Any) -> Any:
    names = list(frame.columns)
    columns = [column for _, column in frame.items()]
    if _has_row_labels(frame):
        names = ["index" if name is None else name for name in frame.index.names] + names
        columns = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)] + columns
    return _records(names, columns)


def _pandas_series(series: Any) -> Any:
    if not _has_row_labels(series):
        return series.tolist()
    if series.index.nlevels == 1 and series.index.is_unique:
        return _record(series.index, series)
    return _pandas_frame(series.to_frame("value" if series.name is None else series.name))


def _numpy(array: Any) -> Any:
    """A NumPy array or scalar. `tolist` alone drops field names, and gives times in nanoseconds as bare integers."""
    dtype = array.dtype
    if dtype.names:
        return iter(array) if array.ndim else {name: array[name] for name in dtype.names}
    if dtype.kind in "mM" and dtype.name.endswith("[ns]"):
        microseconds = array.astype(f"{dtype.kind}8[us]")
        return array.astype("U40").tolist() if (microseconds < array).any() else microseconds.tolist()
    if dtype.char in "gG":  # extended precision, which Python has no type for
        return array.astype(float if dtype.char == "g" else complex).tolist()
    return array.tolist()


def _arrow_table(table: Any) -> Any:
    return _records(table.column_names, table.columns)


def _xml_element(element: Any) -> Any:
    return sys.modules["xml.etree.ElementTree"].tostring(element, "unicode")


_LIBRARY_TYPES: list[tuple[str, str, Callable[[Any], Any]]] = [
    ("numpy", "ndarray", _numpy),
    ("numpy", "generic", _numpy),
    ("pandas", "DataFrame", _pandas_frame),
    ("pandas", "Series", _pandas_series),
    ("pandas.api.typing", "NaTType", lambda _: None),
    ("pandas.api.typing", "NAType", lambda _: None),
    ("polars", "DataFrame", lambda frame: frame.iter_rows(named=True)),
    ("polars", "LazyFrame", lambda frame: frame.collect().iter_rows(named=True)),
    ("polars", "Series", iter),
    ("pyarrow", "Scalar", lambda scalar: scalar.as_py()),
    ("pyarrow", "Table", _arrow_table),
    ("pyarrow", "RecordBatch", _arrow_table),
    ("pyarrow", "ChunkedArray", iter),
    ("datasets", "Dataset", iter),
    ("sqlite3", "Row", lambda row: _record(row.keys(), row)),
    ("sqlalchemy", "Row", lambda row: _record(row._fields, row)),
    ("re", "Match", lambda match: match[0]),
    ("xml.etree.ElementTree", "Element", _xml_element),
]
"""For types whose own text omits data: the module, the class's name, and what `_simplify` does with an instance."""
