"""The guest's operations on files. The host uses `walk` and `pack` too, on its own folders.

A folder travels as parts, each a list of entries and the bytes of their files. It is not a tar file, because Python
unpacks one of those several times more slowly.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from typing import Any, Iterable, Iterator, NamedTuple

from rollyard.env.sandbox.guest.messages import write_all

MAX_FILE_BYTES = 1 << 26
PART_BYTES = 1 << 22
_MAX_DEPTH = 200


class FileEntry(NamedTuple):
    """A folder, a link, a regular file, or a piece of a large file."""

    path: str
    """Relative to the folder that is copied. It is empty if what is copied is a single file."""
    mode: int
    """The kind and the permissions, as in `st_mode`."""
    modified_ns: int = 0
    offset: int = 0
    size: int = 0
    """How many bytes of the part's payload are this entry's: a file's content, or a link's target."""


def read(path: str) -> bytes:
    with os.fdopen(_open_regular(path, os.O_RDONLY), "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise OSError(errno.EFBIG, f"larger than {MAX_FILE_BYTES >> 20} MiB")
    return data


def write(path: str, data: bytes, executable: bool) -> None:
    """Write a file. If the disk has no room for the new content, the old content stays."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    descriptor = _open_regular(path, os.O_WRONLY | os.O_CREAT)
    try:
        old_size = os.lseek(descriptor, 0, os.SEEK_END)
        try:
            write_all(descriptor, data[old_size:])
        except OSError:
            os.ftruncate(descriptor, old_size)
            raise
        os.lseek(descriptor, 0, os.SEEK_SET)
        write_all(descriptor, data[:old_size])
        os.ftruncate(descriptor, len(data))
        if executable:
            os.fchmod(descriptor, 0o755)
    finally:
        os.close(descriptor)


def walk(root: str) -> Iterator[tuple[str, os.stat_result]]:
    """Every folder, link and regular file below `root`, by relative path. A folder comes before what is in it."""
    folders = [""]
    while folders:
        folder = folders.pop()
        if folder.count("/") > _MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"folders are nested more than {_MAX_DEPTH} deep")
        with os.scandir(os.path.join(root, folder)) as found:
            children = sorted(found, key=lambda child: child.name)
        for child in children:
            with suppress(FileNotFoundError):  # a running process has just removed it
                status = child.stat(follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(f"{folder}{child.name}/")
                if stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFLNK, stat.S_IFREG):
                    yield folder + child.name, status


def pack(root: str, found: Iterable[tuple[str, os.stat_result]]) -> Iterator[dict[str, Any]]:
    """Turn what `walk` found into parts for `unpack`. Each has `entries` and a `payload` of about `PART_BYTES`."""
    entries = []
    payload = bytearray()
    for path, status in found:
        offset = 0
        for content in _pieces(_join(root, path), status.st_mode):
            entries.append(FileEntry(path, status.st_mode, status.st_mtime_ns, offset, len(content)))
            payload += content
            offset += len(content)
            if len(payload) >= PART_BYTES:
                yield {"entries": entries, "payload": bytes(payload)}
                entries = []
                payload = bytearray()
    yield {"entries": entries, "payload": bytes(payload)}


def unpack(root: str, entries: Iterable[FileEntry], payload: bytes) -> None:
    """Create the entries below `root`, in place of whatever has their names. Folders are merged, and stay writable."""
    rest = memoryview(payload)
    for entry in entries:
        path = _join(root, entry.path)
        content = rest[: entry.size]
        rest = rest[entry.size :]
        if stat.S_ISDIR(entry.mode):
            _make_folder(path, stat.S_IMODE(entry.mode) | stat.S_IRWXU)
        elif stat.S_ISLNK(entry.mode):
            remove(path)
            os.symlink(bytes(content), path)
        else:
            _write_piece(path, entry, content)


def remove(path: str) -> None:
    """Remove a file, a link, or a folder with all that it holds. It need not exist."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            os.unlink(path)
            return
        for name, status in reversed(list(walk(path))):
            remove_one = os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink
            remove_one(f"{path}/{name}")
        os.rmdir(path)


def fingerprints(root: str) -> dict[str, tuple[int, ...]]:
    """For all that is below `root`, numbers that change whenever it does. A folder's do not follow its content."""
    return {
        path: (status.st_mode,)
        if stat.S_ISDIR(status.st_mode)
        else (status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in walk(root)
    }


def _join(root: str, path: str) -> str:
    return f"{root}/{path}" if path else root


def _pieces(path: str, mode: int) -> Iterator[bytes]:
    """The bytes that go with an entry, in one piece or more."""
    if stat.S_ISDIR(mode):
        yield b""
    elif stat.S_ISLNK(mode):
        yield os.readlink(os.fsencode(path))
    else:
        with os.fdopen(_open_regular(path, os.O_RDONLY), "rb") as file:
            piece = file.read(PART_BYTES)
            yield piece
            while len(piece) == PART_BYTES:
                piece = file.read(PART_BYTES)
                yield piece


def _make_folder(path: str, permissions: int) -> None:
    if os.path.islink(path) or not os.path.isdir(path):
        remove(path)
        os.mkdir(path)
        os.chmod(path, permissions)


def _write_piece(path: str, entry: FileEntry, content: memoryview) -> None:
    if entry.offset:
        os.chmod(path, 0o600)
        descriptor = _open_regular(path, os.O_WRONLY | os.O_APPEND)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            descriptor = os.open(path, flags)
        except FileExistsError:
            remove(path)
            descriptor = os.open(path, flags)
    try:
        write_all(descriptor, content)
        os.fchmod(descriptor, entry.mode & 0o777)
        os.utime(descriptor, ns=(entry.modified_ns, entry.modified_ns))
    finally:
        os.close(descriptor)


def _open_regular(path: str, flags: int) -> int:
    """Open a regular file only. The code may have put a pipe or a device at `path`, which could block forever."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o644)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    return descriptor
