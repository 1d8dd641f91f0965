"""Playing groups of episodes concurrently, and the order in which training visits the tasks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from random import Random

import anyio

from rollyard.base.concurrency import gather
from rollyard.records import MAX_CONCURRENT_EPISODES, EpisodeRecord, Group
from rollyard.rl.rollout.episode import GroupSpec, RolloutRunner, TaskSetT


def derive_seed(*parts: object) -> int:
    """A seed that depends only on `parts`. It has 31 bits, so that any library accepts it."""
    return Random(repr(parts)).getrandbits(31)


async def play_groups(
    runner: RolloutRunner[TaskSetT],
    specs: Sequence[GroupSpec[TaskSetT]],
    size: int,
    on_episode: Callable[[EpisodeRecord], None],
    slots: anyio.Semaphore | None = None,
    on_group: Callable[[Group], None] | None = None,
) -> list[Group]:
    """Play a group of `size` episodes for each spec, concurrently: no episode waits for another's turn or tool.

    `on_episode` is called as each episode gets its final reward, and `on_group` as each group is complete. `slots`
    limits how many episodes play at once.
    """
    semaphore = slots or anyio.Semaphore(MAX_CONCURRENT_EPISODES)

    async def play_episode(spec: GroupSpec[TaskSetT], index_in_group: int) -> EpisodeRecord:
        async with semaphore:
            record = await runner.play(spec, derive_seed(spec.seed, spec.task, index_in_group))
        if not record.awaits_group_rewards:
            on_episode(record)
        return record

    async def play_group(spec: GroupSpec[TaskSetT]) -> Group:
        played = await gather(partial(play_episode, spec, index) for index in range(size))
        group = await with_group_rewards(runner, spec, played)
        for before, after in zip(played, group, strict=True):
            if before.awaits_group_rewards:
                on_episode(after)
        if on_group:
            on_group(group)
        return group

    return await gather(partial(play_group, spec) for spec in specs)


async def with_group_rewards(
    runner: RolloutRunner[TaskSetT], spec: GroupSpec[TaskSetT], episodes: Sequence[EpisodeRecord]
) -> Group:
    """The episodes as a group, with the environment's group rewards added, if it has any.

    An episode that was dropped, or that the reward rules gave a fixed reward, takes no part.
    """
    waiting = [episode for episode in episodes if episode.awaits_group_rewards]
    if not waiting:
        return Group(episodes)
    scored = iter(await runner.score_group(spec, waiting))
    return Group(next(scored) if episode.awaits_group_rewards else episode for episode in episodes)


def training_order(mix: Sequence[tuple[TaskSetT, float]], seed: int) -> Iterator[GroupSpec[TaskSetT]]:
    """The endless sequence of groups that a run trains on.

    `mix` pairs each environment's tasks with a weight. Environments get groups in proportion to their weights.
    """
    task_sets = [tasks for tasks, _ in mix]
    weights = [weight for _, weight in mix]
    task_orders = [_task_order(tasks.size, derive_seed(seed, env)) for env, tasks in enumerate(task_sets)]
    group_counts = [0] * len(mix)
    for number in count():
        # The next group goes to the environment that is furthest behind its share.
        env = min(range(len(mix)), key=lambda env: (group_counts[env] + 0.5) / weights[env])
        group_counts[env] += 1
        yield GroupSpec(task_sets[env], next(task_orders[env]), derive_seed(seed, "train", number))


def _task_order(size: int | None, seed: int) -> Iterator[int]:
    """Task indices without end: a new shuffle for each epoch, or 0, 1, 2... if the tasks are endless."""
    if size is None:
        yield from count()
    else:
        rng = Random(seed)
        while True:
            yield from rng.sample(range(size), size)
