"""Strict pydantic models for settings, and validation errors that are worded for the author of a TOML file."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from rollyard.errors import InputError, suggest

Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]
StringList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
"""A list of strings. A single string is accepted as a list of one."""


def not_blank(value: Any) -> Any:
    """A field validator that refuses blank text, alone or in a list. As a path, that would mean the current folder."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, str) and not item.strip() for item in items):
        raise ValueError("cannot be empty")
    return value


class StrictModel(BaseModel):
    """A frozen model that rejects unknown keys, usually for one table of a TOML file.

    The docstrings of its fields are the help text of the flags and of `rollyard config`.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_bool(cls, value: object, info: Any) -> object:
        """Reject true and false in a field that is not a bool. pydantic would take them as 1 and 0."""
        annotation = cls.model_fields[info.field_name].annotation
        if isinstance(value, bool) and {bool, Any}.isdisjoint({annotation, *get_args(annotation)}):
            raise ValueError("cannot be true or false")
        return value


ModelT = TypeVar("ModelT", bound=StrictModel)


def validate(model: type[ModelT], values: Mapping[str, Any], source: object = None) -> ModelT:
    """Build a model from `values`, or raise an `InputError` that names the source and the first wrong key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        message = explain(model, error)
        raise InputError(f"{source}: {message}" if source else message) from None


def explain(model: type[StrictModel], error: ValidationError) -> str:
    """Describe the first problem of a validation error in the user's terms.

    An unknown key comes first, since a misspelling is often why another key is missing.
    """
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    problem = problems[0]
    location = problem["loc"]
    fields, innermost_model = _follow_location(model, location)
    key = ".".join(fields)
    if problem["type"] == "extra_forbidden":
        return _explain_unknown_key(model, innermost_model, location)
    if not key:
        return problem["msg"].replace(
            "Input should be a valid dictionary or instance of", "must be an object, of the form"
        )
    if problem["type"] == "missing":
        return f'"{key}" is missing or incomplete'
    if problem["type"] == "value_error":
        return f"{key}: {problem['msg'].removeprefix('Value error, ')}"
    # A union fails once for each of its members, and each location ends with the member's name.
    messages = [other["msg"].removeprefix("Input ") for other in problems if other["loc"][:-1] == location[:-1]]
    is_union = isinstance(location[-1], str) and location[-1] != fields[-1]
    expected = "; or ".join(messages) if is_union else messages[0]
    return f"{key} = {problem['input']!r}: {expected}"


def _follow_location(model: type[StrictModel], location: Sequence[int | str]) -> tuple[list[str], type[StrictModel]]:
    """The field names in an error's location, and the innermost model that they lead to."""
    fields = []
    for part in location:
        if isinstance(part, str) and part in model.model_fields:
            fields.append(part)
            model = nested_model(model, part) or model
    return fields, model


def _explain_unknown_key(
    model: type[StrictModel], innermost_model: type[StrictModel], location: Sequence[int | str]
) -> str:
    """Suggest the table that an unknown key belongs in, or else the nearest known key."""
    unknown = str(location[-1])
    key = ".".join(part for part in location if isinstance(part, str))
    if unknown in model.model_fields:
        return f'unknown key "{key}": move "{unknown}" above the first [table]'
    for name in model.model_fields:
        nested = nested_model(model, name)
        if nested and unknown in nested.model_fields:
            return f'unknown key "{key}": did you mean "{name}.{unknown}"?'
    return f'unknown key "{key}": {suggest(unknown, innermost_model.model_fields)}'


def nested_model(model: type[StrictModel], key: str) -> type[StrictModel] | None:
    """The model that the field `key` holds, alone or in a list, or None if it holds plain values."""
    annotation = model.model_fields[key].annotation
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, StrictModel):
            return candidate
    return None


def set_fields(record: object, **values: Any) -> None:
    """Set the fields of a frozen dataclass, from an `__init__` that checks and converts its arguments."""
    for name, value in values.items():
        object.__setattr__(record, name, value)
