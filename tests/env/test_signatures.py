"""What a Python callable's signature and docstring become in its tool's schema."""

import datetime
import enum
import functools
import inspect
import json
import math
import threading
from dataclasses import dataclass
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field
from scripted import call, play, results
from typing_extensions import Doc, TypedDict

from rollyard import Environment, Episode, Tool, tool
from rollyard.base.json_schemas import JsonSchema
from rollyard.chat.formats import FORMATS
from rollyard.chat.tool_calls import InvalidCall
from rollyard.env.tools.functions import tool_function, world_functions
from rollyard.env.tools.signature import Signature
from rollyard.errors import InputError


def descriptions(function):
    """A tool's description, and those of its parameters."""
    signature = Signature(function, "f")
    properties = signature.parameters["properties"]
    return signature.description, {name: schema.get("description") for name, schema in properties.items()}


def documented(docstring):
    def tide(port: str, day: int, episode: Episode): ...

    tide.__doc__ = docstring
    return tide


async def results_of(target, **arguments):
    env = Environment([{"prompt": "Go."}], tools=[Tool(target, name="f")], rewards=[lambda episode: 1])
    return results(await play(env, call("f", **arguments), "Done."))


GOOGLE = """Get the tide.

Args:
    port (str): A harbour,
        by name.
    episode: Not for the model.

Use capitals.

Keyword Args:
    day: Days from today.

"""
NUMPY = """Get the tide.

Parameters
----------
port : str
    A harbour,
    by name.
episode
    Not for the model.

Use capitals.

Other Parameters
----------------
day : int, optional
    Days from today.

"""
SPHINX = """Get the tide.

:param str port: A harbour,
    by name.
:param episode: Not for the model.

Use capitals.

:keyword day: Days from today.
:type day: int
"""


@pytest.mark.parametrize(
    ("head", "tail"),
    [
        (GOOGLE, "Returns:\n    Feet.\n\nRaises:\n    KeyError: No port.\n\nExamples:\n    >>> tide('AYR')"),
        (NUMPY, "Returns\n-------\nfloat\n    Feet.\n\nNotes\n-----\nRounded."),
        (SPHINX, ":returns: Feet.\n:raises KeyError: No port."),
        (SPHINX.replace("\n:", "\n@").replace("str port", "port"), "@return: Feet."),
    ],
    ids=["google", "numpy", "sphinx", "epydoc"],
)
def test_a_docstrings_entries_go_to_their_parameters_and_the_rest_is_the_description(head, tail):
    description, parameters = descriptions(documented(head + tail))
    assert description == f"Get the tide.\n\nUse capitals.\n\n{tail}"
    assert parameters == {"port": "A harbour,\nby name.", "day": "Days from today."}


LINES = [
    *["", "", "Args:", "Keyword Args:", "Returns:", "Parameters\n----------", "Returns\n-------"],
    *["WORD", "WORD here.", "    WORD", "        WORD", "WORD: WORD", "    WORD: WORD", "    - WORD", ":WORD"],
    *["    port: WORD", "    day (int): WORD", "    port, day: WORD", "port : str\n    WORD", "  WORD (WORD): WORD"],
    *[
        ":param port: WORD",
        ":param WORD: WORD",
        ":param dict[str, int] day: WORD",
        ":returns: WORD",
        "@param day: WORD",
    ],
]


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.sampled_from(LINES), max_size=8, unique=True))
def test_no_word_of_any_docstring_is_lost(lines):
    pieces = "\n".join(["Summary.", *lines]).split("WORD")
    words = [f"word{number}x" for number in range(len(pieces) - 1)]
    docstring = "".join(piece + word for piece, word in zip(pieces, [*words, ""], strict=True))
    shown = str(descriptions(documented(docstring)))
    assert [word for word in words if word not in shown] == []


def test_a_docstrings_type_is_shown_where_it_says_more_than_the_annotation():
    def sort(count, order: str):
        """Sort.

        Parameters
        ----------
        count : int
            How many.
        order : {'up', 'down'}
        """

    assert descriptions(sort)[1] == {"count": "How many.\nType: int", "order": "Type: {'up', 'down'}"}


def test_annotations_and_fields_describe_their_parameters():
    def find(
        plain: Annotated[str, "Plain."],
        doc: Annotated[str, Doc("Doc.")],
        optional: Annotated[str, "Optional."] | None,
        field: Annotated[int, Field(description="Field.")],
        default: int = Field(3, description="Default.", ge=2),
    ):
        """Find.

        Args:
            field: Also.
            default: Too.
        """

    assert descriptions(find)[1] == {
        "plain": "Plain.",
        "doc": "Doc.",
        "optional": "Optional.",
        "field": "Also.\nField.",
        "default": "Too.\nDefault.",
    }
    signature = Signature(find, "find")
    assert signature.parameters["properties"]["default"]["minimum"] == 2
    assert signature.bind({"plain": "", "doc": "", "optional": None, "field": 1}, None)["default"] == 3


def count(key: str, port: "Annotated[str, 'A harbour.']"):
    """Count berths."""


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Berths:
    """Count berths.

    Args:
        key: For the constructor.
    """

    def __init__(self, key=None): ...

    def __call__(self, port: str):
        """
        Args:
            port: A harbour.
        """

    @logged
    def count(self, port: Annotated[str, "A harbour."]):
        """Count berths."""


class MoreBerths(Berths):
    pass


@dataclass
class Counter:
    key: str = ""

    def __call__(self, port: Annotated[str, "A harbour."]):
        """Count berths."""


class Undocumented:
    def __call__(self): ...


def with_docstring(function, docstring):
    function.__doc__ = docstring
    return function


@pytest.mark.parametrize(
    "function",
    [
        Berths(),
        MoreBerths(),
        Counter(),
        Berths().count,
        functools.partial(Berths()),
        functools.partial(count, "secret"),
        functools.partial(logged(count), key="secret"),
        logged(functools.partial(count, key="secret")),
        functools.partial(functools.cache(count), key="secret"),
        with_docstring(functools.partial(documented("Old."), day=1), "Count berths.\n\n:param port: A harbour."),
    ],
)
def test_any_kind_of_callable_has_its_authors_description(function):
    assert descriptions(function) == ("Count berths.", {"port": "A harbour."})


def test_pythons_own_docstrings_describe_no_tool():
    assert descriptions(functools.partial(Undocumented())) == ("", {})


def test_only_the_annotations_that_a_model_needs_are_evaluated():
    def query(db: "OnlyForTypeCheckers", sql: "str", episode: "Annotated[Episode, 'Ours.']") -> "Nor.This": ...  # noqa: F821

    assert Signature(functools.partial(query, db=None), "f").parameters["properties"] == {"sql": {"type": "string"}}


def test_a_methods_annotation_may_name_a_type_of_its_class():
    class World:
        Way = Literal["up", "down"]

        @tool
        def list(self, ways: "list[Way]"): ...

    [function] = world_functions(World)
    assert function.parameters["properties"]["ways"]["items"]["enum"] == ["up", "down"]


def test_the_mark_of_a_tool_may_be_above_or_below_other_decorators():
    class World:
        @tool
        @staticmethod
        def above(a: int): ...

        @classmethod
        @tool
        def below(cls, b: int): ...

    assert [function.parameters["required"] for function in world_functions(World)] == [["a"], ["b"]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("default", [object(), math.inf, math.nan, b"\xff", len, int, threading.Lock()], ids=type)
def test_a_default_that_json_cannot_hold_is_used_but_not_shown(default):
    def wait(limit: float = default): ...

    signature = Signature(wait, "wait")
    assert signature.parameters == {"type": "object", "properties": {"limit": {"type": "number"}}}
    assert signature.bind({}, None)["limit"] is default


@pytest.mark.anyio
async def test_positional_only_parameters_are_given_by_name():
    def power(base: int, exponent: int = 2, /, *, plus: int = 0):
        return base**exponent + plus

    assert await results_of(power, plus=1, base=3) == ["10"]


def test_other_keywords_are_typed_and_cannot_replace_what_the_author_bound():
    def find(table: str, episode: Episode, **filters: int): ...

    signature = Signature(functools.partial(find, table="t", key=1), "find")
    assert signature.parameters["additionalProperties"] == {"type": "integer"}
    assert signature.bind({"age": "3", "filters": 1}, "ours") == {"age": 3, "filters": 1, "episode": "ours"}
    for name in ("table", "episode", "key"):
        with pytest.raises(InvalidCall, match=f"{name}: Extra inputs"):
            signature.bind({name: 1}, None)


def unknown_name(a: int, b: "Missing"): ...  # noqa: F821


def takes_a_function(a: int, b: threading.Thread): ...


async def streams():
    yield 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unknown_name, "\"b\" cannot be described in JSON.*'Missing' is not defined"),
        (takes_a_function, '"b" cannot be described in JSON'),
        (lambda *args, **kwargs: 1, "functools.wraps"),
        (lambda **kwargs: 1, "functools.wraps"),
        (streams, "async generator"),
        (max, "a typed function of your own"),
    ],
)
def test_a_signature_that_has_no_schema_is_refused_with_the_cause(function, message):
    with pytest.raises(InputError, match=message):
        Signature(function, "f")


class Floor(enum.StrEnum):
    FIRST = "1"
    SECOND = "2"


@dataclass
class Point:
    x: int


class Room(TypedDict):
    floor: Floor


class Tree(pydantic.BaseModel):
    parent: "Tree | None"
    children: list["Tree"] = []


TYPED_VALUES = [
    (int, 7, 7),
    (bool, False, False),
    (str, "7", "7"),
    (str, '"quoted"', '"quoted"'),
    (str | None, None, None),
    (str | None, "7", "7"),
    (str | list[str], ["a", "b"], ["a", "b"]),
    (str | list[str], "[1]", "[1]"),
    (int | str, 7, 7),
    (int | str, "007", "007"),
    (Literal["1", 2], "1", "1"),
    (Floor, "2", Floor.SECOND),
    (Floor | None, "2", Floor.SECOND),
    (Point, {"x": 1}, Point(1)),
    (Room, {"floor": "1"}, {"floor": Floor.FIRST}),
    (Tree, {"parent": {"parent": None}}, Tree(parent=Tree(parent=None))),
    (tuple[int, str], [1, "2"], (1, "2")),
    (dict[str, float], {"a": 0.5}, {"a": 0.5}),
    (datetime.date, "2020-02-03", datetime.date(2020, 2, 3)),
    (Annotated[float, Field(gt=2, lt=3)], 2.5, 2.5),
]
"""An annotation, a value as a model gives it, and that value as the function gets it."""
NAMES = [
    "a",
    "_private",
    "__dunder__",
    "json",
    "schema",
    "copy",
    "model_config",
    "model_dump",
    "title",
    "self",
    "größe",
]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(NAMES), st.sampled_from(TYPED_VALUES), max_size=4))
def test_any_signature_has_a_schema_by_which_every_format_gives_it_typed_values(parameters):
    def function(**_): ...

    function.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=hint)
        for name, (hint, _, _) in parameters.items()
    )
    arguments = {name: sent for name, (_, sent, _) in parameters.items()}
    expected = {name: received for name, (_, _, received) in parameters.items()}
    signature = Signature(function, "f")
    validator = jsonschema.Draft202012Validator(signature.parameters)
    validator.validate(arguments)
    signature.bind(JsonSchema(signature.parameters).example_object(), None)
    for call_format in FORMATS.values():
        _, [parsed] = call_format.parse(call_format.write("f", arguments), [tool_function(function, "f").schema])
        assert signature.bind(json.loads(parsed["arguments"]), None) == expected
