"""The rollout buffer, which plays groups of episodes in the background and hands them to training.

With `max_staleness` above 0 this is asynchronous RL: sampling runs up to that many steps ahead of training.
At 0 it is plain synchronous RL.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import anyio

from rollyard.records import MAX_CONCURRENT_EPISODES, EpisodeRecord, Group
from rollyard.rl.rollout.episode import GroupSpec, RolloutRunner, TaskSetT
from rollyard.rl.rollout.groups import play_groups
from rollyard.rl.rollout.same_world import SameWorldCheck


@dataclass(eq=False)
class _StartedGroup:
    """A group that has been started, and that training has not taken yet."""

    spec: GroupSpec[Any]
    version: int
    """The policy version when the group started."""
    must_stay_fresh: bool
    """Whether training waits for this group, so that it cannot go stale."""
    cancel_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    group: Group | None = None
    """The episodes, once all of them have finished."""


class RolloutBuffer:
    """Keeps groups playing, and gives training the first ones to finish.

    A group is stale if it has a token that was sampled more than `max_staleness` policy versions ago. Otherwise it is
    fresh. Taking only the first groups to finish would starve slow tasks, whose groups would always be stale. So a
    stale group is played again, and from then on training waits for the groups of that task.

    A group's number is its position in the run's order of groups. Leaving the context cancels all that still play.
    """

    def __init__(
        self,
        runner: RolloutRunner[TaskSetT],
        order: Iterator[GroupSpec[TaskSetT]],
        on_episode: Callable[[EpisodeRecord], None],
        *,
        group_size: int,
        max_staleness: int,
        workers: int = 1,
        groups_started: int = 0,
        pending: Collection[int] = (),
    ) -> None:
        """To resume from an earlier buffer, pass its `groups_started` and `pending`."""
        self.groups_started = groups_started
        """How many specs have been read from `order`."""
        self._runner: RolloutRunner[Any] = runner
        self._order: Iterator[GroupSpec[Any]] = order
        self._on_episode = on_episode
        self._group_size = group_size
        self._max_staleness = max_staleness

        already_started = enumerate(islice(self._order, groups_started))
        self._to_replay = {number: spec for number, spec in already_started if number in pending}
        """The groups that must be played again, by number."""
        self._started_groups: dict[int, _StartedGroup] = {}
        """The groups that are playing or have finished, by number."""
        self._slow_tasks: set[tuple[str, int]] = set()
        """The environment's name and the index of each task that has had a stale group."""
        self._same_world_check = SameWorldCheck()
        """Warns, once, if the environment treats the episodes of a group differently. It never fails a step."""

        self._episode_slots = anyio.Semaphore(MAX_CONCURRENT_EPISODES * workers)
        self._background: set[asyncio.Task[None]] = set()
        self._group_ended = anyio.Event()
        self._failure: Exception | None = None

    async def take(
        self, count: int, *, version: int, ahead: int = 0, is_run_ending: bool = False
    ) -> tuple[list[Group], list[Group]]:
        """Wait for at least `count` fresh groups. Returns them, and the stale groups that were found meanwhile.

        In synchronous RL, `ahead` is 0 and no group goes stale, so this starts `count` groups and waits for them all.

        Args:
            version: The policy version that will be trained on the groups.
            ahead: How many more groups to keep playing, for later steps.
            is_run_ending: Whether to wait for slow groups and let none go stale, as too few steps remain to replay one.
        """
        if is_run_ending:
            self._keep_all_fresh(version)
        fresh: dict[int, Group] = {}
        stale: list[Group] = []
        while True:
            self._group_ended = anyio.Event()
            if self._failure:
                raise self._failure
            stale += self._requeue_stale(version)

            # Keep a place for each group that this step must wait for, and fill the rest with finished groups.
            due = self._due(version)
            fresh |= self._pop_finished(due, limit=len(due))
            unfinished_due = [number for number in due if number not in fresh]
            fresh |= self._pop_finished(self._started_groups, limit=count - len(fresh) - len(unfinished_due))

            if len(fresh) >= count and not unfinished_due:
                self._fill_to(ahead, version)
                return [fresh[number] for number in sorted(fresh)], stale
            self._fill_to(count + ahead - len(fresh), version)
            await self._group_ended.wait()

    @property
    def pending(self) -> list[int]:
        """The numbers of the groups that have been started, and that `take` has not yet returned as fresh."""
        return sorted({*self._to_replay, *self._started_groups})

    def finished_episodes(self) -> Iterator[EpisodeRecord]:
        """The episodes of the finished groups that are waiting for a later step."""
        for started in self._started_groups.values():
            yield from started.group or ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for started in self._started_groups.values():
            started.cancel_scope.cancel()
        if self._background:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(self._background)

    def _keep_all_fresh(self, version: int) -> None:
        """Make training wait for every group that is not too old already."""
        for started in self._started_groups.values():
            if version - started.version <= self._max_staleness:
                started.must_stay_fresh = True

    def _requeue_stale(self, version: int) -> list[Group]:
        """Remove and return the finished groups that are stale, and queue them to be played again."""
        stale = []
        for number, started in sorted(self._started_groups.items()):
            if started.group and started.group.staleness(version) > self._max_staleness:
                stale.append(started.group)
                self._slow_tasks.add(_task_key(started.spec))
                self._to_replay[number] = started.spec
                del self._started_groups[number]
        return stale

    def _due(self, version: int) -> list[int]:
        """The numbers of the groups that this step must wait for, because they could be stale by the next one."""
        return [
            number
            for number, started in self._started_groups.items()
            if started.must_stay_fresh and version - started.version >= self._max_staleness
        ]

    def _pop_finished(self, numbers: Collection[int], *, limit: int) -> dict[int, Group]:
        """Remove and return up to `limit` finished groups from among `numbers`, lowest number first."""
        finished: dict[int, Group] = {}
        for number in sorted(numbers):
            group = self._started_groups[number].group
            if group and len(finished) < limit:
                finished[number] = group
                del self._started_groups[number]
        return finished

    def _fill_to(self, count: int, version: int) -> None:
        """Start groups until the buffer holds `count` of them."""
        while len(self._started_groups) < count:
            number, spec = self._next_spec()
            started = _StartedGroup(spec, version, must_stay_fresh=_task_key(spec) in self._slow_tasks)
            self._started_groups[number] = started
            task = asyncio.create_task(self._play(started))
            self._background.add(task)
            task.add_done_callback(self._background.discard)

    def _next_spec(self) -> tuple[int, GroupSpec[Any]]:
        """The number and spec of the next group to start. Replays come before new groups."""
        if self._to_replay:
            number = min(self._to_replay)
            return number, self._to_replay.pop(number)
        number = self.groups_started
        spec = next(self._order)
        self.groups_started += 1
        return number, spec

    async def _play(self, started: _StartedGroup) -> None:
        """Play one group and wake `take`, which raises any error from here."""
        try:
            with started.cancel_scope:
                [started.group] = await play_groups(
                    self._runner,
                    [started.spec],
                    self._group_size,
                    self._on_episode,
                    self._episode_slots,
                )
                self._same_world_check.observe(started.group)
        except Exception as error:
            self._failure = self._failure or error
        self._group_ended.set()


def _task_key(spec: GroupSpec[Any]) -> tuple[str, int]:
    return spec.tasks.name, spec.task
