"""Cutting a batch into micro-batches, such that sequences with a common prefix are computed together."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from rollyard.base.prefixes import common_prefix_length
from rollyard.engine.learning.interface import TokenSequence, TrainingExample
from rollyard.engine.learning.packed_batch import input_tokens, padded_rows
from rollyard.engine.learning.process_group import ProcessGroup
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.tree import partition, split_into_trees

_CHECKPOINTING_TOKEN_FACTOR = 5
"""Gradient checkpointing fits this many times the tokens in the same memory."""
_CHECKPOINTING_TIME_FACTOR = 1.5
"""Gradient checkpointing takes this many times as long per token."""
_OVERSIZE_SLACK = 1.25
"""An example that exceeds even the checkpointing budget may be joined by others, up to this many times its size, so
that they still share its prefix."""
_PASS_COST = 1 / 16
"""A pass's fixed overhead, as a fraction of the time that `budget` tokens take."""


class Entry(NamedTuple):
    """A sequence, with its place in the batch."""

    example: int
    index_in_example: int
    sequence: TokenSequence


class PrefixedMicroBatches(NamedTuple):
    """Consecutive micro-batches, and a prefix of all their contexts that is computed once for them. It may be empty."""

    prefix: Sequence[int]
    micro_batches: list[list[Entry]]


class _Tree(NamedTuple):
    """A micro-batch, and its number of distinct tokens."""

    entries: list[Entry]
    size: int


class _Plan(NamedTuple):
    """One way to cut a batch, with its number of trees and its estimated time, in tokens."""

    parts: list[PrefixedMicroBatches]
    trees: int
    cost: float


def entries_by_example(batch: Sequence[TrainingExample]) -> list[list[Entry]]:
    """Each example's sequences, with their places in the batch."""
    return [
        [Entry(example_index, index, sequence) for index, sequence in enumerate(example)]
        for example_index, example in enumerate(batch)
    ]


def plan_micro_batches(
    batch: Sequence[TrainingExample],
    model: LanguageModel,
    process_group: ProcessGroup,
    budget: int,
    *,
    keep_examples_whole: bool,
) -> list[PrefixedMicroBatches]:
    """This rank's micro-batches. Any with over `budget` tokens needs gradient checkpointing.

    On padded batches, an example stays whole only if it is one row, whatever `keep_examples_whole` says.
    """
    units = [entries for entries in entries_by_example(batch) if entries]
    if model.needs_padding:
        return [PrefixedMicroBatches((), _padded_micro_batches(units, process_group, budget))]
    if not keep_examples_whole:
        units = [[entry] for unit in units for entry in unit]

    tokens = [[input_tokens(entry.sequence) for entry in unit] for unit in units]
    if process_group.size > 1:
        own_indexes = partition(tokens, process_group.size)[process_group.rank]
        units = [units[index] for index in own_indexes]
        tokens = [tokens[index] for index in own_indexes]

    def plan(max_size: int, slack: float) -> _Plan:
        trees = [
            _Tree([entry for index in indexes for entry in units[index]], size)
            for indexes, size in split_into_trees(tokens, max_size, slack)
        ]
        cost = sum(tree.size * (_CHECKPOINTING_TIME_FACTOR if tree.size > budget else 1) for tree in trees)
        cost += len(trees) * budget * _PASS_COST
        if process_group.is_sharded:  # every rank must make the same passes
            return _Plan([PrefixedMicroBatches((), [tree.entries for tree in trees])], len(trees), cost)
        saving, parts = _share_prefixes(trees, budget)
        return _Plan(parts, len(trees), cost - saving)

    # A long prefix leaves small trees little room. Then large trees with checkpointing are cheaper.
    plans = [plan(budget, 1)]
    if plans[0].trees > 1 and model.checkpointable_layers:
        plans.append(plan(budget * _CHECKPOINTING_TOKEN_FACTOR, _OVERSIZE_SLACK))
    return min(plans, key=lambda plan: plan.cost).parts


def _share_prefixes(trees: Sequence[_Tree], budget: int) -> tuple[float, list[PrefixedMicroBatches]]:
    """Cut the trees into the parts that save the most tokens, by dynamic programming. Returns the saving too."""
    # A tree with gradient checkpointing shares nothing, since it runs its layers a second time, in another order.
    prefixes = [_prefix_of(tree.entries) if tree.size <= budget else [] for tree in trees]
    common_lengths = [common_prefix_length(*pair) for pair in pairwise(prefixes)]
    best_saving = [0.0]  # for the first n trees
    last_part = {}  # for the first n trees: where their last part starts, and the length of its prefix
    for end in range(1, len(trees) + 1):
        best_saving.append(best_saving[-1])
        last_part[end] = end - 1, 0
        length = len(prefixes[end - 1])
        for start in reversed(range(end - 1)):
            length = min(length, common_lengths[start])
            if not length:
                break
            saving = best_saving[start] + (end - start - 1) * length - budget * _PASS_COST
            if saving > best_saving[end]:
                best_saving[end] = saving
                last_part[end] = start, length

    parts = []
    end = len(trees)
    while end:
        start, length = last_part[end]
        parts.append(PrefixedMicroBatches(prefixes[start][:length], [tree.entries for tree in trees[start:end]]))
        end = start
    return best_saving[-1], parts[::-1]


def _prefix_of(entries: Sequence[Entry]) -> Sequence[int]:
    """The tokens that all the entries start with, short of any token that predicts a trained target."""
    first = entries[0].sequence.context
    return first[: min(common_prefix_length(first, _before_training(entry.sequence)) for entry in entries)]


def _before_training(sequence: TokenSequence) -> Sequence[int]:
    """The tokens of the context before the first that predicts a trained target."""
    return sequence.context[: min(sequence.predicting_positions[sequence.num_untrained :], default=-1)]


def fits_one_padded_row(example: TrainingExample) -> bool:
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
