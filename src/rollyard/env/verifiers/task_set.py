"""A task set as it is installed in a sandbox, and the listing of its tasks."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollyard.env.sandbox.sandbox import Sandbox
from rollyard.env.verifiers import driver
from rollyard.errors import InputError, shorten
from rollyard.store import files

log = logging.getLogger(__name__)

VERIFIERS = "verifiers==0.4.0"
"""The version that the driver was written against."""
SOURCE_FOLDER = "taskset"
"""In an environment's folder: the task set's own modules, unless it is a package of the index."""
LISTINGS_FOLDER = "tasks"
_DRIVER = "/tmp/driver.py"
START = f"PYTHONPATH=/work python {_DRIVER}"
LOG = "/tmp/log"
"""In the sandbox: what the driver has printed."""
_LISTING_SECONDS = 1800
_MAX_ERROR_CHARS = 2000


class Listing(NamedTuple):
    """A task set's tasks, and the weight of each of its rewards. A metric has the weight 0."""

    rows: list[dict[str, Any]]
    weights: dict[str, float]


@dataclass(frozen=True)
class InstalledTaskSet:
    """A task set's module, in an environment's folder or among the dependencies."""

    name: str
    folder: Path
    dependencies: Sequence[str]

    def sandbox(self, *, network: bool = False, size: str = "2GiB") -> Sandbox:
        """A sandbox with verifiers, the task set and the driver."""
        source = self.folder / SOURCE_FOLDER
        return Sandbox(
            files={_DRIVER: Path(driver.__file__).read_text()},
            repository=source if source.is_dir() else None,
            dependencies=[VERIFIERS, *self.dependencies],
            keep_processes=True,
            network=network,
            memory=size,
            disk=size,
            processes=512,
        )

    def listing(self, config: Mapping[str, Any], *, download: bool) -> Listing:
        """The tasks for a config. They are kept in the environment's folder, until the config or the code changes."""
        path = self.folder / LISTINGS_FOLDER / f"{self._digest(config)}.json"
        if not path.exists():
            if not os.access(self.folder, os.W_OK):
                raise InputError(
                    f"the tasks of {self.name} have not been listed with these options, and cannot be in a folder that "
                    "is read-only: load the environment once where you wrote it, with `rollyard play` or `check`"
                )
            listed = self._list(config, download=download)
            path.parent.mkdir(exist_ok=True)
            files.write_json(path, listed._asdict())
        return Listing(**files.read_json(path))

    def _list(self, config: Mapping[str, Any], *, download: bool) -> Listing:
        log.info("Listing the tasks of %s", self.name)
        listed = self._run_listing(config, network=download)
        # The trial reply is played with no network, as every episode will be.
        trial = self._run_listing(config, rows=listed["rows"][:1]) if download else listed
        if "error" in trial:
            raise InputError(f"the first task of {self.name} failed: {shorten(trial['error'], _MAX_ERROR_CHARS)}")
        return Listing(listed["rows"], trial["weights"])

    def _run_listing(self, config: Mapping[str, Any], *, rows: Sequence[Any] = (), network: bool = False) -> Any:
        job = {"taskset": self.name, "config": config, "rows": rows, "has_trial": not network}
        with self.sandbox(network=network, size="8GiB").sync as box:
            box.write(driver.JOB, json.dumps(job))
            ran = box.run(f"{START} list >{LOG} 2>&1 || {{ tail -n 6 {LOG}; exit 1; }}", timeout=_LISTING_SECONDS)
            if not ran.ok:
                output = shorten(ran.output.strip(), _MAX_ERROR_CHARS)
                hint = "" if network or rows else "\nIt had no network. If it downloads its data, set download=True"
                raise InputError(f"{self.name} cannot be loaded:\n{output}{hint}")
            try:
                listed = json.loads(box.read(driver.LISTING))
            except OSError as error:
                raise InputError(f"{self.name} has too many tasks ({error}): choose fewer in its config") from None
        if "refusal" in listed:
            raise InputError(f"{self.name} is not supported: {listed['refusal']}")
        return listed

    def _digest(self, config: Mapping[str, Any]) -> str:
        digest = hashlib.sha256(json.dumps([self.name, sorted(self.dependencies), config], sort_keys=True).encode())
        for path in sorted((self.folder / SOURCE_FOLDER).rglob("*")):
            if path.is_file() and not re.search(r"(^|/)(\.|__pycache__)", str(path.relative_to(self.folder))):
                digest.update(path.read_bytes())
        return digest.hexdigest()[:16]
