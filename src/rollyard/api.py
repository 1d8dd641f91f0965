"""`rollyard.train` and `rollyard.evaluate`: training and evaluation from Python."""

import importlib
import os
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rollyard.client.control_plane import choose_control_plane, run_and_close
from rollyard.env.environment import EnvArgument
from rollyard.errors import RollyardError
from rollyard.records import Report, Run

# Everything else is imported on use, so that `from rollyard import *` also works inside a deployed environment,
# where the packages for training are not installed.


def train(*envs: EnvArgument, config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train a model on the given environments, and return the finished run.

    Each environment is a folder, a deployed version, a URL or an `Environment`.
    Keywords are the keys of `train.toml`, with a dict for each table. They override the settings file `config`.
    A run that fails raises `RollyardError`.
    """
    _import_keeping_random_state()
    from rollyard.client import notebook, training
    from rollyard.jobs.planning import plan

    control = choose_control_plane()
    job = plan(envs, Path(config) if config else None, settings, server=control.url)
    with notebook.progress() as callback:
        run = run_and_close(control, partial(training.train, control, job, callback))
    if run.state == "failed":
        raise RollyardError(f"run {run.id} failed. {run.reason}")
    return run


def evaluate(
    env: EnvArgument,
    *,
    base_url: str | None = None,
    api_key_env: str | None = None,
    num_tasks: int | None = None,
    group_size: int | None = None,
    config: str | os.PathLike[str] | None = None,
    name: str | None = None,
    by: str | Sequence[str] = (),
    resume: str | None = None,
    **settings: Any,
) -> Report:
    """Evaluate a model on an environment's `eval_tasks`, or on its `tasks` if it has none, and return the report.

    The model runs locally, unless `base_url` names an OpenAI-compatible server. `api_key_env` is the name of the
    environment variable that holds that server's key.

    The episodes are stored under the report's `id`, and under `name`. `by` names fields of the tasks, by which the
    report also gives means. `resume` names an evaluation with the same arguments that was interrupted.

    Other keywords, such as `model`, are settings, as for `train`.
    """
    _import_keeping_random_state()
    from rollyard.client import notebook, training
    from rollyard.jobs.evaluation import EvaluationOptions
    from rollyard.jobs.planning import plan, with_eval_size

    control = choose_control_plane()
    config_file = Path(config) if config else None
    overrides = with_eval_size(settings, num_tasks, group_size)
    job = plan([env], config_file, overrides, server=control.url)
    fields = [by] if isinstance(by, str) else by
    options = EvaluationOptions(base_url=base_url, api_key_env=api_key_env, name=name, by=fields, resume=resume)
    with notebook.progress() as callback:
        return run_and_close(control, partial(training.evaluate, control, job, callback, options))


def _import_keeping_random_state() -> None:
    """Import what runs jobs. One of its libraries draws from `random` on import, which is the caller's generator."""
    state = random.getstate()
    importlib.import_module("rollyard.client.training")
    random.setstate(state)
