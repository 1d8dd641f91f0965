"""`Sandbox`, the API with which environment authors run a model's code, and its blocking form."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import anyio

from rollyard.base.textfiles import callers_folder
from rollyard.base.validation import validate
from rollyard.env.sandbox import folders
from rollyard.env.sandbox.client import ExecutionResult, GuestClient
from rollyard.env.sandbox.spec import SandboxSpec
from rollyard.errors import InputError

LocalPath = str | os.PathLike[str]

DEFAULT_TIMEOUT = 10


class Sandbox:
    """An isolated place to run untrusted code. Its files last as long as it does.

    Use it with `async with`, or in sync code with `with Sandbox().sync as box`.

    Args:
        image: A container image that has python3. Without one, bubblewrap shows the host's `/usr` read-only, and
            Podman and Docker use the default image.
        files: Files to start with, by path. A relative path starts at the working folder.
        memory: The max memory of all its processes together, such as "512MiB".
        disk: The max space for its files.
        processes: The max number of processes and threads at once.
        network: Whether it has network access. Without it, the sandbox has only a loopback of its own.
        repository: A local folder to start the working folder with, as it is: `.git`, links and modes included. A
            relative path starts at the folder of the file that makes the sandbox.
        dependencies: Python packages to have inside, such as "pytest==8.3.4". They are installed once, and cached.
        keep_processes: Whether processes last as long as the sandbox, and not only for one execution.
    """

    def __init__(
        self,
        *,
        image: str | None = None,
        files: Mapping[str, str | bytes] | None = None,
        memory: int | str = "1GiB",
        disk: int | str = "256MiB",
        processes: int = 64,
        network: bool = False,
        repository: LocalPath | None = None,
        dependencies: Sequence[str] = (),
        keep_processes: bool = False,
    ) -> None:
        options: dict[str, object] = {
            "image": image,
            "memory": memory,
            "disk": disk,
            "processes": processes,
            "network": network,
            "dependencies": dependencies,
            "keep_processes": keep_processes,
        }
        folder = None
        if repository is not None:
            folder = existing_folder(repository, "Sandbox: repository")
            options["variables"] = {"HOME": "/tmp"}  # so that programs' caches and settings stay out of it
        spec = validate(SandboxSpec, options, "Sandbox")
        self.guest = GuestClient(spec, partial(_write_first_files, folder, dict(files or {})))
        self.sync = BlockingSandbox(self.guest)

    async def python(
        self, code: str, *, timeout: float = DEFAULT_TIMEOUT, cwd: str = ".", stdin: str | bytes = ""
    ) -> ExecutionResult:
        """Run Python code as a script."""
        return await self.guest.call(self.guest.python, code, timeout, cwd, stdin)

    async def run(
        self, command: str | Sequence[str], *, timeout: float = DEFAULT_TIMEOUT, cwd: str = ".", stdin: str | bytes = ""
    ) -> ExecutionResult:
        """Run a shell command, or a list of arguments with no shell."""
        return await self.guest.call(self.guest.run, command, timeout, cwd, stdin)

    async def read(self, path: str) -> str:
        """Read a file in the sandbox as text."""
        return (await self.guest.call(self.guest.read, path)).decode(errors="replace")

    async def write(self, path: str, content: str | bytes) -> None:
        """Write a file in the sandbox, creating its folders if needed."""
        await self.guest.call(self.guest.write, path, content)

    async def upload(self, source: LocalPath, path: str) -> None:
        """Copy a local file or folder into the sandbox. A link to a file outside the folder becomes that file."""
        await self.guest.call(self.guest.upload, Path(source), path)

    async def download(self, path: str, target: LocalPath) -> None:
        """Copy a file, or a folder's regular files, out of the sandbox."""
        await self.guest.call(self.guest.download, path, Path(target))

    async def forward(self, url: str) -> str:
        """Let programs inside reach one HTTP server, such as an agent's endpoint. Returns the URL for them to use."""
        return await self.guest.call(self.guest.forward, url)

    async def __aenter__(self) -> Self:
        try:
            await self.guest.call(self.guest.connect)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        closing = self.guest.close()
        # Do not wait for a sandbox that is still starting, which may take an image's download. It closes afterwards.
        if self.guest.has_started:
            with anyio.CancelScope(shield=True):
                await asyncio.wrap_future(closing)


class BlockingSandbox:
    """The blocking form of a `Sandbox`, for sync code. `Sandbox` documents the methods."""

    def __init__(self, guest: GuestClient) -> None:
        self._guest = guest

    def python(
        self, code: str, *, timeout: float = DEFAULT_TIMEOUT, cwd: str = ".", stdin: str | bytes = ""
    ) -> ExecutionResult:
        return self._guest.submit(self._guest.python, code, timeout, cwd, stdin).result()

    def run(
        self, command: str | Sequence[str], *, timeout: float = DEFAULT_TIMEOUT, cwd: str = ".", stdin: str | bytes = ""
    ) -> ExecutionResult:
        return self._guest.submit(self._guest.run, command, timeout, cwd, stdin).result()

    def read(self, path: str) -> str:
        return self._guest.submit(self._guest.read, path).result().decode(errors="replace")

    def write(self, path: str, content: str | bytes) -> None:
        self._guest.submit(self._guest.write, path, content).result()

    def upload(self, source: LocalPath, path: str) -> None:
        self._guest.submit(self._guest.upload, Path(source), path).result()

    def download(self, path: str, target: LocalPath) -> None:
        self._guest.submit(self._guest.download, path, Path(target)).result()

    def forward(self, url: str) -> str:
        return self._guest.submit(self._guest.forward, url).result()

    def __enter__(self) -> Self:
        try:
            self._guest.submit(self._guest.connect).result()
        except BaseException:
            self._guest.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._guest.close().result()


def _write_first_files(repository: Path | None, files: Mapping[str, str | bytes], guest: GuestClient) -> None:
    if repository:
        guest.unpack(folders.pack(repository, guest.spec.disk), ".")
    for path, content in files.items():
        guest.write(path, content)
    if repository or files:
        guest.mark(just_written=files)


def sandbox_of(guest: GuestClient) -> Sandbox:
    """The `Sandbox` around a client, for sandboxes that the public arguments cannot describe."""
    sandbox = Sandbox.__new__(Sandbox)
    sandbox.guest = guest
    sandbox.sync = BlockingSandbox(guest)
    return sandbox


def existing_folder(path: LocalPath, what: str) -> Path:
    """An author's path of a folder, made absolute. Raises `InputError`, which starts with `what`, if there is none."""
    folder = callers_folder() / Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"{what}: {folder} is not a folder")
    return folder
