"""Choosing the decoder on a GPU: the paged one, once it has agreed with the tree decoder on this machine."""

import logging
from collections.abc import Callable, Sequence

from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.sampling.paged_decoder import PagedDecoder
from rollyard.engine.sampling.sampler import Decoder
from rollyard.engine.sampling.sequences import SequenceState
from rollyard.engine.sampling.tree_decoder import TreeDecoder
from rollyard.errors import one_line
from rollyard.records import SampleRequest

log = logging.getLogger(__name__)

_SELF_TEST = SampleRequest([5 + position % 17 for position in range(150)], max_tokens=1, temperature=0)
"""Its prompt fills more than one page."""
_FLOAT32_TOLERANCE = 1e-3
_BFLOAT16_TOLERANCE = 0.3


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
        expected = _self_test_logprob(tree)
        try:
            gap = abs(_self_test_logprob(paged) - expected)
            if gap <= (_FLOAT32_TOLERANCE if self._model.is_float32 else _BFLOAT16_TOLERANCE):
                return paged
            problem = f"a log-probability is off by {gap:.2g}"
        except Exception as error:  # compiling can fail in many ways
            problem = one_line(error)
        log.warning("Sampling will be slow, because paged attention does not work here: %.300s", problem)
        self._model.drop_caches()
        return tree


def _self_test_logprob(decoder: Decoder) -> float:
    sequence = SequenceState(_SELF_TEST)
    while not sequence.done:
        decoder.advance([sequence])
    if sequence.error:
        raise sequence.error
    return sequence.logprobs[0]
