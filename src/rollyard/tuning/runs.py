"""Trials that are ordinary training runs, and take their metrics from the run's last evaluation."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import anyio

from rollyard.client import following, training
from rollyard.control import runs
from rollyard.control.operation import ControlPlane
from rollyard.env.folder import MANIFEST
from rollyard.errors import InputError, RollyardError
from rollyard.jobs import planning
from rollyard.jobs.planning import Job
from rollyard.jobs.settings_files import load_settings
from rollyard.records import LIVE_STATES, Missing, Report, Run
from rollyard.rl.callbacks import Callback
from rollyard.store.runs import PROCESS_DIED
from rollyard.tuning.plan import Plan
from rollyard.tuning.space import Params, Range, nest_dotted_names
from rollyard.tuning.trial_runner import TrialMeasurement

_POLL_SECONDS = 0.3


class TrainingTarget:
    """Measures parameters with a training run in which they override the settings."""

    def __init__(self, plan: Plan, control: ControlPlane) -> None:
        self._plan = plan
        self._control = control
        # `train` names an environment's folder or a settings file.
        train_path = plan.folder / (plan.file.train or "")
        if train_path.is_dir():
            self._settings_file = train_path / "train.toml"
            self._envs = [train_path]
        else:
            self._settings_file = train_path
            self._envs = []
            is_in_env_folder = (train_path.parent / MANIFEST).is_file()
            if is_in_env_folder and not load_settings(train_path, {}).env:
                self._envs = [train_path.parent]
        self._check_space()

    def _check_space(self) -> None:
        """Raise if a parameter is not a valid setting, so that a mistyped key does not fail every trial."""
        for name, dimension in self._plan.space.items():
            values = (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension
            for value in values:
                try:
                    self._job({name: value})
                except InputError as error:
                    raise InputError(f"{self._plan.path}: space.{name}: {error}") from None

    async def measure(self, params: Params, label: str) -> TrialMeasurement:
        """Train with the parameters. The run is named `label`, so that a resumed search can find and continue it."""
        timeout = self._plan.file.timeout
        try:
            run = await self._start_or_resume(self._job(params), label)
        except InputError as error:
            return self._failure(str(error))
        try:
            with anyio.CancelScope() as timeout_scope:
                while run.state in LIVE_STATES:
                    if run.state == "running" and timeout:  # time in a server's queue does not count
                        timeout_scope.deadline = min(timeout_scope.deadline, anyio.current_time() + timeout)
                    await anyio.sleep(_POLL_SECONDS)
                    run = await self._control.call(runs.get_run, run.id)
                if run.state == "stopped":
                    raise RollyardError(f"run {run.id} was stopped, so its trial is unfinished: tune again to go on")
                return self._read_metrics(run)
        finally:
            with anyio.CancelScope(shield=True):
                await self._control.call(runs.stop_run, run.id)
        # Only a timeout gets this far.
        await following.wait(self._control, run.id)
        return self._failure(f"timed out after {timeout:g} s", run.id)

    def settings(self, params: Params) -> dict[str, Any]:
        return self._job(params).settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def _job(self, params: Params) -> Job:
        """The training job for these parameters. Those under `args` are passed to each environment."""
        overrides = nest_dotted_names(params)
        env_args = overrides.pop("args", {})
        if address := self._plan.file.cluster.address:
            overrides["cluster"] = {"address": address, **overrides.get("cluster", {})}
        # An environment's folder need not have a train.toml.
        settings_file = self._settings_file if self._settings_file.exists() or not self._envs else None
        job = planning.plan(self._envs, settings_file, overrides)
        env_refs = [ref.model_copy(update={"args": ref.args | env_args}) for ref in job.settings.env]
        return replace(job, settings=job.settings.model_copy(update={"env": env_refs}))

    async def _start_or_resume(self, job: Job, name: str) -> Run:
        """The run with this name, which is resumed if it was interrupted, and started if it does not exist."""
        page = await self._control.call(runs.list_runs, name=name)
        for run in page.items:
            if run.name == name:
                was_interrupted = run.state == "stopped" or run.reason == PROCESS_DIED
                if was_interrupted:
                    return await self._control.call(runs.resume_run, run.id)
                return run
        job = replace(job, settings=job.settings.model_copy(update={"name": name}))
        return await training.train(self._control, job, Callback(), detach=True)

    def _read_metrics(self, run: Run) -> TrialMeasurement:
        """The metrics of a finished run's last evaluation, each averaged over the held-out environments."""
        if run.state != "completed":
            return self._failure(f"the run {run.state}. {run.reason}", run.id)
        metrics_by_env = [_report_metrics(report) for report in run.evals if report.step == run.step]
        if not metrics_by_env:
            return self._failure("the run has no evaluation: add eval_tasks", run.id)

        means: dict[str, float | Missing] = {}
        for name in self._plan.file.metrics:
            reported = [metrics.get(name) for metrics in metrics_by_env]
            values = [value for value in reported if value is not None]
            if values:
                means[name] = fmean(values)
            else:
                means[name] = Missing(f"is not in the last evaluation, which has: {', '.join(metrics_by_env[0])}")
        return TrialMeasurement(means, run_id=run.id)

    def _failure(self, error: str, run_id: str | None = None) -> TrialMeasurement:
        return TrialMeasurement(dict.fromkeys(self._plan.file.metrics, Missing(error)), error, run_id=run_id)


def _report_metrics(report: Report) -> dict[str, float | None]:
    """The metrics of an evaluation that a tune file can name."""
    if report.loss is not None:
        return {"loss": report.loss}
    return {**report.rewards, "reward": report.reward}
