"""Reading and validating a tune file, which describes a search."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from rollyard.base.textfiles import read_toml, reading
from rollyard.base.validation import Seconds, StrictModel, StringList, not_blank, validate
from rollyard.config import FailureRule, RewardRules
from rollyard.errors import InputError, suggest
from rollyard.jobs.settings_files import load_settings
from rollyard.tuning.space import Space, read_space

MAX_TRIALS = 100_000
_SCRIPT_NAME = re.compile(r".{1,200}\.(py|sh|js|ts|rb|pl|lua|jl|R|jar)")
_ENVIRONMENT_FILE_NAME = re.compile(r"(?!\.|trajectory).*\.(py|jsonl?|[ct]sv|parquet|gz)")
"""An environment's code and data, apart from hidden files and a search's own `trajectory.csv`."""


class TuneRewards(StrictModel):
    """The `[rewards]` table: the reward that a trial gets for each kind of failure."""

    constraint_failure: FailureRule = -1.0
    metric_failure: FailureRule = -1.0


class TuneObservations(StrictModel):
    """The `[observations]` table: the number that stands in for a missing metric in an observation."""

    metric_failure: float = -1.0


class TuneCluster(StrictModel):
    """The `[cluster]` table: the Ray cluster that runs the trials, if any."""

    address: str | None = None


class TuneFile(StrictModel, coerce_numbers_to_str=True):
    """The keys of a `tune.toml`."""

    command: Annotated[list[str], Field(min_length=1)] | None = None
    train: Path | None = None
    variables: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], str] = {}
    metrics: Annotated[StringList, Field(min_length=1)]
    patterns: dict[str, re.Pattern[str]] = {}
    reward: str | None = None
    weights: dict[str, float] = {}
    constraints: StringList = []
    agent: str = "grid"
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    timeout: Seconds | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 31)] = 42
    space: Annotated[dict[str, Any], Field(min_length=1)]
    rewards: TuneRewards = TuneRewards.model_construct()
    observations: TuneObservations = TuneObservations.model_construct()
    cluster: TuneCluster = TuneCluster.model_construct()

    _not_blank = field_validator("train", "metrics", "reward", "constraints", "agent", mode="before")(not_blank)

    @field_validator("command", mode="before")
    @classmethod
    def _reject_command_string(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError('must be a list, such as ["python", "bench.py", "{batch}"], since no shell splits it')
        return value


@dataclass(frozen=True)
class Plan:
    """A validated tune file, with its path and its parsed search space."""

    path: Path
    file: TuneFile
    space: Space

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def rules(self) -> RewardRules:
        return RewardRules(**self.file.rewards.model_dump())

    def digest(self) -> str:
        """A hash of the settings and the files that the trials' results depend on, as far as those can be found.

        It leaves out the number of trials and the cluster, so a search can be resumed after changing either.
        """
        settings = self.file.model_dump(mode="json", exclude={"trials", "cluster"})
        digest = hashlib.sha256(json.dumps([str(self.path), settings]).encode())
        for source in [*self._script_paths(), *self._training_paths()]:
            if source.is_file():
                with reading(source), source.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def _script_paths(self) -> list[Path]:
        """Where the scripts that the command, the reward and the constraints name would be. Some may not exist."""
        command = self.file.command or []
        names = list(command)
        for reference in [self.file.reward or "", *self.file.constraints]:  # each may be "module:function"
            module, _, _ = reference.partition(":")
            names.append(f"{module}.py")
        paths = [self.folder / name for name in names if _SCRIPT_NAME.fullmatch(name)]
        if command and "/" in command[0]:
            paths.append(self.folder / command[0])
        return paths

    def _training_paths(self) -> list[Path]:
        """The training settings, the environment's files beside them, and any demonstrations and custom functions.

        Some may not exist.
        """
        if not self.file.train:
            return []
        train_path = self.folder / self.file.train
        env_folder = train_path if train_path.is_dir() else train_path.parent
        env_files = [path for path in env_folder.glob("*") if _ENVIRONMENT_FILE_NAME.fullmatch(path.name)]
        paths = [train_path, env_folder / "train.toml", *sorted(env_files)]

        settings_file = env_folder / "train.toml" if train_path.is_dir() else train_path
        if settings_file.is_file():
            settings = load_settings(settings_file, {})
            paths += [Path(name.rpartition(":")[0]) for name in settings.own_functions.values()]
            if settings.sft.data:
                paths.append(settings.sft.data)
        return paths


def read_plan(path: Path) -> Plan:
    """Read and validate a tune file, or the `tune.toml` in a folder."""
    path = path.expanduser().resolve()
    if path.is_dir():
        path = path / "tune.toml"
    file = validate(TuneFile, read_toml(path), path)
    try:
        _check_consistency(file)
        return Plan(path, file, read_space(file.space))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _check_consistency(file: TuneFile) -> None:
    """Raise if keys that are valid alone do not fit together."""
    if bool(file.command) == bool(file.train):
        raise InputError('give either command = [...] or train = "train.toml"')
    if file.train and (file.variables or file.patterns):
        raise InputError("[variables] and [patterns] are for a command")
    if len(set(file.metrics)) < len(file.metrics):
        raise InputError("metrics lists the same name twice")
    if (file.reward == "weighted") != bool(file.weights):
        raise InputError(
            f'weights = {{ METRIC = NUMBER }} and reward = "weighted" go together, but reward is {file.reward!r}'
        )
    for key, names in [("patterns", set(file.patterns)), ("weights", set(file.weights))]:
        for name in names - set(file.metrics):
            raise InputError(f'{key}: "{name}" is not among the metrics; {suggest(name, file.metrics)}')
