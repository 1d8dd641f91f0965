"""The rule for which of a run's settings go with its weights: its system prompt, template variables and tool format.

A job that uses trained weights takes them, unless the user gives others. A job that trains has only its own settings,
and warns if that leaves any of them out.
"""

import logging
import re
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rollyard.config import Settings
from rollyard.control import results
from rollyard.control.names import checkpoint_name
from rollyard.control.operation import ControlPlane, LocalControlPlane, threaded
from rollyard.errors import InputError, NotFound, RollyardError
from rollyard.jobs.planning import Job, system_prompt
from rollyard.store.files import Damaged
from rollyard.store.prompting import Prompting, read_export
from rollyard.store.runs import RunFolder
from rollyard.store.tinker_checkpoints import is_tinker_record
from rollyard.store.verification import PROGRESS, read_progress

log = logging.getLogger(__name__)

T = TypeVar("T")


async def settings_of_run(control: ControlPlane, run: str) -> dict[str, Any]:
    """A run's settings as JSON values. If they are damaged, this warns and returns none."""
    lost = "settings, with its template variables and tool format,"
    return await _unless_damaged(control.call(results.read_settings, run), lost) or {}


async def of_run(control: ControlPlane, run: str, settings: Mapping[str, Any]) -> Prompting:
    """How a run with these settings prompts its model. A damaged system prompt is left out, with a warning."""
    prompt = None
    if not settings or "system_prompt_file" in settings:
        prompt = await _unless_damaged(control.call(results.read_system_prompt, run), "system prompt")
    return Prompting.of_settings(settings, prompt or None)


@threaded
def of_folder(model: str) -> Prompting:
    """How an export, or a copy of a checkpoint, was prompted. An export's variables are in its chat template."""
    folder = Path(model)
    if folder.is_absolute() and (folder / PROGRESS).is_file():
        progress = read_progress(folder)
        if is_tinker_record(progress):  # its client made its own prompts
            return Prompting()
        if not progress.get("prompting"):
            log.warning(
                "%s does not say how it was prompted in training. Name its run, or give the same settings", folder
            )
        return Prompting.from_stored(progress)
    record = read_export(folder)
    return Prompting(record.system_prompt, tool_format=record.tool_format, show_examples=record.show_examples)


def checkpoint_at(model: str) -> str | None:
    """RUN@STEP, if `model` is the path of a checkpoint in this machine's home, as `Run.weights` is, or links to one."""
    if not Path(model).is_absolute():
        return None
    path = Path(model).resolve()
    step = re.fullmatch(r"step-(\d+)", path.name)
    run = RunFolder(path.parent.parent.name)
    if step and run.checkpoints.path(int(step[1])).resolve() == path:
        return f"{run.id}@{int(step[1])}"
    return None


def as_trained(job: Job, trained: Prompting) -> tuple[Settings, str | None]:
    """The settings and the system prompt with which a job uses trained weights.

    The user's own come first, then those of the weights, and then those of the environment's train.toml.
    """
    settings = job.settings
    taken = _not_given(trained, job.settings_from_overrides or settings)
    if names := _setting_names(taken):
        log.info("Using, as in its training: %s", ", ".join(names))

    own_prompt = system_prompt(settings)
    prompt = taken.system_prompt or own_prompt
    tool_format = settings.sampling.tool_format if taken.tool_format == "auto" else taken.tool_format
    template = {**settings.sampling.template, **taken.template}
    overrides_train_toml = (
        own_prompt not in (None, prompt)
        or settings.sampling.tool_format not in ("auto", tool_format)
        or any(template[name] != value for name, value in settings.sampling.template.items())
    )
    if overrides_train_toml:
        log.warning("The model is prompted as in its training, not as train.toml says. To follow that, pass it with -c")
    sampling = settings.sampling.model_copy(update={"template": template, "tool_format": tool_format})
    show_examples = settings.show_examples and taken.show_examples
    return settings.model_copy(update={"sampling": sampling, "show_examples": show_examples}), prompt


async def warn_of_prompt_settings_not_inherited(control: ControlPlane, settings: Settings) -> None:
    """Warn if a run would start from weights that were trained with settings that it does not give."""
    source = settings.checkpoints.start_from or settings.model
    with suppress(InputError, NotFound):  # starting the run reports those
        trained = await _of_source(control, source, may_be_run=bool(settings.checkpoints.start_from))
        if names := _setting_names(_not_given(trained, settings)):
            log.warning(
                "%s was trained with %s, which this run does not take from it. To prompt it as before, set the same",
                source,
                ", ".join(names),
            )


async def _of_source(control: ControlPlane, source: str, *, may_be_run: bool) -> Prompting:
    """How the weights that a run starts from were prompted."""
    if checkpoint := checkpoint_at(source):
        control = LocalControlPlane()
        source = checkpoint
    elif "/" in source or not may_be_run:
        return await of_folder(source)
    run, _ = checkpoint_name(source)
    return await of_run(control, run, await settings_of_run(control, run))


async def _unless_damaged(reading: Awaitable[T], what: str) -> T | None:
    """The result of reading one of a run's files or, with a warning, None if that is damaged."""
    try:
        return await reading
    except RollyardError as error:
        if error.code != Damaged.code:  # an error from a server keeps its code, but not its class
            raise
        log.warning("The run's %s cannot be used: %s", what, error)
        return None


def _not_given(trained: Prompting, given: Settings) -> Prompting:
    """The part of `trained` for which `given` has no value of its own."""
    return Prompting(
        system_prompt=None if "system_prompt_file" in given.model_fields_set else trained.system_prompt,
        template={name: value for name, value in trained.template.items() if name not in given.sampling.template},
        tool_format="auto" if "tool_format" in given.sampling.model_fields_set else trained.tool_format,
        show_examples=trained.show_examples or "show_examples" in given.model_fields_set,
    )


def _setting_names(prompting: Prompting) -> list[str]:
    """The names of the settings that are not at their defaults."""
    names = [f"sampling.template.{name}" for name in prompting.template]
    if prompting.tool_format == "auto_v1":  # which the user never chose, and so has to be told
        names.append('sampling.tool_format = "auto_v1"')
    elif prompting.tool_format != "auto":
        names.append("sampling.tool_format")
    if not prompting.show_examples:
        names.append("show_examples = false")
    if prompting.system_prompt:
        names.append("system_prompt_file")
    return names
