"""The commands that run a model: `train` and `eval`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from rollyard.cli.options import Config, Output, overrides
from rollyard.cli.terminal import complain, err, print_json, say
from rollyard.cli.views import show_messages, show_reports, show_result
from rollyard.config import PlaySettings, Settings
from rollyard.records import EpisodeRecord, Report

Model = Annotated[str | None, Parameter(name="-m", help="Short for --model.")]


def train(
    *envs: Annotated[str, Parameter(name="ENV")],
    short_model: Model = None,
    config: Config = None,
    output: Output = "table",
    flags: Annotated[Settings | None, Parameter(name="*", group="Settings")] = None,
) -> int:
    """Train a model on environments.

    Args:
        envs: Folders of environments. Default: those in the settings file.
    """
    from rollyard import launch
    from rollyard.cli.progress import Display

    job = launch.plan(envs, config, overrides(flags) | ({"model": short_model} if short_model else {}))
    display = Display()
    run = display.watch(partial(launch.train, job, display))
    if run.state == "failed":
        complain(f"run {run.id} failed. {run.reason}")
    elif run.reason:
        say(run.reason, "yellow", to=err)
    if output == "json":
        print_json(run)
    elif run.state != "failed":
        for env in dict.fromkeys(report.env for report in run.evals):
            _show_change([each for each in display.evaluations if each[0].env == env])
        say(f"\nRun {run.id} completed at step {run.step}. See each step with: rollyard runs metrics {run.id}")
        say(f"The {'adapter' if job.settings.lora_rank else 'model'} is in {run.weights}")
    return int(run.state == "failed")


def evaluate(
    folder: Annotated[str, Parameter(name="ENV")],
    /,
    *,
    short_model: Model = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    num_tasks: int | None = None,
    group_size: int | None = None,
    config: Config = None,
    output: Output = "table",
    flags: Annotated[PlaySettings | None, Parameter(name="*", group="Settings")] = None,
) -> int:
    """Measure a model on an environment's held-out tasks, or else on its tasks.

    Args:
        folder: The environment's folder.
        base_url: An OpenAI-compatible server that has the model, such as `http://127.0.0.1:8000/v1`.
        api_key_env: The variable that holds that server's key. Default: OPENAI_API_KEY, if set.
        num_tasks: Use only the first tasks.
        group_size: Episodes for each task.
    """
    from rollyard import launch
    from rollyard.cli.progress import Display

    given = overrides(flags) | ({"model": short_model} if short_model else {})
    job = launch.plan([folder], config, launch.with_eval_size(given, num_tasks, group_size))
    display = Display()
    report = display.watch(partial(launch.evaluate, job, display, base_url=base_url, api_key_env=api_key_env))
    if output == "json":
        print_json(report)
    else:
        show_reports({job.settings.model: report})
    if report.dropped == report.episodes:
        complain("every episode was dropped, so nothing was measured")
    return int(report.dropped == report.episodes)


def _show_change(evaluations: Sequence[tuple[Report, Sequence[EpisodeRecord]]]) -> None:
    """The evaluations side by side, and the task whose reward changed most between them."""
    labels = [f"after step {report.step}" if report.step else "before" for report, _ in evaluations]
    attempts = list(zip(*(episodes for _, episodes in evaluations), strict=True))
    sample = max(attempts, key=lambda each: abs((each[-1].reward or 0) - (each[0].reward or 0)))
    for label, episode in zip(labels, sample, strict=True):
        say(f"\nHeld-out task {episode.task}, {label}", "bold underline")
        show_messages(episode.messages[episode.preamble :])
        show_result(episode)
    say("")
    show_reports({label: report for label, (report, _) in zip(labels, evaluations, strict=True)})
