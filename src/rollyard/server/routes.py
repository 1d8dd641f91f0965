"""A route for each operation, made from its signature."""

import inspect
import json
from typing import Any

import pydantic
import pydantic_core
from fastapi import APIRouter, Request, Response

from rollyard.control import leases, models, results, runs, searches, tokens, versions
from rollyard.control.operation import Operation

OPERATIONS: list[Operation[..., Any]] = [
    value
    for module in (versions, leases, runs, results, searches, models, tokens)
    for value in vars(module).values()
    if isinstance(value, Operation)
]

_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def build_router() -> APIRouter:
    router = APIRouter()
    for operation in OPERATIONS:
        _add(router, operation)
    return router


def _add(router: APIRouter, operation: Operation[..., Any]) -> None:
    name = operation.function.__name__
    raw = [each.name for each in operation.parameters if each.annotation is bytes]
    in_url = [
        each
        for each in operation.parameters
        if f"{{{each.name}}}" in operation.path or not (operation.has_json_body or each.name in raw)
    ]
    fields: dict[str, Any] = {
        each.name: (each.annotation, ... if each.default is each.empty else each.default)
        for each in operation.parameters
        if each not in in_url and each.name not in raw
    }

    async def handle(request: Request, body: Any = None, **values: Any) -> Response:
        values |= dict(body or {}) | {key: await request.body() for key in raw}
        result = await request.state.caller.call(operation, **values)
        if isinstance(result, bytes):
            return Response(result, media_type="application/octet-stream")
        plain = pydantic_core.to_jsonable_python(result, inf_nan_mode="null")
        return Response(json.dumps(plain), media_type="application/json")

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter("request", keyword, annotation=Request),
        *(each.replace(kind=keyword) for each in in_url),
    ]
    if fields:
        title = name.title().replace("_", "")
        model: Any = pydantic.create_model(title, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        is_needed = any(default is ... for _, default in fields.values())
        body = inspect.Parameter("body", keyword, annotation=model)
        parameters.append(body if is_needed else body.replace(annotation=model | None, default=None))
    handle.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gives_bytes = operation.returns is bytes
    router.add_api_route(
        operation.path,
        handle,
        methods=[operation.method],
        name=name,
        operation_id=name,
        description=inspect.getdoc(operation.function),
        response_model=None if gives_bytes else operation.returns,
        responses={200: _BYTES} if gives_bytes else None,
        openapi_extra={"security": [{"token": []}]} | ({"requestBody": _BYTES} if raw else {}),
    )
