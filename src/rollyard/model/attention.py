"""Attention over a tree of tokens, plugged into transformers' own model code.

The model sees one row of tokens with explicit positions, and only attention needs to know that they form a tree.
The tokens are cut into tiles. A tile's queries attend to the ancestors of its own tokens and to nothing else, so work
and masks grow with tokens times depth, never with the square of the batch. Training and decoding share this code: in
decoding, most ancestors are rows of a cache.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from rollyard.tree import Chain

IMPLEMENTATION = "rollyard_tree"

# The cost of a tile, counted in (query, key) pairs. Joining two tiles saves a call and a fetch of the keys that they
# share, but scores each query against the other's keys too. An accelerator has pairs to spare, and dear calls.
_FETCH_COST = 12
_CALL_COST = {"cpu": 4_000, "accelerator": 400_000}
_MOST_QUERIES = {"cpu": 256, "accelerator": 1024}


class Cache:
    """Rows kept for each node of a tree, in as many named tables as the model needs."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tables: dict[object, Tensor] = {}

    def write(self, name: object, nodes: Tensor, rows: Tensor) -> Tensor:
        if name not in self.tables:
            self.tables[name] = rows.new_empty(self.capacity, *rows.shape[1:])
        return self.tables[name].index_copy_(0, nodes, rows)


class _Rule(NamedTuple):
    """Which positions a layer lets a query see (a sliding window, say), as the model's own code states it."""

    allows: Callable[..., Tensor]


class _Tile(NamedTuple):
    nodes: Tensor  # (keys,)
    query_positions: Tensor  # (queries, 1)
    key_positions: Tensor  # (1, keys)
    ancestors: Tensor  # (queries, keys)


class Layout:
    """One forward pass: its tokens are the new nodes of the chains, in order.

    Without a cache the chains must be a whole tree in order of insertion, so that node n is token n.
    """

    def __init__(self, chains: Sequence[Chain], device: torch.device, cache: Cache | None = None) -> None:
        self.cache = cache
        self.nodes = torch.tensor([node for path, start in chains for node in path[start:]], device=device)
        kind = "cpu" if device.type == "cpu" else "accelerator"
        self.tiles = [_tile(members, device) for members in _cut(chains, _MOST_QUERIES[kind], _CALL_COST[kind])]
        self.positions = torch.cat([tile.query_positions[:, 0] for tile in self.tiles])
        self._keys = torch.cat([tile.nodes for tile in self.tiles])
        self._masks: dict[_Rule | None, list[Tensor]] = {}
        self._written = 0

    def fetch(self, states: Tensor) -> Sequence[Tensor]:
        """From this pass's keys or values (1, heads, tokens, size) to each tile's (heads, keys, size)."""
        rows = states[0].transpose(0, 1)
        if self.cache:
            self._written += 1  # layers always come in the same order
            rows = self.cache.write(self._written, self.nodes, rows)
        # One gather and a split, since the backward pass of each gather fills a tensor the size of its source.
        gathered = rows.index_select(0, self._keys).transpose(0, 1)
        return torch.split(gathered, [len(tile.nodes) for tile in self.tiles], dim=1)

    def masks(self, rule: _Rule | None, dtype: torch.dtype) -> list[Tensor]:
        """Each tile's additive mask, made once for all the layers that follow the rule."""
        if rule not in self._masks:
            self._masks[rule] = []
            zero = self.nodes.new_zeros(())
            for tile in self.tiles:
                visible = tile.ancestors
                if rule:
                    visible = visible & rule.allows(zero, zero, tile.query_positions, tile.key_positions)
                self._masks[rule].append(torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf))
        return self._masks[rule]


def _cut(chains: Sequence[Chain], most_queries: int, call_cost: int) -> Iterator[list[Chain]]:
    """Group neighbouring chains into tiles, while that is cheaper than keeping them apart."""
    members, keys, queries = list[Chain](), set[int](), 0
    for path, first in chains:
        for start in range(first, len(path), most_queries):
            chain = Chain(path[: start + most_queries], start)
            more, joined = len(chain.path) - start, keys.union(chain.path)
            apart = len(keys) * (queries + _FETCH_COST) + len(chain.path) * (more + _FETCH_COST) + call_cost
            if members and (queries + more > most_queries or len(joined) * (queries + more + _FETCH_COST) > apart):
                yield members
                members, joined, queries = [], set(chain.path), 0
            members.append(chain)
            keys, queries = joined, queries + more
    yield members


def _tile(chains: Sequence[Chain], device: torch.device) -> _Tile:
    paths = [np.asarray(chain.path) for chain in chains]
    nodes = np.unique(np.concatenate(paths))
    key_positions = np.empty(len(nodes), dtype=np.int64)
    query_positions, ancestors = [], []
    for path, chain in zip(paths, chains, strict=True):
        columns = np.searchsorted(nodes, path)
        key_positions[columns] = np.arange(len(path))
        position_on_path = np.full(len(nodes), len(path))
        position_on_path[columns] = np.arange(len(path))
        query_positions.append(np.arange(chain.start, len(path))[:, None])
        ancestors.append(position_on_path <= query_positions[-1])
    arrays = nodes, np.concatenate(query_positions), key_positions[None], np.concatenate(ancestors)
    return _Tile(*(torch.from_numpy(array).to(device) for array in arrays))


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # (1, heads, tokens, size)
    key: Tensor,  # (1, key heads, tokens, size)
    value: Tensor,
    attention_mask: _Rule | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    queries = query[0].unflatten(0, (key.shape[1], -1)).split([len(tile.ancestors) for tile in layout.tiles], dim=2)
    tiles = zip(queries, layout.fetch(key), layout.fetch(value), layout.masks(attention_mask, query.dtype), strict=True)
    outputs = [
        _attend(q, k[:, None], v[:, None], mask, scaling or q.shape[-1] ** -0.5, softcap, s_aux).permute(2, 0, 1, 3)
        for q, k, v, mask in tiles
    ]
    return torch.cat(outputs).flatten(1, 2)[None], None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """`q` is (key heads, heads for each, queries, size): expanding `k` and `v` over its second axis copies nothing."""
    if softcap is None and sinks is None:
        k, v = (states.expand(-1, q.shape[1], -1, -1) for states in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)
    # The fused kernels know neither Gemma 2's cap on scores nor gpt-oss's sinks.
    scores = q @ k.mT * scale
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(*q.shape[:2], 1, 1).expand(*q.shape[:3], 1)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype) @ v


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *, mask_function, **_: _Rule(mask_function))
