"""Attention over a tree of tokens, plugged into transformers' own model code.

The model sees one row of tokens with explicit positions, and only attention needs to know that they form a tree. It is
computed one tile of queries at a time (see `tiles`). Training and decoding share this code: in decoding, most of a
token's ancestors are rows of the KV cache.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from rollyard.engine.model.tiles import Tile, make_tiles
from rollyard.engine.tree import Chain

IMPLEMENTATION = "rollyard_tree"
"""The name under which tree attention is registered with transformers."""

_MAX_FOLDED_QUERIES = 128
"""In a tile of up to this many queries, the heads that share a key head are folded into the dimension of queries.

On a CPU that is every tile but the causal ones.
"""


class KVCache:
    """The sampler's cache: as many named tables as the model needs, each with one row per node of the tree."""

    def __init__(self, capacity: int, *, is_preallocated: bool = False) -> None:
        """With `is_preallocated`, the tables have their full size from the start, and unwritten rows are 0."""
        self.capacity = capacity
        self.tables: dict[object, Tensor] = {}
        self._is_preallocated = is_preallocated
        self._reserved_rows = capacity if is_preallocated else 0

    def reserve(self, nodes: int) -> None:
        """Make the tables hold at least this many nodes, from their next write on.

        They grow by doubling, so they take only what is used, and can reuse the memory that training has freed.
        """
        if nodes > self._reserved_rows:
            self._reserved_rows = min(self.capacity, max(nodes, 2 * self._reserved_rows))

    def write(self, name: object, nodes: Tensor, rows: Tensor) -> Tensor:
        """Store the rows of these nodes in a table, and return the whole table."""
        table = self.tables.get(name, rows[:0])
        if len(table) < self._reserved_rows:
            allocate = rows.new_zeros if self._is_preallocated else rows.new_empty
            self.tables[name] = allocate(self._reserved_rows, *rows.shape[1:])
            self.tables[name][: len(table)] = table
        return self.tables[name].index_copy_(0, nodes, rows)


@dataclass(frozen=True)
class MaskRule:
    """Which positions a layer lets a query see (a sliding window, say), as the model's own code states it."""

    allows: Callable[..., Tensor]
    """Transformers' mask function, of a batch index, a head index, query positions and key positions."""

    def __getitem__(self, _: object) -> "MaskRule":
        """The rule stands where a model expects a mask, and Gemma 4 takes a slice of that, with every query in it."""
        return self

    def first_visible(self, positions: Tensor) -> Tensor:
        """For each query position, the first key position that it can see. It can see all those from there on."""
        zero = positions.new_zeros(())
        low = torch.zeros_like(positions)
        if self.allows(zero, zero, positions, low).all():
            return low
        high = positions
        for _ in range(int(positions.max()).bit_length()):  # a binary search
            middle = (low + high) // 2
            is_visible = self.allows(zero, zero, positions, middle)
            high = torch.where(is_visible, middle, high)
            low = torch.where(is_visible, low, middle + 1)
        return high


class PassAttention(Protocol):
    """The attention of one forward pass, which every layer calls in turn."""

    positions: Tensor
    """The position of each of the pass's tokens."""
    memo: dict[object, Any]
    """Values that are the same in every layer, so that only the first computes them."""

    def attend(
        self,
        query: Tensor,  # (tokens, heads, head_dim)
        key: Tensor,  # (tokens, key heads, head_dim)
        value: Tensor,
        rule: MaskRule | None,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One layer's attention output: (tokens, heads, head_dim)."""


class AttentionMetadata:
    """The `PassAttention` of a pass whose tokens are the new nodes of some chains of the tree, in order.

    Without a cache, the nodes must be numbered in the order of the tokens. If the first is not node 0, `kv_hook`
    supplies the earlier ones: it takes a layer's keys and values of the new nodes, and returns those of every node.
    """

    def __init__(
        self,
        chains: Sequence[Chain],
        device: torch.device,
        cache: KVCache | None = None,
        *,
        kv_hook: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.cache = cache
        self._kv_hook = kv_hook
        self._chains = chains
        nodes = [node for path, start in chains for node in path[start:]]
        self.nodes = torch.tensor(nodes, device=device)
        if cache:
            cache.reserve(max(nodes) + 1)
        positions = [position for path, start in chains for position in range(start, len(path))]
        self.positions = torch.tensor(positions, device=device)
        self.memo: dict[object, Any] = {}
        self._layers_cached = 0

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: MaskRule | None,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        key_heads = key.shape[1]
        uses_sdpa = softcap is None and sinks is None
        sdpa_heads = query.shape[1] // key_heads if uses_sdpa else None
        queries = torch.unflatten(query, 1, (key_heads, -1))  # (tokens, key heads, heads per key head, head_dim)
        tiles, masks = self.tiles_and_masks(rule, query.dtype, sdpa_heads)
        kv_by_tile = self._gather_kv(tiles, join_kv(key, value))

        if tiles[0].is_padded:
            [kv] = kv_by_tile
            kv = kv.unflatten(0, (len(query), -1)).transpose(1, 2)
            sinks = None if sinks is None else sinks.view(key_heads, -1, 1)
            return _attend(queries, kv, masks[0][:, None, None], scale, softcap, sinks).flatten(1, 2)

        sinks = None if sinks is None else sinks.view(key_heads, -1, 1, 1)
        queries_by_tile = queries.split_with_sizes([tile.ancestors.shape[0] for tile in tiles])
        outputs = [
            _attend_tile(tile_queries, tile_kv, mask, scale, softcap, sinks)
            for tile_queries, tile_kv, mask in zip(queries_by_tile, kv_by_tile, masks, strict=True)
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1, 2)

    def tiles_and_masks(
        self, rule: MaskRule | None, dtype: torch.dtype, sdpa_heads: int | None = None
    ) -> tuple[list[Tile], list[Tensor]]:
        """The tiles, and each one's additive mask. They are made once for all the layers that follow the rule.

        `sdpa_heads` is given if the masks are for PyTorch's scaled_dot_product_attention: it is the number of query
        heads per key head. A small tile's mask is then repeated for each of those heads, and a causal tile's is empty.
        """
        if (rule, sdpa_heads) not in self.memo:
            first_visible = self._first_visible(rule) if rule else {}
            tiles = make_tiles(
                self._chains, self.nodes.device, first_visible=first_visible, allows_causal=sdpa_heads is not None
            )
            window_rule = rule if first_visible else None
            self.memo[rule, sdpa_heads] = tiles, [_mask(tile, window_rule, dtype, sdpa_heads) for tile in tiles]
        return self.memo[rule, sdpa_heads]  # type: ignore[no-any-return]

    def _first_visible(self, rule: MaskRule) -> dict[int, int]:
        """For each query position whose window hides something, the first position that it can see."""
        first = rule.first_visible(self.positions)
        is_limited = first > 0
        return dict(zip(self.positions[is_limited].tolist(), first[is_limited].tolist(), strict=True))

    def _gather_kv(self, tiles: Sequence[Tile], kv: Tensor) -> Iterable[Tensor]:
        """Each tile's keys and values: (keys, key heads, 2 * head_dim). Stores the new ones, `kv`, in the cache."""
        if self.cache:
            self._layers_cached += 1  # this names the layer's table, as layers always run in the same order
            table = self.cache.write(self._layers_cached, self.nodes, kv)
            # Lazy, so that a tile's rows are still in the processor's cache when they are used.
            return (table.index_select(0, tile.key_nodes) for tile in tiles)
        if self._kv_hook:
            kv = self._kv_hook(kv)
        # One gather and a split, since the backward pass of each gather fills a tensor the size of its source.
        key_nodes = torch.cat([tile.key_nodes for tile in tiles])
        return torch.split(kv.index_select(0, key_nodes), [len(tile.key_nodes) for tile in tiles])


def join_kv(key: Tensor, value: Tensor) -> Tensor:
    """Keys and values as one row of the cache per token. Under autocast, it has the dtype of matrix products."""
    kv = torch.cat([key, value], 2)
    device_type = kv.device.type
    return kv.to(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else kv


def _mask(tile: Tile, rule: MaskRule | None, dtype: torch.dtype, sdpa_heads: int | None) -> Tensor:
    """One tile's mask, as `AttentionMetadata.tiles_and_masks` describes it."""
    visible = tile.ancestors
    if tile.is_causal:
        return visible  # which is empty
    if rule:
        zero = tile.query_positions.new_zeros(())
        visible = visible & rule.allows(zero, zero, tile.query_positions, tile.key_positions)
    folds_heads = len(visible) <= _MAX_FOLDED_QUERIES and not tile.is_padded
    return torch.where(visible, 0, -torch.inf).to(dtype).repeat(sdpa_heads if sdpa_heads and folds_heads else 1, 1)


def _attend_tile(
    queries: Tensor,  # (queries, key heads, heads per key head, head_dim)
    kv: Tensor,  # (keys, key heads, 2 * head_dim)
    mask: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The attention output of a tile that is not padded, in the shape of `queries`."""
    query_count = len(queries)
    key_count = len(kv)
    q = queries.permute(1, 2, 0, 3)
    kv = kv.transpose(0, 1)[:, None]
    if not mask.numel():
        # The kernel's own causal mask needs as many queries as keys.
        q = functional.pad(q, (0, 0, key_count - query_count, 0))
        output = _attend(q, kv, None, scale)[:, :, -query_count:]
    elif len(mask) > query_count:
        # The heads that share a key head count as more queries, so each key is read once.
        output = _attend(q.flatten(1, 2)[:, None], kv, mask, scale).reshape(*q.shape[:3], -1)
    else:
        output = _attend(q, kv, mask, scale, softcap, sinks)
    return output.permute(2, 0, 1, 3)


def _attend(
    q: Tensor, kv: Tensor, mask: Tensor | None, scale: float, softcap: float | None = None, sinks: Tensor | None = None
) -> Tensor:
    """Scaled dot-product attention, which is causal if there is no mask.

    `q` is (batch, heads, queries, head_dim), and `kv` is (batch, heads or 1, keys, 2 * head_dim).
    """
    k, v = kv.split_with_sizes([q.shape[3], kv.shape[3] - q.shape[3]], 3)
    if softcap is None and sinks is None:
        if kv.shape[1] < q.shape[1]:
            k, v = (states.expand(-1, q.shape[1], -1, -1) for states in (k, v))  # which copies nothing
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale)
    # The fused kernels support neither Gemma 2's soft cap on scores nor gpt-oss's attention sinks.
    assert mask is not None
    scores = q @ k.mT * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*q.shape[:3], 1)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype) @ v


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # (1, heads, tokens, head_dim)
    key: Tensor,  # (1, key heads, tokens, head_dim)
    value: Tensor,
    attention_mask: MaskRule | None,
    *,
    attention_metadata: PassAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. `s_aux` is its name for attention sinks."""
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        q = _rescale_by_position(q, attention_metadata.positions, module)
    scale = scaling or query.shape[-1] ** -0.5
    return attention_metadata.attend(q, k, v, attention_mask, scale, softcap, s_aux)[None], None


def _rescale_by_position(query: Tensor, positions: Tensor, module: Any) -> Tensor:
    """Redo Llama 4's scaling of queries, which grows with position.

    transformers scales each query by its index in the input. In a token tree, that is not its position.
    """

    def scales(positions: Tensor) -> Tensor:
        return torch.log1p(((positions + 1) / float(module.floor_scale)).floor()) * float(module.attn_scale) + 1

    indexes = torch.arange(len(positions), device=positions.device)
    return (query * (scales(positions) / scales(indexes))[:, None, None]).to(query.dtype)


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *, mask_function, **_: MaskRule(mask_function))
