"""Starting a sandbox on this machine, with the first back end that works."""

import logging
import os
import resource
from collections.abc import Callable
from functools import cache, partial

from rollyard.env.sandbox import bubblewrap, container
from rollyard.env.sandbox.link import CannotStart, Link
from rollyard.env.sandbox.spec import SandboxSpec
from rollyard.errors import InputError, suggest

log = logging.getLogger(__name__)

UNSAFE = "unsafe-no-isolation"
_WANTED_DESCRIPTORS = 8192
BACK_ENDS: dict[str, Callable[[SandboxSpec], Link]] = {
    "bubblewrap": bubblewrap.start,
    **{engine: partial(container.start, engine) for engine in container.ENGINES},
}
"""The back ends that isolate, in the order in which they are tried. `ROLLYARD_SANDBOX` takes their names."""


def start(spec: SandboxSpec) -> Link:
    """Start a sandbox on the back end that `ROLLYARD_SANDBOX` names, or else on the first that isolates and works."""
    allow_many_descriptors()
    chosen = os.environ.get("ROLLYARD_SANDBOX", "")
    if chosen == UNSAFE:
        _warn_once()
        return container.start_unsafe(spec)
    if chosen and chosen not in BACK_ENDS:
        raise InputError(f'ROLLYARD_SANDBOX is "{chosen}": {suggest(chosen, [*BACK_ENDS, UNSAFE])}')
    failures = []
    candidates = [chosen] if chosen else list(BACK_ENDS)
    for name in candidates:
        try:
            return BACK_ENDS[name](spec)
        except CannotStart as error:
            failures.append(f"\n  {name}: {error}")
    if spec.needs_container:
        raise CannotStart("no sandbox can be made from this image, which needs Podman or Docker." + "".join(failures))
    raise CannotStart(
        "no sandbox can be made here, and a model's code does not run without one. Install bubblewrap and python3 "
        "(on Linux), or Podman or Docker; or send all the environment's sandboxes to another machine's broker, with "
        "the url of [tools.python] or [tools.bash]." + "".join(failures)
    )


@cache
def allow_many_descriptors() -> None:
    """Raise the soft limit on open files.

    Each sandbox takes one descriptor, and the usual 1,024 are too few for 512 episodes and their graders.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_DESCRIPTORS:  # a negative limit means unlimited
        new_soft = hard if 0 <= hard < _WANTED_DESCRIPTORS else _WANTED_DESCRIPTORS
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_soft, hard))


@cache
def _warn_once() -> None:
    log.warning("ROLLYARD_SANDBOX=%s: the model's code runs with your rights, your files and your network", UNSAFE)
