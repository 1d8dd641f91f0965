"""What a page's handler is given, and what it returns."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request

from rollyard.control import run_index
from rollyard.control.operation import Caller, LocalControlPlane, Number, Page, Text, paginate, threaded
from rollyard.errors import InputError
from rollyard.records import Run
from rollyard.server.dashboard.plays import Plays
from rollyard.store.runs import RunFolder

T = TypeVar("T")

PAGE_SIZE = 50


@dataclass(frozen=True)
class PageRequest:
    """An authenticated request for a page."""

    http: Request
    caller: Caller
    form: Mapping[str, str]
    plays: Plays

    @property
    def control(self) -> LocalControlPlane:
        """Runs operations with the rights of the signed-in token."""
        return LocalControlPlane(self.caller)

    def param(self, name: str, annotation: Any = Text) -> Any:
        """Read a parameter from the path, the form or the query, as the given type. A missing or empty one is None."""
        text = self.http.path_params.get(name) or self.form.get(name) or self.http.query_params.get(name)
        if not text:
            return None
        try:
            return TypeAdapter(annotation).validate_python(text)
        except ValidationError as error:
            raise InputError(f"{name}: {error.errors()[0]['msg']}") from None

    def next_page_url(self, page: Page[Any]) -> str | None:
        """The link to the next page of a list, with the same filters, or None on the last page."""
        if not page.next:
            return None
        return "?" + urlencode({**self.http.query_params, "cursor": page.next})

    def page_of(self, items: Sequence[T]) -> Page[T]:
        """The requested page of a list that is in memory. Its cursor is an offset."""
        start = self.param("cursor", Number) or 0
        return paginate(items[start : start + PAGE_SIZE + 1], PAGE_SIZE, lambda _: start + PAGE_SIZE)

    @threaded
    def find_run(self, name: str | None = None) -> tuple[Run, RunFolder]:
        """Find the run of this name or id, by default the one in the `run` parameter."""
        folder = run_index.find(self.caller, name or self.param("run"))
        return folder.current(), folder


class View(NamedTuple):
    """A template's file name, and the values to render it with."""

    template: str
    values: dict[str, Any]


PageHandler = Callable[[PageRequest], Awaitable[View | str]]
"""Returns a view to render, or a URL to redirect to."""


def view(template: str, **values: Any) -> View:
    return View(f"{template}.html", values)
