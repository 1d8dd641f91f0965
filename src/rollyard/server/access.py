"""The gate in front of every route but health. It decides before any of a request's body is read."""

import time
from collections import Counter
from dataclasses import replace

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from rollyard.control.operation import Caller, threaded
from rollyard.control.tokens import Token, authenticate
from rollyard.errors import Forbidden, RollyardError, TooMany, Unauthorized, Unavailable
from rollyard.server.errors import error_response

HEALTH = "/v1/health"
MOST_GUESSES, GUESSING_SECONDS = 100, 10
_TRUSTED_FOR = 1
"""Seconds between looks at a token, and so the longest that a revoked one still works."""


class Callers:
    """From a token to what it may do, for the API and the dashboard alike."""

    def __init__(self, rules: Caller) -> None:
        """Each caller gets the `rules`, with its token's rights."""
        self._rules = rules
        self._known: dict[str, tuple[Token, float]] = {}
        self._guesses, self._counted_since = Counter[str](), 0.0

    async def find(self, secret: str, scope: Scope) -> Caller:
        token = await self._token(secret.strip(), (scope.get("client") or [""])[0])
        return replace(self._rules, projects=token.projects, write=token.write, token=token.id, on_server=True)

    def forget(self) -> None:
        self._known.clear()

    async def _token(self, secret: str, address: str) -> Token:
        token, checked = self._known.get(secret, (None, 0.0))
        if token and time.monotonic() - checked < _TRUSTED_FOR:
            return token
        if token:  # so that one request looks, and the others in the meantime do not wait for the database
            self._known[secret] = token, time.monotonic()
        elif time.monotonic() - self._counted_since > GUESSING_SECONDS:
            self._guesses, self._counted_since = Counter(), time.monotonic()
        elif self._guesses[address] >= MOST_GUESSES:  # each costs a query
            raise TooMany(f"too many wrong tokens from this address: try again in {GUESSING_SECONDS} s")
        try:
            token = await threaded(authenticate)(secret)
        except Unavailable:
            if not token:  # one that was good stays so: nobody can revoke it while the database is down
                raise
        if not token:
            self._known.pop(secret, None)
            self._guesses[address] += 1
            raise Unauthorized("the token is not known to this server, or has been revoked")
        self._known[secret] = token, time.monotonic()
        return token


class Gate:
    def __init__(self, app: ASGIApp, callers: Callers) -> None:
        self._app = app
        self._callers = callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != HEALTH:
            scheme, _, secret = Headers(scope=scope).get("authorization", "").partition(" ")
            try:
                if scheme.lower() != "bearer":
                    raise Unauthorized("this needs a token, as the header `Authorization: Bearer TOKEN`")
                caller = await self._callers.find(secret, scope)
                if not caller.write and scope["method"] not in ("GET", "HEAD"):
                    raise Forbidden("this token can only read")
            except RollyardError as error:
                return await error_response(error)(scope, receive, send)
            scope["state"] = {"caller": caller}
        await self._app(scope, receive, send)
        if scope["method"] == "DELETE" and scope["path"].startswith("/v1/tokens/"):
            self._callers.forget()
        return None
