"""How a run tells whoever is watching what it is doing."""

import logging
from collections.abc import Sequence
from typing import Any

from rollyard.records import EpisodeRecord, Report

log = logging.getLogger(__name__)

_MOST_WARNINGS = 20


class Watcher:
    """Warns of each new cause of failure as it comes. A display adds to this."""

    def __init__(self) -> None:
        self._causes: set[str] = set()

    def phase(self, label: str, episodes: int | None = None) -> None:
        """Something that takes a while has begun."""

    def episode(self, record: EpisodeRecord) -> None:
        if record.error and cause(record) not in self._causes and len(self._causes) < _MOST_WARNINGS:
            self._causes.add(cause(record))
            log.warning(
                "%s in %s, task %d: %s",
                record.outcome,
                record.env,
                record.task,
                record.error.removeprefix(f"task {record.task}: "),
            )

    def step(self, metrics: dict[str, Any]) -> None:
        """A step has ended."""

    def evaluation(self, report: Report, episodes: Sequence[EpisodeRecord]) -> None:
        """An evaluation has ended."""


def cause(record: EpisodeRecord) -> str:
    """An error without its traceback."""
    return (record.error or "").partition("\n")[0][:300]
