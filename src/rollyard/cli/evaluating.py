"""The commands that measure a model: `eval`, `compare` and `runs rescore`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from rollyard.cli import views
from rollyard.cli.options import Config, ModelOption, Output, client, overrides_from_flags
from rollyard.cli.terminal import format_value, print_error, print_json, print_table, say
from rollyard.config import RolloutSettings
from rollyard.records import Report, Run
from rollyard.rl.summaries import evaluation_label, reports_by_env, verdict, verdict_on_training

if TYPE_CHECKING:
    from rollyard.rl.comparison import Comparison, TaskChange

_MAX_LISTED_TASKS = 5
_MAX_PROMPT_CHARACTERS = 60


def evaluate(
    folder: Annotated[str, Parameter(name="ENV")],
    /,
    *,
    short_model: ModelOption = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    num_tasks: int | None = None,
    group_size: int | None = None,
    by: list[str] | None = None,
    name: str | None = None,
    resume: str | None = None,
    config: Config = None,
    output: Output = "table",
    flags: Annotated[RolloutSettings | None, Parameter(name="*", group="Settings")] = None,
) -> int:
    """Measure a model on an environment's held-out tasks, or else on its tasks, and store the episodes.

    Args:
        folder: A folder, a version (project/name) or an OpenEnv server's URL.
        base_url: An OpenAI-compatible server that has the model, such as `http://127.0.0.1:8000/v1`.
        api_key_env: The variable that holds that server's key. Default: OPENAI_API_KEY, if set.
        num_tasks: Use only this many tasks, from the start.
        group_size: Episodes per task.
        by: Also give the means by this field of the tasks, such as category. Repeat it for more.
        name: A name to find the evaluation by.
        resume: An interrupted evaluation of this same command, whose missing tasks are to be added.
    """
    from rollyard.cli.progress import ProgressDisplay
    from rollyard.client import training
    from rollyard.client.control_plane import choose_control_plane
    from rollyard.jobs.evaluation import EvaluationOptions
    from rollyard.jobs.planning import plan, with_eval_size

    control = choose_control_plane()
    display = ProgressDisplay()
    overrides = with_eval_size(overrides_from_flags(flags, short_model), num_tasks, group_size)
    job = plan([folder], config, overrides, server=control.url)
    options = EvaluationOptions(base_url=base_url, api_key_env=api_key_env, name=name, by=by or (), resume=resume)
    report = display.run(control, partial(training.evaluate, control, job, display, options))
    return _show_report(job.settings.model, report, output)


def rescore(
    run: Annotated[str, Parameter(name="ID")],
    folder: Annotated[str, Parameter(name="ENV")],
    /,
    *,
    keep: list[str] | None = None,
    name: str | None = None,
    config: Config = None,
    output: Output = "table",
) -> int:
    """Grade a stored evaluation with today's rewards, as a new evaluation. No model runs.

    Args:
        run: An evaluation; or RUN for its latest one, or RUN@STEP.
        folder: The environment's folder.
        keep: A reward that is not to be run, but to keep its stored values. Repeat it for more.
        name: A name to find the new evaluation by.
    """
    from rollyard.cli.progress import ProgressDisplay
    from rollyard.client.control_plane import choose_control_plane
    from rollyard.jobs import rescoring
    from rollyard.jobs.planning import plan

    control = choose_control_plane()
    display = ProgressDisplay()
    job = plan([folder], config, {}, server=control.url)
    report = display.run(control, partial(rescoring.rescore, control, run, job, display, keep=keep or (), name=name))
    return _show_report(f"{run}, graded again", report, output)


def compare(a: str, b: str, /, *, env: str | None = None, reward: str | None = None, output: Output = "table") -> None:
    """Say whether B is better than A, and on which tasks, from their stored evaluations.

    Args:
        a: An evaluation; or RUN for its latest one, or RUN@STEP. RUN@0 is the run before training.
        b: Another.
        env: The environment, if the runs were evaluated on several.
        reward: Compare this reward function, in place of the total.
    """
    comparison = client().compare(a, b, env=env, reward=reward)
    if output == "json":
        print_json(comparison)
        return
    sides = [["A", a, comparison.a, comparison.reward_a], ["B", b, comparison.b, comparison.reward_b]]
    print_table(["", comparison.env or "", "evaluation", reward or "reward"], sides)
    say(f"\n{verdict(comparison)}", "bold")
    for note in comparison.notes:
        say(f"{note}.", "yellow")
    _show_changes("won", comparison.won)
    _show_changes("lost", comparison.lost)
    if changes := comparison.lost or comparison.won:
        say(f"\nTo read one: rollyard runs episodes {comparison.b.partition('@')[0]} --group {changes[0].episode_b}")


def before_and_after(run: Run) -> dict[str, "Comparison"]:
    """A run's latest evaluation compared with the one before training, for each environment that has both."""
    from rollyard.client.control_plane import choose_control_plane, run_and_close
    from rollyard.control import reports

    control = choose_control_plane()
    return run_and_close(control, partial(reports.before_and_after, control, run))


def show_verdicts(comparisons: Mapping[str, "Comparison"]) -> None:
    for env, comparison in comparisons.items():
        sentence = verdict_on_training(comparison)
        say(f"\n{env}: {sentence}" if len(comparisons) > 1 else f"\n{sentence}", "bold")


def show_most_changed_task(run: Run, comparisons: Mapping[str, "Comparison"]) -> None:
    """For each environment, show the held-out task whose reward changed most, or else its first task."""
    with client() as rollyard:
        for env, reports in reports_by_env(report for report in run.evals if report.episodes).items():
            comparison = comparisons.get(env or "")
            changes = [*comparison.won[:1], *comparison.lost[:1]] if comparison else []
            if changes:
                change = max(changes, key=lambda change: abs(change.b - change.a))
                say("\nThe task whose reward changed most, which may not be typical:")
                # Of each group, the episode that shows the change best.
                before = rollyard.episodes(run.id, group=change.episode_a, order=_order(change.b, change.a), limit=1)
                after = rollyard.episodes(run.id, group=change.episode_b, order=_order(change.a, change.b), limit=1)
                shown = [(reports[0], before), (reports[-1], after)]
            else:
                first_and_last = [reports[0], reports[-1]] if len(reports) > 1 else reports
                first_episode = partial(rollyard.episodes, run.id, env=env, fate="evaluated", limit=1)
                shown = [(report, first_episode(step=report.step)) for report in first_and_last]
            for report, episodes in shown:
                for episode in episodes:
                    views.show_episode(episode, title=f"Held-out task {episode['task']}, {evaluation_label(report)}")


def _order(other: float, own: float) -> Literal["lowest", "highest"]:
    return "highest" if own > other else "lowest"


def _show_report(label: str, report: Report, output: str) -> int:
    """Print an evaluation's report, and return the exit status."""
    if output == "json":
        print_json(report)
    else:
        views.show_reports({label: report})
        views.show_subsets(report)
        if report.id:
            say(f"\nStored as {report.id}. To read its worst: rollyard runs episodes {report.id} --order lowest")
    if report.dropped == report.episodes:
        print_error("every episode was dropped, so nothing was measured")
        return 1
    return 0


def _show_changes(title: str, changes: Sequence["TaskChange"]) -> None:
    if not changes:
        return
    rows = []
    for change in changes[:_MAX_LISTED_TASKS]:
        prompt = " ".join(change.prompt.split())
        if len(prompt) > _MAX_PROMPT_CHARACTERS:
            prompt = f"{prompt[:_MAX_PROMPT_CHARACTERS]}..."
        rows.append([f"task {change.task}", format_value(change.a), format_value(change.b), prompt])
    say("")
    print_table([title, "A", "B", "prompt"], rows)
    if len(changes) > len(rows):
        say(f"and {len(changes) - len(rows)} more; -o json has them all", "dim")
