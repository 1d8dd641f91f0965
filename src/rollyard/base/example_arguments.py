"""Made-up arguments for a tool, from its JSON Schema."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, TypeVar

from rollyard.base.json_schemas import Bounds, JsonSchema, allowed_values, keyword, number_keyword, required_names

T = TypeVar("T")

_SMALL_NUMBERS = (1, 0, 2, 3, 4, 5, -1, 10)
_MAX_LISTED_INTEGERS = 10
"""Every integer between two bounds is tried if there are no more than this."""
_MAX_VALUES = 100
_MAX_DEPTH = 4
"""How many levels of a value are varied. A schema may be recursive."""


def example_arguments(schema: Any, words: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Arguments for a tool. The first are the plainest, and each of the others changes one value.

    The values are each member of an enum, each bound, small numbers, and `words` for a string.
    """
    document = JsonSchema(schema)
    plain = document.example_object()
    values = _Values(document, words)
    options = document.alternatives(schema)
    variants = [values.objects(option, plain if index == 0 else {}, 0) for index, option in enumerate(options)]
    return [plain, *(arguments for arguments in interleave(variants) if arguments != plain)]


def interleave(lists: Sequence[Sequence[T]]) -> list[T]:
    """The first item of each list, then the second of each, and so on."""
    gap: Any = object()
    return [item for item in chain.from_iterable(zip_longest(*lists, fillvalue=gap)) if item is not gap]


@dataclass(frozen=True)
class _Values:
    """Makes values for the parts of one schema."""

    document: JsonSchema
    words: Sequence[str]

    def of(self, schema: Any, depth: int) -> list[Any]:
        """Values that fit a schema, plainest first."""
        if depth > _MAX_DEPTH:
            return []
        options = self.document.alternatives(schema)
        return interleave([self._of_alternative(option, depth) for option in options])[:_MAX_VALUES]

    def objects(self, schema: dict[str, Any], given: dict[str, Any], depth: int) -> list[dict[str, Any]]:
        """An object with each property's `given` or first value, and then copies of it that differ in one property."""
        properties = keyword(schema, "properties", dict)
        values = {name: self.of(value_schema, depth + 1) for name, value_schema in properties.items()}
        plain = {name: options[0] for name, options in values.items() if options} | given
        if any(name not in plain for name in required_names(schema)):
            return []
        variants = [
            [plain | {name: value} for value in options if value != plain[name]] for name, options in values.items()
        ]
        return [plain, *interleave(variants)]

    def _of_alternative(self, schema: dict[str, Any], depth: int) -> list[Any]:
        if members := allowed_values(schema):
            return members
        match schema.get("type"):
            case "object":
                return self.objects(schema, {}, depth)
            case "array":
                return self._arrays(schema, depth)
            case "integer" | "number":
                return _numbers(schema, is_integer=schema["type"] == "integer")
            case "boolean":
                return [True, False]
            case "null":
                return [None]
        return self._strings(schema)

    def _arrays(self, schema: dict[str, Any], depth: int) -> list[list[Any]]:
        """The empty array if it is allowed, and a short one for each value of an item."""
        shortest = int(min(number_keyword(schema, "minItems", 0), _MAX_VALUES))
        arrays = [[item] * max(shortest, 1) for item in self.of(schema.get("items"), depth + 1)]
        return arrays if shortest else [[], *arrays]

    def _strings(self, schema: dict[str, Any]) -> list[str]:
        shortest = number_keyword(schema, "minLength", 0)
        longest = number_keyword(schema, "maxLength", math.inf)
        suggested = [schema.get("default"), *keyword(schema, "examples", list)]
        candidates = ["1", *suggested, *self.words, ""]
        fitting = [text for text in candidates if isinstance(text, str) and shortest <= len(text) <= longest]
        return list(dict.fromkeys(fitting))


def _numbers(schema: dict[str, Any], *, is_integer: bool) -> list[float]:
    """Numbers within a schema's bounds: 1 if it fits, the bounds themselves, and other small numbers."""
    bounds = Bounds.of(schema)
    low, high, above, below = bounds
    step = number_keyword(schema, "multipleOf", 0)

    def candidates() -> Iterator[float]:
        yield 1
        edges = [edge for edge in (low, high, above + 1, below - 1) if abs(edge) != math.inf]
        yield from edges
        if len(edges) == 2 and abs(edges[1] - edges[0]) < _MAX_LISTED_INTEGERS:
            yield from range(math.ceil(min(edges)), math.floor(max(edges)) + 1)
            yield (edges[0] + edges[1]) / 2
        yield from _SMALL_NUMBERS
        if step:
            yield from (math.ceil(edge / step) * step for edge in [1, *edges])

    numbers = [int(number) if is_integer else number for number in candidates()]
    within = filter(bounds.allow, numbers)
    return list(dict.fromkeys(number for number in within if not step or number % step == 0))
