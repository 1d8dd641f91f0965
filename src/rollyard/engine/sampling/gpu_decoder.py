"""Choosing the decoder on a GPU: the paged one, once it has agreed with the tree decoder on this machine."""

import logging
from collections.abc import Callable, Sequence
from itertools import product
from random import Random

import torch
from torch import Tensor

from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.sampling.paged_decoder import PagedDecoder
from rollyard.engine.sampling.sampler import Decoder
from rollyard.engine.sampling.sequences import SequenceState
from rollyard.engine.sampling.tree_decoder import TreeDecoder
from rollyard.errors import one_line
from rollyard.records import SampleRequest

log = logging.getLogger(__name__)

_TOKENS = range(5, 22)
_LONG_PROMPTS = [Random(length).choices(_TOKENS, k=length) for length in (40, 131, 150)]
"""Two of them fill more than one page."""
_SHORT_PROMPTS = [[first, second, 5] for first, second in product(_TOKENS, repeat=2)]
_SELF_TEST_BATCHES = [_LONG_PROMPTS, _SHORT_PROMPTS[:20], _SHORT_PROMPTS[20:90]]
"""Batches of 3, 20 and 70 prompts, which the paged decoder pads to each of its three batch sizes."""
# How far the two decoders' log-probabilities may differ, on average over a batch.
_FLOAT32_TOLERANCE = 1e-3
_BFLOAT16_TOLERANCE = 0.15


class GpuDecoder:
    """The `Decoder` that tests `PagedDecoder` at its first pass, and falls back on `TreeDecoder` if that fails.

    The paged decoder's kernel is compiled on the spot, which takes a C compiler and a GPU that Triton supports.
    """

    def __init__(self, model: LanguageModel, make_paged: Callable[[LanguageModel], Decoder] = PagedDecoder) -> None:
        self._model = model
        self._make_paged = make_paged
        self.chosen: Decoder | None = None

    def advance(self, sequences: Sequence[SequenceState]) -> None:
        self.chosen = self.chosen or self._choose()
        self.chosen.advance(sequences)

    def _choose(self) -> Decoder:
        tree = TreeDecoder(self._model)
        paged = self._make_paged(self._model)
        expected = _self_test_logprobs(tree)
        try:
            pairs = zip(_self_test_logprobs(paged), expected, strict=True)
            gap = max(float((found - wanted).abs().mean()) for found, wanted in pairs)
            if gap <= (_FLOAT32_TOLERANCE if self._model.is_float32 else _BFLOAT16_TOLERANCE):
                return paged
            problem = f"log-probabilities are off by {gap:.2g}"
        except Exception as error:  # compiling can fail in many ways
            problem = one_line(error)
        log.warning("Sampling will be slow, because paged attention does not work here: %.300s", problem)
        self._model.drop_caches()
        return tree


def _self_test_logprobs(decoder: Decoder) -> list[Tensor]:
    """For each batch, the log-probability of the likeliest token after each prompt."""
    logprobs = []
    for prompts in _SELF_TEST_BATCHES:
        sequences = [SequenceState(SampleRequest(prompt, max_tokens=1, temperature=0)) for prompt in prompts]
        while unfinished := [sequence for sequence in sequences if not sequence.done]:
            decoder.advance(unfinished)
        for sequence in sequences:
            if sequence.error:
                raise sequence.error
        logprobs.append(torch.tensor([sequence.logprobs[0] for sequence in sequences]))
    return logprobs
