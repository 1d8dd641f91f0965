"""The commands that run a model, or choose one: `train`, `eval` and `models`."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from rollyard.checks.diagnosis import NOTHING_LEARNED
from rollyard.cli import views
from rollyard.cli.options import Config, Detach, ModelOption, Output, client, overrides_from_flags
from rollyard.cli.terminal import err, print_error, print_json, print_table, say
from rollyard.config import RolloutSettings, Settings
from rollyard.records import Report, Run

if TYPE_CHECKING:
    from rollyard.client.blocking import Client

_MAX_EPISODES_COMPARED = 1000


def train(
    *envs: Annotated[str, Parameter(name="ENV")],
    short_model: ModelOption = None,
    config: Config = None,
    detach: Detach = False,
    dry_run: Annotated[bool, Parameter(negative=())] = False,
    output: Output = "table",
    flags: Annotated[Settings | None, Parameter(name="*", group="Settings")] = None,
) -> int:
    """Train a model on environments.

    Args:
        envs: Folders, versions (project/name) or OpenEnv servers' URLs. Default: those in the settings file, or else
            the version last deployed from this folder. --method sft needs none.
        dry_run: Print the resolved settings, and start nothing.
    """
    from rollyard.cli.progress import ProgressDisplay
    from rollyard.client import training
    from rollyard.client.backend import choose_backend, run_and_close
    from rollyard.jobs.planning import plan

    backend = choose_backend()
    display = ProgressDisplay()
    job = plan(envs, config, overrides_from_flags(flags, short_model), server=backend.url)
    if dry_run:
        settings = run_and_close(backend, partial(training.resolve_settings, backend, job))
        if output == "json":
            print_json(settings.as_values())
        else:
            sys.stdout.write(settings.as_toml())
        return 0
    run = display.run(backend, partial(training.train, backend, job, display, detach=detach))
    return report_run(run, output, detached=detach)


def report_run(run: Run, output: str, *, detached: bool) -> int:
    """Print the result of starting or resuming a run, and return the exit status."""
    failed = run.state == "failed"
    if failed:
        print_error(f"run {run.id} failed. {run.reason}")
    elif run.reason:
        say(run.reason, "yellow", to=err)
    has_results = run.step > 0 and not detached
    with client() as rollyard:
        diagnosis = rollyard.diagnosis(run.id) if has_results else []
        steps = rollyard.metrics(run.id) if has_results else []
    if output == "json":
        print_json(vars(run) | {"diagnosis": diagnosis})
    elif detached:
        say(run.id)
        say(f"It is {run.state}. To follow it: rollyard runs logs -f {run.id}", to=err)
    elif failed:
        views.show_diagnosis(diagnosis, run.id, [])
    else:
        _show_most_changed_tasks(run)
        views.show_evaluations(run.evals)
        if run.reason and run.reason.startswith(NOTHING_LEARNED):  # printed above
            diagnosis = [found for found in diagnosis if found.name != "nothing_learned"]
        views.show_diagnosis(diagnosis, run.id, steps)
        say(f"\nRun {run.id} {run.state} at step {run.step}. See each step with: rollyard runs metrics {run.id}")
        if run.weights:
            hint = f"To take them elsewhere: rollyard runs export {run.id} DIR"
            if Path(run.weights).exists():  # a server's folder may not be on this machine
                hint = f"The weights are in {run.weights}. {hint}"
            say(hint)
    return 1 if failed else 0


def models(*, output: Output = "table") -> None:
    """List the models that this machine, or the server, can train."""
    trainable = client().models()
    if output == "json":
        print_json(trainable)
        return
    yes_no = {True: "yes", False: "no", None: None}
    rows = (
        [
            model.id,
            f"{model.parameters / 1e9:.2f} B" if model.parameters else model.parameters,
            f"{model.memory / 1e9:.1f} GB" if model.memory else model.memory,
            yes_no[model.fits],
            yes_no[model.cached],
            yes_no[model.recommended],
        ]
        for model in trainable
    )
    headers = ["model", "parameters", f"memory ({trainable[0].device}, estimated)", "fits", "cached", "recommended"]
    print_table(headers, rows)


def evaluate(
    folder: Annotated[str, Parameter(name="ENV")],
    /,
    *,
    short_model: ModelOption = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    num_tasks: int | None = None,
    group_size: int | None = None,
    config: Config = None,
    output: Output = "table",
    flags: Annotated[RolloutSettings | None, Parameter(name="*", group="Settings")] = None,
) -> int:
    """Measure a model on an environment's held-out tasks, or else on its tasks.

    Args:
        folder: A folder, a version (project/name) or an OpenEnv server's URL.
        base_url: An OpenAI-compatible server that has the model, such as `http://127.0.0.1:8000/v1`.
        api_key_env: The variable that holds that server's key. Default: OPENAI_API_KEY, if set.
        num_tasks: Use only this many tasks, from the start.
        group_size: Episodes per task.
    """
    from rollyard.cli.progress import ProgressDisplay
    from rollyard.client import training
    from rollyard.client.backend import choose_backend
    from rollyard.jobs.planning import plan, with_eval_size

    backend = choose_backend()
    display = ProgressDisplay()
    overrides = with_eval_size(overrides_from_flags(flags, short_model), num_tasks, group_size)
    job = plan([folder], config, overrides, server=backend.url)
    report = display.run(
        backend, partial(training.evaluate, backend, job, display, base_url=base_url, api_key_env=api_key_env)
    )
    if output == "json":
        print_json(report)
    else:
        views.show_reports({job.settings.model: report})
    if report.dropped == report.episodes:
        print_error("every episode was dropped, so nothing was measured")
        return 1
    return 0


def _show_most_changed_tasks(run: Run) -> None:
    """For each environment, show the held-out task whose reward changed most from the first evaluation to the last."""
    with client() as rollyard:
        for env in dict.fromkeys(report.env for report in run.evals if report.episodes):
            first, *later = (report for report in run.evals if report.env == env)
            reports = [first, later[-1]] if later else [first]
            episodes = [_held_out_episodes(rollyard, run, report) for report in reports]
            pair = _most_changed_pair(episodes[0], episodes[-1])
            for report, episode in zip(reports, pair, strict=False):  # with one report, show one episode
                views.show_episode(episode, title=f"Held-out task {episode['task']}, {views.evaluation_label(report)}")


def _held_out_episodes(rollyard: "Client", run: Run, report: Report) -> list[dict[str, Any]]:
    return rollyard.episodes(run.id, step=report.step, env=report.env, fate="evaluated", limit=_MAX_EPISODES_COMPARED)


def _most_changed_pair(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> tuple[dict[str, Any], ...]:
    """The two episodes of one task whose rewards differ most, or an empty tuple if no task is in both lists."""
    after_by_task = {episode["task"]: episode for episode in after}
    pairs = [(episode, after_by_task[episode["task"]]) for episode in before if episode["task"] in after_by_task]
    return max(pairs, key=lambda pair: abs(pair[1]["reward"] - pair[0]["reward"]), default=())
