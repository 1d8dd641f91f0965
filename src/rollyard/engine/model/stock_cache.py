"""Running a model on top of its own transformers cache, whose rows can be copied and joined into other batches.

A row holds a sequence's recurrent states, and its keys and values. Recurrent states have one size at every length, so
rows of different lengths are joined by padding only their keys and values, on the left, and masking those. No padding
token ever goes through the model.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

# Names of attributes of transformers' cache layers.
_KEYS_AND_VALUES = ("keys", "values")
"""Tensors of shape (rows, heads, tokens, width)."""
_TOKEN_COUNTS = ("cumulative_length", "cumulative_length_linear")


class CacheSupport(NamedTuple):
    """What a model's cache can do exactly, and the size of a row. The default is for a model with no usable cache."""

    decodes: bool = False
    """Whether a row can be copied, and extended by one token. If not, each pass reads its rows from their starts."""
    extends: bool = False
    """Whether a row can be extended by several tokens in one pass."""
    needs_stepwise_scan: bool = False
    """Whether that takes the recurrence one token at a time, as Mamba's scan always starts from an empty state."""
    pads: bool = False
    """Whether rows of different lengths can share a pass."""
    bytes_per_row: int = 0
    bytes_per_token: int = 0

    def row_bytes(self, length: int) -> int:
        """An upper bound on the size of a row of this many tokens."""
        return self.bytes_per_row + length * self.bytes_per_token

    def tokens_in(self, nbytes: int) -> int:
        """The length of the longest row that fits in `nbytes`. Some row must be too long for that."""
        return (nbytes - self.bytes_per_row) // self.bytes_per_token if nbytes >= self.bytes_per_row else 0


@dataclass(eq=False)
class CacheBatch:
    """The model's cache for some rows. A model with no usable cache has the rows' token ids in its place."""

    cache: Any
    lengths: list[int]
    hidden_states: Tensor
    """For each row, the hidden state of its last token."""
    is_read_only: bool = False


class Row(NamedTuple):
    """A model's state after some tokens."""

    batch: CacheBatch
    number: int

    @property
    def length(self) -> int:
        return self.batch.lengths[self.number]

    @property
    def hidden_state(self) -> Tensor:
        return self.batch.hidden_states[self.number]

    def snapshot(self) -> "Row":
        """A copy that holds no memory of other rows, and that no pass changes."""
        hidden_states = self.hidden_state[None].clone()
        return Row(CacheBatch(_join([self]), [self.length], hidden_states, is_read_only=True), 0)


@dataclass
class CachedModel:
    """A model's forward pass, from rows to longer rows."""

    forward: Callable[..., tuple[Tensor, Any]]
    """`LanguageModel.padded_states`."""
    device: torch.device
    support: CacheSupport
    computed_tokens: int = 0

    def start(self, tokens: Sequence[Sequence[int]]) -> list[Row]:
        """Make a row of each list of tokens. The lists are equally long."""
        return self._run(None, [0] * len(tokens), tokens)

    def extend(self, rows: Sequence[Row], tokens: Sequence[Sequence[int]]) -> list[Row]:
        """Add equally many tokens to each row, and return the new rows. A row may be given more than once.

        The given rows must not be used again, unless they are snapshots.
        """
        batch = rows[0].batch
        is_whole_batch = list(rows) == [Row(batch, number) for number in range(len(batch.lengths))]
        cache = batch.cache if is_whole_batch and not batch.is_read_only else _join(rows)
        return self._run(cache, [row.length for row in rows], tokens)

    def _run(self, cache: Any, lengths: list[int], tokens: Sequence[Sequence[int]]) -> list[Row]:
        ids = torch.tensor(tokens, device=self.device)
        count = ids.shape[1]
        if self.support.decodes:
            is_stepwise = cache is not None and self.support.needs_stepwise_scan
            with _stepwise_scan(cache, count) if is_stepwise else nullcontext():
                states, cache = self.forward(ids, cache=cache, use_cache=True, **self._padding_inputs(lengths, count))
        else:
            cache = ids = ids if cache is None else torch.cat([cache, ids], dim=1)
            states, _ = self.forward(ids)
        self.computed_tokens += ids.numel()
        batch = CacheBatch(cache, [length + count for length in lengths], states[:, -1].clone())
        return [Row(batch, number) for number in range(len(lengths))]

    def _padding_inputs(self, lengths: list[int], count: int) -> dict[str, Tensor]:
        """The mask and the positions for `count` new tokens in each row. None are needed where no key is padded."""
        width = max(lengths)
        if min(lengths) == width or not self.support.bytes_per_token:
            return {}
        padding = width - torch.tensor(lengths, device=self.device)
        positions = torch.arange(width + count, device=self.device) - padding[:, None]
        return {"attention_mask": (positions >= 0).long(), "position_ids": positions[:, width:]}


@contextmanager
def _stepwise_scan(cache: Any, count: int) -> Iterator[None]:
    """Make a pass of `count` tokens take the recurrence one token at a time. Its matrix products stay batched.

    Transformers does that for the tokens whose states the cache asks for. The cache still stores only the last.
    """
    cache.get_recurrent_states_to_keep = lambda *_: count
    try:
        yield
    finally:
        del cache.get_recurrent_states_to_keep


def tensors_of(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor in a cache, with the name of the attribute that holds it."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_of(item, name)
    elif _is_cache_or_layer(value, name):
        for attribute, item in vars(value).items():
            yield from tensors_of(item, attribute)


def size_of(row: Row) -> tuple[int, int]:
    """A snapshot's bytes: those that do not depend on its length, and those for each token."""
    per_row = row.hidden_state.nbytes
    per_token = 0
    for name, tensor in tensors_of(row.batch.cache):
        if name in _KEYS_AND_VALUES and tensor.ndim > 1:
            per_token += tensor.nbytes // tensor.shape[-2]
        else:
            per_row += tensor.nbytes
    return per_row, per_token


def _join(rows: Sequence[Row]) -> Any:
    """A new cache of copies of the rows, as wide as the longest of them."""
    numbers: dict[CacheBatch, list[int]] = defaultdict(list)
    places: dict[CacheBatch, list[int]] = defaultdict(list)
    for place, row in enumerate(rows):
        numbers[row.batch].append(row.number)
        places[row.batch].append(place)
    batches = list(numbers)
    device = batches[0].hidden_states.device
    moves = [torch.tensor([numbers[batch], places[batch]], device=device) for batch in batches]
    width = max(row.length for row in rows)

    def join_tensors(parts: Sequence[Tensor], name: str) -> Tensor:
        shape = [len(rows), *parts[0].shape[1:]]
        if name in _KEYS_AND_VALUES:
            shape[-2] = min(width, max(part.shape[-2] for part in parts))  # a sliding window holds fewer than `width`
        joined = parts[0].new_zeros(shape)
        for part, (sources, targets) in zip(parts, moves, strict=True):
            if name in _KEYS_AND_VALUES:
                columns = min(shape[-2], part.shape[-2])
                joined[targets, ..., -columns:, :] = part[sources, ..., -columns:, :]
            else:
                joined[targets] = part[sources]
        return joined

    def join_values(parts: Sequence[Any], name: str) -> Any:
        first = parts[0]
        if name in _TOKEN_COUNTS:
            return first + (width - max(batches[0].lengths))
        if isinstance(first, Tensor):
            return join_tensors(parts, name) if first.ndim > 1 else first.clone()
        if isinstance(first, list | tuple):
            return type(first)(join_values(items, name) for items in zip(*parts, strict=True))
        if isinstance(first, dict):
            return {key: join_values([part[key] for part in parts], name) for key in first}
        if _is_cache_or_layer(first, name):
            joined = copy.copy(first)
            for attribute in vars(first):
                setattr(joined, attribute, join_values([getattr(part, attribute) for part in parts], attribute))
            return joined
        return first

    return join_values([batch.cache for batch in batches], "")


def _is_cache_or_layer(value: Any, name: str) -> bool:
    """A cache is known by its place at the top, with no name, since some models' have no base class."""
    return not name or isinstance(value, CacheLayerMixin | LinearAttentionCacheLayerMixin)
