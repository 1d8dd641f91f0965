"""Settings in, parts out: the one place that picks back ends.

Everything that can be wrong with the input is found here before torch is imported.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

from rollyard.concurrency import Worker
from rollyard.config import EnvRef, Settings, load_settings
from rollyard.environment.environment import Environment
from rollyard.environment.folder import load_entry, read_manifest
from rollyard.environment.session import LocalTaskSet
from rollyard.environment.tasks import Tasks
from rollyard.errors import InputError, secret, with_author_frames
from rollyard.records import EpisodeRecord, Policy, Report, Run, TaskSet, Trainer
from rollyard.rollout.episode import Assignment, Player
from rollyard.store.runs import RunFolder
from rollyard.textfiles import read_text
from rollyard.tools.toolbox import Toolbox, check_names, open_toolbox
from rollyard.training import evaluation
from rollyard.training.loop import Training
from rollyard.training.watcher import Watcher

if TYPE_CHECKING:
    from rollyard.model.loading import Loaded

log = logging.getLogger(__name__)

EnvArgument: TypeAlias = str | os.PathLike[str] | Environment


@dataclass(frozen=True)
class Job:
    """Settings, and the environments that were given as objects, by their place in `settings.env`."""

    settings: Settings
    objects: Mapping[int, Environment]


def plan(envs: Sequence[EnvArgument], config: Path | None, overrides: Mapping[str, Any]) -> Job:
    """Resolve the settings. Environments given here replace the file's, but keep its weight and args for them."""
    folders = {
        index: Path(env).expanduser().resolve() for index, env in enumerate(envs) if not isinstance(env, Environment)
    }
    if own_file := not config and len(envs) == 1 and folders and (folders[0] / "train.toml").is_file():
        config = folders[0] / "train.toml"
        log.info("Using the settings in %s", config)
    settings = load_settings(config, overrides)
    refs, objects = list[EnvRef](), dict[int, Environment]()
    for index, env in enumerate(envs):
        if isinstance(env, Environment):
            objects[len(refs)] = env
        id = str(folders.get(index, "environment"))
        refs += [ref for ref in settings.env if ref.id == id and index in folders] or [EnvRef(id=id)]
    if own_file and settings.env and not any(ref in refs for ref in settings.env):
        raise InputError(f'{config}: no [[env]] there is this environment, so its args would be lost; write id = "."')
    if not (refs or settings.env):
        raise InputError("no environment: name its folder, or list it under [[env]] in the file given with -c")
    settings = settings.model_copy(update={"env": refs or settings.env})
    settings.as_toml()  # what cannot be stored is better refused now than once the model has loaded
    return Job(settings, objects)


def with_eval_size(overrides: Mapping[str, Any], num_tasks: int | None, group_size: int | None) -> dict[str, Any]:
    """For an evaluation by itself, these two mean the keys of [eval]."""
    given = {
        key: value for key, value in {"num_tasks": num_tasks, "group_size": group_size}.items() if value is not None
    }
    return {**overrides, "eval": {**overrides.get("eval", {}), **given}}


async def train(job: Job, watcher: Watcher) -> Run:
    settings = job.settings
    if settings.sampling.temperature == 0:
        raise InputError("sampling.temperature must be above 0 for training: at 0 a group's episodes are all the same")
    if settings.group_size == 1:
        raise InputError(
            "group_size must be at least 2 for training: an episode is judged against the rest of its group"
        )
    async with AsyncExitStack() as stack:
        opened: list[Opened] = []
        for index, ref in enumerate(settings.env):
            taken = [each.training.name for each in opened]
            opened.append(await _open(ref, job.objects.get(index), settings, stack, taken))
        check_names(settings.tools, [each.toolbox for each in opened])
        held_out = [each.held_out for each in opened if each.held_out]
        if settings.eval.env:
            other = await _open(EnvRef(id=settings.eval.env), None, settings, stack)
            held_out = [other.held_out or other.training]
        if not held_out and settings.eval.every:
            raise InputError("eval.every is set, but there is nothing to evaluate on: add eval_tasks, or set eval.env")
        system_prompt = _system_prompt(settings)

        watcher.phase(f"Loading {settings.model}")
        policy, trainer = await _trainable(settings, stack)
        folder = RunFolder.create(settings)
        stack.enter_context(folder.logging())
        log.info("Run %s, in %s", folder.path.name, folder.path)
        mix = [(each.training, ref.weight) for each, ref in zip(opened, settings.env, strict=True)]
        player = Player(policy, settings.rewards, system_prompt)
        return await Training(settings, mix, held_out, player, trainer, folder, watcher).run()


async def evaluate(
    job: Job, watcher: Watcher, *, base_url: str | None = None, api_key_env: str | None = None
) -> Report:
    settings = job.settings
    async with AsyncExitStack() as stack:
        opened = await open_only(job, stack)
        system_prompt = _system_prompt(settings)
        if base_url:
            policy = _remote(settings, base_url, api_key_env, stack)
        else:
            watcher.phase(f"Loading {settings.model}")
            policy = _local(await _load(settings, stack, trainable=False), settings)
        player = Player(policy, settings.rewards, system_prompt)
        report, _ = await evaluation.evaluate(player, opened.held_out or opened.training, settings, watcher)
        return report


async def play(job: Job, policy: Policy, task: int) -> EpisodeRecord:
    """One episode, with no retry: whoever is playing wants to see the failure."""
    async with AsyncExitStack() as stack:
        tasks, settings = (await open_only(job, stack)).training, job.settings
        if task < 0 or task >= (tasks.size or task + 1):
            raise InputError(
                f"there is no task {task}: they are numbered from 0" + (f" to {tasks.size - 1}" if tasks.size else "")
            )
        player = Player(policy, settings.rewards, _system_prompt(settings), retry_delays=())
        return await player.play(Assignment(tasks, task, settings.seed), settings.seed)


@dataclass(frozen=True)
class Opened:
    training: TaskSet
    held_out: TaskSet | None
    toolbox: Toolbox


async def open_only(job: Job, stack: AsyncExitStack) -> Opened:
    if len(job.settings.env) > 1:
        raise InputError("the settings list several environments: name the one to use")
    opened = await _open(job.settings.env[0], job.objects.get(0), job.settings, stack)
    check_names(job.settings.tools, [opened.toolbox])
    return opened


async def _open(
    ref: EnvRef, given: Environment | None, settings: Settings, stack: AsyncExitStack, taken: Sequence[str] = ()
) -> Opened:
    if given:
        name, environment = ref.id, given
    else:
        manifest = read_manifest(Path(ref.id))
        # On a thread with no event loop, the author's module may start one of its own.
        name, environment = (
            manifest.name,
            await anyio.to_thread.run_sync(load_entry, Path(ref.id), manifest.entry, ref.args),
        )
    if name in taken:  # one environment may be in a mix twice, with other args
        name = f"{name}#{len(taken) + 1}"
    toolbox = await open_toolbox(environment._tools, environment._world_operations, settings, stack)

    async def task_set(tasks: Tasks, most: int | None) -> TaskSet:
        try:
            await tasks.get(0)
        except Exception as error:
            raise InputError(with_author_frames(error)) from None
        return LocalTaskSet(
            name, min(filter(None, (tasks.size, most)), default=None), tasks, environment, toolbox, settings
        )

    held_out = await task_set(environment._eval_tasks, None) if environment._eval_tasks else None
    return Opened(await task_set(environment._tasks, settings.num_tasks), held_out, toolbox)


def _system_prompt(settings: Settings) -> str | None:
    if not settings.system_prompt_file:
        return None
    if text := read_text(settings.system_prompt_file).strip():
        return text
    raise InputError(f"{settings.system_prompt_file}: system_prompt_file is empty")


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


def _local(loaded: "Loaded", settings: Settings) -> Policy:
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
    return TokenPolicy(template, sampler, sampling, loaded.context_length)


async def _trainable(settings: Settings, stack: AsyncExitStack) -> tuple[Policy, Trainer]:
    loaded = await _load(settings, stack, trainable=True)
    from rollyard.learning.trainer import LocalTrainer

    return _local(loaded, settings), LocalTrainer(loaded.network, settings, loaded.tokenizer)
