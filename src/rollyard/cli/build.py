"""The commands for writing an environment: `init`, `config` and `play`."""

import logging
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rollyard.cli.options import Config, Force
from rollyard.cli.terminal import logging_to_terminal, say
from rollyard.cli.views import show_result
from rollyard.errors import InputError


def init(name: str, /, *, path: Path | None = None, template: str = "calculator", force: Force = False) -> None:
    """Write a working environment to start from.

    Args:
        name: The environment's name.
        path: The folder to write. Default: NAME.
        template: The example to copy.
        force: Write into a folder that is not empty, replacing only the files that this command writes.
    """
    from rollyard.cli.scaffold import write_environment

    folder = path or Path(name)
    written = write_environment(name, folder, template, force=force)
    say(f"Wrote {', '.join(written)} in {folder}. Next:")
    for command in ("play", "train"):
        say(f"  rollyard {command} {shlex.quote(str(folder))}")


def config(path: Path = Path("train.toml"), /, *, force: Force = False) -> None:
    """Write a train.toml that lists every setting, with its default and what it does.

    Args:
        path: The file to write, or its folder.
        force: Replace the file if it exists.
    """
    from rollyard.cli.scaffold import commented_settings

    path = path / "train.toml" if path.is_dir() else path
    if path.exists() and not force:
        raise InputError(f"{path} exists: name another file, or pass --force to replace it")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such folder")
    path.write_text(commented_settings(), encoding="utf-8")
    say(f"Wrote {path}")


def play(
    folder: Annotated[str, Parameter(name="ENV")], /, *, task: int = 0, seed: int | None = None, config: Config = None
) -> int:
    """Play one episode yourself, typing the model's replies.

    Args:
        folder: A folder, a version (project/name) or an OpenEnv server's URL.
        task: The task's number, from 0.
        seed: The seed of the world.
    """
    from rollyard import launch
    from rollyard.cli.keyboard import Keyboard
    from rollyard.client.backend import choose, run_with
    from rollyard.planning import plan
    from rollyard.store.episodes import stored

    backend, keyboard = choose(), Keyboard()
    job = plan([folder], config, {} if seed is None else {"seed": seed}, server=backend.url)
    with logging_to_terminal(logging.DEBUG, below=logging.INFO):  # which adds the tracebacks of tools
        episode = run_with(backend, partial(launch.play, job, backend, keyboard, task))
    keyboard.catch_up(episode.messages)
    show_result(stored(episode))
    return int(episode.error is not None)
