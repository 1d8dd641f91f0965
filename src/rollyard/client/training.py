"""The workflows that run a model: train, resume, evaluate and serve.

A run executes in one of three places: in this process, in a background process (`detach`), or on a server.
In each, the work is done by `jobs.training.execute`.
"""

import json
import logging
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from rollyard.base.validation import validate
from rollyard.client import deploying, exporting, following
from rollyard.config import Settings
from rollyard.control import results, runs
from rollyard.control.names import checkpoint_name
from rollyard.control.operation import ControlPlane, LocalControlPlane, threaded
from rollyard.env.folder import read_manifest
from rollyard.errors import InputError, NotFound, RollyardError, TooLarge
from rollyard.jobs import evaluation, prompting
from rollyard.jobs.planning import Job, system_prompt, with_deployed_version
from rollyard.jobs.settings_files import load_settings
from rollyard.jobs.training import execute
from rollyard.records import LIVE_STATES, Report, Run
from rollyard.rl.callbacks import Callback
from rollyard.sft.dataset import with_run_length
from rollyard.sft.formats import Demonstration, read_demonstrations
from rollyard.store.prompting import Prompting, read_export
from rollyard.store.runs import RunFolder
from rollyard.store.verification import verify_folder

log = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 10


async def train(control: ControlPlane, job: Job, callback: Callback, *, detach: bool = False) -> Run:
    """Start a training run, and return it once it has ended or, with `detach`, as soon as it is submitted."""
    settings = job.settings
    prompt = system_prompt(settings)
    settings.check_trainable()
    # A server's run has these warnings in its log, which is followed unless the run is detached.
    if detach or isinstance(control, LocalControlPlane):
        for warning in settings.warnings():
            log.warning("%s", warning)
    demonstrations = _demonstrations(settings)
    if settings.name:
        await _warn_if_name_is_taken(control, settings.name)
    await prompting.warn_of_prompt_settings_not_inherited(control, settings)

    if isinstance(control, LocalControlPlane) and not detach:
        folder, lock = await threaded(runs.create)(control.caller, settings, prompt, demonstrations)
        with lock, _discard_if_never_started(folder), _resume_hint_on_cancel(folder):
            return await execute(control, folder, job, callback)

    run = await _submit(control, job, prompt, demonstrations)
    if detach:
        return run
    return await _follow(control, run, callback, log_offset=0)


async def resume(
    control: ControlPlane,
    run: str,
    max_steps: int | None,
    callback: Callback,
    *,
    cluster: dict[str, Any] | None = None,
    detach: bool = False,
) -> Run:
    """Continue an ended run from its last checkpoint. Returns as `train` does."""
    if max_steps is not None and max_steps < 1:
        raise InputError("max_steps must be above 0")

    if isinstance(control, LocalControlPlane) and not detach:
        folder, lock = await threaded(runs.reopen)(control.caller, run, max_steps, cluster)
        with lock, _resume_hint_on_cancel(folder):
            return await execute(control, folder, None, callback)

    end_of_log = await control.call(results.read_logs, checkpoint_name(run)[0], tail=0)
    resumed = await control.call(runs.resume_run, run, max_steps, cluster)
    if detach:
        return resumed
    return await _follow(control, resumed, callback, log_offset=end_of_log.offset)


async def resolve_settings(control: ControlPlane, job: Job) -> Settings:
    """Return the settings that a run of the job would have, without deploying or starting anything."""
    settings = job.settings
    system_prompt(settings)  # raises if the file is missing or empty
    if control.url:
        for env_id in settings.env_ids:
            if Path(env_id).is_absolute():
                read_manifest(Path(env_id))  # raises if the folder is not an environment
                settings = with_deployed_version(settings, Path(env_id), env_id)
    resolved = validate(Settings, await control.call(runs.resolve_settings, _explicit_values(settings)))

    demonstrations = _demonstrations(settings)
    if demonstrations is not None:  # their number decides the run's length
        count = sum(1 for _ in islice(demonstrations, settings.num_tasks))
        sized = with_run_length(settings, count)
        resolved = resolved.model_copy(update={"max_steps": sized.max_steps, "sft": sized.sft})
    return resolved.model_copy(update={"system_prompt_file": settings.system_prompt_file})


async def evaluate(
    control: ControlPlane, job: Job, callback: Callback, options: evaluation.EvaluationOptions
) -> Report:
    """Evaluate a model, or a run's checkpoint, on the job's environment, and store the evaluation.

    Unless `base_url` serves it, the model runs in this process, even if the environment is a version on a server.
    Trained weights are then prompted as in their training.
    """
    async with AsyncExitStack() as stack:
        if options.name and not options.resume:
            with suppress(RollyardError):  # an evaluation goes on even if it cannot be stored
                await _warn_if_name_is_taken(control, options.name)
        model_name = job.settings.model
        if options.base_url:
            prompt = system_prompt(job.settings)
        else:
            model = await _find_model(control, model_name, stack)
            if model.run:
                model_name = f"{model.run.id}@{model.step}"
            settings, prompt = prompting.as_trained(job, model.prompting)
            job = replace(job, settings=settings.model_copy(update={"model": model.source}))
        return await evaluation.evaluate(job, control, callback, options, model_name=model_name, prompt=prompt)


async def serve(
    control: ControlPlane,
    model: str,
    overrides: dict[str, Any],
    api_key: str | None,
    listener: socket.socket,
    on_ready: Callable[[], None],
    *,
    with_preamble: bool,
) -> None:
    """Serve a model, or a run's checkpoint, over OpenAI's chat completions.

    Trained weights are prompted as in training, except that the system prompt comes only `with_preamble`, since clients
    may send their own. A run's temperature is the default of requests.
    """
    from rollyard.jobs.serve import serve as serve_policy  # the web framework is slow to import

    async with AsyncExitStack() as stack:
        settings = load_settings(None, overrides | {"model": model})
        found = await _find_model(control, settings.model, stack)
        settings, prompt = prompting.as_trained(Job(settings), found.prompting)
        settings = settings.model_copy(update={"model": found.source})
        if found.temperature is not None:
            sampling = settings.sampling.model_copy(update={"temperature": found.temperature})
            settings = settings.model_copy(update={"sampling": sampling})
        if found.run:
            preamble = await exporting.read_preamble(found.control, found.run, found.step)
        else:
            preamble = (await threaded(read_export)(Path(found.source))).preamble
        if prompt and not preamble:  # the examples differed between tasks, or no episode is left to show them
            preamble = [{"role": "system", "content": prompt}]
        if with_preamble and not preamble:
            raise InputError(
                f'--preamble: "{model}" is not a run with one system prompt or set of examples for all tasks'
            )
        if preamble and not with_preamble:
            log.warning(
                "It was trained with a system prompt or examples, and may do far worse without them. "
                "Send them in each request, or serve it with --preamble"
            )
        await serve_policy(settings, model, api_key, preamble if with_preamble else [], listener, on_ready)


# Preparing a run


def _demonstrations(settings: Settings) -> Iterator[Demonstration] | None:
    """The demonstrations of a supervised run, or None if the run has none."""
    if settings.method == "sft" and settings.sft.data:
        return read_demonstrations(settings.sft.data)
    return None


async def _warn_if_name_is_taken(control: ControlPlane, name: str) -> None:
    for kind in ("Run", "Evaluation"):
        page = await control.call(runs.list_runs, name=name, evaluations=kind == "Evaluation")
        if ids := [run.id for run in page.items if run.name == name]:  # the list has any name that contains this one
            log.warning('%s %s is named "%s" too, so you will need their ids to tell them apart', kind, ids[0], name)


# A run in this process


@contextmanager
def _discard_if_never_started(folder: RunFolder) -> Iterator[None]:
    """Delete a run that fails on bad input before any step or evaluation, since it has nothing worth keeping."""
    try:
        yield
    except InputError:
        if not (folder.read().step or folder.read().evals):
            runs.discard(folder)
        raise


@contextmanager
def _resume_hint_on_cancel(folder: RunFolder) -> Iterator[None]:
    """Log how to resume the run if it is cancelled, as by Ctrl-C."""
    try:
        yield
    except anyio.get_cancelled_exc_class():
        _log_resume_hint(folder.id)
        raise


def _log_resume_hint(run_id: str) -> None:
    log.info("Stopped. To go on: rollyard runs resume %s", run_id)


# A run in another process


async def _submit(
    control: ControlPlane, job: Job, prompt: str | None, demonstrations: Iterator[Demonstration] | None
) -> Run:
    """Hand the job to a background process or to a server. For a server, local folders are deployed first."""
    _check_no_python_objects(job)
    settings = job.settings
    rows = None
    if demonstrations is not None:
        rows = await threaded(_as_json_rows)(control, islice(demonstrations, settings.num_tasks))
    if control.url:
        settings = await _deploy_local_folders(control, settings)
    if rows is None:
        return await control.call(runs.submit_run, _explicit_values(settings), prompt)
    return await control.call(runs.submit_sft_run, _explicit_values(settings), rows, prompt)


def _check_no_python_objects(job: Job) -> None:
    """Raise if the job holds an environment or a function as an object, which exists only in this process."""
    if job.env_objects:
        raise InputError(
            "an Environment object cannot go to another process: put it in a folder, as `rollyard init` does"
        )
    if key := next(iter(job.functions), None):
        raise InputError(
            f'a function object cannot go to another process: put it in a file, and set {key} = "file.py:name"'
        )


def _as_json_rows(control: ControlPlane, demonstrations: Iterable[Demonstration]) -> list[dict[str, Any]]:
    """Convert demonstrations for a request's body. Raises `TooLarge` as soon as they pass a server's limit."""
    rows = []
    size = 0
    for demonstration in demonstrations:
        row = vars(demonstration)
        rows.append(row)
        size += len(json.dumps(row))
        if control.url and size > runs.MAX_DEMONSTRATIONS_BYTES:
            raise TooLarge(
                f"sft.data: a server takes up to {runs.MAX_DEMONSTRATIONS_BYTES >> 20} MiB of demonstrations. "
                "Leave a shared system prompt and tools to the environment, or train on the server's own machine"
            )
    return rows


async def _deploy_local_folders(control: ControlPlane, settings: Settings) -> Settings:
    """Deploy each environment that is a local folder, and return the settings with the versions in their place."""
    for env_id in dict.fromkeys(settings.env_ids):
        if Path(env_id).is_absolute():
            deployed = await deploying.deploy(control, Path(env_id))
            log.info("Using %s, deployed from %s", deployed, env_id)
            settings = with_deployed_version(settings, Path(env_id), str(deployed))
    return settings


def _explicit_values(settings: Settings) -> dict[str, Any]:
    """The settings that the user set, as JSON. Defaults are left out, since the control plane decides some."""
    return settings.model_dump(mode="json", exclude_unset=True, exclude={"system_prompt_file"})


async def _follow(control: ControlPlane, run: Run, callback: Callback, *, log_offset: int) -> Run:
    """Relay a run's log until the run ends, and return the ended run.

    Ctrl-C stops the run, as it would in this process. Losing the connection does not.
    """
    log.info("Run %s is %s. Ctrl-C stops it; it goes on if this machine goes away", run.id, run.state)
    callback.phase(f"Following {run.id}")
    try:
        async for lines in following.log_pages(control, run.id, offset=log_offset, follow=True):
            for line in lines:
                log.info("%s", line)
    except anyio.get_cancelled_exc_class():
        with anyio.move_on_after(_STOP_TIMEOUT_SECONDS, shield=True), suppress(RollyardError):
            stopping = await control.call(runs.stop_run, run.id)
            if stopping.state in (*LIVE_STATES, "stopped"):
                _log_resume_hint(run.id)
        raise
    return await control.call(runs.get_run, run.id)


# The model to evaluate or serve


class _FoundModel(NamedTuple):
    """Where to load a model from, and how it was prompted in training."""

    source: str
    """A folder, or a Hugging Face id."""
    prompting: Prompting
    control: ControlPlane
    """The control plane that has the run."""
    run: Run | None = None
    """The run, if the model is one's checkpoint."""
    step: int = 0
    temperature: float | None = None
    """The run's, if it is known."""


async def _find_model(control: ControlPlane, model: str, stack: AsyncExitStack) -> _FoundModel:
    """Find the model that a user names. A run's checkpoint is copied into a folder that lasts as long as `stack`."""
    if name := prompting.checkpoint_at(model):
        with suppress(NotFound):  # a folder that was copied there is no run
            return await _find_model(LocalControlPlane(), name, stack)
    run = await _run_named(control, model)
    if not run:
        await threaded(verify_folder)(Path(model))  # it may be a copy of a checkpoint
        return _FoundModel(model, await prompting.of_folder(model), control)
    _, step = checkpoint_name(model)
    checkpoint = await control.call(results.get_checkpoint, run.id, step)
    log.info("Using the checkpoint of run %s at step %d", run.id, checkpoint.step)
    # Copied even on this machine, since a live run may replace its checkpoint at any moment.
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollyard-")))
    await exporting.download(control, run.id, checkpoint, folder)
    settings = await prompting.settings_of_run(control, run.id)
    trained = await prompting.of_run(control, run.id, settings)
    temperature = settings["sampling"]["temperature"] if settings else None
    return _FoundModel(str(folder), trained, control, run, checkpoint.step, temperature)


async def _run_named(control: ControlPlane, model: str) -> Run | None:
    """The run that `model` names, or None if it is a path or a Hugging Face id.

    Most of those have a slash, but a few do not, such as gpt2.
    """
    if "/" in model:
        return None
    reference, _ = checkpoint_name(model)
    try:
        run = await control.call(runs.get_run, reference)
    except NotFound as error:
        if "@" in model:
            raise
        log.info("Looking for a model of that name, as %s", error)
        return None
    return None if run.method == "eval" else run
