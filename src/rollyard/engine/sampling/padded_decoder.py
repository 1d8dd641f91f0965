"""Decoding for models that do not support tree attention."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.sampling.sequences import SequenceState, sample_next_tokens

_MAX_RUNNING_SEQUENCES = 32


@dataclass
class _DecodingBatch:
    """Sequences that started together at one length, and the model's own cache for them."""

    sequences: list[SequenceState]
    cache: Any = None


class PaddedDecoder:
    """The `Decoder` that uses the model's stock attention and cache.

    It batches only sequences that start together at equal lengths, as a group's do, since padding tokens would
    enter a recurrent state.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._batches: list[_DecodingBatch] = []
        model.on_drop_caches(self._batches.clear)

    def advance(self, sequences: Sequence[SequenceState]) -> None:
        """Admit as many new sequences as fit, and run one forward pass for each batch."""
        self._batches[:] = [batch for batch in self._batches if not all(sequence.done for sequence in batch.sequences)]
        running = {sequence for batch in self._batches for sequence in batch.sequences}
        waiting = [sequence for sequence in sequences if sequence not in running]
        admitted_by_length = defaultdict(list)
        for sequence in waiting[: _MAX_RUNNING_SEQUENCES - len(running)]:
            admitted_by_length[len(sequence.tokens)].append(sequence)
        self._batches.extend(_DecodingBatch(admitted) for admitted in admitted_by_length.values())
        for batch in self._batches:
            self._step(batch)

    @torch.no_grad()
    def _step(self, batch: _DecodingBatch) -> None:
        # A finished sequence keeps its row, which goes on being fed its last token.
        rows = [sequence.tokens if batch.cache is None else sequence.tokens[-1:] for sequence in batch.sequences]
        ids = torch.tensor(rows, device=self._model.device)
        states, batch.cache = self._model.padded_states(ids, cache=batch.cache, use_cache=True)
        unfinished_rows = [row for row, sequence in enumerate(batch.sequences) if not sequence.done]
        unfinished = [batch.sequences[row] for row in unfinished_rows]
        sample_next_tokens(unfinished, self._model.logits(states[:, -1]), unfinished_rows, self._model.version)
        if batch.cache is None:  # a model that keeps no cache reads whole rows again, so they must stay equally long
            batch.sequences = [sequence for sequence in batch.sequences if not sequence.done]
