"""Comparing attention over a tree with the model's own."""

from collections.abc import Sequence

import torch

from rollyard.engine.learning.interface import TrainingExample
from rollyard.engine.learning.packed_batch import PackedBatch
from rollyard.engine.model.language_model import LanguageModel

_MAX_SEQUENCES = 4


@torch.no_grad()
def tree_gaps(model: LanguageModel, batch: Sequence[TrainingExample], temperature: float) -> list[float]:
    """For each token, how far the tree's log-probability is from that by the model's own attention.

    They are measured on the batch's first few sequences. There are none if the model has no tree attention.
    """
    sequences = [sequence for example in batch for sequence in example][:_MAX_SEQUENCES]
    if model.needs_padding or not sequences:
        return []
    tree_logprobs = PackedBatch(sequences).logprobs(model, temperature)
    with model.stock_attention():
        stock_logprobs = [PackedBatch([sequence], padded=True).logprobs(model, temperature) for sequence in sequences]
    return (tree_logprobs - torch.cat(stock_logprobs)).abs().tolist()
