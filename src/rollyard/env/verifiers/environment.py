"""`verifiers`, which makes an environment of a task set that was written for that package."""

import asyncio
import json
import logging
import os
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from rollyard.base.deadlines import paused
from rollyard.base.textfiles import callers_folder
from rollyard.env.environment import Environment
from rollyard.env.rewards import Reward
from rollyard.env.sandbox.sandbox import Sandbox
from rollyard.env.tasks import Task, prompt_messages
from rollyard.env.verifiers import driver
from rollyard.env.verifiers.task_set import LOG, START, InstalledTaskSet
from rollyard.errors import InputError, RollyardError, Unavailable, suggest
from rollyard.records import Episode

log = logging.getLogger(__name__)

_HELD_OUT = "is_held_out"
"""The field that marks a task of `eval_config`."""
_ANSWER = "/tmp/answer.json"
_EXCHANGE = f"""
import shutil, socket, sys, time
with socket.socket(socket.AF_UNIX) as link:
    deadline = time.monotonic() + 60
    while link.connect_ex({driver.CONTROL!r}):
        if time.monotonic() > deadline:
            sys.exit(open({LOG!r}).read()[-2000:])
        time.sleep(0.05)
    link.sendall(sys.stdin.buffer.read())
    link.shutdown(socket.SHUT_WR)
    shutil.copyfileobj(link.makefile("rb"), open({_ANSWER!r}, "wb", buffering=0))
"""
"""A script for the sandbox, which sends its input to the driver and writes the answer to a file."""
_EXCHANGE_SECONDS = 24 * 3600
"""No limit in effect, since the episode's own limits and timeouts apply."""
_START_SECONDS = 600
_running_episodes = threading.Semaphore(max(16, 4 * (os.cpu_count() or 1)))
"""Limits how many episodes run at once, since each has processes that take hundreds of MB."""
_results: WeakKeyDictionary[Sandbox, dict[str, Any]] = WeakKeyDictionary()
"""What the driver in each episode's sandbox has given as its result, which all the episode's rewards read."""


def verifiers(
    taskset: str,
    *,
    dependencies: Sequence[str] = (),
    config: Mapping[str, Any] | None = None,
    eval_config: Mapping[str, Any] | None = None,
    download: bool = False,
    weights: Mapping[str, float] | None = None,
    **options: Any,
) -> Environment:
    """An environment over a verifiers task set. verifiers plays and scores each episode, in a sandbox of its own.

    Args:
        taskset: The module that exports it: in the folder `taskset` beside the calling file, or among `dependencies`.
        dependencies: The packages that it needs, besides verifiers.
        config: Its options, which verifiers takes as `--env.taskset.*`.
        eval_config: Changes to `config` that give the held-out tasks, such as {"split": "test"}.
        download: Whether it has the network while it lists its tasks. An episode never has.
        weights: Other weights for its rewards, by name. Name here any reward that it gives only in some episodes.
        options: More arguments of `Environment`, such as `limits`. `rewards` are added to the task set's own.
    """
    if "examples" in options:
        raise InputError("verifiers builds its own prompts, so examples would not be shown: put them in its tasks")
    if isinstance(dependencies, str):
        raise InputError("verifiers: dependencies must be a list: write dependencies=[...]")
    task_set = InstalledTaskSet(taskset, callers_folder(), list(dependencies))
    training_config = dict(config or {})
    held_out_config = training_config | dict(eval_config or {})
    listing = task_set.listing(training_config, download=download)
    held_out = task_set.listing(held_out_config, download=download).rows if eval_config else None
    all_weights = listing.weights | dict(weights or {})
    for name in all_weights.keys() - listing.weights.keys():
        log.warning('weights: the first task gave no reward "%s"; %s', name, suggest(name, listing.weights))

    async def agent(episode: Episode, endpoint: Any) -> None:
        own_config = held_out_config if _HELD_OUT in episode.task else training_config
        job = {"taskset": taskset, "config": own_config, "row": _task_data(episode)}
        async with _slot():
            await _play(episode, endpoint, job)

    rewards = [Reward(partial(_reward, name, all_weights), weight, name) for name, weight in all_weights.items()]
    return Environment(
        listing.rows,
        eval_tasks=held_out and [row | {_HELD_OUT: True} for row in held_out],
        agent=agent,
        sandbox=lambda _: task_set.sandbox(),
        rewards=[*rewards, *options.pop("rewards", ())],
        **options,
    )


def _task_data(episode: Episode) -> dict[str, Any]:
    """The task's fields for verifiers, with the system prompt of the environment or the run, if either has one."""
    data = {key: value for key, value in episode.task.items() if key != _HELD_OUT}
    own = prompt_messages(Task(data))
    if episode.messages and episode.messages[0]["role"] == "system" and episode.messages[0] not in own[:1]:
        data["system_prompt"] = episode.messages[0]["content"]
        if own and own[0]["role"] == "system":
            data["prompt"] = data["prompt"][1:]
    return data


@asynccontextmanager
async def _slot() -> AsyncIterator[None]:
    """Wait until another episode may run. The wait counts against no limit."""
    with paused():
        while not _running_episodes.acquire(blocking=False):
            await asyncio.sleep(0.1)
    try:
        yield
    finally:
        _running_episodes.release()


async def _play(episode: Episode, endpoint: Any, job: Mapping[str, Any]) -> None:
    """Start the driver, and pass its requests to the episode's endpoint until verifiers has a result."""
    import httpx

    await episode.sandbox.write(driver.JOB, json.dumps(job))
    await episode.sandbox.run(f"{START} play >{LOG} 2>&1 &")
    with paused():  # starting verifiers is not the model's time
        answer = await _exchange(episode, {}, timeout=_START_SECONDS)
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    # The endpoint is on loopback, so there is no proxy to ask and no certificate to check.
    async with httpx.AsyncClient(headers=headers, timeout=None, trust_env=False, verify=False) as client:
        while "request" in answer:
            response = await client.post(f"{endpoint.base_url}/chat/completions", json=answer["request"])
            if response.is_error:
                raise Unavailable(f"the endpoint refused a request of verifiers': {response.text:.500}")
            answer = await _exchange(episode, {"completion": response.json()})
    _keep_result(episode, answer["result"])


def _keep_result(episode: Episode, result: dict[str, Any]) -> None:
    """Keep the driver's result for the rewards. Raises `Unavailable` if verifiers failed before it came to those."""
    if "error" in result and not result["is_scoring"]:
        raise Unavailable(f"verifiers failed: {result['error']}")
    _results[episode.sandbox] = result


async def _reward(name: str, weights: Mapping[str, float], episode: Episode) -> float:
    """One of verifiers' rewards or metrics. If a limit has ended the episode, verifiers scores it as far as it got."""
    if episode.sandbox not in _results:
        ending = {"turns": len(episode.sampled_tokens_by_turn), "reply": episode.reply}
        answer = await _exchange(episode, ending)
        _keep_result(episode, answer["result"])
    result = _results[episode.sandbox]
    if "error" in result:
        raise RollyardError(result["error"])
    for given, weight in result["weights"].items():
        if weight and given not in weights:
            raise InputError(f'verifiers gave the reward "{given}", which its first task did not: name it in weights')
    return float(result["rewards"].get(name, 0))


async def _exchange(episode: Episode, message: Mapping[str, Any], timeout: float = _EXCHANGE_SECONDS) -> Any:
    """Send the driver a message, and return its answer. `driver.Relay.exchange` describes both."""
    ran = await episode.sandbox.python(_EXCHANGE, stdin=json.dumps(message), timeout=timeout)
    answer = await episode.sandbox.read(_ANSWER) if ran.ok else ""
    if not answer:
        raise Unavailable(f"verifiers' process does not answer. {ran.stderr}".strip())
    return json.loads(answer)
