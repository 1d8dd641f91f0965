"""A run's folder: its state, settings, metrics, episodes, checkpoints and log, in plain files.

Only the holder of the folder's lock writes to it, except that any process may create the `stop` file. A run's process
holds the lock for as long as it lives.

An evaluation that stands alone has such a folder too. Its process may be on another machine, so it holds no lock, and
shows that it is alive by saving its record every few seconds.
"""

import logging
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rollyard.base.escapes import spell_out
from rollyard.base.home import home
from rollyard.base.locks import Lock, try_lock
from rollyard.base.textfiles import read_text, read_toml
from rollyard.base.validation import validate
from rollyard.config import Settings
from rollyard.errors import InputError
from rollyard.records import Run
from rollyard.store.adapters import WeightLayout, read_layout
from rollyard.store.checkpoints import Checkpoints
from rollyard.store.episodes import Episodes
from rollyard.store.files import FORMAT, Damaged, append_line, encode, read_json, read_lines, write_json, write_text
from rollyard.store.integrity import MISSING, damage_of, fingerprint
from rollyard.store.logs import CARRIAGE_RETURN
from rollyard.store.prompting import DETECTION_VERSION, upgraded_tool_format
from rollyard.store.verification import TO_RESUME, Part, damage_to, refusal

PROCESS_DIED = "Its process died: it was killed, ran out of memory, or the machine restarted"
"""The `reason` of a run whose process ended without recording a final state."""
RECORD_DAMAGED = "Its run.json is missing or damaged, so its evaluations and how it ended are not known"
"""The `reason` of a run that was pieced together from its other files."""
EVALUATION_SILENCE_SECONDS = 30
"""An evaluation that has not saved its record for this long is taken to have died."""
_RESERVE_BYTES = 256 << 10
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_DERIVED_FIELDS = ("folder", "weights")
"""The fields of a `Run` that are computed on reading, and not stored."""
_UNREADABLE = (Damaged, ValidationError, FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)
_SETTINGS_END = "# end"
_SETTINGS_NOTE = f'# Without its line "{_SETTINGS_END}", this file counts as cut short.'
_DETECTION_VERSION_LINE = re.compile(r"^# tool_formats = (\d+)\s*$", re.MULTILINE)
_STEP_KEYS = {"step", "seconds", "training_seconds", "version", "loss", "grad_norm", "trained_tokens"}
_SFT_STEP_KEYS = {*_STEP_KEYS, "epoch", "rows", "learning_rate"}
_RL_STEP_KEYS = {
    *_STEP_KEYS,
    *("sampling_seconds", "environment_seconds", "episodes", "dropped", "reward", "rewards", "outcomes", "tools"),
    *("errors", "reward_range", "groups", "groups_with_signal", "envs", "fates", "staleness", "retries", "turns"),
    *("sampled_tokens", "entropy", "kl", "logprob_gap", "drift", "flat_tokens", "computed_tokens", "perfect"),
}
"""The metrics that every release has stored. A line that lacks one is damaged."""


class RunFolder:
    """Reads and writes the files of one run.

    `indexed` is what the database knows of the run. With it, the run can be read even if `run.json` is damaged.
    """

    def __init__(self, id: str, indexed: Run | None = None) -> None:
        self.id = id
        self._indexed = indexed
        self.path = home() / "runs" / id
        self.record = self.path / "run.json"
        self.settings_file = self.path / "settings.toml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.groups_file = self.path / "groups.jsonl"
        """A summary of each step's groups, which spares reading all their episodes."""
        self.system_prompt = self.path / "system_prompt.txt"
        self.episodes = Episodes(self.path / "episodes")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.log = self.path / "log.txt"
        self.initial_weights = self.path / "start"
        """The weights that the run starts from, if not the model's own."""
        self.teacher_weights = self.path / "teacher"
        """The run's own copy of its teacher, if that is another run's checkpoint."""
        self.demonstrations = self.path / "demonstrations.jsonl"
        """The run's own copy of sft.data."""
        self.tokenizer = self.path / "tokenizer.json"
        """The tokenizer that decodes the token ids in stored episodes."""
        self.stop_request = self.path / "stop"
        """A file whose existence asks the run to stop."""

    def weight_layout(self) -> WeightLayout | None:
        """How to build the model so that the run's last readable checkpoint, or else its starting weights, fit it."""
        folders = [self.initial_weights, *map(self.checkpoints.path, self.checkpoints.steps())]
        return next(filter(None, map(read_layout, reversed(folders))), None)

    def claim(self, wait: float = 0) -> Lock | None:
        """Take the folder's lock, or return None if another process still holds it after `wait` seconds."""
        deadline = time.monotonic() + wait
        while True:
            lock = try_lock(self.path / "lock")
            if lock or time.monotonic() >= deadline:
                return lock
            time.sleep(0.02)

    def read(self) -> Run:
        """The run as last saved. Its state may be "running" even though its process has died: see `current`."""
        run = self._recorded()
        if not run:
            if not self._indexed:
                raise Damaged(f"{self.record} is missing or damaged")
            run = self._pieced_together(self._indexed)
        weights = self.checkpoints.last()
        return replace(run, folder=str(self.path), weights=str(weights) if weights else None)

    def current(self) -> Run:
        """Read the run, first marking it as failed if its state is "running" but its process has died."""
        run = self.read()
        if run.state != "running":
            return run
        if run.method == "eval":
            is_silent = time.time() - self.record.stat().st_mtime > EVALUATION_SILENCE_SECONDS
            return replace(run, state="failed", reason=PROCESS_DIED) if is_silent else run
        lock = try_lock(self.path / "lock", shared=True)
        if not lock:  # the run's process is alive
            return run
        with lock:
            run = self.read()  # it may have ended normally since the first read
            if run.state == "running":
                run = replace(run, state="failed", reason=PROCESS_DIED)
                with suppress(OSError):  # on a full disk, the next reader comes to the same conclusion
                    self.end("failed", PROCESS_DIED)
        return run

    def save(self, run: Run) -> Run:
        fields = {name: value for name, value in asdict(run).items() if name not in _DERIVED_FIELDS}
        if not self._recorded():  # any checkpoints have lost their evaluations with it
            fields["unranked"] = self.checkpoints.steps()
        write_json(self.record, self._stored() | fields)
        return run

    def update(self, **changes: Any) -> Run:
        return self.save(replace(self.read(), **changes))

    def begin(self) -> Run:
        """Mark the run as running, and reserve some disk space so that it can record its failure on a full disk."""
        (self.path / "reserve").write_bytes(bytes(_RESERVE_BYTES))
        return self.update(state="running", reason=None)

    def end(self, state: str, reason: str | None) -> Run:
        """Free the reserved space, and record the run's final state in its log and in `run.json`."""
        (self.path / "reserve").unlink(missing_ok=True)
        explanation = f". {reason}" if reason else ""
        with suppress(OSError):  # the state matters more than the log
            self.add_to_log(f"Run {self.id} {state}{explanation}")
        return self.update(state=state, reason=reason)

    def add_to_log(self, text: str) -> None:
        """Append a line to the log, with a timestamp."""
        with self.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(_fresh_line_prefix(self.log))
            log.write(f"{time.strftime(_TIME_FORMAT)} {spell_out(text)}\n")

    def settings(self) -> Settings:
        """The run's saved settings. `system_prompt_file` points to the run's own copy of the prompt."""
        try:
            values = read_toml(self.settings_file)
            text = read_text(self.settings_file)
            if _is_cut(text, values):
                raise Damaged(f"{self.settings_file} is cut short")
            settings = validate(Settings, values, self.settings_file)
        except InputError as error:
            raise Damaged(str(error)) from None
        version = _DETECTION_VERSION_LINE.search(text)
        tool_format = upgraded_tool_format(settings.sampling.tool_format, int(version[1]) if version else None)
        if tool_format != settings.sampling.tool_format:
            sampling = settings.sampling.model_copy(update={"tool_format": tool_format})
            settings = settings.model_copy(update={"sampling": sampling})
        prompt_file = self.path / settings.system_prompt_file if settings.system_prompt_file else None
        return settings.model_copy(update={"system_prompt_file": prompt_file})

    def save_settings(self, settings: Settings, system_prompt: str | None) -> None:
        """Save the settings with a copy of the system prompt, so that the run does not depend on the user's file."""
        prompt_file = None
        if system_prompt:
            prompt_file = Path(self.system_prompt.name)
            write_text(self.system_prompt, system_prompt)
        settings = settings.model_copy(update={"system_prompt_file": prompt_file})
        header = f"# format = {FORMAT}\n# tool_formats = {DETECTION_VERSION}\n{_SETTINGS_NOTE}"
        write_text(self.settings_file, f"{header}\n{settings.as_toml()}{_SETTINGS_END}\n")

    def record_inputs(self) -> None:
        """Record the checksums of the system prompt and the demonstrations, which a resumed run reads again."""
        files = (self.system_prompt, self.demonstrations)
        self._store(inputs={file.name: fingerprint(file) for file in files if file.exists()})

    def input_damage(self, *, thorough: bool) -> dict[str, str]:
        """What is wrong with the files that `record_inputs` recorded, by name."""
        inputs = self._stored().get("inputs", {})
        problems = {name: damage_of(self.path / name, inputs[name], thorough=thorough) for name in inputs}
        return {name: problem for name, problem in problems.items() if problem}

    def record_held_out(self, envs: list[str]) -> None:
        self._store(held_out=envs)

    def held_out(self) -> list[str] | None:
        """The environments that the run evaluates on. None until it has opened them, and for the first release."""
        return self._stored().get("held_out")

    def record_episode_bytes(self, size: int) -> None:
        self._store(episode_bytes=size)

    def episode_bytes(self) -> int:
        """For an evaluation, how much of its episodes' file is known to hold whole groups."""
        return int(self._stored().get("episode_bytes", 0))

    def metrics(self) -> list[dict[str, Any]]:
        """The metrics of each step, but for any whose line is damaged."""
        rows = read_lines(self.metrics_file, skip_damaged=True)
        return [row for row in rows if row.keys() >= _RL_STEP_KEYS or row.keys() >= _SFT_STEP_KEYS]

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        append_line(self.metrics_file, metrics)

    def expected_checkpoints(self) -> list[int]:
        """The steps that have a checkpoint, or would have if its folder had not gone missing."""
        stored = self._stored()
        if stored.get("method") == "eval":
            return []
        # The first release kept no list, but a completed run has a checkpoint of its last step.
        last = [stored["step"]] if stored.get("state") == "completed" and stored.get("step") else []
        return sorted({*stored.get("checkpoints", last), *self.checkpoints.steps()})

    def unranked_checkpoints(self) -> set[int]:
        """The steps of the checkpoints whose evaluations or metrics were lost. Any of them may be the best."""
        without_evaluations = self._stored().get("unranked", [])
        with_metrics = {row["step"] for row in self.metrics()}
        return {step for step in self.checkpoints.steps() if step in without_evaluations or step not in with_metrics}

    def keep_checkpoints(self, steps: Collection[int]) -> None:
        """Delete all other checkpoints, and record which ones there should be."""
        unranked = [step for step in self._stored().get("unranked", []) if step in steps]
        self._store(checkpoints=sorted(steps), unranked=unranked)
        self.checkpoints.keep_only(steps)

    def verify_checkpoint(self, step: int, parts: Collection[Part], *, thorough: bool) -> None:
        """Raise `Damaged`, and offer another checkpoint, unless these parts of a checkpoint are whole."""
        damage = self.checkpoint_damage(step, thorough=thorough)
        if damage_to(parts, damage):
            whole_steps = self.whole_checkpoints(parts, thorough=thorough)
            raise refusal(self.id, step, damage, whole_steps, resuming=parts == TO_RESUME)

    def whole_checkpoints(self, parts: Collection[Part], *, thorough: bool) -> list[int]:
        """The steps of the checkpoints in which these parts are whole."""
        damage = {step: self.checkpoints.inspect(step, thorough=thorough).damage for step in self.checkpoints.steps()}
        return [step for step in damage if not damage_to(parts, damage[step])]

    def checkpoint_damage(self, step: int, *, thorough: bool = False) -> dict[str, str]:
        """What is wrong with a checkpoint, by the name of the file, or of the folder if that is gone."""
        if not self.checkpoints.has(step):
            return {self.checkpoints.path(step).name: MISSING}
        return self.checkpoints.inspect(step, thorough=thorough).damage

    def rewind(self, step: int) -> None:
        """Discard the metrics, evaluations and episodes from after a checkpoint's step, to resume from it."""
        self.keep_checkpoints(self.checkpoints.steps())
        self.update(step=step, evals=[report for report in self.read().evals if (report.step or 0) <= step])
        write_text(self.metrics_file, "".join(encode(row) for row in self.metrics() if row["step"] <= step))
        self.episodes.forget_after(step)

    def set_aside_after(self, step: int) -> Path:
        """Rewind to an earlier step, after saving all that came later in a new folder. Returns that folder."""
        aside = Path(tempfile.mkdtemp(prefix=f"after-step-{step}-", dir=self.path))
        for file in (self.record, self.metrics_file):
            with suppress(FileNotFoundError):
                shutil.copyfile(file, aside / file.name)
        later_checkpoints = [self.checkpoints.path(later) for later in self.checkpoints.steps() if later > step]
        for path in (*self.episodes.files_after(step), *later_checkpoints):
            shutil.move(path, aside / path.name)
        self.rewind(step)
        return aside

    def scores(self, steps: Collection[int]) -> dict[int, float]:
        """The scores that rank these checkpoints, by step.

        They are mean held-out rewards if any checkpoint has one, and otherwise each step's training reward.
        A checkpoint with rewards on fewer environments than another has no score: a failure must not raise its mean.
        """
        held_out = defaultdict(list)
        for report in self.read().evals:
            if report.step in steps and report.reward is not None:
                held_out[report.step or 0].append(report.reward)
        if held_out:
            num_envs = max(map(len, held_out.values()))
            return {step: fmean(rewards) for step, rewards in held_out.items() if len(rewards) == num_envs}
        return {
            row["step"]: row["reward"]
            for row in self.metrics()
            if row["step"] in steps and row.get("reward") is not None
        }

    def best_step(self, steps: Collection[int]) -> int | None:
        """Which of these checkpoints has the highest score or, if none has a score, the lowest held-out loss."""
        losses = {report.step or 0: report.loss for report in self.read().evals if report.step in steps}
        scores = self.scores(steps) or {step: -loss for step, loss in losses.items() if loss is not None}
        return max(scores, key=lambda step: (scores[step], step), default=None)

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Copy everything that Rollyard logs during the block into the run's log file."""
        logger = logging.getLogger("rollyard")
        handler = _RunLogHandler(self.log, encoding="utf-8", errors="replace")
        level = logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        try:
            yield
        finally:
            logger.setLevel(level)
            logger.removeHandler(handler)
            with suppress(OSError):
                handler.close()

    def _recorded(self) -> Run | None:
        """The run as `run.json` has it, or None if that is missing or damaged."""
        with suppress(*_UNREADABLE):
            record = read_json(self.record)
            if "evals" in record:  # their default would hide the loss
                return _run_validator().validate_python(record | {"folder": ""})
        return None

    def _stored(self) -> dict[str, Any]:
        """The content of `run.json`, which has more than the fields of a `Run`. Empty if it is damaged."""
        with suppress(*_UNREADABLE):
            return read_json(self.record)
        return {}

    def _store(self, **values: Any) -> None:
        write_json(self.record, read_json(self.record) | values)

    def _pieced_together(self, indexed: Run) -> Run:
        """The run as the database and its other files describe it."""
        steps = [*self.checkpoints.steps(), *(row["step"] for row in self.metrics())]
        run = replace(indexed, state="failed", reason=RECORD_DAMAGED, step=max(steps, default=0))
        with suppress(Damaged):
            settings = self.settings()
            envs = [ref.id for ref in settings.env]
            run = replace(run, envs=envs)
            if run.method != "eval":
                run = replace(run, method=settings.method, max_steps=settings.max_steps)
        return run


def _is_cut(text: str, values: dict[str, Any]) -> bool:
    """Whether `settings.toml` was cut. It may still be valid TOML, in which defaults would replace the lost keys."""
    lines = text.splitlines()
    if _SETTINGS_NOTE in lines:
        return _SETTINGS_END not in lines
    return "shard" not in values.get("cluster", {})  # the last key that the first release wrote


def _fresh_line_prefix(log: Path) -> str:
    """What to append to a log so that the next text starts a line.

    A killed process may have left half a progress bar, which is overwritten, or half a line, which is ended.
    """
    with log.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 4096))
        unfinished_line = file.read().rpartition(b"\n")[2]
    if CARRIAGE_RETURN.encode() in unfinished_line:
        return CARRIAGE_RETURN
    return "\n" if unfinished_line else ""


class _RunLogHandler(logging.FileHandler):
    """Writes log records to a run's log file, each with a timestamp."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return f"{time.strftime(_TIME_FORMAT)} {prefix}{spell_out(record.getMessage())}"

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error. If the disk is full, the run's next write will report it."""


@cache
def _run_validator() -> TypeAdapter[Run]:
    return TypeAdapter(Run)
