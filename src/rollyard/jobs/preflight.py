"""`rollyard check`: runs the checks of an environment, demonstrations and a model, cheapest first."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rollyard.checks.behaviour import BehaviourChecks
from rollyard.checks.demonstrations import DemonstrationsReport, check_demonstrations
from rollyard.checks.dry_run import DryRunMeasurements, dry_run
from rollyard.checks.player import AnyTaskSet, Player
from rollyard.checks.prompts import check_prompts
from rollyard.config import EnvRef, Settings
from rollyard.control.admission import resolve_start_from, resolve_teacher
from rollyard.control.operation import Caller, ControlPlane, threaded
from rollyard.env.environment import Environment
from rollyard.env.folder import read_manifest
from rollyard.errors import InputError, NotFound
from rollyard.jobs import assembly, prompting
from rollyard.jobs.demonstrations import example_maker
from rollyard.jobs.loader import LoadedEnvironment, open_single_environment
from rollyard.jobs.planning import Job, system_prompt
from rollyard.jobs.teacher import check_teacher_differs, open_teacher
from rollyard.protocols import local
from rollyard.records import Finding, InitialObservation, TaskSet
from rollyard.rl.callbacks import Callback
from rollyard.rl.rollout.episode import LocalRolloutRunner, as_shown, initial_observation_of
from rollyard.rl.teacher import Teacher
from rollyard.rl.training.custom_functions import load_functions
from rollyard.store.adapters import read_layout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckReport:
    """The result of `rollyard check`."""

    ok: bool
    """True if no finding is an error."""
    findings: list[Finding]
    episodes: int
    """The number of episodes that scripted policies played, with no model."""
    measurements: DryRunMeasurements | None = None
    demonstrations: DemonstrationsReport | None = None
    preview: tuple[int, InitialObservation] | None = None
    """One task's index, and what the model is first shown in it."""


async def check(job: Job, control: ControlPlane, callback: Callback, *, with_model: bool) -> CheckReport:
    """Check the job's settings, environment and demonstrations. `with_model` adds the checks that load the model."""
    settings = job.settings
    prompt = system_prompt(settings)
    if settings.env and Path(settings.env[0].id).is_absolute():
        read_manifest(Path(settings.env[0].id))  # raises if the folder has no valid manifest
    if with_model or settings.method == "sft":
        settings.check_trainable()
    for warning in settings.warnings():
        log.warning("%s", warning)
    functions = await threaded(load_functions)(settings, job.functions)
    checkpoint = None
    if with_model or settings.sft.data or (settings.checkpoints.start_from and not control.url):
        await prompting.warn_of_prompt_settings_not_inherited(control, settings)
        settings, checkpoint = await _starting_point(control, settings)

    findings: list[Finding] = []
    episodes = 0
    environment = None
    measurements = None
    demonstrations = None
    preview = None
    async with AsyncExitStack() as stack:

        async def reopen() -> AnyTaskSet:
            await control.aclose()  # stop a deployed version's idle instances, so that it is loaded afresh
            return (await open_single_environment(job, stack, control)).training

        async def initial_observation(tasks: TaskSet, task: int) -> InitialObservation:
            return as_shown(await initial_observation_of(tasks, task, prompt), show_examples=settings.show_examples)

        if settings.env:
            callback.phase("Checking the environment")
            try:
                environment = await open_single_environment(job, stack, control)
            except NotFound:
                raise
            except InputError as error:
                finding = Finding("load", "error", "the environment does not load", str(error), "Correct that first")
                return CheckReport(False, [finding], 0)
            player = Player(environment.training, settings.rewards, prompt)
            behaviour = BehaviourChecks(player)
            findings += environment.findings
            findings += await behaviour.check(reopen, partial(_reimport, settings.env[0]))
            if behaviour.preview:
                task, initial = behaviour.preview
                preview = (task, as_shown(initial, show_examples=settings.show_examples))
            episodes = player.episode_count
        can_play = not any(finding.check in ("episodes", "reset") and finding.level == "error" for finding in findings)
        if can_play and settings.sft.data:
            callback.phase("Checking the demonstrations")
            task_sets: list[TaskSet] = [environment.training] if environment else []
            maker = await example_maker(settings, initial_observation, task_sets, checkpoint)
            data_findings, demonstrations = await check_demonstrations(settings, maker)
            findings += data_findings
        if can_play and environment and with_model:
            teacher = await _teacher(control, settings, checkpoint, callback, stack)
            model_findings, measurements = await _check_with_model(
                settings, environment, checkpoint, teacher, functions, callback, stack
            )
            findings += model_findings
    findings.sort(key=lambda finding: finding.level)  # errors before warnings
    ok = all(finding.level != "error" for finding in findings)
    return CheckReport(ok, findings, episodes, measurements, demonstrations, preview)


async def _reimport(ref: EnvRef) -> Environment | None:
    """Import an environment's folder again. Returns None if it is not a folder, or cannot be imported twice."""
    folder = Path(ref.id)
    if not folder.is_absolute():
        return None
    try:
        return await local.load(folder, read_manifest(folder).entry, ref.args)
    except InputError:
        return None


async def _starting_point(control: ControlPlane, settings: Settings) -> tuple[Settings, Path | None]:
    """Resolve `start_from` into settings and a checkpoint's folder. If that fails, warn and use the base model."""
    if settings.checkpoints.start_from and control.url:
        log.warning("The checks use %s as it is, since they cannot load a server's checkpoint", settings.model)
        return settings, None
    try:
        return await threaded(resolve_start_from)(Caller(), settings)
    except (InputError, NotFound) as error:  # the run that it names may not have been trained yet
        log.warning("The checks use %s as it is, since training would not start: %s", settings.model, error)
        return settings, None


async def _teacher(
    control: ControlPlane, settings: Settings, start: Path | None, callback: Callback, stack: AsyncExitStack
) -> Teacher | None:
    """Open the teacher, if there is one. If it is a run that is not on this machine, warn and do without it."""
    if settings.teacher.model and not settings.teacher.url and control.url:
        log.warning("The checks leave the teacher out, since it may be one of the server's runs")
        return None
    try:
        settings, checkpoint = await threaded(resolve_teacher)(Caller(), settings)
    except NotFound as error:  # it may not have been trained yet
        log.warning("The checks leave the teacher out: %s", error)
        return None
    return await open_teacher(settings, callback, stack, start=start, checkpoint=checkpoint)


async def _check_with_model(
    settings: Settings,
    environment: LoadedEnvironment,
    checkpoint: Path | None,
    teacher: Teacher | None,
    functions: Mapping[str, Callable[..., Any]],
    callback: Callback,
    stack: AsyncExitStack,
) -> tuple[list[Finding], DryRunMeasurements | None]:
    """Load the model and check the prompts. For reinforcement learning, also make a dry run of one step."""
    prompt = system_prompt(settings)
    callback.phase(f"Loading {settings.model}")
    layout = await threaded(read_layout)(checkpoint) if checkpoint else None
    loaded = await assembly.load(settings, stack, trainable=True, start=checkpoint, layout=layout)
    policy = assembly.token_policy(loaded.tokenizer_info, assembly.local_sampler(loaded.model, settings), settings)
    findings: list[Finding] = []
    for tasks in (environment.training, environment.held_out):
        if tasks:
            failed_checks = {finding.check for finding in findings}
            prompt_findings = await check_prompts(policy, tasks, prompt)
            findings += [finding for finding in prompt_findings if finding.check not in failed_checks]
    if settings.method == "sft":
        return findings, None
    learner = assembly.local_learner(loaded, settings)
    if checkpoint:
        await learner.restore(checkpoint, 0)
    runner = LocalRolloutRunner(policy, settings.rewards, prompt, show_examples=settings.show_examples)
    await check_teacher_differs(settings, runner, [environment.training])
    tool_format = policy.template.describe_tool_format()
    dry_run_findings, measurements = await dry_run(
        settings, loaded.model, learner, runner, environment.training, callback, functions, tool_format, teacher
    )
    return [*findings, *dry_run_findings], measurements
