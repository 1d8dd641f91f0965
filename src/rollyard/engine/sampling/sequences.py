"""The state of a sequence that is being decoded, and the sampling of its next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor

from rollyard.errors import RollyardError, Unavailable
from rollyard.records import Sample, SampleRequest

_VOCABULARY_BLOCK_SIZE = 256


@dataclass(eq=False)
class SequenceState:
    """A sample request in progress. `tokens` is its prompt, followed by the tokens sampled so far."""

    request: SampleRequest
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    """With a `TreeDecoder`, the nodes of the tokens that have been computed."""
    search_text: str = ""
    """The tokens as one character each, so that prompt lookup can use string search."""
    abandoned: bool = False
    """Whether the caller has stopped waiting for it."""
    error: RollyardError | None = None
    """Why this request cannot be served, if a decoder has found that. The others go on."""

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)
        self.rng = Random(self.request.seed)

    @property
    def done(self) -> bool:
        stopped = bool(self.logprobs) and self.tokens[-1] in self.request.stop
        return self.abandoned or stopped or bool(self.error) or len(self.logprobs) >= self.request.max_tokens

    def append(self, token: int, logprob: float, version: int) -> None:
        """Add a sampled token."""
        if not math.isfinite(logprob):
            raise RollyardError("the model's logits are not finite; if it was being trained, lower learning_rate")
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)

    def fail_as_too_long(self, capacity: int) -> None:
        """End the request, because a cache of `capacity` tokens cannot hold it even alone."""
        self.error = Unavailable(f"memory holds a context of only {capacity} tokens: lower limits.tokens")

    def to_sample(self) -> Sample:
        return Sample(self.tokens[len(self.request.prompt) :], self.logprobs, self.versions)


def sample_next_tokens(sequences: Sequence[SequenceState], logits: Tensor, rows: Sequence[int], version: int) -> None:
    """Append a token to each sequence, sampled from its row of the logits.

    Each sequence uses one number of its own random generator per token, so what it samples does not depend on which
    other sequences share the batch, or the row.
    """
    if logits.device.type == "mps":  # which has no float64
        logits = logits.cpu()
    for temperature in {sequence.request.temperature for sequence in sequences}:
        indexes = [index for index, sequence in enumerate(sequences) if sequence.request.temperature == temperature]
        selected_rows = torch.tensor([rows[index] for index in indexes], device=logits.device)
        probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
        if temperature:
            uniforms = [sequences[index].rng.random() for index in indexes]
            tokens = _inverse_cdf(
                probabilities, selected_rows, torch.tensor(uniforms, dtype=torch.float64, device=logits.device)
            )
        else:
            tokens = probabilities.argmax(-1)[selected_rows]
        logprobs = probabilities[selected_rows, tokens].log()
        for index, token, logprob in zip(indexes, tokens.tolist(), logprobs.tolist(), strict=True):
            sequences[index].append(token, logprob, version)


def sample_on_device(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each row of the logits, as `sample_next_tokens` would choose them.

    It reads nothing back from the device. A temperature of 0 takes the likeliest token.
    """
    is_greedy = temperatures == 0
    probabilities = (logits / torch.where(is_greedy, 1, temperatures)[:, None]).softmax(-1)
    rows = torch.arange(len(logits), device=logits.device)
    tokens = torch.where(is_greedy, probabilities.argmax(-1), _inverse_cdf(probabilities, rows, uniforms))
    return tokens, probabilities[rows, tokens].log()


def _inverse_cdf(probabilities: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """For each of the rows, the token at which its cumulative probability passes its uniform random number.

    The search finds a block of the vocabulary, and then the token within it. The sums are in float64: in float32, a sum
    near 1 would round the probabilities of rare tokens away.
    """
    vocab_size = probabilities.shape[1]
    padding = -vocab_size % _VOCABULARY_BLOCK_SIZE
    if padding:
        probabilities = torch.nn.functional.pad(probabilities, (0, padding))
    blocks = probabilities.unflatten(1, (-1, _VOCABULARY_BLOCK_SIZE))
    block, quantiles_in_block = _find_bins(blocks.sum(2)[rows], uniforms)
    offset, _ = _find_bins(blocks[rows, block], quantiles_in_block)
    return (block * _VOCABULARY_BLOCK_SIZE + offset).clamp(max=vocab_size - 1)


def _find_bins(masses: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of masses and its quantile from 0 to 1: the bin that it falls in, and its quantile within that."""
    cumulative = masses.cumsum(1, dtype=torch.float64)
    thresholds = quantiles[:, None] * cumulative[:, -1:]
    bins = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=masses.shape[1] - 1)
    fraction_above = (cumulative.gather(1, bins) - thresholds) / masses.gather(1, bins)
    return bins[:, 0], (1 - fraction_above[:, 0]).clamp(0, 1 - 1e-12)
