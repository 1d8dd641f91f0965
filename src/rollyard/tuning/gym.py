"""A search as Gymnasium environments, in which each step runs one trial.

`gymnasium.make("rollyard.tuning.gym:Search-v0", tune_file=...)` imports this module, which registers them.
"""

import json
import os
import secrets
import threading
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rollyard.base.textfiles import last_json_object
from rollyard.client.control_plane import choose_control_plane, run_and_close
from rollyard.errors import InputError
from rollyard.store.searches import Trial
from rollyard.tuning.commands import CommandTarget
from rollyard.tuning.plan import read_plan
from rollyard.tuning.runs import TrainingTarget
from rollyard.tuning.space import Dimension, Range, describe_values
from rollyard.tuning.trial_runner import TrialRunner

_DEFAULT_TRIALS = 4


class _SharedTrialRunner:
    """Runs the trials of all the environments made from one tune file, one at a time.

    So they share a cache of successes, and no two trials disturb each other's timing.
    """

    def __init__(self, path: Path) -> None:
        self.plan = read_plan(path)
        self._control = choose_control_plane()
        self._lock = threading.Lock()
        if "drop" in self.plan.file.rewards.model_dump().values():
            raise InputError(f'{path}: a gym must give every step a number, so [rewards] cannot be "drop"')
        target = TrainingTarget(self.plan, self._control) if self.plan.file.train else CommandTarget(self.plan)
        self._runner = TrialRunner(self.plan, target)

    def run(self, number: int, params: Any) -> Trial:
        label = f"gym-{secrets.token_hex(4)}"
        with self._lock:
            trial, _ = run_and_close(self._control, lambda: self._runner.run(number, params, label))
        return trial


@cache
def _shared_runner(path: Path, digest: str) -> _SharedTrialRunner:
    """The runner for a tune file. `digest` is only a cache key, so that an edited file gets a new runner."""
    return _SharedTrialRunner(path)


class SearchEnv(gymnasium.Env[Any, Any]):
    """A search with numeric actions and observations.

    An action has an index for each list of values, and a fraction from 0 to 1 for each range. An observation is the
    last trial's metrics.
    """

    def __init__(self, tune_file: str | os.PathLike[str], trials: int | None = None) -> None:
        if trials is not None and trials < 1:
            raise InputError("trials must be above 0")
        plan = read_plan(Path(tune_file))
        self._runner = _shared_runner(plan.path, plan.digest())
        self._space = plan.space
        self._metrics = plan.file.metrics
        self._max_trials = trials or plan.file.trials or _DEFAULT_TRIALS
        self._trials_done = 0
        self.action_space = spaces.Dict({name: _action_space(dimension) for name, dimension in plan.space.items()})
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(self._metrics),), np.float64)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._trials_done = 0
        return self._observation(None), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        trial = self._runner.run(self._trials_done, self._params_from(action))
        self._trials_done += 1
        assert trial.reward is not None
        terminated = self._trials_done >= self._max_trials
        info = {"outcome": trial.outcome, "params": trial.params}
        return self._observation(trial), trial.reward, terminated, False, info

    def _params_from(self, action: Any) -> Any:
        params = {}
        for name, dimension in self._space.items():
            if isinstance(dimension, Range):
                fraction = float(np.clip(action[name], 0, 1).item())
                params[name] = dimension.at(fraction)
            else:
                params[name] = dimension[int(action[name])]
        return params

    def _observation(self, trial: Trial | None) -> Any:
        """The observation after a trial or, given None, at the start of an episode."""
        values = trial.observation if trial else [0] * len(self._metrics)
        return np.array(values, np.float64)


def _action_space(dimension: Dimension) -> spaces.Space[Any]:
    if isinstance(dimension, Range):
        return spaces.Box(0, 1, (1,), np.float64)
    return spaces.Discrete(len(dimension))


class TextSearchEnv(SearchEnv):
    """A search with text actions and observations, for a language model.

    A reply that does not hold a point of the space, as a JSON object, is a `constraint_failure`.
    """

    def __init__(self, tune_file: str | os.PathLike[str], trials: int | None = None) -> None:
        super().__init__(tune_file, trials)
        self.action_space = _AnyText()
        self.observation_space = _AnyText()

    def _params_from(self, action: Any) -> Any:
        return last_json_object(action)

    def _observation(self, trial: Trial | None) -> str:
        if not trial:
            return self._instructions()
        summary = trial.error or ", ".join(f"{name} {value:.6g}" for name, value in trial.metrics.items())
        trials_left = self._max_trials - self._trials_done
        return f"{trial.outcome}: {summary}. Reward {trial.reward:.6g}. Trials left: {trials_left}."

    def _instructions(self) -> str:
        lines = [f"Find the parameters with the highest reward, in {self._max_trials} trials."]
        example = {}
        for name, dimension in self._space.items():
            lines.append(f"{name}: {describe_values(dimension)}")
            example[name] = dimension.low if isinstance(dimension, Range) else dimension[0]
        for constraint in self._runner.plan.file.constraints:
            lines.append(f"Constraint: {constraint}")
        lines.append(f"Reply with one JSON object, such as {json.dumps(example, ensure_ascii=False)}")
        return "\n".join(lines)


class _AnyText(spaces.Text):
    """A text space that contains every string, whatever its length and characters."""

    def __init__(self) -> None:
        super().__init__(max_length=1000)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


gymnasium.register("Search-v0", f"{__name__}:SearchEnv")
gymnasium.register("SearchInWords-v0", f"{__name__}:TextSearchEnv")
