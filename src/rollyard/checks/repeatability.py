"""Checks that a task and a seed decide an episode: the same ones give the same episode, and others give another."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import anyio

from rollyard.checks.player import AnyTaskSet, Player
from rollyard.checks.scripted_policies import TOOL_EXPLORER
from rollyard.env.environment import WORLD_REWARD, Environment
from rollyard.env.session import LocalTaskSet
from rollyard.env.tasks import Task, Tasks
from rollyard.errors import RollyardError
from rollyard.protocols.openenv.frames import decode_response, frame
from rollyard.records import EpisodeRecord, Finding, Missing
from rollyard.rl.rollout.same_world import has_user_failed, user_divergence

Reopen = Callable[[], Awaitable[AnyTaskSet]]
"""Returns the same tasks from a new copy of the environment."""
Reimport = Callable[[], Awaitable[Environment | None]]
"""Imports the environment's folder again. Returns None if that cannot be done."""

_REPEATED_TASKS = 3
"""How many tasks are replayed."""
_ISOLATION_REMEDY = "Keep state in the world's instance, and not in a global, a class attribute or a shared file"
_SERVER_SEEDS = 8
"""With how many seeds an OpenEnv server is reset, to see whether its question changes."""
_SERVER_KEYWORDS = 'in each task\'s "reset" field (for a URL, in args)'


class _Difference(NamedTuple):
    """A place where two episodes with the same task and seed differ."""

    description: str
    reward_name: str | None
    """The reward that differs, or None if a message or the outcome does."""


async def check_repeatability(player: Player, reopen: Reopen) -> list[Finding]:
    """Check that the same task and seed give the same episode, played in sequence and concurrently.

    If they do not, a new copy of the environment tells the two causes apart. If it reproduces the first
    episodes, the old copy has kept state between episodes. Otherwise the environment is not deterministic.

    A simulated user samples, so episodes are compared only up to where its answers differ.
    """
    repeated_tasks = (player.sampled_tasks * _REPEATED_TASKS)[:_REPEATED_TASKS]

    async def play_in_sequence(tasks: AnyTaskSet | None = None) -> list[EpisodeRecord]:
        return [await player.play(TOOL_EXPLORER, task, tasks) for task in repeated_tasks]

    baseline = await play_in_sequence()
    if all(map(has_user_failed, baseline)):
        return []
    differences = _differences(baseline, await play_in_sequence())
    if not differences:
        differences = _differences(baseline * 2, await player.play_all([TOOL_EXPLORER], repeated_tasks * 2))
    may_have_task_function = player.tasks.size is None or player.tasks.settings.num_tasks
    if not differences and not player.environment and may_have_task_function:  # its process remembers the tasks
        differences = _differences(baseline, await play_in_sequence(await reopen()))
    if not differences:
        return []

    reward_names = {difference.reward_name for difference in differences}
    player.is_repeatable = None not in reward_names
    player.noisy_rewards = {name for name in reward_names if name and name != WORLD_REWARD}
    difference = min(differences, key=lambda difference: difference.reward_name is not None)
    evidence = difference.description
    is_from_server = difference.reward_name is None or WORLD_REWARD in reward_names
    if is_from_server and player.environment and player.environment.openenv:
        message = "the server gives different episodes for the same seed, so a group's episodes cannot be compared"
        remedy = (
            "It ignores the seed, or its sessions share a counter or a random generator. If its reset takes a keyword "
            f"that names the question, give it {_SERVER_KEYWORDS}. Otherwise make its reset choose from `seed` alone"
        )
        return [Finding("determinism", "error", message, evidence, remedy)]

    in_new_copy = await play_in_sequence(await reopen())
    is_comparable = all(user_divergence(*pair) is None for pair in zip(baseline, in_new_copy, strict=True))
    if is_comparable and not _differences(baseline, in_new_copy):
        return [Finding("isolation", "error", "state leaks from one episode into another", evidence, _ISOLATION_REMEDY)]

    message = "the same seed gives different episodes"
    remedy = (
        "Take random numbers from episode.rng, or in a task function from Random(index), and leave clocks out: "
        "a group's episodes are compared"
    )
    if not is_comparable:  # the new copy's user has answered otherwise, so leaked state has not been ruled out
        remedy += f". {_ISOLATION_REMEDY}"
    if difference.reward_name:  # a noisy reward, such as a judge's, can still be trained on
        return [Finding("determinism", "warning", message, evidence, remedy)]
    return [Finding("determinism", "error", message, evidence, remedy)]


def _differences(before: Sequence[EpisodeRecord], after: Sequence[EpisodeRecord]) -> list[_Difference]:
    """The differences between two plays of the same tasks."""
    differences = []
    for old_episode, new_episode in zip(before, after, strict=True):
        new_parts = _labelled_parts(new_episode)
        reward_names = {f'reward "{name}"': name for name in old_episode.reward_values}
        for label, old in _labelled_parts(old_episode, user_divergence(old_episode, new_episode)).items():
            new = new_parts.get(label, old)
            if old != new:
                description = f"task {old_episode.task}, {label}: first {old!r:.150}, then {new!r:.150}"
                differences.append(_Difference(description, reward_names.get(label)))
    return differences


def _labelled_parts(episode: EpisodeRecord, end: int | None = None) -> dict[str, object]:
    """What must be the same when an episode is replayed: its messages, its outcome and its rewards.

    With `end`, it is only the messages before that index.
    """
    parts: dict[str, object] = {}
    for number, message in enumerate(episode.messages[:end], 1):
        parts[f"message {number}"] = message.get("content")
    if end is not None:
        return parts
    parts["the outcome"] = episode.outcome
    for name, reward in episode.reward_values.items():
        parts[f'reward "{name}"'] = None if isinstance(reward.value, Missing) else reward.value
    return parts


async def check_task_functions(player: Player, reimport: Reimport) -> list[Finding]:
    """Report a task function that gives another task for an index when it is called again, or in a new process.

    A new import of the environment stands in for a new process.
    """
    environment = player.environment
    if not environment:
        return []
    sources = {"tasks": environment.tasks, "eval_tasks": environment.eval_tasks}
    functions = {keyword: tasks for keyword, tasks in sources.items() if tasks and tasks.size is None}
    if not functions:
        return []
    timeout = player.tasks.settings.timeouts.environment
    new_copy = await reimport() or environment
    for keyword, tasks in functions.items():
        indices = player.sampled_tasks if keyword == "tasks" else range(_REPEATED_TASKS)
        for index in indices[:_REPEATED_TASKS]:
            if finding := await _check_task(keyword, index, tasks, getattr(new_copy, keyword), timeout):
                return [finding]
    return []


async def _check_task(keyword: str, index: int, tasks: Tasks, from_new_copy: Tasks, timeout: float) -> Finding | None:
    try:
        with anyio.fail_after(timeout):
            first, *others = [await source.generate(index) for source in (tasks, tasks, from_new_copy)]
    except Exception:  # the episodes report a task that cannot be made
        return None
    for other in others:
        for name in dict.fromkeys([*first, *other]):
            old = _comparable(first.get(name))
            new = _comparable(other.get(name))
            if old != new:
                changes_prompt = _comparable(first.get("prompt")) != _comparable(other.get("prompt"))
                return Finding(
                    "determinism",
                    "error" if changes_prompt else "warning",
                    f"the task function of {keyword} gives different tasks for one index, "
                    "so a cluster's workers, a deployed version or a resumed run would not agree on a task",
                    f'{keyword}({index}), "{name}": first {old:.150}, then {new:.150}',
                    "Make the task from its index alone, with Random(index) for random numbers",
                )
    return None


def _comparable(value: Any) -> str:
    """A task's field as JSON. An object is known only by its type, since its repr may hold its address.

    So is a field that holds itself.
    """

    def simplify(part: Any) -> Any:
        if isinstance(part, Set):
            return sorted(_comparable(item) for item in part)
        if isinstance(part, Mapping):
            return dict(part)
        return part.tolist() if hasattr(part, "tolist") else type(part).__name__

    try:
        return json.dumps(value, default=simplify, skipkeys=True, ensure_ascii=False)
    except ValueError:
        return type(value).__name__


async def check_server_questions(player: Player) -> list[Finding]:
    """Report an OpenEnv server that asks one question, whatever the task and the seed.

    A game may rightly have one start. So the server must also have a next question for a second reset on the same
    connection, or end the episode at any first action.
    """
    from rollyard.protocols.openenv.connections import ConnectionPool

    tasks = player.tasks
    if not isinstance(tasks, LocalTaskSet) or not tasks.environment.openenv:
        return []
    pool = ConnectionPool(tasks.environment.openenv, tasks.settings.timeouts.environment)

    async def observations(seed: int, task: Task, resets: int) -> list[str]:
        reset = frame("reset", {"seed": seed, **(task.get("reset") or {})})
        connection = pool.new_connection()
        try:
            answers = [decode_response(await connection.connect_and_send(reset)) for _ in range(resets)]
        finally:
            await connection.close()
        return [_without_metadata(answer.get("observation")) for answer in answers]

    indices = (player.sampled_tasks * _SERVER_SEEDS)[:_SERVER_SEEDS]
    try:
        sampled = [await tasks.task(index, seed=0) for index in indices]
        first, second = await observations(0, sampled[0], resets=2)
        for seed, task in enumerate(sampled[1:], start=1):
            if await observations(seed, task, resets=1) != [first]:
                return []
    except (RollyardError, TypeError):  # the episodes report a task or a reset that fails
        return []

    acting = [episode for _, episode in player.played if any(not call.error for call in episode.calls)]
    takes_one_action = bool(acting) and all(len(episode.turns) == 1 for episode in acting if episode.turns)
    prompts = {_comparable(task.get("prompt")) for task in sampled}
    if first != second:
        cause = "it takes its next question from the connection, and each episode has a new one"
    elif takes_one_action and len(prompts) == 1 and any(episode.outcome == "completed" for episode in acting):
        cause = "it ignores the seed"
    else:
        return []
    return [
        Finding(
            "variety",
            "warning",
            f"the server gives every task the same question: {cause}",
            f"{len(sampled)} seeds all begin with {first:.200}",
            f"Give the keywords by which its reset picks a question {_SERVER_KEYWORDS}. "
            "If it has none, make its reset choose from `seed`",
        )
    ]


def _without_metadata(observation: Any) -> str:
    """An observation as JSON, without its metadata, which may hold an id that is new in each episode."""
    if isinstance(observation, dict):
        observation = {key: value for key, value in observation.items() if key != "metadata"}
    return _comparable(observation)
