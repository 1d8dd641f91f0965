"""`Client`: the SDK for sync code, as a wrapper of `AsyncClient`.

All calls run on one background event loop, where the heartbeats of leases continue between calls.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from rollyard.base.event_loop import block_on_shared_loop
from rollyard.client.asynchronous import AsyncClient
from rollyard.control.names import DEFAULT_LEASE_TTL

if TYPE_CHECKING:
    from rollyard.client.leases import AsyncLease, LeaseObservation

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """Turn a method of `AsyncClient` into a blocking method of `Client`."""

    @wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on_shared_loop(partial(method, self._inner, *args, **kwargs))

    return run


class Lease:
    """A leased session of a deployed version. Entering the `with` block pins the version and takes the lease."""

    def __init__(self, inner: "AsyncLease") -> None:
        self._inner = inner

    @property
    def id(self) -> str | None:
        return self._inner.id

    @property
    def env(self) -> str:
        return self._inner.env

    def __enter__(self) -> Self:
        block_on_shared_loop(self._inner.__aenter__)
        return self

    def __exit__(self, *_: object) -> None:
        block_on_shared_loop(self._inner.__aexit__)

    def reset(self, task: int | None = None, seed: int | None = None, *, held_out: bool = False) -> "LeaseObservation":
        """Start an episode. If the instance has died or the lease has expired, a new lease is taken."""
        return block_on_shared_loop(partial(self._inner.reset, task, seed, held_out=held_out))

    def step(self, reply: str | Mapping[str, Any]) -> "LeaseObservation":
        """Send the model's reply: its text, or an assistant message with `tool_calls`.

        The reply is never resent. If the environment fails or its answer is lost, this raises `Unavailable`:
        call `reset` to continue.
        """
        return block_on_shared_loop(partial(self._inner.step, reply))


class Client:
    __doc__ = AsyncClient.__doc__

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._inner = AsyncClient(url, token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def lease(self, env: str, *, args: Mapping[str, Any] | None = None, ttl: float = DEFAULT_LEASE_TTL) -> Lease:
        """Lease a session of a deployed version, for use in a `with` block.

        If this process dies, the lease expires after `ttl` seconds.
        """
        return Lease(self._inner.lease(env, args=args, ttl=ttl))

    def logs(
        self, run: str, *, tail: int | None = None, search: str | None = None, follow: bool = False
    ) -> Iterator[str]:
        """Yield the lines of a run's log. With `follow`, keep yielding until the run ends."""
        from rollyard.client import following

        pages = following.log_pages(self._inner.control, run, tail=tail, search=search, follow=follow)
        while (lines := block_on_shared_loop(partial(anext, pages, None))) is not None:
            yield from lines

    close = _blocking(AsyncClient.close)
    deploy = _blocking(AsyncClient.deploy)
    environments = _blocking(AsyncClient.environments)
    version = _blocking(AsyncClient.version)
    versions = _blocking(AsyncClient.versions)
    delete_environment = _blocking(AsyncClient.delete_environment)
    leases = _blocking(AsyncClient.leases)
    release = _blocking(AsyncClient.release)
    train = _blocking(AsyncClient.train)
    resume = _blocking(AsyncClient.resume)
    runs = _blocking(AsyncClient.runs)
    run = _blocking(AsyncClient.run)
    wait = _blocking(AsyncClient.wait)
    stop = _blocking(AsyncClient.stop)
    delete_run = _blocking(AsyncClient.delete_run)
    settings = _blocking(AsyncClient.settings)
    metrics = _blocking(AsyncClient.metrics)
    episodes = _blocking(AsyncClient.episodes)
    report = _blocking(AsyncClient.report)
    compare = _blocking(AsyncClient.compare)
    rescore = _blocking(AsyncClient.rescore)
    diagnosis = _blocking(AsyncClient.diagnosis)
    checkpoints = _blocking(AsyncClient.checkpoints)
    export = _blocking(AsyncClient.export)
    models = _blocking(AsyncClient.models)
    create_token = _blocking(AsyncClient.create_token)
    tokens = _blocking(AsyncClient.tokens)
    revoke_token = _blocking(AsyncClient.revoke_token)
