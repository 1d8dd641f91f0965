"""Operations that read a run's results: its log, settings, metrics, episodes and checkpoints."""

import heapq
import math
import re
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile
from typing import Annotated, Any, Literal

from pydantic import Field

from rollyard.base.textfiles import read_text
from rollyard.checks.diagnosis import Diagnosis, diagnose
from rollyard.control import run_index
from rollyard.control.names import as_version
from rollyard.control.operation import Caller, Limit, Number, Page, Text, operation, paginate, threaded
from rollyard.errors import InputError, NotFound
from rollyard.records import LIVE_STATES, Fate, Outcome
from rollyard.store import logs
from rollyard.store.damage import ALL_STEPS, damaged_files, episode_damage, log_damage, metrics_damage, stray_files
from rollyard.store.episodes import EpisodeLine, file_name, is_evaluation, step_of_episode
from rollyard.store.files import Damaged
from rollyard.store.integrity import MISSING
from rollyard.store.logs import LogPage
from rollyard.store.runs import RECORD_DAMAGED, RunFolder
from rollyard.store.verification import TO_LOAD, part_of, refusal

_MAX_CHUNK_BYTES = 16 << 20
_MAX_FILES_NAMED = 10
EpisodeOrder = Literal["played", "lowest", "highest"]
Offset = Annotated[int, Field(ge=0, lt=1 << 43)]


@dataclass(frozen=True)
class RecordPage(Page[dict[str, Any]]):
    """One page of a run's metrics or episodes."""

    damaged: list[str] = field(default_factory=list)
    """A sentence for each damaged file, whose lost records the listing leaves out."""


@dataclass(frozen=True)
class Checkpoint:
    """The weights that a run saved after one step."""

    step: int
    created: str
    reward: float | None
    """The score that ranks checkpoints: held-out reward or, if no checkpoint has one, the step's training reward."""
    best: bool
    folder: str
    files: dict[str, int]
    """The size of each file in bytes, by name."""
    damaged: dict[str, str] = field(default_factory=dict)
    """What is wrong with each file that is missing or has the wrong size. Checksums are compared only on use."""


@dataclass(frozen=True)
class _EpisodeFilter:
    """The conditions that `list_episodes` puts on an episode."""

    fields: dict[str, str]
    """The required value of any of `env`, `outcome` and `fate`."""
    min_reward: float | None
    max_reward: float | None

    @property
    def is_empty(self) -> bool:
        return not self.fields and self.min_reward is None and self.max_reward is None

    def may_match(self, head: dict[str, Any]) -> bool:
        """Whether an episode matches in all but its fate, which is not in the head of its line."""
        reward = head["reward"]
        if any(head[key] != value for key, value in self.fields.items() if key != "fate"):
            return False
        if reward is None:
            return self.min_reward is None and self.max_reward is None
        return self.fields.get("fate") != "dropped" and self._overlaps(reward, reward)

    def matches(self, episode: dict[str, Any]) -> bool:
        return self.may_match(episode) and self.fields.get("fate") in (None, episode["fate"])

    def may_match_step(self, metrics: dict[str, Any]) -> bool:
        """Whether a step with these metrics can hold a matching episode.

        The metrics count everything in the step's episode file except stale groups, so a step with those may match.
        """
        low, high = metrics["reward_range"] or (math.inf, -math.inf)
        counts = {"env": metrics["envs"], "outcome": metrics["outcomes"], "fate": metrics["fates"]}
        if "stale" in metrics["fates"]:
            return True
        return self._overlaps(low, high) and all(value in counts[key] for key, value in self.fields.items())

    def _overlaps(self, low: float, high: float) -> bool:
        """Whether the rewards from `low` to `high` overlap the wanted range."""
        meets_min = self.min_reward is None or high >= self.min_reward
        meets_max = self.max_reward is None or low <= self.max_reward
        return meets_min and meets_max


@operation("GET", "/runs/{run}/logs")
@threaded
def read_logs(
    caller: Caller, run: Text, offset: Offset = 0, tail: Number | None = None, search: Text | None = None
) -> LogPage:
    """Read a run's log from a byte offset or, if `tail` is given, from its last `tail` lines."""
    folder = run_index.find(caller, run)
    # Read the state before the log: once the state says that the run has ended, the log is complete.
    current = folder.current()
    has_ended = current.state not in LIVE_STATES
    if folder.log.is_file():
        start = offset if tail is None else logs.tail_offset(folder.log, tail, search)
        page = logs.read_page(folder.log, start, search=search, over=has_ended)
    else:
        page = LogPage([], offset=0, more=False, ended=has_ended)
    if not page.ended or search or tail is not None:
        return page
    return replace(page, lines=page.lines + [f"Warning: {damage}" for damage in log_damage(folder, current)])


@operation("GET", "/runs/{run}/settings")
@threaded
def read_settings(caller: Caller, run: Text) -> dict[str, Any]:
    """Get a run's settings, with the keys of train.toml."""
    return run_index.find(caller, run).settings().as_values()


@operation("GET", "/runs/{run}/system-prompt")
@threaded
def read_system_prompt(caller: Caller, run: Text) -> str:
    """Get the text of a run's system_prompt_file. It is empty if the run has none."""
    folder = run_index.find(caller, run)
    file = folder.system_prompt
    if problem := folder.input_damage(thorough=True).get(file.name):
        raise Damaged(f"{file} {problem}")
    if file.is_file():
        return read_text(file)
    with suppress(Damaged):  # the first release recorded no inputs, so only its settings say if there was a prompt
        if folder.settings().system_prompt_file:
            problem = MISSING
    if problem:
        raise Damaged(f"{file} {problem}")
    return ""


@operation("GET", "/runs/{run}/metrics")
@threaded
def list_metrics(caller: Caller, run: Text, cursor: Number | None = None, limit: Limit = 100) -> RecordPage:
    """List a run's metrics, one object per step."""
    folder = run_index.find(caller, run)
    current = folder.read()
    metrics = folder.metrics()
    page = paginate((row for row in metrics if row["step"] > int(cursor or 0)), limit, lambda row: row["step"])
    return RecordPage(page.items, page.next, metrics_damage(folder, current, metrics))


@operation("GET", "/runs/{run}/episodes")
@threaded
def list_episodes(
    caller: Caller,
    run: Text,
    step: Number | None = None,
    group: Text | None = None,
    env: Text | None = None,
    outcome: Outcome | None = None,
    fate: Fate | None = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    cursor: Text | None = None,
    limit: Limit = 100,
    held_out: bool | None = None,
    order: EpisodeOrder = "played",
) -> RecordPage:
    """List a run's episodes: in the order played, or those that have a reward from the `lowest` or the `highest`.

    `group` selects one group, by the id of any of its episodes. A dropped episode has no reward, so it matches neither
    `min_reward` nor `max_reward`. `held_out` selects those of evaluations, or those of training steps.
    """
    folder = run_index.find(caller, run)
    current = folder.read()
    metrics = folder.metrics()
    if env:
        env = _recorded_env_name(env, current.envs)
    fields = {"env": env, "outcome": outcome, "fate": fate}
    wanted = _EpisodeFilter({key: value for key, value in fields.items() if value}, min_reward, max_reward)
    skip = _files_to_skip(metrics, wanted)

    if held_out is not None:
        skip |= {name for name in folder.episodes.names() if is_evaluation(name) != held_out}
    after = cursor if order == "played" else None

    lines: Iterable[EpisodeLine]
    if group:
        episodes = folder.episodes.group_of(group)
        if after:
            episodes = list(dropwhile(lambda episode: episode["id"] != after, episodes))[1:]
        lines = [EpisodeLine(episode, partial(iter, [episode])) for episode in episodes]
    else:
        lines = folder.episodes.scan(step=step, after=after, skip=skip)
    lines = (line for line in lines if wanted.may_match(line.head))
    if fate:
        lines = (line for line in lines if any(map(wanted.matches, line.decode())))
    if order == "played":
        page = paginate((episode for line in lines for episode in line.decode()), limit, lambda episode: episode["id"])
    else:
        page = _sorted_page(lines, order, cursor, limit)
    steps = _steps_of_page(step_of_episode(group) if group else step, cursor, page.next)
    return RecordPage(page.items, page.next, _first_few(episode_damage(folder, current, metrics, steps, skip)))


@operation("GET", "/runs/{run}/diagnosis")
@threaded
def diagnose_run(caller: Caller, run: Text) -> list[Diagnosis]:
    """Diagnose from a run's latest steps why it is learning, or is not, and name its damaged and stray files."""
    folder = run_index.find(caller, run)
    current = folder.current()
    metrics = folder.metrics()
    diagnoses = diagnose(current, metrics, folder.episodes)
    if damaged := damaged_files(folder, current, metrics):
        remedy = "Restore what you need from a backup. The run's other files are used as usual"
        diagnoses.append(Diagnosis("damaged_files", "warning", "; ".join(_first_few(damaged)), remedy, []))
    if strays := stray_files(folder):
        message = f"the run does not use {', '.join(_first_few(strays))}"
        remedy = "Move what you want to keep out of the run's folder before you delete the run"
        diagnoses.append(Diagnosis("stray_files", "note", message, remedy, []))
    return diagnoses


@operation("GET", "/runs/{run}/checkpoints")
@threaded
def list_checkpoints(caller: Caller, run: Text) -> list[Checkpoint]:
    """List a run's checkpoints."""
    folder = run_index.find(caller, run)
    return _describe_checkpoints(folder, folder.checkpoints.steps())


@operation("GET", "/runs/{run}/checkpoints/{step}")
@threaded
def get_checkpoint(caller: Caller, run: Text, step: Text) -> Checkpoint:
    """Get one checkpoint, unless its weights or tokenizer are cut or missing. `step` is a number, "best" or "last"."""
    folder = run_index.find(caller, run)
    number = resolve_step(folder, step)
    folder.verify_checkpoint(number, TO_LOAD, thorough=False)
    checkpoints = _describe_checkpoints(folder, [number])
    if not checkpoints:
        raise NotFound(f"run {folder.id} has just replaced that checkpoint")
    return checkpoints[0]


@operation("GET", "/runs/{run}/checkpoints/{step}/file")
@threaded
def read_checkpoint_file(caller: Caller, run: Text, step: Text, name: Text, offset: Offset = 0) -> bytes:
    """Read up to 16 MiB of one of a checkpoint's files, from a byte offset.

    A damaged file is refused. A larger file is checked only by its size, since hashing it could outlast the request:
    compare the download with its checksum in checkpoint.json.
    """
    folder = run_index.find(caller, run)
    number = resolve_step(folder, step)
    file = folder.checkpoints.path(number) / name
    inspection = folder.checkpoints.inspect(number)
    if name in inspection.files and file.stat().st_size <= _MAX_CHUNK_BYTES:
        inspection = folder.checkpoints.inspect(number, thorough_for=[name])
    if name in inspection.damage:
        whole_steps = folder.whole_checkpoints([part_of(name)], thorough=False)
        raise refusal(folder.id, number, inspection.damage, whole_steps)
    if name not in inspection.files:
        raise NotFound(f'that checkpoint has no file "{name}"')
    with file.open("rb") as opened:
        opened.seek(offset)
        return opened.read(_MAX_CHUNK_BYTES)


def resolve_step(folder: RunFolder, step: str) -> int:
    """The step of the checkpoint that `step` names: a number, "best" or "last". It may be damaged, or gone."""
    steps = folder.expected_checkpoints()
    if not steps:
        raise NotFound(f"run {folder.id} has no checkpoint")
    steps_by_name = {str(number): number for number in steps}
    if step == "best" and folder.read().reason == RECORD_DAMAGED:
        raise Damaged(f"{folder.record} is missing or damaged, so the best checkpoint is not known: name a step")
    if step.isalpha():  # finding the best step reads the run's files, which a number does not need
        steps_by_name["last"] = steps[-1]
        steps_by_name["best"] = folder.best_step(steps) or steps[-1]
    if found := steps_by_name.get(step):
        return found
    raise NotFound(f'run {folder.id} has no checkpoint "{step}", but: best, last, {", ".join(map(str, steps))}')


def _sorted_page(
    lines: Iterable[EpisodeLine], order: EpisodeOrder, cursor: str | None, limit: int
) -> Page[dict[str, Any]]:
    """A page of episodes in the order of their rewards. Its cursor is the number of episodes on earlier pages."""
    if not re.fullmatch(r"[0-9]{1,9}", cursor or "0"):
        raise InputError(f'"{cursor}" is not a cursor of this order')
    start = int(cursor or 0)
    sign = 1 if order == "lowest" else -1
    scored = (line for line in lines if line.head["reward"] is not None)
    first = heapq.nsmallest(start + limit + 1, scored, key=lambda line: sign * line.head["reward"])
    page = paginate(first[start:], limit, lambda _: start + limit)
    return Page([episode for line in page.items for episode in line.decode()], page.next)


def _steps_of_page(only_step: int | None, cursor: str | None, next_cursor: str | None) -> Container[int]:
    """The steps that a page of episodes spans. It names the damage of those alone, so that it opens few files."""
    if only_step is not None:
        return [only_step]
    first = step_of_episode(cursor or "") or 0
    last = step_of_episode(next_cursor or "")
    return ALL_STEPS[first:] if last is None else range(first, last + 1)


def _files_to_skip(metrics: list[dict[str, Any]], wanted: _EpisodeFilter) -> set[str]:
    """The names of the episode files that cannot hold a match, found by using the run's metrics as an index."""
    if wanted.is_empty:
        return set()
    rows = [row for row in metrics if "episodes" in row]
    return {file_name(row["step"]) for row in rows if not wanted.may_match_step(row)}


def _recorded_env_name(env: str, env_ids: list[str]) -> str:
    """Expand `name` or `project/name` to the full `project/name@3` that episodes record.

    `env` is returned unchanged if it is ambiguous, or if any of the run's environments is not a deployed version.
    """
    candidates = set()
    for id in env_ids:
        version = as_version(id)
        if version is None:
            return env
        if env in (version.name, f"{version.project}/{version.name}"):
            candidates.add(id)
    return candidates.pop() if len(candidates) == 1 else env


def _describe_checkpoints(folder: RunFolder, steps: list[int]) -> list[Checkpoint]:
    all_steps = folder.checkpoints.steps()
    scores = folder.scores(all_steps)
    best_step = folder.best_step(all_steps)
    checkpoints = []
    for step in steps:
        path = folder.checkpoints.path(step)
        inspection = folder.checkpoints.inspect(step)
        with suppress(FileNotFoundError):
            sizes = {name: (path / name).stat().st_size for name in inspection.files}
            created = inspection.progress.get("created", "")
            is_best = step == best_step
            if path.exists():  # a live run may have just replaced this checkpoint
                checkpoints.append(
                    Checkpoint(step, created, scores.get(step), is_best, str(path), sizes, inspection.damage)
                )
    return checkpoints


def _first_few(texts: list[str]) -> list[str]:
    """The first few texts, and then how many more there are."""
    if len(texts) <= _MAX_FILES_NAMED:
        return texts
    return [*texts[:_MAX_FILES_NAMED], f"and {len(texts) - _MAX_FILES_NAMED:,} more files"]
