"""Signing in, and what every page has in common."""

import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from rollyard.control.operation import threaded
from rollyard.errors import Forbidden, RollyardError, Unauthorized
from rollyard.server.access import Callers
from rollyard.server.dashboard import pages
from rollyard.server.dashboard.filters import FILTERS

_LIFETIME = 14 * 24 * 3600
_MOST_SESSIONS = 10_000
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class _Session:
    """It is kept here, and the cookie only names it: a browser sends a cookie to every port of a host."""

    token: str = field(repr=False)
    proof: str = field(default_factory=secrets.token_urlsafe)
    """Each form carries it, which another site cannot make one do."""
    begun: float = field(default_factory=time.time)


class Dashboard:
    def __init__(self, callers: Callers) -> None:
        self._callers = callers
        self._sessions: dict[str, _Session] = {}
        loader = jinja2.PackageLoader(__package__ or "")
        self._templates = jinja2.Environment(
            loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        self._templates.filters |= FILTERS
        routes = [Route(path, partial(self._show, page), methods=[method]) for method, path, page in pages.ROUTES]
        self.app = Starlette(
            routes=[
                *routes,
                Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
                Route("/sign-out", partial(self._show, self._sign_out), methods=["POST"]),
                Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
            ],
            exception_handlers=dict.fromkeys((RollyardError, HTTPException, Exception), self._show_error),
        )

    async def _show(self, page: Callable[[pages.Visit], Awaitable[pages.View | str]], request: Request) -> Response:
        """A page gives a view, or a place to go to."""
        session = self._sessions.get(request.cookies.get(_cookie(request), ""))
        try:
            if not session or time.time() - session.begun > _LIFETIME:
                raise Unauthorized
            caller = await self._callers.find(session.token, request.scope)
        except Unauthorized:
            here = f"{request.url.path}?{request.url.query}".removesuffix("?") if request.method == "GET" else "/"
            return RedirectResponse("/sign-in" + f"?{urlencode({'next': here})}" * (here != "/"), 303)
        form = await _form(request) if request.method == "POST" else None
        if form is not None and not secrets.compare_digest(form.get("proof", "").encode(), session.proof.encode()):
            raise Forbidden("that form did not come from this session's pages: load the page again")
        view = await page(pages.Visit(request, caller, form or {}))
        if isinstance(view, str):
            return RedirectResponse(view, 303)
        return await self._render(request, view.template, **view.values, proof=session.proof, can_write=caller.write)

    async def _sign_in(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._render(request, "sign_in.html", error=None)
        token = (await _form(request)).get("token", "")
        try:
            await self._callers.find(token, request.scope)
        except Unauthorized as error:
            return await self._render(request, "sign_in.html", 401, error=str(error))
        if len(self._sessions) >= _MOST_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        self._sessions[name := secrets.token_urlsafe()] = _Session(token)
        wanted = request.query_params.get("next", "")
        response = RedirectResponse(wanted if re.fullmatch(r"/\w[^\\\s]*", wanted) else "/", 303)
        is_secure = request.headers.get("origin", str(request.url)).startswith("https:")  # also behind a proxy
        response.set_cookie(_cookie(request), name, _LIFETIME, httponly=True, samesite="lax", secure=is_secure)
        return response

    async def _sign_out(self, visit: pages.Visit) -> str:
        self._sessions.pop(visit.request.cookies[_cookie(visit.request)], None)
        return "/sign-in"

    async def _show_error(self, request: Request, error: Exception) -> Response:
        status, message = 500, "The server failed: its log says why"
        if isinstance(error, RollyardError):
            status, message = error.status, str(error)
        elif isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        return await self._render(request, "error.html", status, message=message)

    @threaded
    def _render(self, request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
        page = self._templates.get_template(template).render({"proof": None, "path": request.url.path} | values)
        return HTMLResponse(page.encode(errors="replace"), status, _HEADERS)


def _cookie(request: Request) -> str:
    return f"rollyard-{request.url.port or ''}"


async def _form(request: Request) -> dict[str, str]:
    if request.headers.get("sec-fetch-site", "same-origin") not in ("same-origin", "none"):
        raise Forbidden("that form came from another site")
    return dict(parse_qsl((await request.body()).decode(errors="replace")))
