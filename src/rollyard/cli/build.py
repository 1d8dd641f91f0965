"""The commands for writing an environment: `init`, `config`, `check` and `play`."""

import logging
import shlex
import textwrap
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rollyard.cli.options import Config, Force, ModelOption, Output, overrides_from_flags
from rollyard.cli.terminal import format_value, logging_to_terminal, print_fields, print_json, say
from rollyard.cli.views import show_demonstrations, show_preview, show_result
from rollyard.config import Settings
from rollyard.errors import InputError

if TYPE_CHECKING:
    from rollyard.checks.dry_run import DryRunMeasurements
    from rollyard.records import Finding


def init(
    name: str,
    /,
    *,
    path: Path | None = None,
    template: str | None = None,
    force: Force = False,
    source: Annotated[str | None, Parameter(name="--from")] = None,
) -> None:
    """Write a working environment to start from.

    Args:
        name: The environment's name.
        path: The folder to write. Default: NAME.
        template: The example to copy. Default: calculator. If the model seldom gets the task right, take warm_start.
        force: Write into a folder that is not empty, replacing only the files that this command writes.
        source: Another system's tasks, in place of a template: harbor:FOLDER or verifiers:PACKAGE.
    """
    from rollyard.cli.importing import import_environment
    from rollyard.cli.scaffold import write_environment

    folder = path or Path(name)
    if source is None:
        written = write_environment(name, folder, "calculator" if template is None else template, force=force)
    elif template is None:
        written = import_environment(name, folder, source, force=force)
    else:
        raise InputError("give --template or --from, not both")
    say(f"Wrote {', '.join(written)} in {folder}. Next:")
    quoted_folder = shlex.quote(str(folder))
    if "prepare.py" in written:
        say(f"  python {shlex.quote(str(folder / 'prepare.py'))} --help")
    say(f"  rollyard play {quoted_folder}")
    if "sft.toml" in written:
        sft_arguments = f"{quoted_folder} -c {shlex.quote(str(folder / 'sft.toml'))}"
        say(f"  rollyard check {sft_arguments}")
        say(f"  rollyard train {sft_arguments}")
    else:
        say(f"  rollyard check {quoted_folder}")
    say(f"  rollyard train {quoted_folder}")


def config(path: Path = Path("train.toml"), /, *, force: Force = False) -> None:
    """Write a train.toml that lists every setting, with its default and what it does.

    Args:
        path: The file to write, or its folder.
        force: Replace the file if it exists.
    """
    from rollyard.cli.scaffold import commented_settings

    if path.is_dir():
        path = path / "train.toml"
    if path.exists() and not force:
        raise InputError(f"{path} exists: name another file, or pass --force to replace it")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such folder")
    path.write_text(commented_settings(), encoding="utf-8")
    say(f"Wrote {path}")


def check(
    folder: Annotated[str | None, Parameter(name="ENV")] = None,
    /,
    *,
    short_model: ModelOption = None,
    config: Config = None,
    output: Output = "table",
    flags: Annotated[Settings | None, Parameter(name="*", group="Settings")] = None,
) -> int:
    """Look for what would make a run learn nothing, or the wrong thing. With --model, also dry-run a step.

    Args:
        folder: A folder, a version (project/name) or an OpenEnv server's URL. Its tools are called, with made-up
            arguments. Demonstrations can be checked without one.
    """
    from rollyard.cli.progress import ProgressDisplay
    from rollyard.client.control_plane import choose_control_plane
    from rollyard.jobs import preflight
    from rollyard.jobs.planning import plan

    control = choose_control_plane()
    display = ProgressDisplay()
    overrides = overrides_from_flags(flags, short_model)
    with_model = "model" in overrides
    job = plan([folder] if folder else [], config, overrides, server=control.url)
    result = display.run(control, partial(preflight.check, job, control, display, with_model=with_model))
    status = 0 if result.ok else 1
    if output == "json":
        print_json({name: value for name, value in vars(result).items() if name != "preview"})
        return status

    if result.preview:
        show_preview(*result.preview)
    for finding in result.findings:
        _show_finding(finding)
    if result.demonstrations:
        show_demonstrations(result.demonstrations)
    if result.measurements:
        _show_measurements(result.measurements)
    errors = sum(finding.level == "error" for finding in result.findings)
    warnings = len(result.findings) - errors
    summary = f"Errors: {errors}. Warnings: {warnings}. Episodes played with no model: {result.episodes}."
    if result.ok and job.settings.env and not with_model:
        summary += f" To check the model too, add --model {shlex.quote(job.settings.model)}"
    say(summary)
    return status


def play(
    folder: Annotated[str, Parameter(name="ENV")], /, *, task: int = 0, seed: int | None = None, config: Config = None
) -> int:
    """Play one episode yourself, typing the model's replies.

    Args:
        folder: A folder, a version (project/name) or an OpenEnv server's URL.
        task: The task's number, from 0.
        seed: The seed of the world.
    """
    from rollyard.cli.keyboard import KeyboardPolicy
    from rollyard.client.control_plane import choose_control_plane, run_and_close
    from rollyard.jobs import evaluation
    from rollyard.jobs.planning import plan
    from rollyard.store.episode_format import stored

    control = choose_control_plane()
    policy = KeyboardPolicy()
    job = plan([folder], config, {} if seed is None else {"seed": seed}, server=control.url)
    with logging_to_terminal(logging.DEBUG, below=logging.INFO):  # the tracebacks of tools are logged at DEBUG
        episode = run_and_close(control, partial(evaluation.play, job, control, policy, task))
    policy.show_new_messages(episode.messages)
    show_result(stored(episode))
    return 0 if episode.error is None else 1


def _show_finding(finding: "Finding") -> None:
    style = "bold red" if finding.level == "error" else "yellow"
    say(f"{finding.level} ({finding.check}): {finding.message}", style)
    say(textwrap.indent(f"{finding.evidence}\n{finding.remedy}.\n", "  "))


def _show_measurements(measured: "DryRunMeasurements") -> None:
    """Print what the dry run of a step measured."""
    print_fields(
        {
            "tool format": measured.tool_format,
            "groups with signal": f"{measured.groups_with_signal:.0%}",
            "calls that work": None if measured.valid_calls is None else f"{measured.valid_calls:.0%}",
            "gap, tree vs. padded": _format_gap(measured.tree_gap),
            "gap, sampler vs. learner": _format_gap(measured.logprob_gap),
            "cost per step": f"about {measured.step_seconds:.0f} s and {measured.step_bytes / 1e9:.1f} GB",
        }
    )


def _format_gap(gap: float | None) -> str | float | None:
    return format_value(gap) if gap else gap
