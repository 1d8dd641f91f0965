"""The text that a model is shown for a value that an author's code returned."""

import collections
import datetime
import decimal
import fractions
import itertools
import json
import sqlite3
import threading
import types
from contextlib import closing
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pydantic_core
import pytest
import sqlalchemy
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import orm

from rollyard.env.text import as_text


class Plain:
    def __init__(self, value):
        self.value = value
        self._hidden = "hidden"


class Slotted:
    __slots__ = ("_value", "unset")

    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value


class Unprintable(Plain):
    def __str__(self):
        raise ValueError


class Printable(Plain):
    def __str__(self):
        return "its own text"


@dataclass
class Data:
    value: object


class Model(pydantic.BaseModel):
    value: object
    excluded: str = pydantic.Field("hidden", exclude=True)


Named = collections.namedtuple("Named", "value")
SALES = pd.DataFrame({"town": ["Ayr", "Bude", "Ayr"], "year": [1, 1, 2], "sold": [1, 5, 2]})
NOTE = "word " * 40

VALUES = {
    "series": (SALES.groupby("town").sold.sum(), {"Ayr": 3, "Bude": 5}),
    "series without labels": (SALES.sold, [1, 5, 2]),
    "repeated labels": (pd.Series([1, 2], ["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
    "two levels": (SALES[1:2].set_index(["town", "year"]).sold, [{"town": "Bude", "year": 1, "sold": 5}]),
    "long frame": (pd.DataFrame({"note": [NOTE] * 70}), [{"note": NOTE}] * 70),
    "filtered frame": (SALES[SALES.sold > 2][["town"]], [{"index": 1, "town": "Bude"}]),
    "repeated columns": (pd.DataFrame([[1, 2.5]], columns=["a", "a"]), [{"a": 1, "a (2)": 2.5}]),
    "column levels": (SALES[:1].groupby("town").agg({"sold": ["max"]}), [{"town": "Ayr", "sold,max": 1}]),
    "missing": (pd.DataFrame({"at": [pd.NaT], "n": pd.array([None], "Int64")}), [{"at": None, "n": None}]),
    "index": (SALES.columns, ["town", "year", "sold"]),
    "numpy times": (np.array(["2020-01-02", "NaT"], "M8[ns]"), ["2020-01-02T00:00:00", None]),
    "nanoseconds": (np.timedelta64(1, "ns"), "1 nanoseconds"),
    "numpy records": (np.array([(1, 0.5)], [("a", "i4"), ("b", "g")]), [{"a": 1, "b": 0.5}]),
    "arrow table": (pa.table({"a": range(30)}), [{"a": number} for number in range(30)]),
    "arrow column": (pa.chunked_array([[1], [None]]), [1, None]),
    "bytes": (b"caf\xe9", "caf\\xe9"),
    "set": (set("hgfedcba"), list("abcdefgh")),
    "dict view": ({"a": 1}.items(), [["a", 1]]),
    "range": (range(3), [0, 1, 2]),
    "keys": ({1: "a", "1": "b", frozenset([2]): "c"}, {"1": "a", "1 (2)": "b", "2": "c"}),
    "decimal": (decimal.Decimal("1.10"), "1.10"),
    "fraction": (fractions.Fraction(1, 10**5000), "1/1" + "0" * 5000),
    "long integer": ([10**5000], ["1" + "0" * 5000]),
    "vast integer": ([1 << 10**7], ["<an integer of about 3010300 digits>"]),
    "surrogate": ({"\ud83d": "\ud83d"}, {"\ufffd": "\ufffd"}),
    "own text": (Printable(1), "its own text"),
    "xml": (ElementTree.fromstring("<a>b</a>"), "<a>b</a>"),
    "class": (Data, "Data"),
    "no data": (threading.Lock(), "<lock>"),
}
CONTAINERS = [
    *[(kind, lambda inner: {"value": inner}) for kind in (Plain, Slotted, Unprintable, Data, Named)],
    (lambda inner: types.SimpleNamespace(value=inner), lambda inner: {"value": inner}),
    (lambda inner: types.MappingProxyType({"key": inner}), lambda inner: {"key": inner}),
    (lambda inner: collections.ChainMap({"key": inner}), lambda inner: {"key": inner}),
    (lambda inner: collections.deque([inner]), lambda inner: [inner]),
    (lambda inner: (item for item in [inner]), lambda inner: [inner]),
    (lambda inner: {"key": inner}.values(), lambda inner: [inner]),
]
"""Pairs of functions: one puts a value in a container, and the other does the same to the JSON that is expected."""


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_shown_as_its_data(name):
    value, expected = VALUES[name]
    assert json.loads(as_text(value)) == expected


@given(st.sampled_from(list(VALUES)), st.lists(st.sampled_from(CONTAINERS), min_size=1, max_size=4))
def test_a_value_is_shown_the_same_inside_any_containers(name, containers):
    value, expected = VALUES[name]
    for wrap, wrap_expected in containers:
        value = wrap(value)
        expected = wrap_expected(expected)
    assert json.loads(as_text(value)) == expected


SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.dates(), st.uuids(), st.timedeltas())
LEAVES = st.one_of(SCALARS, st.floats(), st.decimals(), st.fractions(), st.datetimes(), st.complex_numbers())
KEYS = st.one_of(st.booleans(), st.integers(), st.dates(), st.tuples(st.integers(), st.none(), st.text()))


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8))
def test_what_pydantic_can_serialise_has_pydantics_text(value):
    assert as_text([value]) == json.dumps(pydantic_core.to_jsonable_python([value]), ensure_ascii=False)


@pytest.mark.parametrize("name", ["series", "bytes"])
def test_a_pydantic_model_may_hold_anything_and_keeps_its_exclusions(name):
    value, expected = VALUES[name]
    assert json.loads(as_text(Model(value=value))) == {"value": expected}


def test_a_string_is_shown_as_it_is_but_for_lone_surrogates():
    assert as_text('"é"\n\udce9') == '"é"\n\ufffd'


def test_sqlite_rows_have_their_column_names():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert as_text(db.execute("select 1 as id, 2 as id")) == '[{"id": 1, "id (2)": 2}]'


def test_sqlalchemy_rows_and_objects_have_their_column_names():
    class Base(orm.DeclarativeBase):
        pass

    class Item(Base):
        __tablename__ = "items"
        name: orm.Mapped[str] = orm.mapped_column(primary_key=True)

    engine = sqlalchemy.create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(item := Item(name="kettle"))
        session.commit()
        assert as_text(item) == '{"name": "kettle"}'
        assert as_text(session.execute(sqlalchemy.select(Item.name))) == '[{"name": "kettle"}]'


def test_endless_iterators_are_cut_with_a_mark():
    [numbers, mark] = json.loads(as_text(itertools.count() for _ in itertools.count()))
    assert numbers == [*range(99_999), "<more items not shown>"]
    assert mark == "<more items not shown>"


def test_objects_that_all_refer_to_each_other_are_each_shown_once():
    rooms = [Plain(f"room {number}.") for number in range(30)]
    for room in rooms:
        room.exits = list(rooms)
    text = as_text(rooms[0])
    assert [text.count(room.value) for room in rooms] == [1] * 30


def test_a_value_that_appears_twice_is_shown_twice():
    day = [datetime.date(2020, 1, 2)]
    assert as_text([day, day]) == '[["2020-01-02"], ["2020-01-02"]]'


def test_deep_nesting_is_cut_with_a_mark():
    chain = None
    for _ in range(2000):
        chain = Plain(chain)
    assert "<nested too deeply>" in as_text(chain)
