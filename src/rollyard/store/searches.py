"""The folder of a parameter search.

`search.json` describes the search. `trials.jsonl` gets one line when a trial begins, and another when it ends.
"""

import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rollyard.base.escapes import spell_out
from rollyard.base.home import ensure_home, home
from rollyard.base.locks import lock, try_lock
from rollyard.errors import Conflict
from rollyard.records import Outcome, State
from rollyard.store.files import Damaged, append_line, now, read_json, read_lines, write_json

_DERIVED_FIELDS = ("folder", "best", "trials")
"""The fields of a `Search` that are computed on reading, and not stored in `search.json`."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One finished trial of a search: the parameters that were tried, and the result."""

    number: int
    params: dict[str, Any]
    outcome: Outcome
    reward: float | None
    """For a failed trial, the reward that is configured for its kind of failure."""
    metrics: dict[str, float | None]
    observation: list[float]
    error: str | None = None
    seconds: float = 0
    cached: bool = False
    run: str | None = None


@dataclass(frozen=True)
class Search:
    """A parameter search, with its finished trials."""

    id: str
    file: str
    agent: str
    params: list[str]
    log_params: list[str]
    metrics: list[str]
    budget: int
    state: State = "running"
    created: str = ""
    digest: str = ""
    folder: str = ""
    best: Trial | None = None
    """The completed trial with the highest reward. A failed trial is never the best, whatever its reward."""
    trials: list[Trial] = field(default_factory=list)


class SearchFolder:
    """Reads and writes the files of one search."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.path = home() / "searches" / id
        self._trials_file = self.path / "trials.jsonl"

    @staticmethod
    def ids() -> list[str]:
        """The ids of all searches, newest first."""
        return sorted((file.parent.name for file in home().glob("searches/*/search.json")), reverse=True)

    @classmethod
    @contextmanager
    def resume_or_make(cls, digest: str, search: Search, *, fresh: bool) -> Iterator["SearchFolder"]:
        """Resume the newest search that has this digest, or start one, and hold its lock during the block.

        A new search is also started if `fresh` is set, or if the previous one completed without a successful trial.
        """
        (ensure_home() / "searches").mkdir(exist_ok=True)
        with lock(home() / "searches"):
            folder = cls._newest_with(digest)
            if fresh or not folder:
                folder = cls._create(digest, search)
            else:
                previous = folder.read()
                if previous.state == "running":
                    raise Conflict(f"search {folder.id} of this file is running already")
                if previous.state == "completed" and not previous.best:
                    folder = cls._create(digest, search)
            held = lock(folder.path / "lock")
        with held:
            folder.update(state="running", budget=search.budget)
            yield folder

    @classmethod
    def _newest_with(cls, digest: str) -> "SearchFolder | None":
        for folder in map(cls, cls.ids()):
            with suppress(Damaged):  # which must not stop other searches
                if folder._read_fields()["digest"] == digest:
                    return folder
        return None

    @classmethod
    def _create(cls, digest: str, search: Search) -> "SearchFolder":
        folder = cls(f"{time.strftime('%y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        folder.path.mkdir()
        search = replace(search, id=folder.id, created=now(), digest=digest)
        fields = {name: value for name, value in asdict(search).items() if name not in _DERIVED_FIELDS}
        write_json(folder.path / "search.json", fields)
        return folder

    def read(self) -> Search:
        """The search and its finished trials. If its process has died, its state is "stopped"."""
        fields = self._read_fields()
        if fields["state"] == "running":
            free_lock = try_lock(self.path / "lock", shared=True)
            if free_lock:
                with free_lock:
                    fields = self._read_fields()  # it may have ended normally since the first read
                    if fields["state"] == "running":
                        fields["state"] = "stopped"
        trials = [Trial(**row) for row in read_lines(self._trials_file) if "outcome" in row]
        trials.sort(key=lambda trial: trial.number)
        successes = (trial for trial in trials if trial.outcome == "completed")
        best = max(successes, key=lambda trial: trial.reward or 0, default=None)
        return Search(**fields, folder=str(self.path), best=best, trials=trials)

    def update(self, **changes: Any) -> None:
        write_json(self.path / "search.json", self._read_fields() | changes)

    def begun(self) -> dict[int, dict[str, Any]]:
        """The parameters of every trial that has begun, finished or not, by the trial's number."""
        return {row["number"]: row["params"] for row in read_lines(self._trials_file)}

    def begin(self, number: int, params: dict[str, Any]) -> None:
        """Record that a trial has begun, so that a resumed search repeats it with the same parameters."""
        append_line(self._trials_file, {"number": number, "params": params})

    def finish(self, trial: Trial, output: str) -> None:
        """Record a trial's result, and what it printed."""
        append_line(self._trials_file, asdict(trial))
        if output:
            (self.path / "output").mkdir(exist_ok=True)
            (self.path / "output" / f"{trial.number}.txt").write_text(spell_out(output), encoding="utf-8")

    def delete(self) -> None:
        """Delete the search's folder, unless the search is running."""
        with lock(self.path.parent):  # no search starts or resumes meanwhile
            if not self.path.exists():
                return
            free_lock = try_lock(self.path / "lock", shared=True)
            if not free_lock:
                raise Conflict(f"search {self.id} is running: stop its `rollyard tune` first")
            with free_lock:
                (self.path / "search.json").unlink()  # first, so that half a search is never listed or resumed
                shutil.rmtree(self.path)

    def _read_fields(self) -> dict[str, Any]:
        return read_json(self.path / "search.json")
