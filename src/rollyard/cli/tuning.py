"""The commands for parameter searches: `tune`, which runs one, and `searches`."""

import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter, validators
from rich.live import Live

from rollyard.cli.options import Force, Output, confirm
from rollyard.cli.terminal import (
    build_table,
    err,
    format_value,
    print_error,
    print_json,
    print_table,
    say,
    stdout_to_stderr,
)
from rollyard.errors import InputError

if TYPE_CHECKING:
    from rollyard.store.searches import Search, Trial

searches_app = App(name="searches", help="List and delete the searches that `tune` has stored.", sort_key=4)

_RESERVED_LINES = 4
"""Lines of the terminal that the live table leaves for its header and margin."""


def tune(
    file: Path,
    /,
    *,
    jobs: Annotated[int, Parameter(name=["--jobs", "-j"], validator=validators.Number(gt=0, lte=1024))] = 1,
    out: Path | None = None,
    fresh: Annotated[bool, Parameter(negative=())] = False,
    output: Output = "table",
) -> int:
    """Search a space of parameters for a command, or for training. Run it again to resume.

    Args:
        file: A tune file, or a folder with a tune.toml.
        jobs: How many trials to run concurrently.
        out: A folder to copy trajectory.csv, best.toml and plot.svg to.
        fresh: Start a new search, and use none of an earlier one's trials.
    """
    from rollyard.client.control_plane import choose_control_plane, run_and_close
    from rollyard.tuning.outputs import BEST_FILE, PLOT_FILE, TRAJECTORY_FILE
    from rollyard.tuning.plan import read_plan
    from rollyard.tuning.search import search

    plan = read_plan(file)
    control = choose_control_plane()
    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a folder")
    headers = ["trial", *plan.space, *plan.file.metrics, "reward", "outcome"]
    finished: list[Trial] = []

    def show_progress(trial: "Trial") -> None:
        finished.append(trial)
        if err.is_terminal:
            visible = finished[-max(1, err.height - _RESERVED_LINES) :]
            live.update(build_table(headers, [_trial_row(shown, plan.space) for shown in visible]), refresh=True)
        else:
            cells = zip(headers, _trial_row(trial, plan.space), strict=True)
            say("  ".join(f"{name} {format_value(value)}" for name, value in cells), to=err)

    with stdout_to_stderr(), Live(console=err, transient=True, auto_refresh=False) as live:
        result = run_and_close(control, partial(search, plan, control, show_progress, jobs=jobs, fresh=fresh))

    file_names = [TRAJECTORY_FILE, PLOT_FILE]
    if result.best:
        file_names.append(BEST_FILE)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        for name in file_names:
            shutil.copy(Path(result.folder, name), out)

    if output == "json":
        print_json(result)
    else:
        print_table(headers, [_trial_row(trial, plan.space) for trial in result.trials])
        if best := result.best:
            params = ", ".join(f"{name} = {value}" for name, value in best.params.items())
            say(f"\nThe best is trial {best.number}, with the reward {best.reward:.4g}: {params}", "bold")
        say(f"{', '.join(file_names)} are in {out or result.folder}")
    if not result.best:
        print_error(f"none of the {len(result.trials)} trials succeeded, so there is no best")
        return 1
    return 0


@searches_app.command(name="list")
def list_searches(*, output: Output = "table") -> None:
    """List the searches, newest first."""
    from rollyard.client.control_plane import choose_control_plane, run_and_close
    from rollyard.control import searches

    control = choose_control_plane()

    async def read_pages() -> "list[Search]":
        pages = [await control.call(searches.list_searches)]
        while pages[-1].next:
            pages.append(await control.call(searches.list_searches, pages[-1].next))
        return [search for page in pages for search in page.items]

    found = run_and_close(control, read_pages)
    if output == "json":
        print_json(found)
        return
    rows = ([search.id, search.state, search.best and search.best.reward, search.file] for search in found)
    print_table(["id", "state", "best reward", "file"], rows, empty="None yet: `rollyard tune` makes one.")


@searches_app.command
def delete(id: str, /, *, force: Force = False, output: Output = "table") -> None:
    """Delete a search that is not running. The runs of its trials stay.

    Args:
        id: The search's id, as `searches list` shows it.
        force: Do not ask.
    """
    from rollyard.client.control_plane import choose_control_plane, run_and_close
    from rollyard.control.searches import delete_search

    confirm(f"Delete search {id}, with its trials' results?", force)
    control = choose_control_plane()
    run_and_close(control, partial(control.call, delete_search, id))
    if output == "json":
        print_json({"id": id})
    else:
        say(f"Deleted {id}")


def _trial_row(trial: "Trial", parameter_names: Iterable[str]) -> list[Any]:
    """A trial's cells in the table: its number, parameters, metrics, reward and outcome."""
    parameters = [trial.params.get(name) for name in parameter_names]
    values = [*parameters, *trial.metrics.values(), trial.reward]
    cells = [f"{value:.4g}" if isinstance(value, float) else value for value in values]
    outcome: str = trial.outcome
    if trial.error:
        outcome += f": {trial.error.splitlines()[0]:.100}"
    elif trial.cached:
        outcome += " (cached)"
    return [trial.number, *cells, outcome]
