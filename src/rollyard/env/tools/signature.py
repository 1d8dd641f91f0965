"""Deriving a tool's schema from a typed function with a docstring, and validating a model's arguments against it."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from rollyard.chat.tool_calls import InvalidCall
from rollyard.env.tools.docstrings import ParameterText, split_docstring
from rollyard.errors import InputError, one_line
from rollyard.records import Episode

_FIELD_PREFIX = "field_"
"""Goes before a parameter's name in the pydantic model, so that it cannot clash with names like `json` or `schema`."""


class _ToolSchemaGenerator(GenerateJsonSchema):
    """Generates a JSON schema without field titles, which only cost tokens, or defaults that JSON cannot hold."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        try:
            encoded = super().encode_default(dft)
            json.dumps(encoded, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise pydantic_core.PydanticSerializationError(str(error)) from None
        return encoded


class Signature:
    """A Python function's interface as a tool: its `description`, and the JSON schema of its `parameters`."""

    def __init__(
        self, function: Callable[..., Any], name: str, *, owner: type | None = None, takes_self: bool = False
    ) -> None:
        """Inspect the function. `owner` is a `@tool` method's class. `takes_self` leaves out the first parameter."""
        layers = _layers(function)
        bound_keywords = {key for layer in layers if isinstance(layer, partial) for key in layer.keywords}
        parameters = _parameters_of(function, name)
        self._declared_names = {*bound_keywords, *(key for key in parameters if not _is_variadic(parameters[key]))}
        """The names that a model cannot give through `**kwargs`."""
        self.description, texts = _read_docstrings(layers, {*parameters, *bound_keywords})
        offered = [parameter for key, parameter in parameters.items() if key not in bound_keywords]
        if takes_self:
            offered = offered[1:]
        _check_kinds(offered, name, is_method=owner is not None)
        self._positional_names = [each.name for each in offered if each.kind is Parameter.POSITIONAL_ONLY]

        self.episode_parameters: list[str] = []
        """The parameters annotated as `Episode`. They are filled in by `bind`, and left out of the schema."""
        fields: dict[str, Any] = {}
        for parameter in offered:
            try:
                hint = _type_hint(parameter, layers, owner)
                if _is_episode(hint):
                    self.episode_parameters.append(parameter.name)
                    continue
                field = _model_field(parameter, hint, texts.get(parameter.name))
                _model_and_schema(name, field)  # alone, so that an error can name the parameter
            except Exception as error:  # an annotation is an author's code
                raise InputError(
                    f'tool "{name}": the type of "{parameter.name}" cannot be described in JSON: {one_line(error):.200}'
                ) from None
            fields |= field
        self._model, self.parameters = _model_and_schema(name, fields)

    def bind(self, arguments: dict[str, Any], episode: Episode) -> dict[str, Any]:
        """Validate a model's arguments, and return the function's keyword arguments, in their annotated types."""
        try:
            checked = self._model.model_validate(arguments)
        except pydantic.ValidationError as error:
            problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
            raise InvalidCall(f"wrong arguments: {'; '.join(problems)}") from None
        extras = checked.model_extra or {}
        if taken := self._declared_names & extras.keys():
            raise InvalidCall(f"wrong arguments: {min(taken)}: Extra inputs are not permitted")
        keywords = {key.removeprefix(_FIELD_PREFIX): value for key, value in vars(checked).items()}
        return extras | keywords | dict.fromkeys(self.episode_parameters, episode)

    def taking_keywords(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, in a form that takes what `bind` returns even if it has positional-only parameters."""

        def call_by_position(**keywords: Any) -> Any:
            positional = [keywords.pop(name) for name in self._positional_names]
            return function(*positional, **keywords)

        return call_by_position if self._positional_names else function


def _layers(function: Any) -> list[Any]:
    """A callable, then whatever it wraps as a `partial`, a decorator or an object, down to the plain function."""
    if isinstance(function, partial):
        return [function, *_layers(function.func)]
    if hasattr(function, "__wrapped__"):
        return [function, *_layers(function.__wrapped__)]
    if inspect.isroutine(function):
        return [function]
    return [function, *_layers(type(function).__call__)]


def _parameters_of(function: Callable[..., Any], name: str) -> dict[str, Parameter]:
    if inspect.isasyncgenfunction(function):
        raise InputError(f'tool "{name}" is an async generator: collect its items, and return them')
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError as error:
        raise InputError(f'tool "{name}": {error}: call it from a typed function of your own') from None


def _is_variadic(parameter: Parameter) -> bool:
    return parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _check_kinds(parameters: list[Parameter], name: str, *, is_method: bool) -> None:
    """Raise for a parameter that a model has no way to give."""
    for parameter in parameters:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            remedy = "take a list instead or, in a decorator, use functools.wraps"
        elif parameter.kind is Parameter.POSITIONAL_ONLY and is_method:
            remedy = 'remove the "/" after it'
        elif (
            parameter.kind is Parameter.VAR_KEYWORD and len(parameters) == 1 and parameter.annotation is Parameter.empty
        ):
            remedy = "name the parameters or, in a decorator, use functools.wraps"
        else:
            continue
        raise InputError(f'tool "{name}": "{parameter}" cannot be passed by name, so a model cannot give it: {remedy}')


def _read_docstrings(layers: list[Any], names: set[str]) -> tuple[str, dict[str, ParameterText]]:
    """A callable's description, and the text about each of the named parameters."""
    descriptions = []
    texts: dict[str, ParameterText] = {}
    for layer in layers:
        hidden_names: Iterable[str] = ()
        is_object = not (inspect.isroutine(layer) or isinstance(layer, partial) or hasattr(layer, "__wrapped__"))
        if is_object:
            docstring = _class_docstring(type(layer))
            hidden_names = inspect.signature(type(layer).__init__).parameters
        else:
            docstring = inspect.getdoc(layer) or ""
        if docstring in ("", inspect.getdoc(partial), inspect.getdoc(type.__call__)):
            continue
        description, layer_texts = split_docstring(docstring, {*names, *hidden_names})
        descriptions.append(description)
        texts |= layer_texts
        if not is_object:  # a wrapper's docstring replaces the wrapped one, but a class's adds to that of `__call__`
            break
    return _join(descriptions, "\n\n"), texts


def _class_docstring(cls: type) -> str:
    """The docstring of a callable object's class, or else of the base class that makes it callable."""
    callable_base = next(base for base in cls.__mro__ if "__call__" in vars(base))
    for source in (cls, callable_base):
        # A dataclass with no docstring is given its constructor's signature as one.
        if source.__doc__ and not source.__doc__.startswith(f"{source.__name__}("):
            return inspect.cleandoc(source.__doc__)
    return ""


def _type_hint(parameter: Parameter, layers: list[Any], owner: type | None) -> Any:
    """A parameter's annotation, evaluated.

    Each is evaluated alone, since the function's other annotations may name what only a type checker imports.
    """
    if parameter.annotation is Parameter.empty:
        return Any
    definition = layers[-1]
    local_names: dict[str, Any] = {"Episode": Episode}
    for cls in [*(type(getattr(layer, "__self__", layer)) for layer in layers), owner or object]:
        for key, member in inspect.getmembers_static(cls):
            if isinstance(member, type) or typing.get_origin(member):  # a method named `list` must not hide the type
                local_names[key] = member
    local_names |= {each.__name__: each for each in getattr(definition, "__type_params__", ())}
    annotated = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    global_names = getattr(definition, "__globals__", {})
    return typing.get_type_hints(annotated, global_names, local_names, include_extras=True)["hint"]


def _is_episode(hint: Any) -> bool:
    if typing.get_origin(hint) is Annotated:
        return _is_episode(hint.__origin__)
    return hint in (Episode, Episode | None)


def _model_field(parameter: Parameter, hint: Any, text: ParameterText | None) -> dict[str, Any]:
    """A parameter as a keyword of `pydantic.create_model`, with its own name as the alias."""
    default = ... if parameter.default is Parameter.empty else parameter.default
    descriptions = [*_docstring_descriptions(parameter, text), *_annotated_descriptions(hint)]
    authors_fields = [item for item in [*getattr(hint, "__metadata__", ()), default] if isinstance(item, FieldInfo)]
    descriptions += [field.description or "" for field in authors_fields]
    metadata = [pydantic.Field(alias=parameter.name)]
    if isinstance(default, FieldInfo):
        metadata.append(default)
    if description := _join(descriptions, "\n"):
        metadata.append(pydantic.Field(description=description))
    if parameter.kind is Parameter.VAR_KEYWORD:
        return {"__pydantic_extra__": dict[str, Annotated[hint, pydantic.Field(description=description or None)]]}
    annotated = Annotated[hint, *metadata]
    return {_FIELD_PREFIX + parameter.name: annotated if isinstance(default, FieldInfo) else (annotated, default)}


def _docstring_descriptions(parameter: Parameter, text: ParameterText | None) -> Iterator[str]:
    """What the docstring says of a parameter. The type that it names is left out if that repeats an annotation."""
    if not text:
        return
    yield text.description
    lists_choices = "{" in text.type_name
    if text.type_name and (parameter.annotation is Parameter.empty or lists_choices):
        yield f"Type: {text.type_name}"


def _annotated_descriptions(hint: Any) -> Iterator[str]:
    """The plain strings and `Doc`s in a hint's `Annotated` parts, at any depth."""
    if typing.get_origin(hint) is Annotated:
        for item in hint.__metadata__:
            text = getattr(item, "documentation", item)
            if isinstance(text, str):
                yield text
    for argument in typing.get_args(hint):
        yield from _annotated_descriptions(argument)


def _join(texts: Iterable[str], separator: str) -> str:
    """Join the texts, leaving out empty and repeated ones."""
    return separator.join(dict.fromkeys(filter(None, texts)))


def _model_and_schema(name: str, fields: dict[str, Any]) -> tuple[type[pydantic.BaseModel], dict[str, Any]]:
    """The model that validates arguments for these fields, and their JSON schema."""
    takes_extras = "__pydantic_extra__" in fields
    config = pydantic.ConfigDict(extra="allow" if takes_extras else "forbid", coerce_numbers_to_str=True)
    model = pydantic.create_model(name, __config__=config, **fields)
    schema = model.model_json_schema(schema_generator=_ToolSchemaGenerator)
    optional = {key: schema[key] for key in ("required", "$defs") if key in schema}
    if takes_extras:
        optional["additionalProperties"] = schema["additionalProperties"]
    return model, {"type": "object", "properties": schema["properties"], **optional}
