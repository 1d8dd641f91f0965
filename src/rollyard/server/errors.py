"""The one shape of an error: `{"error": {"code": ..., "message": ...}}`."""

import json
from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rollyard.errors import BY_CODE, InputError, RollyardError, Unavailable


@dataclass(frozen=True)
class Error:
    code: str
    message: str


@dataclass(frozen=True)
class ErrorBody:
    error: Error


def error_response(error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = InputError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}")
    elif isinstance(error, OSError):
        error = Unavailable(f"the server's disk or system failed: {error.strerror}")
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, dict(error.headers or {})
        code = next((code for code, kind in BY_CODE.items() if kind.status == status), InputError.code)
    elif isinstance(error, RollyardError):
        status, code, message = error.status, error.code, str(error)
    else:
        status, code, message = 500, RollyardError.code, "the server failed: its log says why"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(json.dumps({"error": {"code": code, "message": message}}), status, headers, "application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)


HANDLED = (RollyardError, RequestValidationError, HTTPException, OSError, Exception)
