"""A run's folder: its state, settings, metrics, episodes and log, in plain files."""

import json
import logging
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rollyard.config import Settings
from rollyard.errors import InputError
from rollyard.home import home
from rollyard.records import EpisodeRecord, Missing, Run, Turn

FORMAT = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, settings: Settings) -> "RunFolder":
        now = datetime.now(UTC)
        folder = cls(home() / "runs" / f"{now:%y%m%d}-{secrets.token_hex(3)}")
        try:
            (folder.path / "episodes").mkdir(parents=True)
        except OSError as error:
            raise InputError(
                f"cannot make a run in {home()}: {error.strerror}; set ROLLYARD_HOME to another folder"
            ) from None
        _write(folder.path / "settings.toml", settings.as_toml())
        created = now.isoformat(timespec="seconds")
        folder._save(
            Run(
                id=folder.path.name,
                name=settings.name,
                state="running",
                model=settings.model,
                created=created,
                folder=str(folder.path),
            )
        )
        return folder

    @classmethod
    def find(cls, reference: str) -> "RunFolder":
        """By id, by name, or by the start of an id."""
        folders = [cls(file.parent) for file in sorted(home().glob("runs/*/run.json"))]
        matches = (
            [folder for folder in folders if folder.path.name == reference]
            or [folder for folder in folders if folder.read().name == reference]
            or [folder for folder in folders if folder.path.name.startswith(reference)]
        )
        if not matches:
            raise InputError(f'there is no run "{reference}" in {home() / "runs"}')
        if len(matches) > 1:
            raise InputError(f'"{reference}" could be any of: {", ".join(folder.path.name for folder in matches)}')
        return matches[0]

    def read(self) -> Run:
        return replace(TypeAdapter(Run).validate_json((self.path / "run.json").read_bytes()), folder=str(self.path))

    def update(self, **changes: Any) -> Run:
        return self._save(replace(self.read(), **changes))

    def metrics(self) -> list[dict[str, Any]]:
        file = self.path / "metrics.jsonl"
        # What follows the last line break is a line that is still being written.
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def add_episodes(self, name: str, groups: Sequence[Sequence[EpisodeRecord]]) -> None:
        rows = ({"group": number} | _stored(episode) for number, group in enumerate(groups) for episode in group)
        _write(self.path / "episodes" / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Copy everything that Rollyard logs into the folder."""
        logger, handler = (
            logging.getLogger("rollyard"),
            logging.FileHandler(self.path / "log.txt", encoding="utf-8", errors="replace"),
        )
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        level = logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        try:
            yield
        finally:
            logger.setLevel(level)
            logger.removeHandler(handler)
            handler.close()

    def _save(self, run: Run) -> Run:
        _write(self.path / "run.json", json.dumps({"format": FORMAT} | asdict(run), indent=2))
        return run


def _write(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _stored(episode: EpisodeRecord) -> dict[str, Any]:
    grades = {
        name: vars(grade) | ({"value": None, "why": grade.value.why} if isinstance(grade.value, Missing) else {})
        for name, grade in episode.grades.items()
    }
    return vars(episode) | {
        "grades": grades,
        "calls": [vars(call) for call in episode.calls],
        "turns": list(_stored_turns(episode.turns)),
    }


def _stored_turns(turns: Sequence[Turn]) -> Iterator[dict[str, Any]]:
    """Each context is stored as how much of the previous turn's tokens it keeps, and what it adds."""
    previous: list[int] = []
    for turn in turns:
        row: dict[str, Any] = {"sampled_tokens": turn.sampled_tokens, "cut": turn.cut}
        if trace := turn.trace:
            kept = len(os.path.commonprefix([previous, list(trace.context)]))  # noqa: RUF071 (these are no paths)
            logprobs = [round(logprob, 6) for logprob in trace.logprobs]
            row |= {"kept": kept, "added": trace.context[kept:], "sampled": trace.sampled, "logprobs": logprobs}
            previous = [*trace.context, *trace.sampled]
        yield row
