"""The limits that every decoder shares: how many sequences it runs at once, and how much memory its cache takes."""

from rollyard.engine.model.hardware import free_memory
from rollyard.engine.model.language_model import LanguageModel

MAX_RUNNING_SEQUENCES = 256
_MAX_DEFAULT_CAPACITY = 1 << 22
_TRAINING_COPIES = 3
"""Training keeps this many more tensors the size of each trained weight: its gradient, and Adam's two moments."""


def default_cache_bytes(model: LanguageModel) -> int:
    """A third of the memory that is free, after what training will need is set aside."""
    free = free_memory(model.device)
    training_bytes = _TRAINING_COPIES * sum(parameter.nbytes for parameter in model.trained_parameters)
    spare = max(free - training_bytes, free // 4)  # at least a quarter, since training may hold its share already
    return spare // 3


def default_capacity(model: LanguageModel) -> int:
    """How many tokens' keys and values fit in `default_cache_bytes`."""
    return min(default_cache_bytes(model) // model.bytes_per_node, _MAX_DEFAULT_CAPACITY)
