"""Building the `ExampleMaker`, which turns demonstrations into training examples for supervised fine-tuning."""

import math
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from rollyard.config import Settings
from rollyard.errors import RollyardError, Unavailable
from rollyard.jobs import assembly
from rollyard.jobs.planning import system_prompt
from rollyard.records import InitialObservation
from rollyard.rl.rollout.episode import TaskSetT
from rollyard.sft.examples import ExampleMaker

_TASKS_TO_INSPECT = 4


async def example_maker(
    settings: Settings,
    get_initial_observation: Callable[[TaskSetT, int], Awaitable[InitialObservation]],
    task_sets: Sequence[TaskSetT],
    start: Path | None = None,
) -> ExampleMaker:
    """Build the `ExampleMaker` for these settings and environments.

    A few tasks of each environment are started, to find the preamble, tools and token limit of its episodes.
    `start` is the folder of the weights that the run starts from, whose own tokenizer is used.
    """
    observations = []
    for tasks in task_sets:
        size = tasks.size or _TASKS_TO_INSPECT
        stride = math.ceil(size / _TASKS_TO_INSPECT)  # spread out, since a file of tasks may be sorted by kind
        for task in range(0, size, stride):
            try:
                observations.append(await get_initial_observation(tasks, task))
            except Unavailable as error:
                raise RollyardError(f"task {task} of {tasks.name} does not start: {error}") from None
    tokenizer_info = await assembly.read_tokenizer_info(settings.model, start)
    token_limits = [tokenizer_info.context_length, settings.limits.tokens]
    token_limits += [observation.limits.tokens for observation in observations]
    max_tokens = min((limit for limit in token_limits if limit), default=None)
    template = assembly.template(tokenizer_info, settings)
    return ExampleMaker(template, str(settings.sft.data), observations, system_prompt(settings), max_tokens)
