"""Settings in, parts out: the one place that picks back ends.

Everything that can be wrong with the input is found here before torch is imported.
"""

import logging
import os
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

import anyio

from rollyard.concurrency import Worker
from rollyard.config import EnvRef, Settings
from rollyard.control.operation import Backend, Caller
from rollyard.errors import InputError, secret
from rollyard.opener import Opened, Opener
from rollyard.planning import Job, system_prompt
from rollyard.records import EpisodeRecord, Policy, Report, Trainer
from rollyard.rollout.episode import Assignment, Player
from rollyard.store.runs import RunFolder
from rollyard.tools.toolbox import check_names
from rollyard.training import evaluation
from rollyard.training.loop import Training
from rollyard.training.stalls import Stall
from rollyard.training.tracking import Tracker
from rollyard.training.watcher import Watcher

if TYPE_CHECKING:
    from rollyard.model.loading import Loaded
    from rollyard.sampling.sampler import LocalSampler

log = logging.getLogger(__name__)


async def train(job: Job, backend: Backend, folder: RunFolder, watcher: Watcher) -> Stall | None:
    settings = job.settings
    async with AsyncExitStack() as stack:
        opener = Opener(settings, backend, stack, holder=f"run {folder.id}")
        opened = [await opener.open(ref, job.objects.get(index)) for index, ref in enumerate(settings.env)]
        # In a mix, a name need only mean something to one of the environments.
        check_names(settings.tools, {name for each in opened for name in each.tool_names})
        held_out = [each.held_out for each in opened if each.held_out]
        if settings.eval.env:
            opener = Opener(settings.model_copy(update={"num_tasks": None}), backend, stack, holder=f"run {folder.id}")
            others = [await opener.open(EnvRef(id=id)) for id in settings.eval.env]
            held_out = [other.held_out or other.training for other in others]
        asked = [key for key in sorted(settings.eval.model_fields_set) if getattr(settings.eval, key)]
        if asked and not held_out:
            raise InputError(
                f"eval.{asked[0]} is set, but there is nothing to evaluate on: add eval_tasks, or set eval.env"
            )

        watcher.phase(f"Loading {settings.model}")
        policy, trainer = await _trainable(settings, stack)
        log.info("Run %s, in %s", folder.id, folder.path)
        tracker = Tracker(settings, folder)
        stack.push_async_exit(lambda kind, *_: tracker.close(failed=bool(kind and issubclass(kind, Exception))))
        mix = [(each.training, ref.weight) for each, ref in zip(opened, settings.env, strict=True)]
        player = Player(policy, settings.rewards, system_prompt(settings))
        return await Training(settings, mix, held_out, player, trainer, folder, watcher, tracker).run()


async def evaluate(
    job: Job, backend: Backend, watcher: Watcher, *, base_url: str | None = None, api_key_env: str | None = None
) -> Report:
    settings = job.settings
    async with AsyncExitStack() as stack:
        opened, prompt = await open_only(job, stack, backend), system_prompt(settings)
        if base_url:
            policy = _remote(settings, base_url, api_key_env, stack)
        else:
            watcher.phase(f"Loading {settings.model}")
            policy, _ = _local(await _load(settings, stack, trainable=False), settings)
        player = Player(policy, settings.rewards, prompt)
        report, _ = await evaluation.evaluate(player, opened.held_out or opened.training, settings, watcher)
        return report


async def play(job: Job, backend: Backend, policy: Policy, task: int) -> EpisodeRecord:
    """One episode, with no retry: whoever is playing wants to see the failure."""
    async with AsyncExitStack() as stack:
        tasks, settings = (await open_only(job, stack, backend)).training, job.settings
        if task < 0 or task >= (tasks.size or task + 1):
            raise InputError(
                f"there is no task {task}: they are numbered from 0" + (f" to {tasks.size - 1}" if tasks.size else "")
            )
        player = Player(policy, settings.rewards, system_prompt(settings), retry_delays=())
        return await player.play(Assignment(tasks, task, settings.seed), settings.seed)


async def open_only(job: Job, stack: AsyncExitStack, backend: Backend | None = None) -> Opened:
    if len(job.settings.env) > 1:
        raise InputError("the settings list several environments: name the one to use")
    opened = await Opener(job.settings, backend or Caller(), stack).open(job.settings.env[0], job.objects.get(0))
    check_names(job.settings.tools, opened.tool_names)
    return opened


def _remote(settings: Settings, base_url: str, api_key_env: str | None, stack: AsyncExitStack) -> Policy:
    from rollyard.endpoint.client import ApiPolicy

    key = secret(api_key_env, "the API key") if api_key_env else os.environ.get("OPENAI_API_KEY")
    policy = ApiPolicy(base_url, settings.model, settings.sampling, api_key=key, timeout=settings.timeouts.sampler)
    stack.push_async_callback(policy.aclose)
    return policy


async def _load(settings: Settings, stack: AsyncExitStack, *, trainable: bool) -> "Loaded":
    worker = Worker(grace=20)

    def load() -> "Loaded":
        from rollyard.model import loading

        return loading.load(settings, worker, trainable=trainable)

    async def release() -> None:
        # A process that exits while a thread is inside torch aborts.
        with anyio.move_on_after(10, shield=True):
            await worker.run(lambda: None)
        worker.close()

    stack.push_async_callback(release)
    return await worker.run(load)


def _local(loaded: "Loaded", settings: Settings) -> tuple[Policy, "LocalSampler"]:
    from rollyard.chat.template import Template
    from rollyard.rollout.token_policy import TokenPolicy
    from rollyard.sampling.flat_decoder import FlatDecoder
    from rollyard.sampling.sampler import LocalSampler
    from rollyard.sampling.tree_decoder import TreeDecoder

    network, sampling = loaded.network, settings.sampling
    template = Template(
        loaded.tokenizer, stop=loaded.stop, tool_format=sampling.tool_format, variables=sampling.template
    )
    decoder = FlatDecoder(network) if network.why_flat else TreeDecoder(network)
    sampler = LocalSampler(decoder, network.worker, timeout=settings.timeouts.sampler)
    return TokenPolicy(template, sampler, sampling, loaded.context_length), sampler


async def _trainable(settings: Settings, stack: AsyncExitStack) -> tuple[Policy, Trainer]:
    loaded = await _load(settings, stack, trainable=True)
    from rollyard.learning.trainer import LocalTrainer

    policy, sampler = _local(loaded, settings)
    return policy, LocalTrainer(loaded.network, settings, loaded.tokenizer, sampler.give_way)
