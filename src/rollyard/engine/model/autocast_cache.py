"""Keeping a transformers cache's keys in the dtype of its values.

Under autocast, keys leave their norm and rotary embedding in float32, and the cache would store them so. Attention
rounds them to bfloat16 all the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin


def cast_stored_keys(cache: Any) -> None:
    """Cast the keys of a cache that the model has just made."""
    for layer in cache.layers if isinstance(cache, Cache) else ():
        if isinstance(layer, CacheLayerMixin) and layer.keys is not None and layer.values is not None:
            layer.keys = layer.keys.to(layer.values.dtype)


@contextmanager
def casting_new_keys(cache: Any) -> Iterator[None]:
    """Cast the keys that a pass adds to a cache. Joining them as they are would make all its keys float32 again."""
    if not isinstance(cache, Cache):
        yield
        return

    def update(keys: Tensor, values: Tensor, *arguments: Any, **options: Any) -> Any:
        return type(cache).update(cache, keys.to(values.dtype), values, *arguments, **options)

    vars(cache)["update"] = update
    try:
        yield
    finally:
        del cache.update
