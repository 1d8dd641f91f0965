"""Training and evaluation from Python."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from rollyard import launch
from rollyard.concurrency import block_on
from rollyard.errors import RollyardError
from rollyard.records import Report, Run
from rollyard.training.watcher import Watcher


def train(*envs: launch.EnvArgument, config: str | os.PathLike[str] | None = None, **settings: Any) -> Run:
    """Train on environments, each a folder or an `Environment`, and return the finished run.

    Keywords are the keys of `train.toml`, with a dict for each table, and override the file `config`.
    A run that fails raises `RollyardError`.
    """
    job = launch.plan(envs, Path(config) if config else None, settings)
    run = block_on(partial(launch.train, job, Watcher()))
    if run.state == "failed":
        raise RollyardError(f"run {run.id} failed. {run.reason}")
    return run


def evaluate(
    env: launch.EnvArgument,
    *,
    base_url: str | None = None,
    api_key_env: str | None = None,
    num_tasks: int | None = None,
    group_size: int | None = None,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Report:
    """Play an environment's `eval_tasks`, or else its `tasks`, with a local model or the one served at `base_url`.

    Other keywords, such as `model`, are settings, as for `train`.
    """
    job = launch.plan([env], Path(config) if config else None, launch.with_eval_size(settings, num_tasks, group_size))
    return block_on(partial(launch.evaluate, job, Watcher(), base_url=base_url, api_key_env=api_key_env))
