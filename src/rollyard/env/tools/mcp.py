"""The description of an MCP server whose tools an environment offers."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from rollyard.base.textfiles import callers_folder
from rollyard.base.validation import set_fields
from rollyard.errors import InputError, RollyardError
from rollyard.records import Episode

DIR_PLACEHOLDER = "{dir}"
"""In a server's command, this is replaced by the episode's own folder."""


@dataclass(frozen=True, init=False, eq=False, repr=False)  # a command or a URL may hold a key
class MCP:
    """The tools of a Model Context Protocol server.

    Args:
        command: The program that serves over stdio, and its arguments. It starts in the environment's folder.
        url: The address of a Streamable HTTP server, instead of a `command`.
        tools: The names of the tools to offer. Default: all.
        per_episode: Give each episode a server and an empty folder of its own. `{dir}` in the command is that folder.
        env: Environment variables for the command, which otherwise gets only basic ones such as PATH and HOME.
        token_env: The environment variable that holds a bearer token for the `url`.
    """

    command: list[str]
    url: str | None
    tools: Sequence[str] | None
    per_episode: bool
    env: dict[str, str]
    token_env: str | None
    cwd: Path
    """The command's working directory."""
    episode_folders: WeakKeyDictionary[Episode, Path]
    """The folder of each running episode, with `per_episode`."""

    def __init__(
        self,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        url: str | None = None,
        tools: Sequence[str] | None = None,
        per_episode: bool = False,
        env: Mapping[str, str] | None = None,
        token_env: str | None = None,
    ) -> None:
        if bool(command) == bool(url):
            raise InputError("MCP takes either command=[...] or url=...")
        if isinstance(command, str) or isinstance(tools, str):
            raise InputError('MCP: command and tools must be lists, such as command=["python", "server.py"]')
        if per_episode and url:
            raise InputError("MCP: per_episode needs a command, since a connection to a url does not isolate state")
        command = [str(part) for part in command or ()]
        if not per_episode and any(DIR_PLACEHOLDER in part for part in command):
            raise InputError(f"MCP: {DIR_PLACEHOLDER} is an episode's own folder, so it needs per_episode=True")
        set_fields(
            self,
            command=command,
            url=url,
            tools=tools,
            per_episode=per_episode,
            env=dict(env or {}),
            token_env=token_env,
            cwd=callers_folder(),
            episode_folders=WeakKeyDictionary(),
        )

    def folder(self, episode: Episode) -> Path:
        """The episode's own folder. It is there from before the world's `reset` until after the rewards."""
        if episode not in self.episode_folders:
            raise RollyardError(
                "this episode has no folder: the MCP needs per_episode=True, and must be among the tools"
            )
        return self.episode_folders[episode]
