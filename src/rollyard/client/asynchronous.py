"""`AsyncClient`: the SDK for async code, with a method for each operation."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rollyard.client.control_plane import choose_control_plane
from rollyard.control.names import DEFAULT_LEASE_TTL, version_name
from rollyard.control.operation import Page
from rollyard.records import Fate, Outcome, Report, Run, State

# Operations are imported on use. That keeps `rollyard runs list` quick, and lets `from rollyard import *` work in a
# deployed version, which lacks the packages that they need.
if TYPE_CHECKING:
    from rollyard.checks.diagnosis import Diagnosis
    from rollyard.client.leases import AsyncLease
    from rollyard.control import models as _models
    from rollyard.control import tokens as _tokens
    from rollyard.control import versions as _versions
    from rollyard.control.instances.lease_registry import LeaseInfo
    from rollyard.control.results import Checkpoint, EpisodeOrder, RecordPage
    from rollyard.env.environment import EnvArgument
    from rollyard.rl.comparison import Comparison

log = logging.getLogger(__name__)

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_MAX_PAGE_SIZE = 1000


class AsyncClient:
    """A client for everything that the command line does with versions, leases, runs and tokens.

    Any `run` argument is a run's id, the start of its id, or its name.

    Args:
        url: The server's URL. Default: ROLLYARD_URL. With neither, the work is done on this machine's ROLLYARD_HOME.
        token: A token for the server. Default: ROLLYARD_TOKEN.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.control = choose_control_plane(url, token)
        self._call = self.control.call

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close idle connections, and stop idle instances."""
        await self.control.aclose()

    async def deploy(self, folder: PathLike = ".", *, project: str | None = None) -> "_versions.Deployed":
        """Store a folder as its environment's next version, unless the latest version has the same content."""
        from rollyard.client.deploying import deploy

        return await deploy(self.control, Path(folder), project)

    async def environments(self, *, project: str | None = None) -> "list[_versions.Version]":
        """List the latest version of each environment."""
        from rollyard.control.versions import list_environments

        return await _collect_pages(lambda cursor, size: self._call(list_environments, project, cursor, size))

    async def version(self, env: str) -> "_versions.Version":
        """Get a version, named as `project/name@3`, or as `project/name` for the latest."""
        from rollyard.control.versions import get_version

        return await self._call(get_version, *version_name(env))

    async def versions(self, env: str) -> "list[_versions.Version]":
        """List an environment's versions, newest first."""
        from rollyard.control.versions import list_versions

        project, name, _ = version_name(env)
        return await _collect_pages(
            lambda cursor, size: self._call(list_versions, project, name, _int_cursor(cursor), size)
        )

    async def delete_environment(self, env: str, *, force: bool = False) -> "list[_versions.Version]":
        """Delete a version or, if `env` has no @number, all of an environment's versions.

        Deleting a version that is leased, or that a run refers to, requires `force`.
        """
        from rollyard.control.versions import delete_versions

        return await self._call(delete_versions, *version_name(env), force)

    def lease(self, env: str, *, args: Mapping[str, Any] | None = None, ttl: float = DEFAULT_LEASE_TTL) -> "AsyncLease":
        """Lease a session of a deployed version, for use in a `with` block.

        If this process dies, the lease expires after `ttl` seconds.
        """
        from rollyard.client.leases import AsyncLease

        return AsyncLease(self.control, env, args or {}, ttl)

    async def leases(self) -> "list[LeaseInfo]":
        """List the leases that are held or queued."""
        from rollyard.control.leases import list_leases

        return await _collect_pages(lambda cursor, size: self._call(list_leases, cursor, size))

    async def release(self, lease: str) -> "LeaseInfo":
        """End a lease, given its id."""
        from rollyard.control.leases import release_lease

        return await self._call(release_lease, lease)

    async def train(
        self, /, *envs: "EnvArgument", config: PathLike | None = None, detach: bool = False, **settings: Any
    ) -> Run:
        """Train on environments, and return the run once it has ended or, with `detach`, at once.

        Other keywords are the keys of `train.toml`.
        """
        from rollyard.client import notebook
        from rollyard.client.training import train
        from rollyard.jobs.planning import plan

        _run_environments_on_callers_loop()
        job = plan(envs, Path(config) if config else None, settings, server=self.control.url)
        with notebook.progress() as callback:
            return await train(self.control, job, callback, detach=detach)

    async def resume(
        self, run: str, *, max_steps: int | None = None, cluster: dict[str, Any] | None = None, detach: bool = False
    ) -> Run:
        """Continue a run from its last checkpoint. A higher `max_steps` extends a run that has completed.

        RUN@STEP goes back to an earlier checkpoint, and sets aside what came after it.
        """
        from rollyard.client import notebook
        from rollyard.client.training import resume

        _run_environments_on_callers_loop()
        with notebook.progress() as callback:
            return await resume(self.control, run, max_steps, callback, cluster=cluster, detach=detach)

    async def runs(
        self,
        *,
        state: State | None = None,
        project: str | None = None,
        env: str | None = None,
        model: str | None = None,
        name: str | None = None,
        limit: int | None = None,
        evaluations: bool = False,
    ) -> list[Run]:
        """List training runs or, with `evaluations`, the evaluations that stand alone. The newest come first."""
        from rollyard.control import runs

        return await _collect_pages(
            lambda cursor, size: self._call(
                runs.list_runs, state, project, env, model, name, _int_cursor(cursor), size, evaluations=evaluations
            ),
            limit,
        )

    async def run(self, run: str) -> Run:
        """Get a run by its id, the start of its id, or its name."""
        from rollyard.control import runs

        return await self._call(runs.get_run, run)

    async def wait(self, run: str) -> Run:
        """Wait until a run has ended, and return it."""
        from rollyard.client import following

        return await following.wait(self.control, run)

    async def stop(self, run: str) -> Run:
        """Stop a run, and return it once it has checkpointed and stopped."""
        from rollyard.control import runs

        stopping = await self._call(runs.stop_run, run)
        return await self.wait(stopping.id)

    async def delete_run(self, run: str) -> str:
        """Delete a run that has ended, with its episodes and checkpoints."""
        from rollyard.control import runs

        return await self._call(runs.delete_run, run)

    async def logs(
        self, run: str, *, tail: int | None = None, search: str | None = None, follow: bool = False
    ) -> AsyncIterator[str]:
        """Yield the lines of a run's log. With `follow`, keep yielding until the run ends."""
        from rollyard.client import following

        async for lines in following.log_pages(self.control, run, tail=tail, search=search, follow=follow):
            for line in lines:
                yield line

    async def settings(self, run: str) -> dict[str, Any]:
        """Get a run's resolved settings."""
        from rollyard.control import results

        return await self._call(results.read_settings, run)

    async def metrics(self, run: str) -> list[dict[str, Any]]:
        """Get a run's metrics, one dict per step."""
        from rollyard.control import results

        return await _collect_records(
            lambda cursor, size: self._call(results.list_metrics, run, _int_cursor(cursor), size)
        )

    async def episodes(
        self,
        run: str,
        *,
        step: int | None = None,
        group: str | None = None,
        env: str | None = None,
        outcome: Outcome | None = None,
        fate: Fate | None = None,
        min_reward: float | None = None,
        max_reward: float | None = None,
        limit: int | None = None,
        held_out: bool | None = None,
        order: "EpisodeOrder" = "played",
    ) -> list[dict[str, Any]]:
        """List a run's episodes: in the order played, or from the "lowest" or the "highest" reward.

        To select a group, pass the id of any of its episodes as `group`.
        """
        from rollyard.control import results

        filters = step, group, env, outcome, fate, min_reward, max_reward
        return await _collect_records(
            lambda cursor, size: self._call(results.list_episodes, run, *filters, cursor, size, held_out, order), limit
        )

    async def report(self, run: str, *, env: str | None = None, by: str | None = None) -> Report:
        """Get the report of an evaluation, or of RUN's latest or RUN@STEP's. `by` adds means by a task's field."""
        from rollyard.client import notebook
        from rollyard.control import reports

        notebook.show_results_as_tables()
        return await self._call(reports.get_report, run, env, by)

    async def compare(self, a: str, b: str, *, env: str | None = None, reward: str | None = None) -> "Comparison":
        """Compare two evaluations, paired by task. Each is an evaluation, a RUN for its latest one, or RUN@STEP.

        `env` chooses among a run's environments. `reward` names one reward function, to compare in place of the total.
        """
        from rollyard.client import notebook
        from rollyard.control import reports

        notebook.show_results_as_tables()
        return await self._call(reports.compare_evaluations, a, b, env, reward)

    async def rescore(
        self, run: str, env: "EnvArgument", *, keep: Sequence[str] = (), name: str | None = None
    ) -> Report:
        """Grade a stored evaluation with an environment's rewards as they now are, and store that as a new one.

        The rewards that `keep` names are not run, and keep their stored values.
        """
        from rollyard.client import notebook
        from rollyard.jobs.planning import plan
        from rollyard.jobs.rescoring import rescore

        _run_environments_on_callers_loop()
        job = plan([env], None, {}, server=self.control.url)
        with notebook.progress() as callback:
            return await rescore(self.control, run, job, callback, keep=keep, name=name)

    async def diagnosis(self, run: str) -> "list[Diagnosis]":
        """Diagnose from its latest steps why a run learns, or does not."""
        from rollyard.control import results

        return await self._call(results.diagnose_run, run)

    async def checkpoints(self, run: str) -> "list[Checkpoint]":
        """List a run's checkpoints."""
        from rollyard.control import results

        return await self._call(results.list_checkpoints, run)

    async def export(self, run: str, folder: PathLike, *, merge: bool = False) -> Path:
        """Write RUN, RUN@STEP or RUN@best as a peft adapter or, with `merge`, as a whole model."""
        from rollyard.client.exporting import export

        return await export(self.control, run, Path(folder), merge=merge)

    async def models(self) -> "list[_models.Model]":
        """List the models that this machine, or the server, can train."""
        from rollyard.control.models import list_models

        return await self._call(list_models)

    async def create_token(self, name: str, *, projects: Sequence[str] = (), write: bool = True) -> "_tokens.NewToken":
        """Create a token for the server. With no `projects`, it is valid for all projects."""
        from rollyard.control import tokens

        project_list = [projects] if isinstance(projects, str) else list(projects)
        return await self._call(tokens.create_token, name, project_list, write)

    async def tokens(self) -> "list[_tokens.Token]":
        """List the tokens, without their secrets."""
        from rollyard.control import tokens

        return await _collect_pages(lambda cursor, size: self._call(tokens.list_tokens, cursor, size))

    async def revoke_token(self, id: str) -> "_tokens.Token":
        """Revoke a token, given its id."""
        from rollyard.control import tokens

        return await self._call(tokens.revoke_token, id)


async def _collect_pages(fetch: Callable[[str | None, int], Awaitable[Page[T]]], limit: int | None = None) -> list[T]:
    """Call `fetch(cursor, page_size)` until there are `limit` items or no more pages."""
    items: list[T] = []
    cursor = None
    while limit is None or len(items) < limit:
        page_size = _MAX_PAGE_SIZE if limit is None else min(_MAX_PAGE_SIZE, limit - len(items))
        page = await fetch(cursor, page_size)
        items += page.items
        cursor = page.next
        if not cursor:
            break
    return items


async def _collect_records(
    fetch: Callable[[str | None, int], Awaitable["RecordPage"]], limit: int | None = None
) -> list[dict[str, Any]]:
    """Like `_collect_pages`, with one warning for each damaged file that the pages name."""
    damaged: list[str] = []

    async def fetch_and_note(cursor: str | None, size: int) -> "RecordPage":
        page = await fetch(cursor, size)
        damaged.extend(page.damaged)
        return page

    records = await _collect_pages(fetch_and_note, limit)
    for damage in dict.fromkeys(damaged):
        log.warning("%s", damage)
    return records


def _int_cursor(cursor: str | None) -> int | None:
    return int(cursor) if cursor else None


def _run_environments_on_callers_loop() -> None:
    """Let an environment's async functions use objects of the caller's own loop. The blocking `Client` has none."""
    from rollyard.base.event_loop import is_on_shared_loop
    from rollyard.env.boundary.async_loop import use_running_loop

    if not is_on_shared_loop():
        use_running_loop()
