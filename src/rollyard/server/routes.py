"""The API's routes: one for each operation, generated from the operation's signature."""

import inspect
import json
from typing import Any

import pydantic
import pydantic_core
from fastapi import APIRouter, Request, Response

from rollyard.control import evaluations, leases, models, reports, results, runs, searches, tokens, venvs, versions
from rollyard.control.operation import LocalControlPlane, Operation

OPERATIONS: list[Operation[..., Any]] = [
    value
    for module in (versions, venvs, leases, runs, results, evaluations, reports, searches, models, tokens)
    for value in vars(module).values()
    if isinstance(value, Operation)
]

_BINARY_CONTENT = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def build_router() -> APIRouter:
    router = APIRouter()
    for operation in OPERATIONS:
        _add_route(router, operation)
    return router


def _add_route(router: APIRouter, operation: Operation[..., Any]) -> None:
    name = operation.function.__name__
    url_parameters = []
    json_parameters = []
    bytes_parameters = []
    for parameter in operation.parameters:
        if f"{{{parameter.name}}}" in operation.path:
            url_parameters.append(parameter)
        elif parameter.annotation is bytes:
            bytes_parameters.append(parameter)
        elif operation.has_json_body:
            json_parameters.append(parameter)
        else:
            url_parameters.append(parameter)  # in the query string

    async def handle(request: Request, body: Any = None, **arguments: Any) -> Response:
        arguments.update(dict(body or {}))
        for parameter in bytes_parameters:
            arguments[parameter.name] = await request.body()
        result = await LocalControlPlane(request.state.caller).call(operation, **arguments)
        if isinstance(result, bytes):
            return Response(result, media_type="application/octet-stream")
        jsonable = pydantic_core.to_jsonable_python(result, inf_nan_mode="null")
        return Response(json.dumps(jsonable), media_type="application/json")

    handle.__signature__ = _handler_signature(name, url_parameters, json_parameters)  # type: ignore[attr-defined]
    openapi_extra: dict[str, Any] = {"security": [{"token": []}]}
    if bytes_parameters:
        openapi_extra["requestBody"] = _BINARY_CONTENT
    returns_bytes = operation.returns is bytes
    router.add_api_route(
        operation.path,
        handle,
        methods=[operation.method],
        name=name,
        operation_id=name,
        description=inspect.getdoc(operation.function),
        response_model=None if returns_bytes else operation.returns,
        responses={200: _BINARY_CONTENT} if returns_bytes else None,
        openapi_extra=openapi_extra,
    )


def _handler_signature(
    operation_name: str, url_parameters: list[inspect.Parameter], json_parameters: list[inspect.Parameter]
) -> inspect.Signature:
    """The signature from which FastAPI learns what to parse and validate for a route."""
    parameters = [inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY, annotation=Request)]
    parameters += [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in url_parameters]
    if json_parameters:
        parameters.append(_body_parameter(operation_name, json_parameters))
    return inspect.Signature(parameters)


def _body_parameter(operation_name: str, json_parameters: list[inspect.Parameter]) -> inspect.Parameter:
    """A `body` parameter whose model has a field for each of `json_parameters`. It is optional if they all are."""
    fields: dict[str, Any] = {}
    is_required = False
    for parameter in json_parameters:
        if parameter.default is parameter.empty:
            fields[parameter.name] = (parameter.annotation, ...)
            is_required = True
        else:
            fields[parameter.name] = (parameter.annotation, parameter.default)
    title = operation_name.title().replace("_", "")
    model: Any = pydantic.create_model(title, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
    if is_required:
        return inspect.Parameter("body", inspect.Parameter.KEYWORD_ONLY, annotation=model)
    return inspect.Parameter("body", inspect.Parameter.KEYWORD_ONLY, annotation=model | None, default=None)
