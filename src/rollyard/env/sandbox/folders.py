"""Packing a local file or folder for a sandbox. Recent results are kept, since a task's episodes all need the same."""

import os
import stat
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from rollyard.env.sandbox.guest import files

Part: TypeAlias = dict[str, Any]
"""Some of a folder's `entries`, and the `payload` of their bytes."""
_Found: TypeAlias = list[tuple[str, os.stat_result]]

_MAX_CACHED_BYTES = 512 << 20
_cache: OrderedDict[int, tuple[list[Part], int]] = OrderedDict()
"""Packed folders with their sizes, by a hash of what was found in them. The least recently used is first."""
_lock = threading.Lock()


def pack(source: Path, max_bytes: int, *, follow_outer_links: bool = False) -> list[Part]:
    """Pack a file, or a folder with its links, modes and times. Raises `OSError` if it has more than `max_bytes`.

    Args:
        follow_outer_links: Pack a link to a file outside the folder as a copy of that file.
    """
    with _lock:  # threads that scan at once only slow each other down, and would each pack the same folder
        found = list(files.walk(str(source))) if source.is_dir() else [("", source.stat())]
        if follow_outer_links:
            found = list(_with_outer_links_followed(source, found))
        size = sum(status.st_size for _, status in found if stat.S_ISREG(status.st_mode))
        if size > max_bytes:
            raise OSError(f"{source} holds {size / 2**20:,.0f} MiB, which is more than the sandbox's `disk`")
        key = hash((source, *((name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found)))
        if key not in _cache:
            _cache[key] = list(files.pack(str(source), found)), size
        _cache.move_to_end(key)
        parts, _ = _cache[key]
        while sum(size for _, size in _cache.values()) > _MAX_CACHED_BYTES:
            _cache.popitem(last=False)
    return parts


def paths_in(parts: Iterable[Part]) -> dict[str, int]:
    """The mode of each path in a packed folder."""
    entries = (files.FileEntry(*entry) for part in parts for entry in part["entries"])
    return {entry.path: entry.mode for entry in entries}


def _with_outer_links_followed(source: Path, found: _Found) -> Iterator[tuple[str, os.stat_result]]:
    root = source.resolve()
    for name, status in found:
        if stat.S_ISLNK(status.st_mode) and (link := source / name).is_file():
            leads_out = link.readlink().is_absolute() or not link.resolve().is_relative_to(root)
            yield name, link.stat() if leads_out else status
        else:
            yield name, status
