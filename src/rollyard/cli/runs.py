"""The `rollyard runs` commands, which inspect, stop, resume, export and delete runs."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from cyclopts import App, Parameter, validators

from rollyard.cli import evaluating, views
from rollyard.cli.options import Detach, Force, Output, client, confirm, overrides_from_flags
from rollyard.cli.terminal import err, print_json, print_lines, print_table, say
from rollyard.cli.training import report_run
from rollyard.config import Cluster
from rollyard.errors import Conflict, InputError
from rollyard.records import LIVE_STATES, Fate, Outcome, Run, State
from rollyard.rl.summaries import checkpoint_score_label

if TYPE_CHECKING:
    from rollyard.client.blocking import Client

T = TypeVar("T")

app = App(name="runs", help="List, follow, stop, resume and export runs, and read evaluations.", sort_key=4)
app.command(evaluating.rescore, sort_key=4.5)

RunName = Annotated[str, Parameter(name="RUN", help="The run's id, the start of its id, or its name.")]
_NON_NEGATIVE = validators.Number(gte=0, lt=1 << 31)
LimitOption = Annotated[int | None, Parameter(name=["--limit", "-n"], validator=_NON_NEGATIVE)]


@app.command(name="list", sort_key=0)
def list_runs(
    *,
    state: State | None = None,
    project: str | None = None,
    env: str | None = None,
    model: str | None = None,
    name: str | None = None,
    evaluations: Annotated[bool, Parameter(negative=())] = False,
    limit: LimitOption = None,
    output: Output = "table",
) -> None:
    """List runs, newest first.

    Args:
        state: Only runs in this state.
        project: Only runs in this project.
        env: Only runs on this version, environment, folder or URL.
        model: Only runs whose model contains this.
        name: Only runs whose name contains this.
        evaluations: List the evaluations that `rollyard eval` has stored, in place of training runs.
        limit: Show at most this many; 0 shows all. Default: 25, or in JSON 100.
    """
    if limit is None:
        limit = 100 if output == "json" else 25
    empty = "No evaluations." if evaluations else "No runs."
    if not any((state, project, env, model, name)):
        empty += " `rollyard eval` makes one." if evaluations else " `rollyard train` starts one."
    if env and Path(env).is_dir():
        env = str(Path(env).resolve())
        empty = f"No runs match, on the folder {env}. For its deployed versions, write project/name."
    fetch = partial(
        client().runs, state=state, project=project, env=env, model=model, name=name, evaluations=evaluations
    )
    runs = _fetch_limited(fetch, limit, order="newest")
    if output == "json":
        print_json(runs)
        return
    rows = (
        [
            run.id,
            run.name,
            run.state,
            f"{run.step}/{run.max_steps}",
            views.held_out_scores(run),
            *([run.model] if evaluations else []),
            views.short_envs(run),
            run.created[:16],
        ]
        for run in runs
    )
    progress = ["tasks", "reward", "model"] if evaluations else ["step", "held-out"]
    headers = ["id", "name", "state", *progress, "environments", "created (UTC)"]
    print_table(headers, rows, empty=empty)


@app.command(sort_key=1)
def show(run: RunName, /, *, by: str | None = None, output: Output = "table") -> None:
    """Show a run's state, its evaluations, and why it learns or does not.

    Args:
        by: Also give the latest evaluation's means by this field of the tasks, such as category.
    """
    with client() as rollyard:
        record = rollyard.run(run)
        diagnosis = rollyard.diagnosis(record.id)
        latest = []
        if by:
            last_step = record.evals[-1].step if record.evals else None
            envs = [report.env for report in record.evals if report.episodes and report.step == last_step]
            latest = [rollyard.report(record.id, env=env, by=by) for env in envs or [None]]
            by_place = {(report.env, report.step): report for report in latest}
            record = replace(record, evals=[by_place.get((each.env, each.step), each) for each in record.evals])
        if output == "json":
            print_json(vars(record) | {"diagnosis": diagnosis})
            return
        views.show_run(record)
        for report in latest:
            views.show_subsets(report)
        evaluating.show_verdicts(evaluating.before_and_after(record))
        steps = rollyard.metrics(record.id) if record.step else []
        views.show_diagnosis(diagnosis, record.id, steps)


@app.command(sort_key=2)
def logs(
    run: RunName,
    /,
    *,
    tail: Annotated[int | None, Parameter(name=["--tail", "-n"], validator=_NON_NEGATIVE)] = None,
    follow: Annotated[bool, Parameter(name=["--follow", "-f"], negative=())] = False,
    search: str | None = None,
    output: Output = "table",
) -> None:
    """Print a run's log.

    Args:
        tail: Start this many lines from the end.
        follow: Keep printing until the run ends.
        search: Only lines that contain this, ignoring case.
    """
    lines = client().logs(run, tail=tail, search=search, follow=follow)
    if output == "json":
        print_json(list(lines))
    else:
        print_lines(lines)


@app.command(sort_key=3)
def metrics(run: RunName, /, *, output: Output = "table") -> None:
    """Show a run's metrics, one row per step."""
    steps = client().metrics(run)
    if output == "json":
        print_json(steps)
    else:
        views.show_metrics(steps)


@app.command(sort_key=4)
def episodes(
    run: RunName,
    /,
    *,
    step: Annotated[int | None, Parameter(validator=_NON_NEGATIVE)] = None,
    group: str | None = None,
    env: str | None = None,
    outcome: Outcome | None = None,
    fate: Fate | None = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    held_out: bool | None = None,
    order: Literal["played", "lowest", "highest"] = "played",
    limit: LimitOption = None,
    format: Literal["openai"] | None = None,
    full: Annotated[bool, Parameter(negative=())] = False,
    output: Output = "table",
) -> None:
    """Read the episodes of a run or an evaluation.

    Args:
        step: Only this step's episodes, and those of the evaluation after it. RUN@STEP says the same.
        group: Only the episode of this id, such as step-000003:17, and the rest of its group.
        env: Only this environment's episodes.
        outcome: Only episodes with this outcome.
        fate: Only episodes with this fate, which is what training did with them.
        min_reward: Only episodes that earned at least this.
        max_reward: Only episodes that earned at most this.
        held_out: Only the episodes of evaluations or, with --no-held-out, of training steps.
        order: As played, or from the lowest or the highest reward.
        limit: Show at most this many; 0 shows all. Default: 10, or for a program all.
        format: Print demonstrations for sft.data: JSON Lines of messages and tools.
        full: Show the system prompt and the examples too.
    """
    if limit is None:
        limit = 0 if output == "json" or format else 10
    name, _, named_step = run.partition("@")
    if step is None and named_step.isdecimal():
        run = name
        step = int(named_step)
    fetch = partial(
        client().episodes,
        run,
        step=step,
        group=group,
        env=env,
        outcome=outcome,
        fate=fate,
        min_reward=min_reward,
        max_reward=max_reward,
        held_out=held_out,
        order=order,
    )
    matches = _fetch_limited(fetch, limit, order="first")
    if not matches:
        say("No episode matches.", "dim", to=err)
    if format:
        _print_demonstrations(matches, with_examples=full)
        return
    if output == "json":
        print_json(matches)
        return
    for episode in matches:
        views.show_episode(episode, full=full)


@app.command(sort_key=5)
def checkpoints(run: RunName, /, *, output: Output = "table") -> None:
    """List a run's checkpoints."""
    with client() as rollyard:
        record = rollyard.run(run)
        saved = rollyard.checkpoints(record.id)
    for checkpoint in saved:
        for name, problem in checkpoint.damaged.items():
            say(f"Step {checkpoint.step}: {name} {problem}.", "yellow", to=err)
    if output == "json":
        print_json(saved)
        return
    rows = []
    for checkpoint in saved:
        marker = "best" if checkpoint.best else ""
        if checkpoint.damaged:
            marker = "damaged"
        megabytes = sum(checkpoint.files.values()) / 1e6
        rows.append([checkpoint.step, checkpoint.reward, marker, f"{megabytes:,.1f} MB", checkpoint.created])
    print_table(
        ["step", checkpoint_score_label(record, [each.step for each in saved]), "", "size", "created"],
        rows,
        empty="None yet.",
    )


@app.command(sort_key=6)
def stop(run: RunName, /, *, force: Force = False, output: Output = "table") -> None:
    """Stop a run, once it has checkpointed.

    Args:
        force: Do not ask.
    """
    with client() as rollyard:
        record = _only_one(rollyard, run)
        unit = "task" if record.method == "eval" else "step"
        if record.state in LIVE_STATES:
            confirm(f"Stop run {record.id}, at {unit} {record.step} of {record.max_steps}?", force)
            record = rollyard.stop(record.id)
    if output == "json":
        print_json(record)
    else:
        say(f"Run {record.id} is {record.state}, at {unit} {record.step}.")


@app.command(sort_key=7)
def resume(
    run: Annotated[str, Parameter(name="RUN")],
    /,
    *,
    max_steps: Annotated[int | None, Parameter(validator=_NON_NEGATIVE)] = None,
    cluster: Cluster | None = None,
    detach: Detach = False,
    output: Output = "table",
) -> int:
    """Continue a stopped, failed or killed run from its last checkpoint.

    Args:
        run: RUN, or RUN@STEP to go back to an earlier checkpoint. What came after that is set aside, not deleted.
        max_steps: A new last step, which also extends a run that has completed.
    """
    from rollyard.cli.progress import ProgressDisplay
    from rollyard.client import training
    from rollyard.client.control_plane import choose_control_plane

    control = choose_control_plane()
    display = ProgressDisplay()
    cluster_overrides = overrides_from_flags(cluster)
    resumed = display.run(
        control, partial(training.resume, control, run, max_steps, display, cluster=cluster_overrides, detach=detach)
    )
    return report_run(resumed, output, detached=detach)


@app.command(sort_key=8)
def export(
    run: Annotated[str, Parameter(name="RUN")],
    folder: Annotated[Path, Parameter(name="DIR")],
    /,
    *,
    merge: Annotated[bool, Parameter(negative=())] = False,
    output: Output = "table",
) -> None:
    """Write a run's weights for plain peft or transformers, with the tokenizer and a model card.

    Args:
        run: RUN for its last checkpoint, or RUN@STEP, or RUN@best.
        folder: A new or empty folder.
        merge: Write a whole model, in place of an adapter.
    """
    written = client().export(run, folder, merge=merge)
    if output == "json":
        print_json({"folder": written})
    else:
        say(f"Wrote {written}")


@app.command(sort_key=9)
def delete(run: RunName, /, *, force: Force = False, output: Output = "table") -> None:
    """Delete a run that has ended, with its checkpoints.

    Args:
        force: Do not ask.
    """
    with client() as rollyard:
        record = _only_one(rollyard, run)
        if record.state in LIVE_STATES:
            raise Conflict(f"run {record.id} is {record.state}: stop it first")
        what = (
            "evaluation {}, with its episodes"
            if record.method == "eval"
            else "run {}, with its episodes and checkpoints"
        )
        confirm(f"Delete {what.format(record.id)}?", force)
        rollyard.delete_run(record.id)
    if output == "json":
        print_json({"id": record.id})
    else:
        say(f"Deleted run {record.id}")


def _only_one(rollyard: "Client", reference: str) -> Run:
    """The run that is to be changed. Raises `InputError` if an evaluation has the same name."""
    record = rollyard.run(reference)
    namesakes = rollyard.runs(name=reference, evaluations=True) if record.name == reference else []
    if others := [other.id for other in namesakes if other.name == reference and other.id != record.id]:
        raise InputError(f'"{reference}" could be the run {record.id} or the evaluation {others[0]}: give the id')
    return record


def _print_demonstrations(episodes: list[dict[str, Any]], *, with_examples: bool) -> None:
    """Print a line of JSON for each episode that can be imitated, and say on stderr what was left out."""
    from rollyard.sft.from_episodes import NotADemonstration, as_demonstration

    left_out: Counter[str] = Counter()
    for episode in episodes:
        try:
            print(json.dumps(as_demonstration(episode, with_examples=with_examples)))
        except NotADemonstration as reason:
            left_out[str(reason)] += 1
    for why, count in left_out.items():
        say(f"Left out {count}, in which {why}.", "yellow", to=err)
    if any(episode["tools"] is None and episode["turns"] for episode in episodes):
        say("The first release stored no tools: name the environment when you train on these.", "yellow", to=err)
    say(f"Wrote {len(episodes) - left_out.total()} demonstrations.", to=err)


def _fetch_limited(fetch: Callable[..., list[T]], limit: int, *, order: str) -> list[T]:
    """Fetch at most `limit` items, or all if it is 0. If there are more, print a note such as "The newest 25".

    `order` is the word for that note.
    """
    if not limit:
        return fetch(limit=None)
    items = fetch(limit=limit + 1)  # the extra one shows whether there are more
    if len(items) > limit:
        say(f"The {order} {limit}; --limit 0 shows all.", "dim", to=err)
    return items[:limit]
