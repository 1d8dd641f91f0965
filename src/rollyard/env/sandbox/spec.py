"""What a sandbox is made from: its image, packages and limits. A back end or a broker is given this."""

from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field

from rollyard.base.requirements import checked_requirement
from rollyard.base.validation import Seconds, StrictModel

Size = Annotated[ByteSize, Field(ge=1 << 20)]


class WritableContainer(StrictModel):
    """The options of a writable container, which has its image's own user, working folder and entry point."""

    build_context: str | None = Field(default=None, repr=False)
    """A tar file, in base64, that holds the Dockerfile from which to build the image."""
    build_timeout: Seconds = 600
    build_has_network: bool = True
    user: str | None = None
    """In place of the image's USER."""
    folder: str | None = None
    """In place of the image's WORKDIR."""
    shared_folders: list[str] = []
    """Folders to create, in which any user can write."""


class SandboxSpec(StrictModel):
    """A sandbox's image, packages and resource limits. `Sandbox` documents the fields that have no docstring."""

    image: Annotated[str, Field(pattern=r"^\w[\w./:@-]*$")] | None = None
    memory: Size = ByteSize(1 << 30)
    disk: Size = ByteSize(256 << 20)
    processes: Annotated[int, Field(ge=2)] = 64
    network: bool = False
    keep_processes: bool = False
    dependencies: list[Annotated[str, AfterValidator(checked_requirement)]] = []
    variables: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]] = {}
    """Environment variables for every process."""
    writable_container: WritableContainer | None = None
    """If set, the sandbox is a container whose files can all be written, and its guest starts as the root user."""

    @property
    def needs_container(self) -> bool:
        return bool(self.image or self.writable_container)
