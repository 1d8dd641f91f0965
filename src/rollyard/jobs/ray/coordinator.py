"""The coordinator: the one actor that always runs on the driver's node.

Ray kills an actor when its owner dies. Those that the coordinator owns outlive any worker, and end with the run.
"""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rollyard.control.operation import threaded
from rollyard.env.tools.interface import SharingOptions
from rollyard.jobs.ray.actors import Actor, ActorFactory
from rollyard.jobs.ray.bundle import EnvironmentBundle, Files
from rollyard.jobs.ray.tools import open_shared_tool
from rollyard.store.adapters import tokenizer_files

_CHUNK_BYTES = 64 << 20


class Coordinator:
    """The service that owns the shared tools' actors, and serves the model's files to nodes that lack them."""

    def __init__(
        self,
        stack: AsyncExitStack,
        factory: ActorFactory,
        environments: EnvironmentBundle,
        model: str,
        start: Path,
        tool_build_timeout: float,
    ) -> None:
        self._stack = stack
        self._factory = factory
        self._environments = environments
        self._tool_build_timeout = tool_build_timeout
        self._model_folder = Path(model)
        self._start = start
        self._tool_actors: dict[str, Actor] = {}

    async def tool_actor(self, registered_name: str, options: Mapping[str, Any], sharing: SharingOptions) -> Actor:
        """Return a shared tool's actor, starting it on first use. Every worker gets the same one."""
        key = repr((registered_name, sorted(options.items())))
        if key not in self._tool_actors:
            self._tool_actors[key] = self._factory.place(
                self._stack,
                f'tool "{options["name"]}"',
                open_shared_tool,
                registered_name,
                options,
                self._environments,
                self._tool_build_timeout,
                threads=max(1, int(sharing.cpus)),
                num_cpus=sharing.cpus,
                num_gpus=sharing.gpus,
            )
        return self._tool_actors[key]

    @threaded
    def model_file_sizes(self) -> dict[str, int]:
        """The size in bytes of each file in the model's folder, by name."""
        return {file.name: file.stat().st_size for file in self._model_folder.glob("*") if file.is_file()}

    @threaded
    def read_model_file(self, name: str, offset: int) -> bytes:
        """Read one chunk of a file in the model's folder."""
        with (self._model_folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    @threaded
    def start_tokenizer_files(self) -> Files:
        """The tokenizer's files, if any, among those of the weights that the run starts from."""
        return {name: (self._start / name).read_bytes() for name in tokenizer_files(self._start)}


async def open_coordinator(stack: AsyncExitStack, *args: Any) -> Coordinator:
    """The coordinator's `ServiceFactory`. `args` go to `Coordinator`."""
    return Coordinator(stack, *args)
