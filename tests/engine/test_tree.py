"""The token tree, and the packing of sequences into trees."""

from hypothesis import given
from hypothesis import strategies as st

from rollyard.engine.tree import TokenTree, split_into_trees

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@given(sequences)
def test_there_is_one_node_for_each_distinct_prefix(rows):
    tree = TokenTree()
    chains = [tree.insert([], row) for row in rows]
    prefixes_and_nodes = set()
    for row, chain in zip(rows, chains, strict=True):
        for position, node in enumerate(chain.path):
            prefixes_and_nodes.add((tuple(row[: position + 1]), node))
    assert len(tree) == len(prefixes(rows))
    assert len(prefixes_and_nodes) == len(tree)
    assert len({node for _, node in prefixes_and_nodes}) == len(tree)
    assert sum(len(path) - start for path, start in chains) == len(tree)


@given(sequences, sequences)
def test_pruning_keeps_the_given_paths_and_reuses_the_other_nodes(old, new):
    tree = TokenTree()
    paths = [tree.insert([], row).path for row in old]
    kept = paths[0]
    tree.prune([kept])
    assert tree.insert([], old[0]) == (kept, len(kept))
    nodes = {node for row in [old[0], *new] for node in tree.insert([], row).path}
    assert len(nodes) == len(tree)
    assert len(tree) == len(prefixes([old[0], *new]))
    assert max(nodes) < max(len(prefixes(old)), len(tree))


@given(sequences, st.integers(1, 20))
def test_packing_uses_each_unit_once_and_exceeds_the_budget_only_for_a_single_path(rows, budget):
    batches = list(split_into_trees([[row] for row in rows], budget))
    assert sorted(index for batch, _ in batches for index in batch) == list(range(len(rows)))
    for batch, size in batches:
        batch_rows = [rows[index] for index in batch]
        assert size == len(prefixes(batch_rows))
        assert size <= max(budget, *(len(row) for row in batch_rows))


def test_packing_keeps_units_with_a_common_prefix_together():
    units = [[[first] * 10 + [last]] for last in (1, 2, 3) for first in (7, 8)]
    assert list(split_into_trees(units, 15)) == [([0, 2, 4], 13), ([1, 3, 5], 13)]
