"""The token tree: a trie in which sequences share the nodes of their common prefix.

A node stands for one token in one context, so it is the unit of computation: the sampler keeps one row of its KV cache
per node, and the learner one row of activations.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

ROOT = -1

Unit: TypeAlias = Sequence[Sequence[int]]
"""A few token sequences that must stay in the same tree."""


class Chain(NamedTuple):
    """A path from the root, whose nodes from `start` on are yet to be computed.

    A node's index in the path is its token's position.
    """

    path: Sequence[int]
    start: int


class TokenTree:
    """A trie whose nodes are small integers, numbered from 0 and reused after `prune`."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        """From (parent node, token) to the child node."""
        self._free_nodes: list[int] = []

    def __len__(self) -> int:
        return len(self._children)

    def follow(self, path: list[int], tokens: Sequence[int]) -> None:
        """Extend `path`, the nodes of a prefix of `tokens`, as far as the tree already goes."""
        node = path[-1] if path else ROOT
        while len(path) < len(tokens):
            child = self._children.get((node, tokens[len(path)]))
            if child is None:
                return
            path.append(child)
            node = child

    def insert(self, path: list[int], tokens: Sequence[int], max_new_nodes: int | None = None) -> Chain:
        """Extend `path` to the end of `tokens`, or until `max_new_nodes` have been made.

        `path` holds the nodes of a prefix of `tokens`. An empty one starts from the root.
        """
        self.follow(path, tokens)
        start = len(path)
        end = None if max_new_nodes is None else start + max_new_nodes
        for token in tokens[start:end]:
            parent = path[-1] if path else ROOT
            node = self._free_nodes.pop() if self._free_nodes else len(self._children)
            self._children[parent, token] = node
            path.append(node)
        return Chain(path, start)

    def prune(self, keep: Iterable[Sequence[int]]) -> None:
        """Remove every node that is on none of the paths in `keep`."""
        live: set[int] = set()
        live.update(*keep)
        self._free_nodes += (node for node in self._children.values() if node not in live)
        self._children = {edge: node for edge, node in self._children.items() if node in live}


def split_into_trees(units: Sequence[Unit], budget: int, slack: float = 1) -> Iterator[tuple[list[int], int]]:
    """Split units into trees of at most `budget` nodes. Yields the indexes of each tree's units, and its size.

    Sorting puts a unit beside those with which it shares the longest prefix, so a cut between two trees repeats only
    the prefix common to its two sides. A unit still joins a tree that would exceed the budget if the result is at most
    `slack` times the size of that unit alone.
    """
    tree = TokenTree()
    indexes: list[int] = []
    for index in _lexicographic_order(units):
        size_before = len(tree)
        _insert_all(tree, units[index])
        if indexes and len(tree) > max(budget, size_before):
            alone = _insert_all(TokenTree(), units[index])
            # A unit that contains all the earlier ones, as a later turn does, would be no smaller alone.
            if len(alone) * slack < len(tree):
                yield indexes, size_before
                tree = alone
                indexes = []
        indexes.append(index)
    if indexes:
        yield indexes, len(tree)


def partition(units: Sequence[Unit], world_size: int) -> list[list[int]]:
    """Split the units among ranks, so that each gets about as many nodes. Returns each rank's indexes.

    Units with a common prefix stay together. A rank may get none.
    """
    tree = TokenTree()
    order = _lexicographic_order(units)
    tree_sizes = [0]
    for index in order:
        _insert_all(tree, units[index])
        tree_sizes.append(len(tree))

    indexes_by_rank: list[list[int]] = [[] for _ in range(world_size)]
    for index, (start, end) in zip(order, pairwise(tree_sizes), strict=True):
        rank = (start + end) * world_size // (2 * len(tree))  # by the midpoint of the nodes that the unit added
        indexes_by_rank[min(rank, world_size - 1)].append(index)
    return indexes_by_rank


def _lexicographic_order(units: Sequence[Unit]) -> list[int]:
    return sorted(range(len(units)), key=lambda index: [list(tokens) for tokens in units[index]])


def _insert_all(tree: TokenTree, sequences: Iterable[Sequence[int]]) -> TokenTree:
    for tokens in sequences:
        tree.insert([], tokens)
    return tree
