"""`rollyard runs rescore`: grading a stored evaluation with today's rewards, and storing that as a new one."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio

from rollyard.base.concurrency import gather
from rollyard.base.validation import validate
from rollyard.config import Settings
from rollyard.control import reports, results, runs
from rollyard.control.names import checkpoint_name
from rollyard.control.operation import ControlPlane
from rollyard.env.environment import Environment
from rollyard.env.folder import read_manifest
from rollyard.env.rescoring import Rescorer
from rollyard.env.task_fields import TaskFinder
from rollyard.errors import InputError, NotFound, suggest
from rollyard.jobs.evaluation_recording import Recording, stored_groups
from rollyard.jobs.planning import Job
from rollyard.protocols import local
from rollyard.records import Group, Report
from rollyard.rl.callbacks import Callback
from rollyard.rl.evaluation import with_fates

_MAX_CONCURRENT_GROUPS = 64


async def rescore(
    control: ControlPlane, reference: str, job: Job, callback: Callback, *, keep: Collection[str], name: str | None
) -> Report:
    """Grade an evaluation, or RUN's latest, with the job's environment. Nothing is stored unless all of it can be."""
    validate(Settings, {"name": name})
    env_name, environment = await _load(job)
    own_rewards = [reward.name for reward in environment.rewards]
    if unknown := [reward for reward in keep if reward not in own_rewards]:
        raise InputError(f'there is no reward "{unknown[0]}" to keep: {suggest(unknown[0], own_rewards)}')

    run = await control.call(runs.get_run, checkpoint_name(reference)[0])
    has_several_envs = len({report.env for report in run.evals if report.episodes}) > 1
    source = await control.call(reports.get_report, reference, env_name if has_several_envs else None)
    groups = await stored_groups(control, run.id, step=source.step or 0, env=source.env)
    if not groups:
        raise NotFound(f"the episodes of {reference} are missing")

    stored_settings = Settings.model_validate(await control.call(results.read_settings, run.id))
    rules = stored_settings.rewards.model_copy(update=job.settings.rewards.model_dump(exclude_unset=True))
    tasks = environment.eval_tasks or environment.tasks
    finder = TaskFinder(tasks, await tasks.first(tasks.size) if tasks.size else [])
    rescorer = Rescorer(environment, finder, rules, job.settings.timeouts.environment, keep)
    slots = anyio.Semaphore(_MAX_CONCURRENT_GROUPS)

    async def rescore_group(group: Group) -> Group:
        async with slots:
            rescored = await rescorer.rescore(group)
        for episode in rescored:
            callback.episode(episode)
        return with_fates(Group(replace(episode, env=env_name) for episode in rescored))

    callback.phase("Grading", sum(map(len, groups)))
    rescored = await gather(partial(rescore_group, group) for group in groups)

    origin = run.id if run.method == "eval" else f"{run.id}@{source.step}"
    model = f"{run.id}@{source.step}" if source.step else run.model
    settings = stored_settings.model_copy(
        update={"model": model, "name": name, "env": job.settings.env, "rewards": rules}
    )
    recording = Recording(control, env_name, run.max_steps if run.method == "eval" else len(rescored))
    await recording.create(settings, await control.call(results.read_system_prompt, run.id))
    recording.groups += rescored
    return await recording.finish(f"The episodes of {origin}, graded again")


async def _load(job: Job) -> tuple[str, Environment]:
    """The job's environment, and its name. Its tools and its world are not started."""
    ref = job.settings.env[0]
    if job.env_objects:
        return ref.id, job.env_objects[0]
    folder = Path(ref.id)
    if not folder.is_absolute():
        raise InputError(f"the rewards are run in this process, so give the folder of {ref.id}")
    manifest = read_manifest(folder)
    return manifest.name, await local.load(folder, manifest.entry, ref.args)
