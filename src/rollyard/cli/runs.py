"""The commands that look at runs."""

from cyclopts import App

from rollyard.cli.options import Output
from rollyard.cli.terminal import print_json, print_table

app = App(name="runs", help="Look at training runs.", sort_key=2)


@app.command
def metrics(run: str, /, *, output: Output = "table") -> None:
    """Show a run's metrics, one row a step.

    Args:
        run: Its id, the start of its id, or its name.
    """
    from rollyard.store.runs import RunFolder

    steps = RunFolder.find(run).metrics()
    if output == "json":
        print_json(steps)
        return
    names = list(dict.fromkeys(name for step in steps for name in step["rewards"]))
    print_table(
        ["step", "reward", *names, "trained", "dropped", "entropy", "logprob_gap", "seconds"],
        (
            [
                step["step"],
                step["reward"],
                *map(step["rewards"].get, names),
                step["fates"].get("trained", 0),
                step["dropped"],
                step["entropy"],
                step["logprob_gap"],
                f"{step['seconds']:.1f}",
            ]
            for step in steps
        ),
    )
