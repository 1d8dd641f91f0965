"""Options whose values are paths.

The types of an environment's `args` and of a tool's options are not known until its code is imported. So an option is
a path if its name says so: `corpus`, or any name that ends in `_file` or `_dir`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def path_options(options: Mapping[str, Any]) -> dict[str, Path]:
    """The options that are paths. An empty one is not, or it would come to mean the folder that it is relative to."""
    return {
        key: Path(value)
        for key, value in options.items()
        if isinstance(value, str | Path) and value != "" and (key == "corpus" or key.endswith(("_file", "_dir")))
    }


def absolute(path: str | Path, base: Path) -> Path:
    """Resolve a user's path relative to the folder `base`, expanding `~` and following symlinks."""
    return (base / Path(path).expanduser()).resolve()


def with_absolute_paths(options: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """A copy of the options, with each path resolved relative to `base`."""
    resolved = {key: str(absolute(path, base)) for key, path in path_options(options).items()}
    return {**options, **resolved}


def with_moved_paths(options: Mapping[str, Any], moves: Mapping[str, str]) -> dict[str, Any]:
    """A copy of the options, with paths updated for folders that have moved. `moves` maps old folders to new ones."""
    moved = dict(options)
    for key, path in path_options(options).items():
        for old, new in moves.items():
            if path.is_relative_to(old):
                moved[key] = str(Path(new, path.relative_to(old)))
                break
    return moved
