"""Finding the damaged and the stray files in a run's folder. Only a `thorough` check reads large files through."""

import glob
import os
import re
import sys
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rollyard.config import Settings
from rollyard.records import LIVE_STATES, Run
from rollyard.store.episodes import evaluation_files, file_name, step_of
from rollyard.store.files import Damaged, entries, is_partial
from rollyard.store.integrity import MISSING
from rollyard.store.runs import PROCESS_DIED, RECORD_DAMAGED, RunFolder
from rollyard.store.verification import TO_LOAD, TO_RESUME, Part, damage_to, inspect_checkpoint

Metrics = Sequence[Mapping[str, Any]]

_OWN_NAMES = {
    *("run.json", "settings.toml", "system_prompt.txt", "demonstrations.jsonl", "metrics.jsonl", "tokenizer.json"),
    *("log.txt", "lock", "stop", "reserve", "episodes", "checkpoints", "start", "adapters", "work", "wandb"),
    *("groups.jsonl", "teacher", "tensorboard"),
}
_SET_ASIDE_NAME = re.compile(r"after-step-[0-9]+-\w{8}")
_ENDING_BYTES = 256 << 10
ALL_STEPS = range(sys.maxsize)


def damaged_files(folder: RunFolder, run: Run, metrics: Metrics) -> list[str]:
    """A sentence for each file of the run that is missing or damaged. Read `run` before `metrics`."""
    found = list(_checkpoint_damage(folder))
    if run.reason == RECORD_DAMAGED:
        found.append(f"{folder.record.name} is missing or damaged")
    try:
        found += start_damage(folder, TO_LOAD, thorough=False)
        found += teacher_damage(folder, thorough=False)
    except Damaged as error:  # from reading the settings
        found.append(str(error).replace(f"{folder.path}{os.sep}", ""))
    found += [f"{name} {problem}" for name, problem in folder.input_damage(thorough=False).items()]
    found += metrics_damage(folder, run, metrics)
    found += episode_damage(folder, run, metrics)
    found += log_damage(folder, run)
    has_tokenizer = run.method != "eval" and (run.step or run.evals)
    if has_tokenizer and not _ending(folder.tokenizer, 8).rstrip().endswith(b"}"):
        found.append(f"{folder.tokenizer.name} is missing or cut short")
    return found


def stray_files(folder: RunFolder) -> list[str]:
    """The paths, from the run's folder, of what Rollyard does not use: in that folder, or beside it under its id."""
    strays = [path for path in entries(folder.path) if not _is_own(path)]
    strays += folder.checkpoints.strays()
    for step in folder.checkpoints.steps():
        strays += [folder.checkpoints.path(step) / name for name in folder.checkpoints.inspect(step).strays]
    strays += folder.episodes.strays()
    strays += sorted(set(folder.path.parent.glob(f"*{glob.escape(folder.id)}*")) - {folder.path})
    return [os.path.relpath(path, folder.path) for path in strays]


def verify_resumable(folder: RunFolder, settings: Settings, step: int) -> None:
    """Raise `Damaged` if any file is damaged that training reads when it goes on from `step`."""
    if step:
        folder.verify_checkpoint(step, TO_RESUME, thorough=True)
    damage = [f"{name} {problem}" for name, problem in folder.input_damage(thorough=True).items()]
    reads_start_weights = not step or settings.start_is_kl_reference or settings.teacher.is_starting_weights
    damage += start_damage(folder, TO_LOAD if reads_start_weights else ["tokenizer"], thorough=True)
    damage += teacher_damage(folder, thorough=True)
    if damage:
        raise Damaged(
            f"run {folder.id} cannot be resumed: {'; '.join(damage)}. "
            f"Restore that in {folder.path}, or train anew, with start_from"
        )


def start_damage(folder: RunFolder, parts: Collection[Part], *, thorough: bool) -> list[str]:
    """What is wrong with these parts of the run's copy of `start_from`, if it has that setting."""
    if not folder.settings().checkpoints.start_from:
        return []
    return _copy_damage(folder.initial_weights, parts, thorough=thorough)


def teacher_damage(folder: RunFolder, *, thorough: bool) -> list[str]:
    """What is wrong with the run's copy of its teacher, if that is another run's checkpoint."""
    if not folder.settings().teacher.is_checkpoint:
        return []
    return _copy_damage(folder.teacher_weights, TO_LOAD, thorough=thorough)


def _copy_damage(weights: Path, parts: Collection[Part], *, thorough: bool) -> list[str]:
    if not weights.is_dir():
        return [f"{weights.name} {MISSING}"]
    inspection = inspect_checkpoint(weights, thorough=thorough)
    damage = damage_to(parts, inspection.damage)
    if not inspection.progress:  # there is no telling whether the weights came with a tokenizer
        damage = damage_to(["weights"], damage) | {name: damage[name] for name in inspection.files if name in damage}
    return [f"{weights.name}/{name} {problem}" for name, problem in damage.items()]


def metrics_damage(folder: RunFolder, run: Run, metrics: Metrics) -> list[str]:
    """Name the finished steps that have no metrics. Read `run` before `metrics`."""
    if run.method == "eval":
        return []
    missing = sorted(set(range(1, run.step + 1)) - {row["step"] for row in metrics})
    return [f"{folder.metrics_file.name} has lost {_name_steps(missing)}"] if missing else []


def episode_damage(
    folder: RunFolder, run: Run, metrics: Metrics, steps: Container[int] = ALL_STEPS, skip: Container[str] = ()
) -> list[str]:
    """What is wrong with the episode files of these steps, except those in `skip`.

    A damaged line in the middle of a file is named only if it has already been read through `folder`.
    """
    counts: dict[str, int | None] = dict.fromkeys(folder.episodes.names())
    if run.method == "rl":
        counts |= dict.fromkeys(file_name(finished) for finished in range(1, run.step + 1))
    counts |= {file_name(row["step"]): sum(row["fates"].values()) for row in metrics if "fates" in row}
    counts |= {name: report.episodes for name, report in evaluation_files(run.evals).items()}
    wanted = {name: count for name, count in counts.items() if step_of(name) in steps and name not in skip}
    return [f"{file.relative_to(folder.path)} {problem}" for file, problem in folder.episodes.damage(wanted).items()]


def log_damage(folder: RunFolder, run: Run) -> list[str]:
    """Say if the log is missing, or lacks the line with which the run ended."""
    if not folder.log.is_file():
        return [f"{folder.log.name} {MISSING}"]
    has_logged_end = run.state not in LIVE_STATES and run.reason not in (PROCESS_DIED, RECORD_DAMAGED)
    if has_logged_end and f"Run {run.id} {run.state}".encode() not in _ending(folder.log, _ENDING_BYTES):
        return [f"{folder.log.name} is cut short"]
    return []


def _is_own(path: Path) -> bool:
    return path.name in _OWN_NAMES or is_partial(path) or bool(_SET_ASIDE_NAME.fullmatch(path.name))


def _checkpoint_damage(folder: RunFolder) -> Iterator[str]:
    for step in folder.expected_checkpoints():
        path = folder.checkpoints.path(step).relative_to(folder.path)
        damage = folder.checkpoint_damage(step)
        if damage and step in folder.expected_checkpoints():  # a live run may have just pruned it
            for name, problem in damage.items():
                yield f"{path if name == path.name else path / name} {problem}"


def _ending(file: Path, size: int) -> bytes:
    """The last `size` bytes of a file, or none if it cannot be read."""
    try:
        with file.open("rb") as opened:
            opened.seek(max(0, file.stat().st_size - size))
            return opened.read()
    except OSError:
        return b""


def _name_steps(steps: Sequence[int]) -> str:
    """Ascending steps in words, such as "steps 2, 5 to 9"."""
    spans = []
    for _, numbered in groupby(enumerate(steps), key=lambda pair: pair[1] - pair[0]):
        span = [step for _, step in numbered]
        spans.append(f"{span[0]} to {span[-1]}" if len(span) > 1 else str(span[0]))
    return f"{'steps' if len(steps) > 1 else 'step'} {', '.join(spans)}"
