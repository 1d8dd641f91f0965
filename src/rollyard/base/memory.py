"""The main memory that this process may use: the machine's, within the limits of its control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_PROC_SELF = Path("/proc/self")


class Memory(NamedTuple):
    """An amount of memory, in bytes."""

    total: int
    available: int
    """What can still be allocated. The page cache counts as free, since the kernel drops it on demand."""


def main_memory() -> Memory:
    """The least that the machine and any of the control groups around this process allow."""
    machine = psutil.virtual_memory()
    bounds = [Memory(machine.total, machine.available)]
    for file_system, folder in _control_groups():
        with suppress(OSError):  # a group without the memory controller has no such files
            bounds += _v2_bounds(folder) if file_system == "cgroup2" else _v1_bounds(folder)
    return Memory(min(bound.total for bound in bounds), max(0, min(bound.available for bound in bounds)))


def _control_groups() -> Iterator[tuple[str, Path]]:
    """The file system type and folder of each group that could limit this process: its own, and those around it."""
    try:
        memberships = (_PROC_SELF / "cgroup").read_text(errors="replace").splitlines()
        mounts = (_PROC_SELF / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:  # not Linux
        return
    own_groups = {}
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own_groups["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            own_groups["cgroup"] = PurePosixPath(path)
    for line in mounts:
        _, _, _, mounted_group, mount_point, *_, file_system, _, options = line.split(" ")
        if file_system not in own_groups or (file_system == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container may have only its own part of the hierarchy mounted.
        for group in (own_groups[file_system], *own_groups[file_system].parents):
            if group.is_relative_to(mounted_group):
                yield file_system, Path(mount_point, group.relative_to(mounted_group))


def _v1_bounds(folder: Path) -> list[Memory]:
    statistics = _read_statistics(folder)
    page_cache = statistics.get("total_active_file", 0) + statistics.get("total_inactive_file", 0)
    used = int((folder / "memory.usage_in_bytes").read_text()) - page_cache
    own_limit = int((folder / "memory.limit_in_bytes").read_text())
    inherited_limit = statistics.get("hierarchical_memory_limit", own_limit)  # also of groups that are not mounted
    limit = min(own_limit, inherited_limit)
    return [Memory(limit, limit - used)]


def _v2_bounds(folder: Path) -> list[Memory]:
    """A group is killed above `memory.max`, and slowed to a crawl above `memory.high`."""
    statistics = _read_statistics(folder)
    page_cache = statistics.get("active_file", 0) + statistics.get("inactive_file", 0)
    used = int((folder / "memory.current").read_text()) - page_cache
    files = [folder / "memory.max", folder / "memory.high"]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [Memory(int(limit), int(limit) - used) for limit in limits if limit != "max"]


def _read_statistics(folder: Path) -> dict[str, int]:
    """A group's `memory.stat`. Some container runtimes, such as gVisor, have none."""
    file = folder / "memory.stat"
    lines = file.read_text().splitlines() if file.exists() else []
    return {name: int(value) for name, value in map(str.split, lines)}
