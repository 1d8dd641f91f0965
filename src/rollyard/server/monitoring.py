"""The server's Prometheus metrics."""

import time
from collections import Counter

import prometheus_client as prometheus
from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollyard.control import run_index
from rollyard.control.instances.pool import current_pool
from rollyard.control.operation import threaded
from rollyard.records import LIVE_STATES


class ServerMetrics:
    """Times the API's requests, and reports them with the current counts of runs, leases and instances."""

    def __init__(self) -> None:
        registry = prometheus.CollectorRegistry()
        self._registry = registry
        prometheus.ProcessCollector(registry=registry)
        self._request_seconds = prometheus.Histogram(
            "rollyard_request_seconds", "Time to answer", ["operation", "status"], registry=registry
        )
        self._leases = prometheus.Gauge("rollyard_leases", "The server's own leases", ["state"], registry=registry)
        self._instances = prometheus.Gauge("rollyard_instances", "The server's own instances", registry=registry)
        self._runs = prometheus.Gauge("rollyard_runs", "Live runs", ["state"], registry=registry)

    async def metrics(self) -> Response:
        """The server's metrics, in Prometheus's text format."""
        live_runs = await threaded(run_index.refresh)()
        runs: Counter[str] = Counter(run.state for run in live_runs)
        leases: Counter[str] = Counter(lease.state for lease in current_pool().leases())
        for state in LIVE_STATES:
            self._runs.labels(state).set(runs[state])
        for state in ("queued", "starting", "active"):
            self._leases.labels(state).set(leases[state])
        self._instances.set(len(current_pool().instances))
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def time_requests(self, app: ASGIApp) -> ASGIApp:
        """Wrap an app, to record how long each request waits for the start of its response."""

        async def timed_app(scope: Scope, receive: Receive, send: Send) -> None:
            started_at = time.monotonic()

            async def record_and_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    operation = getattr(scope.get("route"), "name", "none")
                    self._request_seconds.labels(operation, message["status"]).observe(time.monotonic() - started_at)
                await send(message)

            await app(scope, receive, record_and_send)

        return timed_app
