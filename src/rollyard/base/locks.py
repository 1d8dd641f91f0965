"""Locks on files. The kernel drops one when its holder dies, so a free lock also proves that a process has gone."""

import fcntl
import os
from pathlib import Path
from weakref import WeakSet

_held: WeakSet["Lock"] = WeakSet()


class Lock:
    """An acquired file lock. It is released once it is closed here and in every process that was passed it."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.descriptor = descriptor
        _held.add(self)

    def close(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self.descriptor)

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def lock(path: Path, *, shared: bool = False) -> Lock:
    """Lock a file or a folder, waiting if necessary. A missing file is created."""
    return _acquire(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(path: Path, *, shared: bool = False) -> Lock | None:
    """Lock a file or a folder without waiting. Returns None if it is locked already.

    To check only whether the holder is alive, pass `shared`: then other checkers do not mistake you for the holder.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        return _acquire(path, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def _acquire(path: Path, mode: int) -> Lock:
    access = os.O_RDONLY if mode & fcntl.LOCK_SH else os.O_RDWR  # so a shared lock works on a read-only disk
    flags = os.O_RDONLY if path.is_dir() else access | os.O_CREAT
    acquired = Lock(os.open(path, flags, 0o666))
    try:
        fcntl.flock(acquired.descriptor, mode)
    except BaseException:
        acquired.close()
        raise
    return acquired


def _close_inherited_locks() -> None:
    """Close a forked child's copies of the locks.

    An author's pool of forked workers may outlive a run, and must not make the run look alive.
    """
    for held in list(_held):
        held.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
