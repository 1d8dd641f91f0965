"""Playing an environment without training: `rollyard eval` and `rollyard play`."""

import os
from contextlib import AsyncExitStack

from rollyard.config import Settings
from rollyard.control.operation import Backend
from rollyard.errors import InputError, read_secret
from rollyard.jobs import assembly
from rollyard.jobs.loader import open_single_environment
from rollyard.jobs.planning import Job, system_prompt
from rollyard.records import EpisodeRecord, Policy, Report
from rollyard.rl import evaluation
from rollyard.rl.callbacks import Callback
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner


async def evaluate(
    job: Job,
    backend: Backend,
    callback: Callback,
    prompt: str | None,
    *,
    base_url: str | None = None,
    api_key_env: str | None = None,
) -> Report:
    """Evaluate a model on the environment's held-out tasks, or on its training tasks if it has none.

    The model is loaded in this process, unless `base_url` names an OpenAI-compatible server that has it.
    `prompt`, if given, replaces the environment's system prompt.
    """
    settings = job.settings
    async with AsyncExitStack() as stack:
        environment = await open_single_environment(job, stack, backend)
        if base_url:
            policy = _api_policy(settings, base_url, api_key_env, stack)
        else:
            callback.phase(f"Loading {settings.model}")
            model, tokenizer_info = await assembly.load(settings, stack, trainable=False)
            policy = assembly.token_policy(tokenizer_info, assembly.local_sampler(model, settings), settings)
        runner = LocalRolloutRunner(policy, settings.rewards, prompt)
        report, _ = await evaluation.evaluate(runner, environment.held_out or environment.training, settings, callback)
        return report


async def play(job: Job, backend: Backend, policy: Policy, task: int) -> EpisodeRecord:
    """Play one episode of a training task. A failure is not retried, since the user wants to see it."""
    settings = job.settings
    async with AsyncExitStack() as stack:
        environment = await open_single_environment(job, stack, backend)
        tasks = environment.training
        if tasks.size and not 0 <= task < tasks.size:
            raise InputError(f"there is no task {task}: they are numbered from 0 to {tasks.size - 1}")
        if task < 0:
            raise InputError(f"there is no task {task}: they are numbered from 0")
        runner = LocalRolloutRunner(policy, settings.rewards, system_prompt(settings), retry_delays=())
        return await runner.play(GroupSpec(tasks, task, settings.seed), settings.seed)


def _api_policy(settings: Settings, base_url: str, api_key_env: str | None, stack: AsyncExitStack) -> Policy:
    from rollyard.protocols.openai.client import ApiPolicy

    key = read_secret(api_key_env, "the API key") if api_key_env else os.environ.get("OPENAI_API_KEY")
    policy = ApiPolicy(base_url, settings.model, settings.sampling, api_key=key, timeout=settings.timeouts.sampler)
    stack.push_async_callback(policy.aclose)
    return policy
