"""The commands that start a server: `host`, `server`, `serve`, `tinker` and `broker`."""

import os
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from rollyard.cli.options import Config, Port
from rollyard.cli.terminal import err, say
from rollyard.config import Settings
from rollyard.errors import InputError, read_secret
from rollyard.jobs.settings_files import load_settings

Positive = Annotated[int, Parameter(validator=validators.Number(gt=0))]


def host(
    folder: Annotated[Path, Parameter(name="ENV")],
    /,
    *,
    host: str = "127.0.0.1",
    port: Port = 8000,
    capacity: Positive = 1024,
    config: Config = None,
) -> None:
    """Serve an environment over OpenEnv's protocol, from this process.

    Args:
        folder: The environment's folder. Its settings file gives the args, tools, limits and reward rules.
        host: The address to listen on. The protocol has no tokens: whoever can reach it can use it.
        capacity: The maximum number of concurrent sessions.
    """
    from rollyard.base import http_server
    from rollyard.base.event_loop import block_on
    from rollyard.env.tools.toolbox import check_names
    from rollyard.jobs.planning import plan, system_prompt
    from rollyard.protocols.local import open_folder
    from rollyard.protocols.openenv.app import build_app
    from rollyard.protocols.openenv.frames import MAX_FRAME_BYTES
    from rollyard.protocols.openenv.session_handler import SessionHandler

    settings = plan([folder], config, {}).settings
    prompt = system_prompt(settings)
    if len(settings.env) > 1:
        raise InputError("the settings list this environment with several sets of args: keep one")

    async def run() -> None:
        async with AsyncExitStack() as stack:
            env_ref = settings.env[0]
            environment = await open_folder(Path(env_ref.id), env_ref.args, settings, stack)
            check_names(settings.tools, environment.tool_names)
            shared_handler = SessionHandler(environment, prompt)
            stack.push_async_callback(shared_handler.close)
            listener, url = http_server.listen(host, port)
            say(f"Hosting {environment.training.name} at {url}", to=err)
            app = build_app(environment, shared_handler, system_prompt=prompt, capacity=capacity)
            await http_server.serve(app, listener, max_frame_bytes=MAX_FRAME_BYTES)

    with suppress(KeyboardInterrupt):
        block_on(run, use_uvloop=True)


def server(
    *,
    host: str = "127.0.0.1",
    port: Port = 8700,
    slots: Positive = 1,
    capacity: Positive = 1024,
    model: list[str] | None = None,
    allow: list[str] | None = None,
) -> None:
    """Serve this machine's ROLLYARD_HOME: the dashboard, and the API. A team sets ROLLYARD_URL and ROLLYARD_TOKEN.

    Args:
        host: The address to listen on. Traffic is not encrypted: beyond a network that you trust, use a TLS proxy.
        slots: The maximum number of concurrent runs. Others queue.
        capacity: The maximum number of concurrent leases, besides those of the server's runs. Others queue.
        model: A model that may be trained, by id or by folder; repeat for more. Default: any Hugging Face id.
        allow: A cluster.address or sampling.url that runs may use; repeat for more. Default: none.
    """
    from rollyard.base import http_server
    from rollyard.base.event_loop import block_on
    from rollyard.base.home import home
    from rollyard.client.blocking import Client
    from rollyard.control.operation import Caller
    from rollyard.server.app import serve

    has_tokens = any(not token.revoked for token in Client(url="").tokens())
    models = [str(Path(name).resolve()) if Path(name).is_dir() else name for name in model or ()]
    listener, url = http_server.listen(host, port)
    say(f"Serving {home()} at {url}, with the dashboard", to=err)
    if not has_tokens:
        say(
            "Every request needs a token, and there is none yet: run `rollyard tokens create NAME` on this machine.",
            to=err,
        )
    base_caller = Caller(models=models, addresses=allow or ())
    with suppress(KeyboardInterrupt):
        block_on(partial(serve, listener, slots=slots, capacity=capacity, base_caller=base_caller), use_uvloop=True)


def serve(
    model: Annotated[str, Parameter(name="RUN")],
    /,
    *,
    host: str = "127.0.0.1",
    port: Port = 8000,
    preamble: Annotated[bool, Parameter(negative=())] = False,
    api_key_env: str | None = None,
    device: str = "auto",
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
) -> None:
    """Serve a trained policy, or any model, over OpenAI's and Anthropic's APIs.

    Args:
        model: RUN, RUN@STEP or RUN@best; or a Hugging Face id, or a folder. Requests use this as the model name.
        host: The address to listen on. Any but loopback needs a key. Traffic is not encrypted.
        preamble: Put the system prompt and examples that the run was trained with before each request's messages.
        api_key_env: The variable that holds the key that clients must send. Default: ROLLYARD_API_KEY, if set.
        device: auto, cpu, mps, cuda or cuda:N.
        dtype: The default is bfloat16 on a CUDA device that has it, else float32.
    """
    from rollyard.base import http_server
    from rollyard.client import training
    from rollyard.client.control_plane import choose_control_plane, run_and_close

    key = _read_key(api_key_env, host)
    control = choose_control_plane()
    listener, url = http_server.listen(host, port)
    overrides = {"device": device, "dtype": dtype}
    on_ready = partial(say, f'Serving "{model}" at {url}/v1', to=err)
    work = partial(training.serve, control, model, overrides, key, listener, on_ready, with_preamble=preamble)
    with listener, suppress(KeyboardInterrupt):
        run_and_close(control, work)


def tinker(
    *,
    model: Annotated[str, Parameter(alias="-m")] = Settings.model_fields["model"].default,
    host: str = "127.0.0.1",
    port: Port = 8000,
    api_key_env: str | None = None,
    stable_reinforce: Literal["importance_sampling", "cispo"] | None = None,
    device: str = "auto",
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
) -> None:
    """Serve Tinker's API, so that code written for its SDK trains and samples on this machine.

    Args:
        model: A Hugging Face id, or a folder. Clients give this as base_model, and a folder by its absolute path.
        host: The address to listen on. Any but loopback needs a key. Traffic is not encrypted.
        api_key_env: The variable that holds the key that clients must send. Default: ROLLYARD_API_KEY, if set.
        stable_reinforce: The loss to compute when a client asks for stable_reinforce, whose formula is not published. Default: refuse it.
        device: auto, cpu, mps, cuda or cuda:N.
        dtype: The default is bfloat16 on a CUDA device that has it, else float32.
    """  # noqa: E501
    from rollyard.base import http_server
    from rollyard.base.event_loop import block_on
    from rollyard.jobs.tinker import serve

    key = _read_key(api_key_env, host)
    settings = load_settings(None, {"model": model, "device": device, "dtype": dtype})
    listener, url = http_server.listen(host, port)
    key_hint = "tml-KEY" if key else "tml-local"
    ready = f'Serving "{settings.model}". Clients need TINKER_BASE_URL={url} TINKER_API_KEY={key_hint}'
    with listener, suppress(KeyboardInterrupt):
        on_ready = partial(say, ready, to=err)
        block_on(partial(serve, settings, listener, on_ready, key=key, stable_reinforce=stable_reinforce))


def _read_key(variable: str | None, host: str) -> str | None:
    """The key that a model's clients must send. Raises if there is none, and the host is not loopback."""
    from rollyard.base.http_server import is_loopback

    key = read_secret(variable, "the API key") if variable else os.environ.get("ROLLYARD_API_KEY", "").strip()
    if not (key or is_loopback(host)):
        raise InputError(f"serving on {host} needs a key: set ROLLYARD_API_KEY to one that clients must send")
    return key or None


def broker(
    *,
    host: str = "127.0.0.1",
    port: Port = 8765,
    capacity: Annotated[int, Parameter(validator=validators.Number(gt=1))] = 1024,
    allow_network: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Make sandboxes for other machines. They must send the token in ROLLYARD_SANDBOX_TOKEN.

    Args:
        host: The address to listen on. Traffic is not encrypted: beyond a network that you trust, use a TLS proxy.
        capacity: The maximum number of concurrent sandboxes. An episode that is graded in a sandbox needs two.
        allow_network: Let a client ask for a sandbox that has this machine's network.
    """
    from rollyard.env.sandbox import local, remote, routing
    from rollyard.env.sandbox.spec import SandboxSpec

    token = read_secret(routing.TOKEN_VARIABLE, "the token that clients must send")
    local.start(SandboxSpec()).close()  # fails early if this machine cannot make sandboxes
    with remote.broker_server(host, port, token, capacity=capacity, allow_network=allow_network) as server:
        say(f"Serving sandboxes at http://{host}:{server.socket.getsockname()[1]}", to=err)
        server.serve_forever()
