"""A curriculum: playing the tasks that teach something more often than those that are solved or hopeless."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from random import Random

from rollyard.records import Group
from rollyard.rl.rollout.episode import GroupSpec, TaskSetT
from rollyard.rl.rollout.groups import derive_seed

_MEMORY = 0.5
"""How much of a task's score is left after another group. The rest is 1 if that group had signal."""
_LOWEST_SCORE = 0.2
"""A task that falls below this, as after three groups in a row with no signal, waits for its turn with the rest."""


@dataclass
class CurriculumState:
    """All that a curriculum remembers. Each checkpoint stores it."""

    scores: dict[str, dict[int, float]] = field(default_factory=dict)
    """For each environment, the tasks that have lately had signal, each with a moving average of whether it had."""
    chosen: dict[int, tuple[str, int]] = field(default_factory=dict)
    """The environment and the task of each group that has been started and not yet trained on, by its number."""


class Curriculum:
    """Replaces some tasks of the usual order with tasks that have had signal. Each environment keeps its share."""

    def __init__(self, state: CurriculumState, *, explore: float, groups_per_batch: int) -> None:
        self._state = deepcopy(state)
        self._explore = explore
        self._groups_per_batch = groups_per_batch

    @property
    def state(self) -> CurriculumState:
        """A copy of the current state."""
        return deepcopy(self._state)

    def order(self, usual: Iterator[GroupSpec[TaskSetT]], groups_started: int) -> Iterator[GroupSpec[TaskSetT]]:
        """The run's order of groups. Each new one is chosen when it is asked for, from what is known by then."""
        chosen = self._state.chosen
        for number, spec in enumerate(usual):
            if number >= groups_started:
                chosen[number] = (spec.tasks.name, self._choose(spec))
            _, task = chosen.get(number, (None, spec.task))
            yield replace(spec, task=task) if _exists(task, spec) else spec

    def observe(self, groups: Sequence[Group], pending: Collection[int]) -> None:
        """Learn from a step's groups. `pending` has the numbers of the groups that are still under way."""
        for group in groups:
            if len(group.rewards) < 2:  # dropped episodes say nothing of a task
                continue
            scores = self._state.scores.setdefault(group[0].env, {})
            had_signal = float(not group.has_equal_rewards)
            score = _MEMORY * scores.pop(group[0].task, had_signal) + (1 - _MEMORY) * had_signal
            if score >= _LOWEST_SCORE:
                scores[group[0].task] = score
        for number in self._state.chosen.keys() - set(pending):
            del self._state.chosen[number]

    def _choose(self, spec: GroupSpec[TaskSetT]) -> int:
        under_way = {task for env, task in self._state.chosen.values() if env == spec.tasks.name}
        scores = self._state.scores.get(spec.tasks.name, {})
        tasks = sorted(task for task in scores.keys() - under_way if _exists(task, spec))
        weights = [scores[task] for task in tasks]
        # While few tasks are known to teach, more are looked for, so that those few are not learned by heart.
        share_of_known = min(1 - self._explore, sum(weights) / (sum(weights) + self._groups_per_batch))
        rng = Random(derive_seed(spec.seed, "curriculum"))
        return rng.choices(tasks, weights)[0] if rng.random() < share_of_known else spec.task


def _exists(task: int, spec: GroupSpec[TaskSetT]) -> bool:
    """Whether the group's environment has this task. It may have lost some since the run was stopped."""
    return spec.tasks.size is None or task < spec.tasks.size
