"""The `Operation` type that defines the API, the control planes that run operations, and a caller's rights.

An operation is a typed function of a `Caller`, with its HTTP method and path. The server builds its routes from
operations and the SDK builds its requests from them, so the two cannot drift apart.
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import islice
from typing import Annotated, Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar

import anyio
from pydantic import Field

from rollyard.errors import Forbidden

P = ParamSpec("P")
T = TypeVar("T")

HttpMethod = Literal["GET", "PUT", "POST", "DELETE"]

# Parameter types, whose bounds the server checks.
Limit = Annotated[int, Field(ge=1, le=1000)]
Number = Annotated[int, Field(ge=0, lt=1 << 31)]
Text = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]*$")]


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a listing."""

    items: list[T]
    next: str | None
    """The `cursor` of the next page, if there is one."""


def paginate(items: Iterable[T], limit: int, cursor_of: Callable[[T], object]) -> Page[T]:
    """Take the first `limit` items as a page. If more follow, the page's last item gives the next cursor."""
    taken = list(islice(items, limit + 1))
    has_more = len(taken) > limit
    next_cursor = str(cursor_of(taken[limit - 1])) if has_more else None
    return Page(taken[:limit], next_cursor)


@dataclass(frozen=True)
class Operation(Generic[P, T]):
    """One call of the API: an async function, and the HTTP route that leads to it."""

    method: HttpMethod
    path: str
    function: Callable[Concatenate["Caller", P], Awaitable[T]]

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """The function's parameters, without the caller.

        In a request, a parameter that the path names goes in the path, and one of type `bytes` is the body. The rest
        go in a JSON body if `has_json_body`, and otherwise in the query string.
        """
        return list(inspect.signature(self.function).parameters.values())[1:]

    @property
    def has_json_body(self) -> bool:
        if self.method not in ("PUT", "POST"):
            return False
        return all(parameter.annotation is not bytes for parameter in self.parameters)

    @property
    def returns(self) -> Any:
        """The function's return type."""
        return inspect.signature(self.function).return_annotation


def operation(
    method: HttpMethod, path: str
) -> Callable[[Callable[Concatenate["Caller", P], Awaitable[T]]], Operation[P, T]]:
    """A decorator that turns an async function into an `Operation` at `/v1` plus `path`."""
    return lambda function: Operation(method, f"/v1{path}", function)


def threaded(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    """Turn a blocking function into an async one that runs in a worker thread.

    Anything that reads the database or the disk needs this, so as not to block the event loop that serves leases.
    """

    @wraps(function)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return await anyio.to_thread.run_sync(partial(function, *args, **kwargs))

    return run


class ControlPlane(Protocol):
    """Where operations run: in this process, or on a server."""

    @property
    def url(self) -> str:
        """The server's URL, or empty for this process."""

    async def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    async def aclose(self) -> None:
        """Close idle connections or instances. The control plane can still be used afterwards."""


@dataclass(frozen=True)
class Caller:
    """The rights of whoever calls an operation.

    The default is the owner of the Rollyard home, who may do anything.
    """

    projects: Sequence[str] = ()
    """The projects that the caller may use; empty for all."""
    write: bool = True
    token: str | None = None
    """The id of the token that the request carried."""
    on_server: bool = False
    """True for a server's client, who does not own this machine's files and environment variables."""
    models: Sequence[str] = ()
    """The only models that may be trained; empty for any."""
    addresses: Sequence[str] = ()
    """On a server, the only clusters and vLLM servers that a run may use."""

    def can_read(self, project: str) -> bool:
        """Whether the caller may read the project."""
        return not self.projects or project in self.projects

    def require(self, project: str, *, write: bool = False) -> None:
        """Raise `Forbidden` unless the caller may read the project or, with `write`, change it."""
        if not self.can_read(project):
            raise Forbidden(f'this token is not for the project "{project}", but for: {", ".join(self.projects)}')
        if write and not self.write:
            raise Forbidden("this token can only read")

    def require_administrator(self, action: str) -> None:
        """Raise `Forbidden` unless the caller may change every project. The error names the `action`."""
        if self.projects or not self.write:
            raise Forbidden(f"only a token that can write to every project can {action}")


@dataclass(frozen=True)
class LocalControlPlane:
    """The `ControlPlane` that runs operations in this process, with a caller's rights."""

    caller: Caller = field(default_factory=Caller)

    url = ""

    async def call(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await operation.function(self.caller, *args, **kwargs)

    async def aclose(self) -> None:
        from rollyard.control.instances.pool import current_pool

        await current_pool().retire()
