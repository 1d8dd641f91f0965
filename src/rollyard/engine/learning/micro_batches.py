"""Cutting a batch into micro-batches, such that sequences with a common prefix are computed together."""

from collections.abc import Sequence
from typing import NamedTuple

from rollyard.engine.learning.interface import TokenSequence, TrainingExample
from rollyard.engine.learning.packed_batch import input_tokens, padded_rows
from rollyard.engine.learning.process_group import ProcessGroup
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.tree import pack, partition

_CHECKPOINTING_TOKEN_FACTOR = 5
"""Gradient checkpointing fits this many times the tokens in the same memory."""
_CHECKPOINTING_TIME_FACTOR = 1.5
"""Gradient checkpointing takes this many times as long per token."""
_OVERSIZE_SLACK = 1.25
"""An example that exceeds even the checkpointing budget may be joined by others, up to this many times its size, so
that they still share its prefix."""


class Entry(NamedTuple):
    """A sequence, with its place in the batch."""

    example: int
    position: int
    """The sequence's index within its example."""
    sequence: TokenSequence


def micro_batches(
    batch: Sequence[TrainingExample],
    model: LanguageModel,
    process_group: ProcessGroup,
    budget: int,
    *,
    keep_examples_whole: bool,
) -> list[list[Entry]]:
    """This rank's micro-batches. Any with over `budget` tokens needs gradient checkpointing.

    On padded batches, an example stays whole only if it is one row, whatever `keep_examples_whole` says.
    """
    units = [
        [Entry(index, position, sequence) for position, sequence in enumerate(example)]
        for index, example in enumerate(batch)
        if example
    ]
    if model.needs_padding:
        return _padded_micro_batches(units, process_group, budget)
    if not keep_examples_whole:
        units = [[entry] for unit in units for entry in unit]

    tokens = [[input_tokens(entry.sequence) for entry in unit] for unit in units]
    if process_group.size > 1:
        own_indexes = partition(tokens, process_group.size)[process_group.rank]
        units = [units[index] for index in own_indexes]
        tokens = [tokens[index] for index in own_indexes]

    # Small trees repeat the prefix across each cut. If it is long, large trees with checkpointing are cheaper.
    plans = [list(pack(tokens, budget))]
    if len(plans[0]) > 1 and model.layers:
        plans.append(list(pack(tokens, budget * _CHECKPOINTING_TOKEN_FACTOR, _OVERSIZE_SLACK)))

    def cost(plan: list[tuple[list[int], int]]) -> float:
        return sum(size * (_CHECKPOINTING_TIME_FACTOR if size > budget else 1) for _, size in plan)

    cheapest = min(plans, key=cost)
    return [[entry for index in indexes for entry in units[index]] for indexes, _ in cheapest]


def is_one_row(example: TrainingExample) -> bool:
    """Whether an example's sequences are all prefixes of its longest, as when no turn has rewritten the history."""
    return len(padded_rows([input_tokens(sequence) for sequence in example])) <= 1


class _Row(NamedTuple):
    """A row of a padded batch, and the sequences that are prefixes of it."""

    tokens: list[int]
    entries: list[Entry]


def _padded_micro_batches(examples: list[list[Entry]], process_group: ProcessGroup, budget: int) -> list[list[Entry]]:
    """This rank's micro-batches of at most `budget` tokens, padding included. A longer row is one by itself."""
    # Rows are found within each example first, so that its turns stay together even if others' rows hold some of them.
    rows = []
    for example in examples:
        rows += _merge_prefixes([_Row(input_tokens(entry.sequence), [entry]) for entry in example])
    rows = sorted(_merge_prefixes(rows), key=lambda row: len(row.tokens), reverse=True)
    rows = rows[process_group.rank :: process_group.size]

    planned: list[list[_Row]] = []
    for row in rows:
        if not planned or (len(planned[-1]) + 1) * len(planned[-1][0].tokens) > budget:
            planned.append([])
        planned[-1].append(row)
    return [sorted(entry for row in together for entry in row.entries) for together in planned]


def _merge_prefixes(rows: Sequence[_Row]) -> list[_Row]:
    """Give the entries of each row that is a prefix of another to that other."""
    return [
        _Row(rows[indexes[0]].tokens, [entry for index in indexes for entry in rows[index].entries])
        for indexes in padded_rows([row.tokens for row in rows])
    ]
