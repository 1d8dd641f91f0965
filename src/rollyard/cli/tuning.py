"""`rollyard tune`."""

import shutil
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators
from rich.live import Live

from rollyard.cli.options import Output
from rollyard.cli.terminal import complain, err, number, print_json, print_table, say, stdout_to_stderr, table
from rollyard.errors import InputError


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
        jobs: Trials at once.
        out: A folder to copy trajectory.csv, best.toml and plot.svg to.
        fresh: Start a new search, and use none of an earlier one's trials.
    """
    from rollyard.client.backend import choose, run_with
    from rollyard.store.searches import Trial
    from rollyard.tuning.outputs import BEST, PLOT, TRAJECTORY
    from rollyard.tuning.plan import read_plan
    from rollyard.tuning.search import search

    plan, backend, seen = read_plan(file), choose(), list[Trial]()
    if out and out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a folder")
    headers = ["trial", *plan.space, *plan.file.metrics, "reward", "outcome"]

    def row(trial: Trial) -> list[Any]:
        values = [*map(trial.params.get, plan.space), *trial.metrics.values(), trial.reward]
        why = f": {trial.error.splitlines()[0]:.100}" if trial.error else " (cached)" * trial.cached
        return [
            trial.number,
            *(f"{each:.4g}" if isinstance(each, float) else each for each in values),
            trial.outcome + why,
        ]

    def show(trial: Trial) -> None:
        seen.append(trial)
        if err.is_terminal:
            live.update(table(headers, map(row, seen[-max(1, err.height - 4) :])), refresh=True)
        else:
            say("  ".join(f"{name} {number(value)}" for name, value in zip(headers, row(trial), strict=True)), to=err)

    with stdout_to_stderr(), Live(console=err, transient=True, auto_refresh=False) as live:
        found = run_with(backend, partial(search, plan, backend, show, jobs=jobs, fresh=fresh))
    names = [TRAJECTORY, PLOT, *[BEST] * bool(found.best)]
    for name in names if out else ():
        Path(out or "").mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(found.folder, name), out or "")
    if output == "json":
        print_json(found)
    else:
        print_table(headers, map(row, found.trials))
        if best := found.best:
            params = ", ".join(f"{name} = {value}" for name, value in best.params.items())
            say(f"\nThe best is trial {best.number}, with the reward {best.reward:.4g}: {params}", "bold")
        say(f"{', '.join(names)} are in {out or found.folder}")
    if not found.best:
        complain(f"none of the {len(found.trials)} trials succeeded, so there is no best")
    return int(not found.best)
