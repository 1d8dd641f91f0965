"""A search space: the parameters of a search, and the values that each can take."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Self, TypeAlias

from pydantic import Field, StrictFloat, StrictInt, model_validator

from rollyard.base.validation import StrictModel, validate
from rollyard.errors import InputError, suggest

Params: TypeAlias = dict[str, Any]
"""A point in a search space: a value for each parameter's name."""


class Range(StrictModel):
    """The numbers from `low` to `high`, both included. They are integers if both ends and any step are written so."""

    low: StrictInt | StrictFloat
    high: StrictInt | StrictFloat
    log: bool = False
    step: Annotated[StrictInt | StrictFloat, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and (self.low <= 0 or self.step):
            raise ValueError("with log = true, low must be above 0, and there can be no step")
        return self

    @property
    def is_integer(self) -> bool:
        return all(isinstance(number, int) for number in (self.low, self.high, self.step or 1))

    @property
    def count(self) -> int | None:
        """The number of values, or None if the range is continuous."""
        if not self.step and not self.is_integer:
            return None
        steps = (self.high - self.low) / (self.step or 1)
        return math.floor(steps + 1e-9) + 1  # the division may fall just short of a whole number

    def nth(self, index: int) -> float:
        """The value that is `index` steps above `low`, computed in decimal so that 3 * 0.1 gives 0.3."""
        value = Decimal(str(self.low)) + index * Decimal(str(self.step or 1))
        return int(value) if self.is_integer else float(f"{value:.12g}")

    def canonical(self, value: float) -> float:
        """The one spelling of a value that is in the range: of floats, 0, 0.0 and -0.0 are one point."""
        if self.step:
            return self.nth(round((value - self.low) / self.step))
        return value if self.is_integer else value + 0.0

    def at(self, fraction: float) -> float:
        """The value at a fraction, from 0 to 1, of the way from `low` to `high`."""
        if self.count and not self.log:
            index = min(int(fraction * self.count), self.count - 1)
            return self.nth(index)
        low = self.low
        high = self.high + 1 if self.is_integer else self.high  # integers are rounded down, and `high` is included
        value = low * (high / low) ** fraction if self.log else low + (high - low) * fraction
        if self.is_integer:
            value = int(value)
        return min(max(value, self.low), self.high)

    def __contains__(self, value: Any) -> bool:
        allowed_types = (int,) if self.is_integer else (int, float)
        if type(value) not in allowed_types or not self.low <= value <= self.high:
            return False
        return math.isclose(value, self.canonical(value), abs_tol=1e-12)


Dimension: TypeAlias = Sequence[Any] | Range
"""The values that one parameter can take: a list or a range."""
Space: TypeAlias = Mapping[str, Dimension]


def read_space(table: Mapping[str, Any]) -> Space:
    """Parse a `[space]` table."""
    space = {}
    for name, dimension in _read_dimensions(table):
        if name in space:
            raise InputError(f"space.{name} is given twice")
        space[name] = dimension
    return space


def _read_dimensions(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Dimension]]:
    """Yield the name and the dimension of each parameter in a `[space]` table.

    TOML reads a dotted name as nested tables, so those are flattened again. A single value is a list of one.
    """
    for key, entry in table.items():
        name = prefix + key
        if isinstance(entry, list):
            yield name, _distinct_values(name, entry)
        elif not isinstance(entry, dict):
            yield name, _distinct_values(name, [entry])
        elif not entry:
            raise InputError(f"space.{name} has no values")
        elif _is_range(entry):
            yield name, validate(Range, entry, f"space.{name}")
        else:
            yield from _read_dimensions(entry, f"{name}.")


def _distinct_values(name: str, values: list[Any]) -> list[Any]:
    """A parameter's values without duplicates. Raises if there are none, or if JSON cannot hold one of them."""
    if not values:
        raise InputError(f"space.{name} has no values")
    try:
        values_by_json = {json.dumps(value, allow_nan=False): value for value in values}
    except (TypeError, ValueError):
        raise InputError(f"space.{name} holds a date, inf or nan: put it in quotes to pass it as text") from None
    return list(values_by_json.values())


def _is_range(table: Mapping[str, Any]) -> bool:
    """Whether a table is meant as a range. `min` and `max` count, so that validation reports them as wrong keys."""
    has_only_scalars = not any(isinstance(value, list | dict) for value in table.values())
    return has_only_scalars and any(key in table for key in ("low", "high", "min", "max"))


def value_count(dimension: Dimension) -> int | None:
    """The number of values, or None for a continuous range."""
    return dimension.count if isinstance(dimension, Range) else len(dimension)


def nth_value(dimension: Dimension, index: int) -> Any:
    return dimension.nth(index) if isinstance(dimension, Range) else dimension[index]


def value_at(dimension: Dimension, fraction: float) -> Any:
    """The value at a fraction of the way through the dimension, from 0 up to but not including 1."""
    return dimension.at(fraction) if isinstance(dimension, Range) else dimension[int(fraction * len(dimension))]


def why_outside_space(space: Space, params: Any) -> str | None:
    """Why the parameters are not a point of the space, or None if they are."""
    if not isinstance(params, dict):
        return "the parameters must be a JSON object"
    for name in params.keys() - space.keys():
        return f'there is no parameter "{name!s:.60}": {suggest(str(name), space)}'
    for name, dimension in space.items():
        if name not in params:
            return f'"{name}" is missing'
        if params[name] not in dimension:
            return f'"{name}" must be {describe_values(dimension)}'
    return None


def canonical_params(space: Space, params: Params) -> Params:
    """The parameters in the space's order, with each value as the space lists it: 8.0 becomes 8."""
    return {name: _canonical_value(dimension, params[name]) for name, dimension in space.items()}


def _canonical_value(dimension: Dimension, value: Any) -> Any:
    """The listed value that equals this one. Among several, such as 1 and true, one of the same type is preferred."""
    if isinstance(dimension, Range):
        return dimension.canonical(value)
    equal = [listed for listed in dimension if listed == value]
    same_type = [listed for listed in equal if type(listed) is type(value)]
    return same_type[0] if same_type else equal[0]


def describe_values(dimension: Dimension) -> str:
    """A dimension in words, such as "a whole number from 1 to 8"."""
    if not isinstance(dimension, Range):
        return f"one of {json.dumps(dimension, ensure_ascii=False)}"
    noun = "whole number" if dimension.is_integer else "number"
    description = f"a {noun} from {dimension.low} to {dimension.high}"
    if dimension.step:
        description += f", in steps of {dimension.step}"
    return description


def nest_dotted_names(params: Params) -> dict[str, Any]:
    """Turn dotted names into nested dicts: `{"a.b": 1}` becomes `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for name, value in params.items():
        *parents, key = name.split(".")
        inner = nested
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = value
    return nested
