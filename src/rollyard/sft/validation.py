"""Checking every demonstration before a run begins, so that a bad row cannot fail the run halfway."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import anyio

from rollyard.errors import InputError
from rollyard.records import Finding, Message
from rollyard.sft.examples import ExampleMaker
from rollyard.sft.formats import MAX_REPORTED_ROWS, Demonstration, bad_rows_error

_ROWS_PER_CHUNK = 64


@dataclass
class ValidationSummary:
    """Totals and warnings for the rows that `validate_rows` has checked."""

    rows: int = 0
    trained_tokens: int = 0
    longest_reply: int = 0
    """The length in tokens of the longest trained message."""
    fewest_turns: float = math.inf
    """The lowest number of assistant messages in a row."""
    failing_calls: list[str] = field(default_factory=list)
    """For each row with a call that does not fit its tool, the row's place and what is wrong."""
    preamble: list[Message] = field(default_factory=list)
    """The system message and few-shot examples that come before every row. Empty if they differ between rows."""
    mismatched_rows: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each result of `ExampleMaker.mismatches`, the places in the file of the rows that have it."""

    def findings(self) -> list[Finding]:
        """Warnings of prompts that differ from the environment's, and of calls that would fail."""
        findings = [
            Finding(
                "demonstrations",
                "warning",
                f"demonstrations have {mismatch} unlike the environment's, so RL would prompt the model differently",
                f"{len(places):,} of {self.rows:,} rows, the first at {places[0]}",
                "Remove that from the rows, unless it is meant: the environment's own then fills in",
            )
            for mismatch, places in self.mismatched_rows.items()
        ]
        if self.failing_calls:  # no error, since a row may show how to recover
            message = "demonstrations have calls that would fail, and the model will copy them"
            evidence = f"{len(self.failing_calls):,} of {self.rows:,} rows, the first at {self.failing_calls[0]}"
            remedy = 'Correct them, or give those messages "weight": 0'
            findings.append(Finding("demonstrations", "warning", message, evidence, remedy))
        return findings


async def validate_rows(rows: Iterable[Demonstration], maker: ExampleMaker) -> ValidationSummary:
    """Tokenize every row, and summarise them. Raises an `InputError` that names the first few unusable rows."""
    summary = ValidationSummary()
    errors: list[str] = []
    remaining = iter(rows)

    def check_row(row: Demonstration) -> None:
        reply_lengths = [len(sequence.targets) for sequence in maker.make(row)]
        preamble = maker.preamble(row)
        is_preamble_shared = summary.rows == 0 or preamble == summary.preamble
        summary.preamble = preamble if is_preamble_shared else []
        for mismatch in maker.mismatches(row):
            summary.mismatched_rows[mismatch].append(row.place)
        if problem := maker.failing_call(row):
            summary.failing_calls.append(f"{row.place}: {problem}")
        turns = sum(message["role"] == "assistant" for message in row.messages)
        summary.fewest_turns = min(summary.fewest_turns, turns)
        summary.rows += 1
        summary.trained_tokens += sum(reply_lengths)
        summary.longest_reply = max(summary.longest_reply, *reply_lengths)

    def check_chunk() -> bool:
        """Check the next few rows, and return whether there may be more. The run can be stopped between chunks."""
        chunk = list(islice(remaining, _ROWS_PER_CHUNK))
        for row in chunk:
            try:
                check_row(row)
            except InputError as error:
                errors.append(str(error))
        return bool(chunk)

    has_more = True
    while has_more and len(errors) <= MAX_REPORTED_ROWS:
        has_more = await anyio.to_thread.run_sync(check_chunk)
    if errors:
        raise bad_rows_error(errors)
    return summary
