"""Taking a model's changes out of its sandbox, without those that could change what the tests say."""

import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from pathspec import GitIgnoreSpec

from rollyard.env.sandbox.client import GuestClient
from rollyard.env.sandbox.folders import Part

_TESTS = ("test_*.py", "*_test.py", "tests", "/test", "conftest.py")
_PYTEST_SETTINGS = ("*pytest.ini", "*pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini")
_LOADED_AT_START = ("sitecustomize.*", "usercustomize.*", "*.pth", "*.dist-info", "*.egg-info")
_BY_PRODUCTS = GitIgnoreSpec.from_lines([".git", "__pycache__", "*.pyc", ".pytest_cache"])


@dataclass(frozen=True)
class Changes:
    """What a model has done to its working folder."""

    parts: list[Part] = field(default_factory=list)
    """The files, folders and links that it made or changed."""
    removed: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """The protected paths that it made, changed or removed. They are in neither of the other fields."""

    def apply(self, guest: GuestClient) -> None:
        """Make the same changes in another sandbox."""
        guest.remove(".", self.removed)
        guest.unpack(self.parts, ".")


def take_changes(guest: GuestClient, hidden: Mapping[str, int], protected: Sequence[str]) -> Changes:
    """Read a sandbox's changes, on its thread. Raises `OSError` if they cannot be read, or are larger than its disk.

    Args:
        hidden: The mode of each path that the hidden tests take.
        protected: More patterns, in git's syntax, of paths whose changes are left out.
    """
    if not guest.has_started:
        return Changes()
    patterns = GitIgnoreSpec.from_lines([*_TESTS, *_PYTEST_SETTINGS, *_LOADED_AT_START, *protected])
    changed, removed = guest.changes()

    def is_protected(path: str) -> bool:
        is_in_hidden_file = any(stat.S_ISREG(hidden.get(str(parent), 0)) for parent in PurePosixPath(path).parents)
        return path in hidden or is_in_hidden_file or patterns.match_file(path)

    touched = [path for path in [*changed, *removed] if not _BY_PRODUCTS.match_file(path)]
    ignored = set(filter(is_protected, touched))
    # Removing or replacing a folder would also remove the protected paths in it.
    kept_folders = {str(parent) for path in ignored.intersection(removed) for parent in PurePosixPath(path).parents}
    taken = set(touched) - ignored - kept_folders
    return Changes(
        guest.pack(".", guest.spec.disk, [path for path in changed if path in taken]),
        [path for path in removed if path in taken],
        sorted(ignored),
    )
