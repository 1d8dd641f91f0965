"""Reading a JSON Schema: the types that it allows, and an example of a value.

Nothing here validates, and nothing is fetched. A part of a schema that is malformed, or that is in another document,
allows any value.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

_MAX_ALTERNATIVES = 256
_MAX_DEPTH = 16
"""How many levels of a value are read or made. A schema may be recursive."""
_MAX_EXAMPLE_LENGTH = 100
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_FORMAT_EXAMPLES = {
    "date": "2001-01-01",
    "date-time": "2001-01-01T01:01:01Z",
    "time": "01:01:01Z",
    "duration": "P1D",
    "uuid": "11111111-1111-4111-8111-111111111111",
}


class JsonSchema:
    """A JSON Schema document, with its references and its `allOf`, `anyOf` and `oneOf` followed."""

    def __init__(self, document: Any) -> None:
        self._document = document

    def allows_property(self, name: str, value: Any) -> bool:
        """Whether the named property may have this value, judging by types, enums and required keys."""
        alternatives = self.alternatives(self._document)
        declaring = [schema for schema in alternatives if name in keyword(schema, "properties", dict)]
        return any(self._allows(_property_schema(schema, name), value) for schema in declaring or alternatives)

    def example_object(self) -> dict[str, Any]:
        """A simple object with every property that the schema names. It may not match a `pattern` or a `not`."""
        schema = next(iter(self.alternatives(self._document)), {})
        example = {}
        for name in [*keyword(schema, "properties", dict), *required_names(schema)]:
            with suppress(_NoExample):
                example[name] = self._example(_property_schema(schema, name))
        return example

    def alternatives(self, schema: Any) -> list[dict[str, Any]]:
        """Schemas that together allow what this one does, each with at most one type and nothing to follow."""
        return list(islice(self._expand(schema, ()), _MAX_ALTERNATIVES))

    def _expand(self, schema: Any, followed: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        if schema is False:
            return
        if not isinstance(schema, dict):
            yield {}
            return
        rest = dict(schema)
        if isinstance(reference := rest.pop("$ref", None), str):
            if reference not in followed:
                yield from self._expand_all([self._resolve(reference), rest], (*followed, reference))
        elif isinstance(parts := rest.pop("allOf", None), list):
            yield from self._expand_all([rest, *parts], followed)
        elif isinstance(options := rest.pop("anyOf", None) or rest.pop("oneOf", None), list):
            for option in options:
                yield from self._expand_all([rest, option], followed)
        elif isinstance(rest.get("type"), list):
            yield from (rest | {"type": name} for name in rest["type"])
        else:
            yield rest

    def _expand_all(self, parts: list[Any], followed: tuple[str, ...]) -> list[dict[str, Any]]:
        """The alternatives that satisfy every part."""
        combined: list[dict[str, Any]] = [{}]
        for part in parts:
            options = list(islice(self._expand(part, followed), _MAX_ALTERNATIVES))
            merged = (_merge(first, second) for first in combined for second in options)
            combined = list(islice((schema for schema in merged if schema is not None), _MAX_ALTERNATIVES))
        return combined

    def _resolve(self, reference: str) -> Any:
        """The schema at a JSON Pointer, such as `#/$defs/Name`."""
        start, *steps = unquote(reference).split("/")
        if start != "#":
            return True
        target = self._document
        try:
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return True
        return target

    def _allows(self, schema: Any, value: Any, depth: int = 0) -> bool:
        if depth > _MAX_DEPTH:
            return True
        return any(self._alternative_allows(option, value, depth + 1) for option in self.alternatives(schema))

    def _alternative_allows(self, schema: dict[str, Any], value: Any, depth: int) -> bool:
        if not _has_type(value, schema):
            return False
        if (choices := allowed_values(schema)) is not None:
            return any(value == choice and isinstance(value, bool) == isinstance(choice, bool) for choice in choices)
        if isinstance(value, list):
            return all(self._allows(_item_schema(schema, index), item, depth) for index, item in enumerate(value))
        if isinstance(value, dict):
            if not value.keys() >= set(required_names(schema)):
                return False
            return all(self._allows(_property_schema(schema, name), item, depth) for name, item in value.items())
        return True

    def _example(self, schema: Any, enclosing: tuple[Any, ...] = ()) -> Any:
        """A value for the first alternative that has one. `enclosing` are the schemas of the values around it."""
        if len(enclosing) < _MAX_DEPTH and schema not in enclosing:
            for option in self.alternatives(schema):
                with suppress(_NoExample):
                    return self._alternative_example(option, (*enclosing, schema))
        raise _NoExample

    def _alternative_example(self, schema: dict[str, Any], enclosing: tuple[Any, ...]) -> Any:
        if (choices := allowed_values(schema)) is not None:
            for choice in choices:
                if _has_type(choice, schema):
                    return choice
            raise _NoExample
        match schema.get("type"):
            case "null":
                return None
            case "boolean":
                return True
            case "integer" | "number":
                return _example_number(schema)
            case "array":
                length = min(keyword(schema, "minItems", int), _MAX_EXAMPLE_LENGTH)
                return [self._example(_item_schema(schema, index), enclosing) for index in range(length)]
            case "object":
                names = required_names(schema)
                return {name: self._example(_property_schema(schema, name), enclosing) for name in names}
        length = min(keyword(schema, "minLength", int), _MAX_EXAMPLE_LENGTH)
        return _FORMAT_EXAMPLES.get(keyword(schema, "format", str), "1" * max(length, 1))


class _NoExample(Exception):
    """The schema allows no value, or only ones that contain themselves."""


def keyword(schema: dict[str, Any], name: str, kind: type) -> Any:
    """A keyword's value. If it is missing or of the wrong kind, the empty value of that kind."""
    value = schema.get(name)
    return value if isinstance(value, kind) else kind()


def number_keyword(schema: dict[str, Any], name: str, default: float) -> float:
    """A keyword's value. If it is missing or not a number, the default."""
    value = schema.get(name)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else default


def required_names(schema: dict[str, Any]) -> list[str]:
    return [name for name in keyword(schema, "required", list) if isinstance(name, str)]


def allowed_values(schema: dict[str, Any]) -> list[Any] | None:
    """The values of a `const` or an `enum`, or None if the schema has neither."""
    if "const" in schema:
        return [schema["const"]]
    return keyword(schema, "enum", list) or None


def _has_type(value: Any, schema: dict[str, Any]) -> bool:
    name = _TYPE_NAMES.get(type(value))
    wanted = schema.get("type", name)
    return bool(wanted == name or (wanted, name) == ("number", "integer"))


def _property_schema(schema: dict[str, Any], name: str) -> Any:
    properties = keyword(schema, "properties", dict)
    if name in properties:
        return properties[name]
    for pattern, matching_schema in keyword(schema, "patternProperties", dict).items():
        with suppress(re.error):
            if re.search(pattern, name):
                return matching_schema
    return schema.get("additionalProperties", True)


def _item_schema(schema: dict[str, Any], index: int) -> Any:
    prefix = keyword(schema, "prefixItems", list) or keyword(schema, "items", list)  # the second is draft 7's form
    return prefix[index] if index < len(prefix) else schema.get("items", True)


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any] | None:
    """One schema with the keywords of both. None if they have no type or no choice in common."""
    merged = first | second
    if "type" in first and first["type"] != merged["type"]:
        if (first["type"], second["type"]) not in (("integer", "number"), ("number", "integer")):
            return None
        merged["type"] = "integer"
    if (first_choices := allowed_values(first)) and (second_choices := allowed_values(second)):
        merged["enum"] = [choice for choice in first_choices if choice in second_choices]
        if not merged["enum"]:
            return None
    properties = dict(keyword(first, "properties", dict))
    for name, schema in keyword(second, "properties", dict).items():
        properties[name] = {"allOf": [properties[name], schema]} if name in properties else schema
    return merged | {"properties": properties, "required": required_names(first) + required_names(second)}


class Bounds(NamedTuple):
    """The range that a schema allows for a number. A bound that it does not set is infinite."""

    minimum: float
    maximum: float
    exclusive_minimum: float
    exclusive_maximum: float

    @classmethod
    def of(cls, schema: dict[str, Any]) -> "Bounds":
        return cls(
            number_keyword(schema, "minimum", -math.inf),
            number_keyword(schema, "maximum", math.inf),
            number_keyword(schema, "exclusiveMinimum", -math.inf),
            number_keyword(schema, "exclusiveMaximum", math.inf),
        )

    def allow(self, number: float) -> bool:
        return self.minimum <= number <= self.maximum and self.exclusive_minimum < number < self.exclusive_maximum


def _example_number(schema: dict[str, Any]) -> float:
    """1 if it is within the schema's bounds, and otherwise a number that is."""
    bounds = Bounds.of(schema)
    low, high, above, below = bounds
    middle = (max(low, above) + min(high, below)) / 2
    candidates = [number_keyword(schema, "multipleOf", 1), low, above + 1, high, below - 1, middle]
    return next(filter(bounds.allow, candidates), 1)
