"""Checks of the demonstrations in `sft.data`, with a preview of the first row as the model will see it."""

from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

from rollyard.config import Settings
from rollyard.engine.learning.interface import TrainingExample
from rollyard.errors import InputError
from rollyard.records import Finding
from rollyard.sft.examples import ExampleMaker
from rollyard.sft.formats import read_demonstrations
from rollyard.sft.validation import validate_rows


@dataclass(frozen=True)
class Span:
    """A stretch of text whose tokens either all carry a loss, or all do not."""

    text: str
    trained: bool


@dataclass(frozen=True)
class DemonstrationsReport:
    """What `rollyard check` reports about a file whose rows can all be trained on."""

    rows: int
    trained_tokens: int
    first_row: list[list[Span]]
    """The first row's tokens, decoded. There are several sequences if the chat template rewrites earlier turns."""


class _MaskedToken(NamedTuple):
    """A token, and whether it carries a loss."""

    token: int
    trained: bool


async def check_demonstrations(
    settings: Settings, maker: ExampleMaker
) -> tuple[list[Finding], DemonstrationsReport | None]:
    """Validate the rows of `sft.data`. There is no report if they cannot be trained on."""
    assert settings.sft.data
    try:
        rows = islice(read_demonstrations(settings.sft.data), settings.num_tasks)
        summary = await validate_rows(rows, maker)
        if not summary.rows:
            raise InputError(f"{settings.sft.data} holds no demonstrations")
    except InputError as error:
        finding = Finding("demonstrations", "error", "sft.data cannot be trained on", str(error), "Correct that")
        return [finding], None

    findings = summary.findings()
    if settings.sampling.max_tokens and summary.longest_reply > settings.sampling.max_tokens:
        message = "a demonstration has a longer reply than the model may write when it is evaluated"
        evidence = f"{summary.longest_reply} tokens, and sampling.max_tokens is {settings.sampling.max_tokens}"
        findings.append(Finding("demonstrations", "warning", message, evidence, "Raise sampling.max_tokens"))

    turn_limit = max((initial.limits.turns for initial in maker.initial_observations), default=None)
    if turn_limit and summary.fewest_turns > turn_limit:
        message = "every demonstration takes more turns than an episode may"
        evidence = f"the shortest has {summary.fewest_turns}, and the limit is {turn_limit}"
        findings.append(Finding("demonstrations", "warning", message, evidence, "Raise limits.turns"))

    first_example = maker.make(next(read_demonstrations(settings.sft.data)))
    first_row = [_decode_spans(tokens, maker) for tokens in _merge_sequences(first_example)]
    return findings, DemonstrationsReport(summary.rows, summary.trained_tokens, first_row)


def _merge_sequences(example: TrainingExample) -> list[list[_MaskedToken]]:
    """The tokens of an example's sequences. A sequence that continues the previous one is merged into it."""
    merged: list[list[_MaskedToken]] = []
    for sequence in example:
        previous = [masked.token for masked in merged[-1]] if merged else None
        if previous is None or list(sequence.context[: len(previous)]) != previous:
            merged.append([])
        current = merged[-1]
        new_context = sequence.context[len(current) :]
        current.extend(_MaskedToken(token, trained=False) for token in new_context)
        current.extend(_MaskedToken(token, trained=True) for token in sequence.targets)
    return merged


def _decode_spans(tokens: list[_MaskedToken], maker: ExampleMaker) -> list[Span]:
    spans = []
    for trained, stretch in groupby(tokens, key=lambda masked: masked.trained):
        text = maker.template.encoder.decode([masked.token for masked in stretch])
        spans.append(Span(text, trained))
    return spans
