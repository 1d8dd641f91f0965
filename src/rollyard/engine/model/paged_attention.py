"""Attention for decoding over a paged KV cache, by FlexAttention.

The kernel reads each sequence's pages where they are, by a block table on the device. So a pass copies no keys, reads
nothing back to the host, and has shapes that depend only on its batch size.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rollyard.engine.model.attention import KVCache, MaskRule, join_kv

Kernel: TypeAlias = Callable[..., Any]
"""A function with the interface of `flex_attention`."""

SCRATCH = 0
"""The page, and the row of the block table, that a batch's padding writes to. No sequence has either."""

_QUERY_BLOCK_SIZE = 128
_MAX_COMPILED_VARIANTS = 64


class PagedCache:
    """A KV cache in pages, and the block table that says which pages each sequence has. All of it is on the device.

    Slot `page * page_size + offset` of the cache holds one token.
    """

    def __init__(self, *, pages: int, page_size: int, rows: int, pages_per_row: int, device: torch.device) -> None:
        self.page_size = page_size
        # The kernel multiplies the values of masked slots by 0, so none may be NaN.
        self.kv = KVCache(pages * page_size, is_preallocated=True)
        self.block_table = torch.zeros(rows, pages_per_row, dtype=torch.int32, device=device)
        self.page_index = torch.zeros(pages, dtype=torch.int32, device=device)
        """Each page's index in the rows of the block table that have it. It is the same in all of them."""
        self._first_visible: dict[int, Tensor] = {}

    def set_row(self, row: int, pages: Sequence[int]) -> None:
        """Give a sequence its first pages. Later ones are added by `PagedAttention`."""
        page_ids = torch.tensor(pages, dtype=torch.int32, device=self.block_table.device)
        self.block_table[row, : len(pages)] = page_ids
        self.page_index[page_ids] = torch.arange(len(pages), dtype=torch.int32, device=page_ids.device)

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        source_slots, target_slots = torch.tensor([sources, targets], device=self.block_table.device)
        for table in self.kv.tables.values():
            table[target_slots] = table[source_slots]

    def first_visible(self, layer: int, rule: MaskRule | None) -> Tensor:
        """For every position, the first that this layer lets it see. Only the first pass computes it."""
        if layer not in self._first_visible:
            positions = torch.arange(self.block_table.shape[1] * self.page_size, device=self.block_table.device)
            self._first_visible[layer] = rule.first_visible(positions) if rule else torch.zeros_like(positions)
        return self._first_visible[layer]


class PagedAttention:
    """The `PassAttention` of a pass that has one new token for each sequence."""

    def __init__(self, cache: PagedCache, rows: Tensor, positions: Tensor, pages: Tensor, kernel: Kernel) -> None:
        """For each sequence: its row of the block table, its token's position, and the page that the token goes in."""
        self.positions = positions
        self.memo: dict[object, Any] = {}
        self._cache = cache
        self._kernel = kernel
        self._slots = pages * cache.page_size + positions % cache.page_size
        self._layers_cached = 0
        self._last_pages = positions // cache.page_size
        cache.block_table[rows, self._last_pages] = pages.int()
        cache.page_index[pages] = self._last_pages.int()
        self._block_table = cache.block_table[rows]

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
        self._layers_cached += 1
        table = self._cache.kv.write(self._layers_cached, self._slots, join_kv(key, value))
        # Query heads that share a key head are passed as several queries of one head. With `enable_gqa` instead,
        # PyTorch would use its decoding kernel only if their number were a power of two.
        queries = query.unflatten(1, (key.shape[1], -1)).to(table.dtype)
        query_count = queries.shape[2]
        if (rule, query_count) not in self.memo:
            first_visible = self._cache.first_visible(self._layers_cached, rule)[self.positions]
            self.memo[rule, query_count] = self._block_mask(first_visible, query_count)
        # The whole cache is one long sequence of keys, which every row of the batch shares.
        keys, values = table.transpose(0, 1)[None].split([key.shape[2], value.shape[2]], 3)
        output, extras = self._kernel(
            queries,
            keys,
            values,
            score_mod=_capped(softcap) if softcap else None,
            block_mask=self.memo[rule, query_count],
            scale=scale,
            return_aux=AuxRequest(lse=sinks is not None),
        )
        attended: Tensor = output.flatten(1, 2)
        if sinks is None:
            return attended
        # A sink is one more score in the softmax, with no value.
        return (attended * torch.sigmoid(extras.lse.flatten(1) - sinks)[..., None]).to(output.dtype)

    def _block_mask(self, first_visible: Tensor, query_count: int) -> BlockMask:
        """The mask for layers in which each query sees from its `first_visible` position to its own."""
        page_size = self._cache.page_size
        page_index = self._cache.page_index
        block_table = self._block_table
        positions = self.positions

        def is_visible(batch: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
            page = slot // page_size
            position = page_index[page] * page_size + slot % page_size
            is_own = block_table[batch, page_index[page]] == page
            return is_own & (position >= first_visible[batch]) & (position <= positions[batch])

        # The kernel visits only the pages that are listed, so a sliding window skips those before it.
        first_pages = first_visible // page_size
        width = block_table.shape[1]
        columns = (first_pages[:, None] + torch.arange(width, device=positions.device)).clamp(max=width - 1)
        # PyTorch wants a column for every page of the cache, though it reads only the first few.
        listed_pages = functional.pad(block_table.gather(1, columns), (0, len(page_index) - width))
        return BlockMask.from_kv_blocks(
            kv_num_blocks=(self._last_pages - first_pages + 1).int()[:, None, None],
            kv_indices=listed_pages[:, None, None],
            BLOCK_SIZE=(_QUERY_BLOCK_SIZE, page_size),
            mask_mod=is_visible,
            seq_lengths=(query_count, self._cache.kv.capacity),
            compute_q_blocks=False,  # those are for a backward pass
        )


def _capped(softcap: float) -> Callable[..., Tensor]:
    def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap

    return cap


@cache
def compiled_flex_attention() -> Kernel:
    """The fused kernel. It is compiled for each batch size and each shape of layer."""
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_VARIANTS)(compiled)  # type: ignore[no-any-return]
