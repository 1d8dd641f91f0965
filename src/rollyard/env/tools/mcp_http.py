"""Telling an MCP server's HTTP failures from errors in a call's arguments. The SDK raises `MCPError` for both."""

import json

import httpx2
from mcp import types
from mcp.shared.exceptions import MCPError

_ARGUMENT_STATUSES = (413, 422, 431)
"""The statuses for arguments that are too long or invalid. A tool may ask for some of them to be sent as headers."""
_ARGUMENT_CODES = (types.INVALID_PARAMS, types.PARSE_ERROR)
"""The JSON-RPC errors that put a status of 400 down to the arguments."""
_REMEDIES = {
    401: "give a valid token in the variable that token_env names",
    403: "give a token with more rights in the variable that token_env names",
    404: "its session has expired, or the URL is wrong (most end in /mcp)",
}
_UNREADABLE_RESPONSES = (
    "Redirect to ",
    "Unexpected content type",
    "Failed to parse JSON response",
    "Failed to parse SSE message",
    "server answered a request with 202",
)
"""How the SDK's own errors begin when a response holds no JSON-RPC answer. They have no class or code of their own."""


async def answers_request(response: httpx2.Response) -> bool:
    """Whether a response is to a JSON-RPC request. A session can do without its notifications and its event stream."""
    request = response.request
    return request.method == "POST" and {"id", "method"} <= json.loads(await request.aread()).keys()


async def status_failure(response: httpx2.Response) -> str | None:
    """Describe a response's error status. Returns None if it has none, or if the call's arguments caused it."""
    status = response.status_code
    if not response.is_error or status in _ARGUMENT_STATUSES:
        return None
    if status == httpx2.codes.BAD_REQUEST and await _error_code(response) in _ARGUMENT_CODES:
        return None
    failure = f"answered {status} {response.reason_phrase}".strip()
    return f"{failure}: {_REMEDIES[status]}" if status in _REMEDIES else failure


def is_unreadable_response(error: MCPError) -> bool:
    """Whether the SDK made up this error, for a response such as a proxy's login page."""
    is_protocol_error = error.code in (types.INVALID_REQUEST, types.PARSE_ERROR)
    return is_protocol_error and error.message.startswith(_UNREADABLE_RESPONSES)


async def _error_code(response: httpx2.Response) -> object:
    """The code of the JSON-RPC error in a response's body, or None."""
    try:
        return json.loads(await response.aread())["error"]["code"]
    except (ValueError, LookupError, TypeError):
        return None
