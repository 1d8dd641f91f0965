"""Cutting the tokens of a forward pass into tiles: blocks of queries, each computed by one call of attention.

A tile's keys are the ancestors of its own tokens and nothing else, so work and masks grow with tokens times depth,
never with the square of the batch. In a layer with a sliding window, they grow with tokens times the window.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollyard.engine.tree import Chain

# Costs are counted in (query, key) pairs. Merging two tiles saves a call and a fetch of the keys that they share, but
# scores each query against the other tile's keys too. On an accelerator, pairs are cheap and calls are expensive.
_KEY_FETCH_COST = 16
_CALL_COST = {"cpu": 4_000, "accelerator": 400_000}
_MAX_PADDED_KEYS = {"cpu": 8_000, "accelerator": 200_000}
_MAX_TILE_QUERIES = {"cpu": 128, "accelerator": 1024}
_MIN_CAUSAL_TILE_QUERIES = 768


class Tile(NamedTuple):
    """A block of queries, and the keys that they may attend to."""

    key_nodes: Tensor  # (keys,)
    query_positions: Tensor  # (queries, 1)
    key_positions: Tensor  # (1, keys), or (queries, keys) in a padded tile
    ancestors: Tensor  # (queries, keys)
    """Whether the key is on the query's path from the root."""
    is_padded: bool = False
    """If so, each query has keys of its own, padded to one length, and `key_nodes` is (queries * keys,)."""

    @property
    def is_causal(self) -> bool:
        """Whether the tile is one long chain, whose queries are its last keys. Then `ancestors` has no columns."""
        return not self.ancestors.shape[1]


class _Span(NamedTuple):
    """The part of a chain that one tile needs: its queries, which are `nodes[start:]`, and the keys before them."""

    nodes: Sequence[int]
    start: int
    first_position: int
    """The position of `nodes[0]`. It is above 0 where a sliding window hides the earlier nodes."""


def make_tiles(
    chains: Sequence[Chain], device: torch.device, *, first_visible: Mapping[int, int], allows_causal: bool
) -> list[Tile]:
    """Tiles whose queries are the chains' new nodes, in order.

    Args:
        first_visible: For a query's position, the first position that it can see. Empty if every query sees them all.
        allows_causal: Whether a long chain may be one causal tile.
    """
    device_kind = "cpu" if device.type == "cpu" else "accelerator"
    max_queries = _MAX_TILE_QUERIES[device_kind]
    min_causal_queries = _MIN_CAUSAL_TILE_QUERIES if allows_causal and not first_visible else math.inf
    spans = [span for chain in chains for span in _cut(chain, first_visible, max_queries, min_causal_queries)]
    plans = list(_plan_tiles(spans, max_queries, _CALL_COST[device_kind], min_causal_queries))

    # In decoding, branches that share little are cheapest as one padded batch, in one call.
    is_decoding = len(chains) > 1 and all(len(path) - start == 1 for path, start in chains)
    padded_keys = len(spans) * max(len(span.nodes) for span in spans)
    padded_cost = padded_keys * (1 + _KEY_FETCH_COST // 2) + _CALL_COST[device_kind]
    if is_decoding and padded_keys <= _MAX_PADDED_KEYS[device_kind] and padded_cost < sum(plan.cost for plan in plans):
        return [_padded_tile(spans, device)]
    return [
        _causal_tile(plan.spans[0], device) if plan.is_causal else _masked_tile(plan.spans, device) for plan in plans
    ]


def _cut(
    chain: Chain, first_visible: Mapping[int, int], max_queries: int, min_causal_queries: float
) -> Iterator[_Span]:
    """Cut a chain into spans of at most `max_queries`.

    A long chain whose new nodes are most of its path is not cut, since the masks of its spans would grow with the
    square of its length.
    """
    whole = _Span(chain.path, chain.start, 0)
    if _is_causal(whole, min_causal_queries):
        yield whole
        return
    for start in range(chain.start, len(chain.path), max_queries):
        first = first_visible.get(start, 0)
        yield _Span(chain.path[first : start + max_queries], start - first, first)


def _is_causal(span: _Span, min_causal_queries: float) -> bool:
    return len(span.nodes) - span.start >= max(min_causal_queries, span.start)


class _TilePlan(NamedTuple):
    """The spans of a future tile, and its estimated cost."""

    spans: list[_Span]
    cost: int
    is_causal: bool = False


class _TilePlanner:
    """Collects neighbouring spans for one tile, for as long as that lowers the cost per span."""

    def __init__(self, max_queries: int, call_cost: int) -> None:
        self.spans: list[_Span] = []
        self._max_queries = max_queries
        self._call_cost = call_cost
        self._keys: set[int] = set()
        self._queries = 0
        self._overhead = call_cost
        """The cost of the call, plus what merging has wasted so far."""

    def try_add(self, span: _Span) -> bool:
        """Add a span, unless it is better off in a new tile. The first span is always added."""
        span_queries = len(span.nodes) - span.start
        merged_keys = self._keys.union(span.nodes)
        merged_queries = self._queries + span_queries
        separate_cost = _key_cost(len(self._keys), self._queries) + _key_cost(len(span.nodes), span_queries)
        waste = _key_cost(len(merged_keys), merged_queries) - separate_cost
        if self.spans and (merged_queries > self._max_queries or waste * len(self.spans) > self._overhead):
            return False
        self.spans.append(span)
        self._keys = merged_keys
        self._queries = merged_queries
        self._overhead += max(waste, 0)
        return True

    def plan(self) -> _TilePlan:
        return _TilePlan(self.spans, _key_cost(len(self._keys), self._queries) + self._call_cost)


def _key_cost(keys: int, queries: int) -> int:
    """The cost of fetching keys, and of scoring every query against each."""
    return keys * (queries + _KEY_FETCH_COST)


def _plan_tiles(
    spans: Sequence[_Span], max_queries: int, call_cost: int, min_causal_queries: float
) -> Iterator[_TilePlan]:
    """Group neighbouring spans into tiles. A long span becomes a causal tile, which counts as free."""
    planner = _TilePlanner(max_queries, call_cost)
    for span in spans:
        if _is_causal(span, min_causal_queries):
            if planner.spans:
                yield planner.plan()
            yield _TilePlan([span], cost=0, is_causal=True)
            planner = _TilePlanner(max_queries, call_cost)
        elif not planner.try_add(span):
            yield planner.plan()
            planner = _TilePlanner(max_queries, call_cost)
            planner.try_add(span)
    if planner.spans:
        yield planner.plan()


def _causal_tile(span: _Span, device: torch.device) -> Tile:
    """A tile of one whole chain, which needs no table of ancestors."""
    positions = torch.arange(len(span.nodes), device=device)
    query_positions = positions[span.start :, None]
    return Tile(
        key_nodes=torch.tensor(span.nodes, device=device),
        query_positions=query_positions,
        key_positions=positions[None],
        ancestors=query_positions[:, :0],
    )


def _masked_tile(spans: Sequence[_Span], device: torch.device) -> Tile:
    """A tile whose keys are the distinct nodes of the spans."""
    paths = [np.asarray(span.nodes) for span in spans]
    key_nodes = np.unique(np.concatenate(paths))
    key_positions = np.empty(len(key_nodes), dtype=np.int64)
    query_positions = []
    ancestors = []
    for path, span in zip(paths, spans, strict=True):
        end = span.first_position + len(path)
        positions = np.arange(span.first_position, end)
        columns = np.searchsorted(key_nodes, path)
        key_positions[columns] = positions
        position_on_path = np.full(len(key_nodes), end)  # a key that is off the path comes after every query
        position_on_path[columns] = positions
        query_positions.append(positions[span.start :, None])
        ancestors.append(position_on_path <= query_positions[-1])
    return Tile(
        key_nodes=torch.from_numpy(key_nodes).to(device),
        query_positions=torch.from_numpy(np.concatenate(query_positions)).to(device),
        key_positions=torch.from_numpy(key_positions[None]).to(device),
        ancestors=torch.from_numpy(np.concatenate(ancestors)).to(device),
    )


def _padded_tile(spans: Sequence[_Span], device: torch.device) -> Tile:
    """A tile of spans with one query each, as a batch of paths padded to one length.

    Padding repeats a path's last node: a cache row that was never written could hold a NaN, which no mask hides.
    """
    width = max(len(span.nodes) for span in spans)
    padded_paths = []
    for span in spans:
        padding = [span.nodes[-1]] * (width - len(span.nodes))
        padded_paths.append([*span.nodes, *padding])
    query_positions = torch.tensor([[span.first_position + span.start] for span in spans], device=device)
    first_positions = torch.tensor([[span.first_position] for span in spans], device=device)
    key_positions = first_positions + torch.arange(width, device=device)
    return Tile(
        key_nodes=torch.from_numpy(np.array(padded_paths).ravel()).to(device),
        query_positions=query_positions,
        key_positions=key_positions,
        ancestors=key_positions <= query_positions,
        is_padded=True,
    )
