"""The main loop of a search: propose parameters, run the trial, record it, and let the agent observe it."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from rollyard.base.concurrency import gather
from rollyard.control.operation import ControlPlane
from rollyard.errors import InputError
from rollyard.jobs.ray.connection import connected
from rollyard.store.searches import Search, SearchFolder, Trial
from rollyard.tuning.agents import GridSearch, SearchAgent, make_agent
from rollyard.tuning.commands import CommandTarget
from rollyard.tuning.outputs import write_outputs
from rollyard.tuning.plan import MAX_TRIALS, Plan
from rollyard.tuning.runs import TrainingTarget
from rollyard.tuning.space import Range
from rollyard.tuning.trial_runner import TrialRunner, TuningTarget

log = logging.getLogger(__name__)

_DEFAULT_TRIALS = 20


async def search(plan: Plan, control: ControlPlane, show: Callable[[Trial], None], *, jobs: int, fresh: bool) -> Search:
    """Run a search, with up to `jobs` trials at once, and call `show` with each finished trial.

    The last search of the same plan is resumed, unless it ended with no success or `fresh` is set.
    """
    agent = make_agent(plan.file.agent, plan.space, plan.file.seed)
    budget = _trial_budget(plan, agent)
    async with AsyncExitStack() as stack:
        target = await _open_target(plan, control, stack, min(jobs, budget))
        runner = TrialRunner(plan, target)
        new_search = _new_search(plan, budget)
        folder = stack.enter_context(SearchFolder.resume_or_make(plan.digest(), new_search, fresh=fresh))
        try:
            await _run_trials(folder, runner, agent, show, budget, jobs)
            folder.update(state="completed")
        finally:
            result = folder.read()
            best_settings = target.settings(result.best.params) if result.best else None
            write_outputs(result, folder.path, best_settings)
    return replace(result, state="completed")


def _trial_budget(plan: Plan, agent: SearchAgent) -> int:
    """How many trials to run. By default a grid search runs its whole grid, and it never runs more."""
    if not isinstance(agent, GridSearch):
        return plan.file.trials or _DEFAULT_TRIALS
    budget = min(plan.file.trials or agent.size, agent.size)
    if budget > MAX_TRIALS:
        raise InputError(f"{plan.path}: the grid has {budget:,} points, and a search can have {MAX_TRIALS:,} trials")
    return budget


def _new_search(plan: Plan, budget: int) -> Search:
    """The record of a search that has no trials yet. Its folder gives it an id."""
    log_params = [name for name, dimension in plan.space.items() if isinstance(dimension, Range) and dimension.log]
    return Search(
        id="",
        file=str(plan.path),
        agent=plan.file.agent,
        params=list(plan.space),
        log_params=log_params,
        metrics=plan.file.metrics,
        budget=budget,
    )


async def _open_target(plan: Plan, control: ControlPlane, stack: AsyncExitStack, jobs: int) -> TuningTarget:
    """What the plan tunes: a training run, a command on this machine, or a command on a Ray cluster."""
    if plan.file.train:
        return TrainingTarget(plan, control)
    address = plan.file.cluster.address
    if not address:
        return CommandTarget(plan)
    await stack.enter_async_context(connected(address))
    from rollyard.jobs.ray.programs import ProgramRunnerPool

    programs = ProgramRunnerPool(plan.folder, plan.file.command or (), jobs, stack)
    return CommandTarget(plan, programs.run)


async def _run_trials(
    folder: SearchFolder, runner: TrialRunner, agent: SearchAgent, show: Callable[[Trial], None], budget: int, jobs: int
) -> None:
    """Replay the finished trials to the agent, and then run the rest."""
    finished = folder.read().trials
    started_params = folder.begun()
    if finished:
        log.info(
            "Search %s has finished %d of %d trials already; --fresh starts anew", folder.id, len(finished), budget
        )
    runner.cache_successes(finished)
    for trial in finished:
        agent.observe(trial)
        show(trial)

    finished_numbers = {trial.number for trial in finished}
    remaining_numbers = (number for number in range(budget) if number not in finished_numbers)

    async def worker() -> None:
        for number in remaining_numbers:  # the workers share this iterator
            # A trial that was interrupted runs again with the same parameters.
            params = started_params.get(number) or agent.propose(number)
            if params is None:
                return
            folder.begin(number, params)
            trial, output = await runner.run(number, params, f"{folder.id}-{number}")
            folder.finish(trial, output)
            agent.observe(trial)
            show(trial)

    await gather([worker] * min(jobs, budget))
