"""The self-test that finds which uses of a model's own cache give the results of a pass with no cache."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from rollyard.engine.model.stock_cache import CachedModel, CacheSupport, Row, size_of, tensors_of
from rollyard.errors import one_line

log = logging.getLogger(__name__)

_SEQUENCES = [[5 + (first + 7 * position) % 16 for position in range(24)] for first in (0, 3)]
_PADDABLE_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
"""The cache layers that grow only by keys and values. Others may grow at intervals that a short test never reaches."""
_ROUNDING_FACTOR = 3
"""A shortcut may be off by this many times the error of plain decoding, or by a tenth of the tolerance for that."""


@torch.no_grad()
def check_cache(forward: Callable[..., tuple[Tensor, Any]], device: torch.device, tolerance: float) -> CacheSupport:
    """What a model's cache can do.

    Args:
        forward: `LanguageModel.padded_states`.
        tolerance: The relative error to accept in plain decoding.
    """
    expected, _ = forward(torch.tensor(_SEQUENCES, device=device))
    model_with = partial(CachedModel, forward, device)

    def error_of(support: CacheSupport, steps: Callable[[CachedModel], list[Row]]) -> float:
        try:
            rows = steps(model_with(support))
        except Exception as error:  # model code that was not written for this can fail in any way
            log.debug("The model's cache fails the self-test %s: %s", steps.__name__, one_line(error))
            return math.inf
        found = torch.stack([row.hidden_state for row in rows]).float()
        wanted = torch.stack([states[row.length - 1] for states, row in zip(expected, rows, strict=True)]).float()
        return float((found - wanted).norm() / wanted.norm())

    support = CacheSupport(decodes=True)
    rounding = error_of(support, _decode)
    if not rounding <= tolerance:
        log.warning("This model has no cache that can be copied, so each sampled token reads its whole context again")
        return CacheSupport(bytes_per_row=expected[0, 0].nbytes)
    shortcut_tolerance = max(_ROUNDING_FACTOR * rounding, tolerance / 10)

    [row] = model_with(support).start([_SEQUENCES[0][:2]])
    bytes_per_row, bytes_per_token = size_of(row.snapshot())
    support = support._replace(bytes_per_row=bytes_per_row, bytes_per_token=bytes_per_token)

    for needs_stepwise_scan in (False, True):
        candidate = support._replace(extends=True, needs_stepwise_scan=needs_stepwise_scan)
        if error_of(candidate, _extend) <= shortcut_tolerance and _reads_recurrent_states(model_with(candidate), row):
            support = candidate
            break

    layers = getattr(row.batch.cache, "layers", [None])
    if all(type(layer) in _PADDABLE_LAYERS for layer in layers):
        support = support._replace(pads=error_of(support, _pad) <= shortcut_tolerance)
    return support


def _decode(model: CachedModel) -> list[Row]:
    """Two single tokens, on copies of rows that were computed in the other order."""
    second, first = model.start([tokens[:3] for tokens in reversed(_SEQUENCES)])
    rows = _continue(model, [first.snapshot(), second.snapshot()], 1)
    return _continue(model, rows, 1)


def _extend(model: CachedModel) -> list[Row]:
    """Several tokens on top of a cache, and then one on top of what that leaves."""
    rows = model.start([tokens[:3] for tokens in _SEQUENCES])
    rows = _continue(model, rows, 3)
    return _continue(model, rows, 1)


def _pad(model: CachedModel) -> list[Row]:
    """A short row beside a long one."""
    rows = [*model.start([_SEQUENCES[0][:2]]), *model.start([_SEQUENCES[1][:20]])]
    rows = _continue(model, rows, 2 if model.support.extends else 1)
    return _continue(model, [row.snapshot() for row in rows], 1)


def _continue(model: CachedModel, rows: Sequence[Row], count: int) -> list[Row]:
    """Extend a row of each test sequence by its next tokens."""
    next_tokens = [tokens[row.length : row.length + count] for tokens, row in zip(_SEQUENCES, rows, strict=True)]
    return model.extend(rows, next_tokens)


def _reads_recurrent_states(model: CachedModel, row: Row) -> bool:
    """Whether a pass of several tokens starts from the row's recurrent states, if it has any.

    On so few tokens, ignoring them can change the output by less than rounding does. A NaN in them cannot be missed.
    """
    row = row.snapshot()
    states = [tensor for name, tensor in tensors_of(row.batch.cache) if name == "recurrent_states"]
    if not states:
        return True
    states[-1].fill_(math.nan)
    [extended] = model.extend([row], [_SEQUENCES[0][:2]])
    *_, last_state = (tensor for name, tensor in tensors_of(extended.batch.cache) if name == "recurrent_states")
    return bool(last_state.isnan().any())
