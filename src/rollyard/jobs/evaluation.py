"""Playing an environment without training: `rollyard eval` and `rollyard play`."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from rollyard.base.validation import validate
from rollyard.config import Settings
from rollyard.control.names import as_version
from rollyard.control.operation import ControlPlane
from rollyard.env.session import LocalTaskSet
from rollyard.env.task_fields import fields_of
from rollyard.errors import InputError, read_secret
from rollyard.jobs import assembly
from rollyard.jobs.evaluation_recording import Recording
from rollyard.jobs.loader import open_single_environment
from rollyard.jobs.planning import Job, system_prompt
from rollyard.records import EpisodeRecord, Group, Policy, Report, TaskSet
from rollyard.rl.callbacks import Callback
from rollyard.rl.evaluation import play_tasks, task_count
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner
from rollyard.rl.rollout.groups import with_group_rewards


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """What an evaluation takes besides its settings."""

    base_url: str | None = None
    """An OpenAI-compatible server that has the model. Without one, the model is loaded in this process."""
    api_key_env: str | None = None
    name: str | None = None
    by: Sequence[str] = ()
    """The fields of the tasks by which the report gives means."""
    resume: str | None = None
    """An evaluation that was interrupted, to add the missing tasks to."""


async def evaluate(
    job: Job,
    control: ControlPlane,
    callback: Callback,
    options: EvaluationOptions,
    *,
    model_name: str,
    prompt: str | None,
) -> Report:
    """Evaluate a model on the environment's held-out tasks, or on its training tasks if it has none, and store that.

    `model_name` is what the stored evaluation calls the model. `prompt` replaces the environment's system prompt.
    """
    settings = job.settings
    validate(Settings, {"name": options.name})
    async with AsyncExitStack() as stack:
        environment = await open_single_environment(job, stack, control)
        tasks = environment.held_out or environment.training
        if options.base_url:
            policy = _api_policy(settings, options.base_url, options.api_key_env, stack)
        else:
            callback.phase(f"Loading {settings.model}")
            model, tokenizer_info = await assembly.load(settings, stack, trainable=False)
            policy = assembly.token_policy(tokenizer_info, assembly.local_sampler(model, settings), settings)
        runner = LocalRolloutRunner(policy, settings.rewards, prompt, show_examples=settings.show_examples)

        recording = Recording(control, tasks.name, task_count(tasks, settings), options.by)
        described = settings.model_copy(update={"model": model_name, "name": options.name})
        if as_version(settings.env[0].id):
            described = described.with_envs({settings.env[0].id: tasks.name})  # which has the version's number
        if options.resume:
            await recording.resume(options.resume, described, prompt, partial(_is_same_task, tasks))
        else:
            await recording.create(described, prompt)
        groups = recording.groups
        return await recording.record(
            partial(play_tasks, runner, tasks, settings, callback, finished=list(groups), on_group=groups.append)
        )


async def play(job: Job, control: ControlPlane, policy: Policy, task: int, *, held_out: bool = False) -> EpisodeRecord:
    """Play one episode of a task, as a group of one. A failure is not retried, so that the user sees it."""
    settings = job.settings
    async with AsyncExitStack() as stack:
        environment = await open_single_environment(job, stack, control)
        tasks = environment.held_out if held_out else environment.training
        if not tasks:
            raise InputError("this environment has no eval_tasks")
        if tasks.size and not 0 <= task < tasks.size:
            raise InputError(f"there is no task {task}: they are numbered from 0 to {tasks.size - 1}")
        if task < 0:
            raise InputError(f"there is no task {task}: they are numbered from 0")
        runner = LocalRolloutRunner(
            policy, settings.rewards, system_prompt(settings), retry_delays=(), show_examples=settings.show_examples
        )
        spec: GroupSpec[TaskSet] = GroupSpec(tasks, task, settings.seed)
        [episode] = await with_group_rewards(runner, spec, [await runner.play(spec, settings.seed)])
        return episode


async def _is_same_task(tasks: TaskSet, group: Group) -> bool:
    """Whether a stored group's task is still at its index. Only a list of tasks in this process can have changed."""
    stored = [episode.task_fields for episode in group if episode.task_fields is not None]
    if not (isinstance(tasks, LocalTaskSet) and tasks.size and stored):
        return True
    return fields_of(await tasks.task(group[0].task, group[0].seed)) == stored[0]


def _api_policy(settings: Settings, base_url: str, api_key_env: str | None, stack: AsyncExitStack) -> Policy:
    from rollyard.protocols.openai.client import ApiPolicy

    key = read_secret(api_key_env, "the API key") if api_key_env else os.environ.get("OPENAI_API_KEY")
    policy = ApiPolicy(base_url, settings.model, settings.sampling, api_key=key, timeout=settings.timeouts.sampler)
    stack.push_async_callback(policy.aclose)
    return policy
