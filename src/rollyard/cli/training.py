"""The commands that train a model, or choose one: `train` and `models`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rollyard.checks.diagnosis import NOTHING_LEARNED
from rollyard.cli import views
from rollyard.cli.evaluating import before_and_after, show_most_changed_task, show_verdicts
from rollyard.cli.options import Config, Detach, ModelOption, Output, client, overrides_from_flags
from rollyard.cli.terminal import err, print_error, print_json, print_table, say
from rollyard.config import Settings
from rollyard.records import Run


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
    from rollyard.client.control_plane import choose_control_plane, run_and_close
    from rollyard.jobs.planning import plan

    control = choose_control_plane()
    display = ProgressDisplay()
    job = plan(envs, config, overrides_from_flags(flags, short_model), server=control.url)
    if dry_run:
        settings = run_and_close(control, partial(training.resolve_settings, control, job))
        if output == "json":
            print_json(settings.as_values())
        else:
            sys.stdout.write(settings.as_toml())
        return 0
    run = display.run(control, partial(training.train, control, job, display, detach=detach))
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
        comparisons = before_and_after(run)
        show_most_changed_task(run, comparisons)
        views.show_evaluations(run.evals)
        show_verdicts(comparisons)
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
