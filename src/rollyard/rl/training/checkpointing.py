"""Saving and restoring checkpoints: the learner's state, and the run's progress.

No random generator's state needs saving. All sampling is seeded by the run's seed and the number of its group, so
knowing which groups have been used restores both the random state and the task order.
"""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import anyio
from pydantic import TypeAdapter

from rollyard.base.textfiles import read_text
from rollyard.config import Settings
from rollyard.engine.learning.interface import Learner
from rollyard.errors import RollyardError, TrainerLost, one_line
from rollyard.records import Message
from rollyard.rl.curriculum import CurriculumState
from rollyard.rl.training.early_stopping import EarlyStop, StoppingState
from rollyard.store.prompting import Prompting
from rollyard.store.runs import RunFolder
from rollyard.store.verification import TO_RESUME

log = logging.getLogger(__name__)

_STORED_KEYS = {"groups_started": "groups", "task_counts": "tasks", "had_signal": "learned", "early_stop": "stall"}
"""The keys in checkpoint.json of the fields of `Progress` that have another name there."""


@dataclass(frozen=True)
class Progress:
    """How far a run has got. Each checkpoint stores it as JSON."""

    step: int = 0
    """The number of finished steps."""
    version: int = 0
    """The policy version: the number of steps that changed the weights."""
    groups_started: int = 0
    pending: list[int] = field(default_factory=list)
    """The numbers of the started groups that no step has used yet."""
    had_signal: bool = False
    """Whether any step has had something to learn from."""
    task_counts: list[int | None] = field(default_factory=list)
    """The number of tasks in each environment, on which the task order depends."""
    stopping: StoppingState = field(default_factory=StoppingState)
    """The counts that decide an early stop."""
    curriculum: CurriculumState = field(default_factory=CurriculumState)
    early_stop: EarlyStop | None = None
    """The early stop, if this step ended the run with one."""
    preamble: list[Message] = field(default_factory=list)
    """For SFT, the messages before every demonstration. Serving reads them here, as such a run stores no episodes."""

    def as_stored(self) -> dict[str, Any]:
        return {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "Progress":
        """The inverse of `as_stored`. A field that an earlier release did not store gets its default."""
        keys = {name: _STORED_KEYS.get(name, name) for name in asdict(Progress())}
        values = {name: stored[key] for name, key in keys.items() if key in stored}
        values["stopping"] = TypeAdapter(StoppingState).validate_python(values.get("stopping", {}))
        values["curriculum"] = TypeAdapter(CurriculumState).validate_python(values.get("curriculum", {}))
        values["early_stop"] = EarlyStop(*values["early_stop"]) if values["early_stop"] else None
        return Progress(**values)


class Checkpointer:
    """Saves, restores and prunes the checkpoints of one run."""

    def __init__(self, folder: RunFolder, learner: Learner, settings: Settings) -> None:
        self._folder = folder
        self._learner = learner
        self._settings = settings
        system_prompt = read_text(settings.system_prompt_file) if settings.system_prompt_file else None
        self._prompting = Prompting.of_settings(settings.as_values(), system_prompt)

    async def restore(self, task_counts: Sequence[int | None]) -> Progress:
        """Load the last checkpoint, or else any weights from `start_from`. Returns the progress to continue from.

        The run's records of later steps are discarded.
        """
        folder = self._folder
        step = max(folder.checkpoints.steps(), default=0)
        if step:
            await anyio.to_thread.run_sync(partial(folder.verify_checkpoint, step, TO_RESUME, thorough=True))
        folder.rewind(step)
        start_is_kl_reference = self._settings.start_is_kl_reference
        if folder.initial_weights.exists() and (start_is_kl_reference or not step):
            await self._learner.restore(folder.initial_weights, 0)
            if start_is_kl_reference:
                await self._learner.set_reference()
        if not step:
            return Progress(task_counts=list(task_counts))

        log.info("Resuming from the checkpoint of step %d", step)
        saved = Progress.from_stored(folder.checkpoints.progress(step))
        await self._learner.restore(folder.checkpoints.path(step), saved.version)
        if saved.task_counts != list(task_counts):
            log.warning(
                "The number of tasks has changed from %s to %s, and so has their order", saved.task_counts, task_counts
            )
        return replace(saved, task_counts=list(task_counts))

    async def save(self, progress: Progress) -> None:
        """Write a checkpoint, unless this is step 0 or the step already has one. Writing cannot be cancelled."""
        checkpoints = self._folder.checkpoints
        if not progress.step or checkpoints.has(progress.step):
            return
        record = progress.as_stored() | self._prompting.as_stored()
        try:
            with anyio.CancelScope(shield=True), checkpoints.staging(progress.step) as staging_folder:
                await self._learner.save(staging_folder)
                await anyio.to_thread.run_sync(checkpoints.commit, progress.step, record)
        except TrainerLost:
            raise
        except Exception as error:  # each library raises its own type of error for a full disk
            free_mib = shutil.disk_usage(self._folder.path).free // 2**20
            raise RollyardError(
                f"The checkpoint of step {progress.step} could not be written, with {free_mib:,} MiB free on its disk "
                f"({one_line(error):.300}). Make room, and resume"
            ) from None

    def prune(self) -> None:
        """Delete all checkpoints but the best one, the latest `checkpoints.keep`, and any that cannot be ranked.

        `RunFolder.best_step` says which is best. A checkpoint cannot be ranked if the file with its evaluation or its
        metrics is lost. A damaged checkpoint does not take a whole one's place.
        """
        checkpoints = self._folder.checkpoints
        steps = checkpoints.steps()
        whole_steps = [step for step in steps if not checkpoints.inspect(step).damage]
        kept = self._latest_and_best(steps) | self._latest_and_best(whole_steps)
        self._folder.keep_checkpoints(kept | self._folder.unranked_checkpoints())

    def _latest_and_best(self, steps: list[int]) -> set[int]:
        latest = set(steps[-self._settings.checkpoints.keep :])
        best = self._folder.best_step(steps)
        return latest | {best} if best else latest
