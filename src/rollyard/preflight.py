"""`rollyard check`: all the checks, in order of cost."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from rollyard import assembly
from rollyard.checks.behaviour import Behaviour
from rollyard.checks.prompts import check_prompts
from rollyard.checks.rehearsal import Measurements, rehearse
from rollyard.control.operation import Backend
from rollyard.environment.folder import read_manifest
from rollyard.errors import InputError, NotFound
from rollyard.launch import open_only
from rollyard.planning import Job, system_prompt
from rollyard.records import Finding, TaskSet
from rollyard.rollout.episode import Player
from rollyard.training.watcher import Watcher


@dataclass(frozen=True)
class Checked:
    ok: bool
    findings: list[Finding]
    episodes: int
    """How many were played with no model."""
    measurements: Measurements | None = None


async def check(job: Job, backend: Backend, watcher: Watcher, *, with_model: bool) -> Checked:
    settings, prompt, measured = job.settings, system_prompt(job.settings), None
    if Path(settings.env[0].id).is_absolute():
        read_manifest(Path(settings.env[0].id))
    if with_model:
        settings.check_trainable()
    async with AsyncExitStack() as stack:

        async def reopen() -> TaskSet:
            await backend.aclose()  # which ends a version's idle instances
            return (await open_only(job, stack, backend)).training

        watcher.phase("Checking the environment")
        try:
            opened = await open_only(job, stack, backend)
        except InputError as error:
            if isinstance(error, NotFound):
                raise
            return Checked(
                False, [Finding("load", "error", "the environment does not load", str(error), "Correct that first")], 0
            )
        behaviour = Behaviour(opened.training, settings.rewards, prompt)
        findings = [*opened.findings, *await behaviour.check(reopen)]
        if with_model and not any(finding.check == "episodes" for finding in findings):
            watcher.phase(f"Loading {settings.model}")
            network, manners = await assembly.load(settings, stack, trainable=True)
            policy = assembly.token_policy(manners, assembly.local_sampler(network, settings), settings)
            for tasks in filter(None, (opened.training, opened.held_out)):
                known = {finding.check for finding in findings}
                findings += (each for each in await check_prompts(policy, tasks, prompt) if each.check not in known)
            more, measured = await rehearse(
                settings, network, Player(policy, settings.rewards, prompt), opened.training, watcher
            )
            findings += more
    findings.sort(key=lambda finding: finding.level)
    return Checked(all(finding.level != "error" for finding in findings), findings, len(behaviour.played), measured)
