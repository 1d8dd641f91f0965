"""Storing an evaluation while it is played, in this machine's home or on a server."""

import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, Literal

import anyio

from rollyard.base.numbers import format_number
from rollyard.config import RolloutSettings, Settings
from rollyard.control import evaluations, results, runs
from rollyard.control.operation import ControlPlane
from rollyard.errors import InputError, RollyardError, one_line
from rollyard.records import Group, Report
from rollyard.rl.evaluation import report_of
from rollyard.rl.subsets import subsets
from rollyard.rl.task_results import groups_in, task_result
from rollyard.store.episode_format import stored

log = logging.getLogger(__name__)

_SAVE_SECONDS = 2
_LOG_SECONDS = 30
_LAST_SAVE_TIMEOUT_SECONDS = 10
"""How long an interrupted evaluation waits for a server."""
_REQUEST_BYTES = 4 << 20
_MAX_REASON_CHARACTERS = 2000
_PAGE_SIZE = 1000
_MAY_CHANGE_ON_RESUME = ("name", "device", "timeouts", "system_prompt_file")


class Recording:
    """The groups of an evaluation, and their stored copy. A failure to store them is only a warning."""

    def __init__(self, control: ControlPlane, env: str, task_count: int, by: Sequence[str] = ()) -> None:
        self.groups: list[Group] = []
        self.id: str | None = None
        """None if the evaluation could not be stored."""
        self._control = control
        self._env = env
        self._task_count = task_count
        self._by = by
        self._stored_count = 0
        self._offset = 0
        self._has_warned = False

    async def create(self, settings: Settings, system_prompt: str | None) -> None:
        with self._warning_on_failure():
            values = _values_to_store(settings)
            run = await self._control.call(evaluations.create_evaluation, values, self._task_count, system_prompt)
            self.id = run.id

    async def resume(
        self,
        reference: str,
        settings: Settings,
        system_prompt: str | None,
        is_same_task: Callable[[Group], Awaitable[bool]],
    ) -> None:
        """Take up an evaluation that was interrupted. Raises `InputError` unless it had the same settings and tasks."""
        call = self._control.call
        run = await call(runs.get_run, reference)
        earlier = _values_to_store(Settings.model_validate(await call(results.read_settings, run.id)))
        now = _values_to_store(settings)
        changed = [key for key in now if key not in _MAY_CHANGE_ON_RESUME and now[key] != earlier.get(key)]
        if await call(results.read_system_prompt, run.id) != (system_prompt or ""):
            changed.append("system prompt")
        if run.max_steps != self._task_count:
            changed.append("number of tasks")
        if not changed and run.method == "eval":
            for group in await stored_groups(self._control, run.id, step=0):
                if not await is_same_task(group):
                    changed.append(f"task {group[0].task}")
                    break
        if changed and run.method == "eval":
            raise InputError(f"evaluation {run.id} had another {', '.join(changed)}: repeat its command as it was")
        self._offset = (await call(evaluations.resume_evaluation, run.id)).offset
        self.id = run.id
        self.groups = await stored_groups(self._control, run.id, step=0)
        self._stored_count = len(self.groups)
        log.info("Resuming: %d of %d tasks are finished", len(self.groups), self._task_count)

    def report(self) -> Report:
        """The report of the groups so far."""
        groups = sorted(self.groups, key=lambda group: group[0].task)
        task_results = [task_result("", group) for group in groups] if self._by else []
        by = {field: subsets(task_results, field) for field in self._by}
        return replace(report_of(groups, self._env), by=by, id=self.id)

    async def record(self, play: Callable[[], Awaitable[object]]) -> Report:
        """Run `play`, which adds to `groups`, and store them meanwhile. However it ends, what it finished is kept."""
        failure: Exception | None = None

        async def play_and_end() -> None:
            nonlocal failure
            try:
                await play()
            except Exception as error:  # raised below, or the task group would wrap it in an ExceptionGroup
                failure = error
            task_group.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(play_and_end)
                await self._save_until_asked_to_stop()
                task_group.cancel_scope.cancel()
        except anyio.get_cancelled_exc_class():
            await self._end_early("stopped", "Interrupted")
            raise
        if failure:
            await self._end_early("failed", one_line(failure)[:_MAX_REASON_CHARACTERS])
            raise failure
        if len(self.groups) < self._task_count:
            await self._end_early("stopped", "Stopped on request")
            raise RollyardError(f"evaluation {self.id} was stopped, after {len(self.groups)} of its tasks")
        return await self.finish()

    async def finish(self, note: str | None = None) -> Report:
        """Store the rest, and return the report. That has no `id` unless all of it has been stored."""
        self._has_warned = False
        await self._save("completed" if len(self.groups) >= self._task_count else "stopped", note)
        if self.id and self._has_warned:
            log.warning(
                "At most %d of its tasks are stored. --resume %s would add the rest", self._stored_count, self.id
            )
            self.id = None
        return self.report()

    async def _save_until_asked_to_stop(self) -> None:
        logged_at = time.monotonic()
        while True:
            await anyio.sleep(_SAVE_SECONDS)
            if await self._save("running"):
                return
            if time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                reward = format_number(self.report().reward)
                log.info("%d of %d tasks, reward %s", len(self.groups), self._task_count, reward)

    async def _end_early(self, state: Literal["stopped", "failed"], reason: str) -> None:
        """Store the last groups and the state. An evaluation with no group is deleted, as it has nothing to keep."""
        with anyio.move_on_after(_LAST_SAVE_TIMEOUT_SECONDS, shield=True):
            await self._save(state, reason)
            if self.id and self._stored_count:
                log.info(
                    "%d tasks are stored. To go on, repeat the command with --resume %s", self._stored_count, self.id
                )
            elif self.id:
                with suppress(RollyardError, OSError):
                    await self._control.call(runs.delete_run, self.id)

    async def _save(
        self, state: Literal["running", "completed", "stopped", "failed"], reason: str | None = None
    ) -> bool:
        """Store the new groups, and then their report. Returns whether someone has asked the evaluation to stop."""
        if not self.id:
            return False
        with self._warning_on_failure():
            while self._stored_count < len(self.groups):
                await self._send_groups(self.id)
            report = asdict(self.report())
            status = await self._control.call(
                evaluations.update_evaluation, self.id, report, self._stored_count, state, reason
            )
            return status.is_stop_requested
        return False

    async def _send_groups(self, id: str) -> None:
        """Send a few megabytes of the groups that are not stored yet."""
        body = bytearray()
        count = self._stored_count
        while count < len(self.groups) and len(body) < _REQUEST_BYTES:
            body += _encode(self.groups[count])
            count += 1
        self._offset = (await self._control.call(evaluations.add_episodes, id, self._offset, bytes(body))).offset
        self._stored_count = count

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (RollyardError, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("The evaluation cannot be stored: %s", error)


async def stored_groups(control: ControlPlane, run: str, *, step: int, env: str | None = None) -> list[Group]:
    """The groups of one stored evaluation."""
    episodes: list[dict[str, Any]] = []
    cursor = None
    while True:
        page = await control.call(
            results.list_episodes, run, step=step, env=env, held_out=True, cursor=cursor, limit=_PAGE_SIZE
        )
        episodes += page.items
        for damage in page.damaged:
            log.warning("%s", damage)
        cursor = page.next
        if not cursor:
            return [group for _, group in groups_in(episodes)]


def _values_to_store(settings: Settings) -> dict[str, Any]:
    """The settings that bear on an evaluation, as JSON. The system prompt is stored as text."""
    keys = {*RolloutSettings.model_fields, "name"} - {"system_prompt_file"}
    values = settings.model_dump(mode="json", include=keys, exclude_none=True)
    return values | {"eval": settings.eval.model_dump(include={"num_tasks", "group_size"}, exclude_none=True)}


def _encode(group: Group) -> bytes:
    """A group as JSON Lines. Token ids are left out, since nothing is trained on them."""
    lines = []
    for episode in group:
        without_tokens = replace(episode, turns=[replace(turn, tokens=None) for turn in episode.turns])
        lines.append(json.dumps({"group": episode.task} | stored(without_tokens)) + "\n")
    return "".join(lines).encode()
