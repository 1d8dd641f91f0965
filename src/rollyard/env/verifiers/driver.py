"""The program that plays one episode with verifiers, inside a sandbox. It imports nothing of Rollyard's.

    python driver.py list     writes the tasks to LISTING, with the rewards that a trial reply to the first one gets
    python driver.py play     plays the task in JOB

To verifiers, this program is the model's server. It hands each request out through the socket `CONTROL`, on which it
also gets the completions. Each connection carries one JSON message in each direction.
"""

import asyncio
import json
import math
import socket
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

JOB = "/tmp/job.json"
LISTING = "/tmp/listing.json"
CONTROL = "/tmp/control"
_TRIAL_REPLY = "0"
_MAX_TASKS = 100_000
_MAX_ENDLESS_TASKS = 10_000
_MAX_MESSAGE_BYTES = 64 << 20
_CONTEXT_ERROR = {"error": {"message": "the context length is exceeded", "code": "context_length_exceeded"}}
"""The error on which verifiers ends a rollout, and scores it."""


class Refused(Exception):
    """The task set needs something that it cannot have here."""


class Relay:
    """Holds verifiers' requests to the model until their completions come, and then the episode's result."""

    def __init__(self) -> None:
        self.result: dict[str, Any] | None = None
        self.is_interrupted = asyncio.Event()
        """Set if the episode has ended while verifiers was not waiting for the model, as in a slow tool call."""
        self._request: dict[str, Any] | None = None
        """The request that awaits a completion."""
        self._completions: list[dict[str, Any]] = []
        self._answered = 0
        self._is_ending = False
        self._changed = asyncio.Condition()

    async def complete(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """The chat completion for one of verifiers' requests. None if the episode is over."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._request is None)
            self._request = request
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self._is_ending or len(self._completions) > self._answered)
            self._request = None
            self._changed.notify_all()
            if len(self._completions) == self._answered:
                return None
            self._answered += 1
            return self._completions[self._answered - 1]

    async def exchange(self, message: dict[str, Any]) -> dict[str, Any]:
        """Take a message from outside, and answer with the next request or the result.

        The message may hold a `completion`. Or it holds `turns` and the last `reply`, to say that the episode is over.
        If a token limit has cut that reply, verifiers has not had it, and gets it now.
        """
        async with self._changed:
            if "completion" in message:
                self._completions.append(message["completion"])
            if "turns" in message and not self._is_ending:
                self._is_ending = True
                if message["turns"] > len(self._completions):
                    self._completions.append(_cut_completion(message["reply"]))
                elif self._request is None:
                    self.is_interrupted.set()
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self.result or self._has_new_request())
            return {"result": self.result} if self.result else {"request": self._request}

    async def end(self, result: dict[str, Any]) -> None:
        async with self._changed:
            self.result = result
            self._changed.notify_all()

    def _has_new_request(self) -> bool:
        return self._request is not None and not self._is_ending and len(self._completions) == self._answered


def _cut_completion(text: str) -> dict[str, Any]:
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "length"}
    return {"id": "cut", "object": "chat.completion", "created": 0, "model": "policy", "choices": [choice]}


def _mark_unreadable_calls(completion: dict[str, Any]) -> None:
    """Replace arguments that would crash the harness, such as a number of 5,000 digits, with invalid JSON.

    The model is then told, as for any malformed call. A crash would drop the episode, and so spare it a low score.
    """
    from pydantic_core import from_json

    for call in completion["choices"][0]["message"].get("tool_calls") or ():
        arguments = call["function"]["arguments"] or "{}"
        try:
            json.loads(arguments.encode())
            from_json(f"[[[[{arguments}]]]]", allow_inf_nan=False)  # as deep as they will be in MCP's message
        except json.JSONDecodeError:
            pass
        except (ValueError, RecursionError):
            call["function"]["arguments"] = "?" + arguments.encode(errors="backslashreplace").decode()


def _as_stream(completion: dict[str, Any]) -> str:
    """A chat completion as server-sent events, in one piece."""
    [choice] = completion["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    choices = [{"index": 0, "delta": delta, "finish_reason": choice["finish_reason"]}]
    chunk = completion | {"object": "chat.completion.chunk", "choices": choices}
    return f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"


def load_environment(job: dict[str, Any]) -> Any:
    """verifiers' `Env` for the task set, with one agent, whose harness only chats and calls the task's tools."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime
    from verifiers.v1.utils import loaders

    # verifiers would install each script's packages from the network. Here they are among the sandbox's own.
    SubprocessRuntime.prepare_uv_script = _prepare_script
    name = job["taskset"]
    values = {"taskset": job["config"] | {"id": name}}
    agents = agent_config_fields(loaders.resolve_env_config(values))
    if len(agents) != 1:
        raise Refused(f"it has the agents {', '.join(agents)}, and only a task set with one can be trained")
    [(role, agent)] = agents.items()
    harness = agent.harness.id if agent.harness else loaders.default_harness_id(name)
    if harness == "bash" and not agent.harness:  # verifiers' default for a task set that names none
        harness = "null"
    if loaders.harness_class(harness).EXECUTES_CODE:
        raise Refused(f'its harness, "{harness}", would give the model a shell beside the answers and the rewards')
    values[role] = {"harness": {"id": harness}, "runtime": {"type": "subprocess"}}
    env = loaders.load_environment(loaders.resolve_env_config(values))

    task_type = env.taskset.task_type()
    if task_type.NEEDS_CONTAINER:
        raise Refused("its tasks need containers of their own")
    if env.config.taskset.task.judges:
        raise Refused("it has judges, which would call a model in the cloud. Add a judge of Rollyard's to `rewards`")
    for toolset in [*task_type.toolsets(env.config.taskset.task), *env.taskset.toolsets(env.taskset.config)]:
        if toolset.config.runtime.type != "subprocess":
            raise Refused(f'the tools of {type(toolset).__name__} need the runtime "{toolset.config.runtime.type}"')
    return env


async def _prepare_script(runtime: Any, script: str | bytes, *_: Any, **__: Any) -> list[str]:
    name = f"script-{abs(hash(script))}.py"
    await runtime.write(name, script.encode() if isinstance(script, str) else script)
    return [sys.executable, name]


async def run_episode(env: Any, row: dict[str, Any], relay: Relay) -> dict[str, Any]:
    """Play a task with the relay as the model. Returns its `rewards` and their `weights`, or an `error`."""
    import verifiers.v1 as vf
    from aiohttp import web

    async def chat_completions(request: Any) -> Any:
        body = await request.json()
        is_stream = body.pop("stream", False)
        body.pop("stream_options", None)
        completion = await relay.complete(body)
        if not completion:
            return web.json_response(_CONTEXT_ERROR, status=400)
        _mark_unreadable_calls(completion)
        if is_stream:
            return web.Response(text=_as_stream(completion), content_type="text/event-stream")
        return web.json_response(completion)

    app = web.Application(client_max_size=_MAX_MESSAGE_BYTES)
    app.router.add_post("/v1/chat/completions", chat_completions)
    runner = web.AppRunner(app)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener).start()
    client = vf.EvalClientConfig(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key_var="NO_KEY")

    task_type = env.taskset.task_type()
    task = task_type(task_type.data_type().model_validate(row), env.config.taskset.task)
    traces: list[Any] = []
    _end_harness_on(relay.is_interrupted, traces)
    async with env.serving():
        episode = await env.run_episode(task, vf.ModelContext(model="policy", client=client), on_trace=traces.append)
    return _result_of(episode)


def _end_harness_on(interruption: asyncio.Event, traces: list[Any]) -> None:
    """Stop the harness's program when the event is set, in such a way that verifiers still computes its rewards."""
    from verifiers.v1 import ProgramResult
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    run_program = SubprocessRuntime.run_program

    async def run_until_interrupted(*arguments: Any) -> Any:
        program = asyncio.create_task(run_program(*arguments))
        await asyncio.wait([program, asyncio.create_task(interruption.wait())], return_when=asyncio.FIRST_COMPLETED)
        if program.done():
            return program.result()
        program.cancel()
        traces[-1].stop("time_limit")
        return ProgramResult(exit_code=0, stdout="", stderr="")

    SubprocessRuntime.run_program = run_until_interrupted


def _result_of(episode: Any) -> dict[str, Any]:
    errors = [*episode.errors, *(error for trace in episode.traces if not trace.ok for error in trace.errors)]
    is_scoring = any(trace.timing.scoring.start for trace in episode.traces)
    if errors:
        return {"error": f"{errors[-1].type}: {errors[-1].message}", "is_scoring": is_scoring}
    if len(episode.traces) != 1:
        raise Refused(f"an episode has {len(episode.traces)} rollouts, and only one can be trained")
    [trace] = episode.traces
    if not trace.rewards or None in trace.rewards.values():
        return {"error": f"it gave no reward, and stopped with {trace.stop_condition}", "is_scoring": is_scoring}
    metrics = {name: value for name, value in trace.metrics.items() if value is not None and math.isfinite(value)}
    return {
        "rewards": metrics | {name: reward.score for name, reward in trace.rewards.items()},
        "weights": dict.fromkeys(metrics, 0) | {name: reward.weight for name, reward in trace.rewards.items()},
    }


async def list_tasks(job: dict[str, Any]) -> dict[str, Any]:
    """The tasks' `rows`, unless the job has them. If it asks for a trial, also the result of that."""
    env = load_environment(job)
    rows = job["rows"] or _load_rows(env.taskset)
    if not job["has_trial"]:
        return {"rows": rows}
    relay = Relay()
    ending = asyncio.create_task(relay.exchange({"turns": 1, "reply": _TRIAL_REPLY}))
    result = await run_episode(env, rows[0], relay)
    ending.cancel()
    return result | {"rows": rows}


def _load_rows(taskset: Any) -> list[dict[str, Any]]:
    tasks = list(islice(taskset, _MAX_TASKS + 1 if taskset.bounded else _MAX_ENDLESS_TASKS))
    if not 0 < len(tasks) <= _MAX_TASKS:
        raise Refused(f"it must have from 1 to {_MAX_TASKS:,} tasks")
    if any(task.data.image for task in tasks):
        raise Refused("its tasks need containers of their own")
    return [_row_of(task.data) for task in tasks]


def _row_of(data: Any) -> dict[str, Any]:
    """A task's fields, without those of verifiers' own that it has not set."""
    from verifiers.v1 import TaskData

    row: dict[str, Any] = data.model_dump(mode="json", exclude=TaskData.model_fields.keys() - data.model_fields_set)
    return row


async def play(job: dict[str, Any]) -> None:
    """Play the job's task, and answer on `CONTROL` until the sandbox ends."""
    relay = Relay()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        message = json.loads(await reader.read())
        with suppress(ConnectionError):
            writer.write(json.dumps(await relay.exchange(message)).encode())
            await writer.drain()
        writer.close()

    server = await asyncio.start_unix_server(answer, CONTROL)
    try:
        result = await run_episode(load_environment(job), job["row"], relay)
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}", "is_scoring": False}
    await relay.end(result)
    await server.serve_forever()


def main() -> None:
    job = json.loads(Path(JOB).read_text())
    if sys.argv[1] == "play":
        asyncio.run(play(job))
        return
    try:
        listing = asyncio.run(list_tasks(job))
    except Refused as refusal:
        listing = {"refusal": str(refusal)}
    except ModuleNotFoundError as error:  # verifiers reports any missing module as a missing task set
        raise (error.__cause__ or error) from None
    Path(LISTING).write_text(json.dumps(listing))


if __name__ == "__main__":
    main()
