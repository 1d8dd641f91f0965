"""The gate in front of every route but health. It decides before any of a request's body is read."""

import time
from dataclasses import replace

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from rollyard.control.operation import Caller, threaded
from rollyard.control.tokens import Token, authenticate
from rollyard.errors import Forbidden, RollyardError, Unauthorized, Unavailable
from rollyard.server.errors import error_response

HEALTH = "/v1/health"
_TRUSTED_FOR = 1
"""Seconds between looks at a token, and so the longest that a revoked one still works."""


class Gate:
    def __init__(self, app: ASGIApp, rules: Caller) -> None:
        """Each caller gets the `rules`, with its token's rights."""
        self._app = app
        self._rules = rules
        self._known: dict[str, tuple[Token, float]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != HEALTH:
            try:
                token = await self._token(Headers(scope=scope).get("authorization", ""))
                if not token.write and scope["method"] not in ("GET", "HEAD"):
                    raise Forbidden("this token can only read")
            except RollyardError as error:
                return await error_response(error)(scope, receive, send)
            caller = replace(self._rules, projects=token.projects, write=token.write, token=token.id, on_server=True)
            scope["state"] = {"caller": caller}
        await self._app(scope, receive, send)
        if scope["method"] == "DELETE" and scope["path"].startswith("/v1/tokens/"):
            self._known.clear()
        return None

    async def _token(self, header: str) -> Token:
        scheme, _, secret = header.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("this needs a token, as the header `Authorization: Bearer TOKEN`")
        token, checked = self._known.get(secret, (None, 0.0))
        if token and time.monotonic() - checked < _TRUSTED_FOR:
            return token
        if token:  # so that one request looks, and the others in the meantime do not wait for the database
            self._known[secret] = token, time.monotonic()
        try:
            token = await threaded(authenticate)(secret.strip())
        except Unavailable:
            if not token:  # one that was good stays so: nobody can revoke it while the database is down
                raise
        if not token:
            self._known.pop(secret, None)
            raise Unauthorized("the token is not known to this server, or has been revoked")
        self._known[secret] = token, time.monotonic()
        return token
