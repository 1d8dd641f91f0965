"""The rule for which of a run's settings go with its weights: its system prompt, template variables and tool format.

A job that uses trained weights takes them, unless the user gives others. A job that trains has only its own settings,
and warns if that leaves any of them out.
"""

import logging
import re
from contextlib import suppress
from pathlib import Path

from rollyard.config import Settings
from rollyard.control import results
from rollyard.control.names import checkpoint_name
from rollyard.control.operation import Backend, LocalBackend, threaded
from rollyard.errors import InputError, NotFound
from rollyard.jobs.planning import Job, system_prompt
from rollyard.store.prompting import Prompting, read_export
from rollyard.store.runs import RunFolder

log = logging.getLogger(__name__)


async def of_run(backend: Backend, run: str) -> Prompting:
    """How a run prompts its model."""
    settings = await backend.call(results.read_settings, run)
    prompt = await backend.call(results.read_system_prompt, run) if "system_prompt_file" in settings else None
    return Prompting(prompt, settings["sampling"]["template"], settings["sampling"]["tool_format"])


async def of_folder(model: str) -> Prompting:
    """How an exported model was prompted. Its template variables are not listed, as its chat template holds them."""
    record = await threaded(read_export)(Path(model))
    return Prompting(record.system_prompt, tool_format=record.tool_format)


def checkpoint_at(model: str) -> str | None:
    """RUN@STEP, if `model` is the path of a checkpoint in this machine's home, as `Run.weights` is."""
    path = Path(model)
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
    taken = _not_given(trained, job.explicit or settings)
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
    return settings.model_copy(update={"sampling": sampling}), prompt


async def warn_of_prompt_settings_not_inherited(backend: Backend, settings: Settings) -> None:
    """Warn if a run would start from weights that were trained with settings that it does not give."""
    source = settings.checkpoints.start_from or settings.model
    with suppress(InputError, NotFound):  # starting the run reports those
        if settings.checkpoints.start_from and "/" not in source:
            trained = await of_run(backend, checkpoint_name(source)[0])
        elif checkpoint := checkpoint_at(source):
            trained = await of_run(LocalBackend(), checkpoint_name(checkpoint)[0])
        else:
            trained = await of_folder(source)
        if names := _setting_names(_not_given(trained, settings)):
            log.warning(
                "%s was trained with %s, which this run does not take from it. To prompt it as before, set the same",
                source,
                ", ".join(names),
            )


def _not_given(trained: Prompting, given: Settings) -> Prompting:
    """The part of `trained` for which `given` has no value of its own."""
    return Prompting(
        system_prompt=None if "system_prompt_file" in given.model_fields_set else trained.system_prompt,
        template={name: value for name, value in trained.template.items() if name not in given.sampling.template},
        tool_format="auto" if "tool_format" in given.sampling.model_fields_set else trained.tool_format,
    )


def _setting_names(prompting: Prompting) -> list[str]:
    """The names of the settings that are not at their defaults."""
    names = [f"sampling.template.{name}" for name in prompting.template]
    if prompting.tool_format != "auto":
        names.append("sampling.tool_format")
    if prompting.system_prompt:
        names.append("system_prompt_file")
    return names
