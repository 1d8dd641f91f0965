"""Opening environments by id, wherever they run: in this process, in leased instances, or on an OpenEnv server."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rollyard.config import EnvRef, Settings
from rollyard.control import versions
from rollyard.control.lease_connection import LeaseConnection, LeaseRequest
from rollyard.control.names import as_version
from rollyard.control.operation import ControlPlane, LocalControlPlane
from rollyard.env.environment import Environment
from rollyard.env.inspection import inspect
from rollyard.env.openenv import OpenEnv
from rollyard.env.session import LocalTaskSet
from rollyard.env.tools.interface import SharedToolBuilder
from rollyard.env.tools.toolbox import check_names
from rollyard.errors import InputError, NotFound, RollyardError, Unavailable
from rollyard.jobs.planning import Job
from rollyard.protocols.local import LocalEnvironment, open_environment, open_folder
from rollyard.protocols.openenv.frames import Connection, Description
from rollyard.protocols.openenv.remote_session import RemoteTaskSet, describe
from rollyard.records import Finding, TaskSet

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedEnvironment:
    """An open environment, local or remote, whose tasks are ready to play."""

    training: LocalTaskSet | RemoteTaskSet
    held_out: LocalTaskSet | RemoteTaskSet | None
    tool_names: Collection[str]
    findings: Sequence[Finding]
    """The problems that inspecting the environment has found."""


class EnvironmentLoader:
    """Opens environments of any kind: Python objects, folders, deployed versions and URLs.

    They stay open until `stack` closes. `holder` is the name under which leases on deployed versions are listed.
    `build_shared_tool` builds the tools that a cluster's rollout workers share.
    """

    def __init__(
        self,
        settings: Settings,
        control: ControlPlane,
        stack: AsyncExitStack,
        *,
        holder: str | None = None,
        build_shared_tool: SharedToolBuilder | None = None,
    ) -> None:
        self._settings = settings
        self._control = control
        self._stack = stack
        self._holder = holder
        self._build_shared_tool = build_shared_tool
        self._names: list[str] = []

    async def open(self, ref: EnvRef, env_object: Environment | None = None) -> LoadedEnvironment:
        """Open and inspect an environment, give it a unique name, and cap its training tasks at `num_tasks`.

        `env_object` is the environment itself, if it was given as a Python object.
        """
        try:
            opened = await self._open(ref, env_object)
        except Unavailable as error:  # which would mean "retry the episode", but there is no episode yet
            raise RollyardError(str(error)) from None
        name = self._claim_name(opened.training.name)
        size_limits = (opened.training.size, self._settings.num_tasks)
        size = min((limit for limit in size_limits if limit), default=None)
        held_out = replace(opened.held_out, name=name) if opened.held_out else None
        if isinstance(opened, LoadedEnvironment):  # a remote environment has been inspected where it runs
            findings = opened.findings
        else:
            findings = await inspect(opened.training, opened.held_out)
        return LoadedEnvironment(replace(opened.training, name=name, size=size), held_out, opened.tool_names, findings)

    def _claim_name(self, name: str) -> str:
        """Return `name`, numbered if it is taken: a mix may have one environment twice, with different args."""
        if name in self._names:
            name = f"{name}#{len(self._names) + 1}"
        self._names.append(name)
        return name

    async def _open(self, ref: EnvRef, env_object: Environment | None) -> LoadedEnvironment | LocalEnvironment:
        if env_object:
            return await open_environment(ref.id, env_object, self._settings, self._stack, self._build_shared_tool)
        if "://" in ref.id:
            return await self._open_url(ref)
        version_name = as_version(ref.id)
        if not version_name:
            return await open_folder(Path(ref.id), ref.args, self._settings, self._stack, self._build_shared_tool)
        try:
            version = await self._control.call(versions.get_version, *version_name)
        except NotFound as error:
            raise versions.reword_for_possible_folder(version_name, error) from None
        return await self._open_version(str(version), ref)

    async def _open_version(self, version: str, ref: EnvRef) -> LoadedEnvironment:
        """Open a deployed version, whose episodes each lease an instance of it."""
        settings = self._settings
        request = LeaseRequest(version, self._holder, ref.args, settings.tools, settings.timeouts.environment)
        new_connection = partial(LeaseConnection, self._control, request)
        description = await describe(new_connection())
        assert description
        return self._remote_environment(description, new_connection)

    async def _open_url(self, ref: EnvRef) -> LoadedEnvironment | LocalEnvironment:
        """Open a `rollyard host` server as a remote environment, or any other OpenEnv server as a local one's world."""
        from rollyard.protocols.openenv.connections import ConnectionPool

        server = OpenEnv(ref.id)
        pool = ConnectionPool(server, self._settings.timeouts.environment)
        description = await describe(pool.new_connection())
        if not description:
            environment = Environment(lambda index: {"reset": ref.args}, world=server)
            return await open_environment(ref.id, environment, self._settings, self._stack, self._build_shared_tool)
        if ref.args or self._settings.tools:
            raise InputError(
                f"{ref.id} has built its environment already: give args and [tools] to `rollyard host` there"
            )
        return self._remote_environment(description, pool.new_connection)

    def _remote_environment(
        self, description: Description, new_connection: Callable[[], Connection]
    ) -> LoadedEnvironment:
        training = RemoteTaskSet(
            description.name,
            description.tasks,
            held_out=False,
            new_connection=new_connection,
            settings=self._settings,
            sends_rows=description.sends_rows,
        )
        held_out = None
        if description.eval_tasks != 0:  # None means endless
            held_out = replace(training, size=description.eval_tasks, held_out=True)
        return LoadedEnvironment(training, held_out, description.tool_names, description.findings)


async def open_task_sets(
    settings: Settings, objects: Mapping[int, Environment], control: ControlPlane, stack: AsyncExitStack, **options: Any
) -> tuple[list[TaskSet], list[TaskSet]]:
    """Open all of a run's environments. Returns the task sets to train on, and those to evaluate on.

    `objects` is `Job.env_objects`. `options` go to `EnvironmentLoader`.
    """
    loader = EnvironmentLoader(settings, control, stack, **options)
    environments = [await loader.open(ref, objects.get(index)) for index, ref in enumerate(settings.env)]
    # In a mix, a tool that the settings configure need only exist in one of the environments.
    check_names(settings.tools, {name for environment in environments for name in environment.tool_names})
    for environment in environments:
        _report_findings(environment)

    held_out: list[TaskSet] = [environment.held_out for environment in environments if environment.held_out]
    if settings.eval.env:
        eval_loader = EnvironmentLoader(settings.model_copy(update={"num_tasks": None}), control, stack, **options)
        eval_environments = [await eval_loader.open(EnvRef(id=id)) for id in settings.eval.env]
        held_out = [environment.held_out or environment.training for environment in eval_environments]

    eval_keys_set = [key for key in sorted(settings.eval.model_fields_set) if getattr(settings.eval, key)]
    has_held_out_rows = settings.method == "sft" and settings.sft.held_out_rows
    if eval_keys_set and not (held_out or has_held_out_rows):
        raise InputError(
            f"eval.{eval_keys_set[0]} is set, but there is nothing to evaluate on: add eval_tasks, or set eval.env"
        )
    return [environment.training for environment in environments], held_out


def _report_findings(environment: LoadedEnvironment) -> None:
    """Log the environment's warnings, and raise its first error."""
    for finding in environment.findings:
        text = f"{environment.training.name}: {finding.message} ({finding.evidence}). {finding.remedy}"
        if finding.level == "error":
            raise InputError(text)
        log.warning("%s", text)


async def open_single_environment(
    job: Job, stack: AsyncExitStack, control: ControlPlane | None = None
) -> LoadedEnvironment:
    """Open the job's one environment. Raises `InputError` if it has none, or several."""
    if not job.settings.env:
        raise InputError("no environment: name a folder, a version or a URL")
    if len(job.settings.env) > 1:
        raise InputError("the settings list several environments: name the one to use")
    loader = EnvironmentLoader(job.settings, control or LocalControlPlane(), stack)
    environment = await loader.open(job.settings.env[0], job.env_objects.get(0))
    check_names(job.settings.tools, environment.tool_names)
    return environment
