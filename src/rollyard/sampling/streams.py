"""A request in progress, and how its next token is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor

from rollyard.errors import RollyardError
from rollyard.records import Sample, SampleRequest


@dataclass(eq=False)
class Stream:
    request: SampleRequest
    logprobs: list[float] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    """The nodes of the tokens that have been computed, if there is a tree."""
    abandoned: bool = False

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)
        self.rng = Random(self.request.seed)

    @property
    def done(self) -> bool:
        stopped = bool(self.logprobs) and self.tokens[-1] in self.request.stop
        return self.abandoned or stopped or len(self.logprobs) >= self.request.max_tokens

    def sample(self) -> Sample:
        return Sample(self.tokens[len(self.request.prompt) :], self.logprobs)


def draw(streams: Sequence[Stream], logits: Tensor, rows: Sequence[int]) -> None:
    """Give each stream its next token, from its row of the logits.

    Each stream spends one number of its own generator on each token, so what it draws does not depend on which other
    streams share the batch, or the row.
    """
    if logits.device.type == "mps":  # which has no float64
        logits = logits.cpu()
    for temperature in {stream.request.temperature for stream in streams}:
        members = [index for index, stream in enumerate(streams) if stream.request.temperature == temperature]
        distinct, row = torch.tensor([rows[index] for index in members], device=logits.device).unique(
            return_inverse=True
        )
        logprobs = (logits[distinct] / (temperature or 1)).log_softmax(-1)
        # In float32, a running sum near 1 would round the rare tokens' share away.
        totals = logprobs.exp().cumsum(-1, dtype=torch.float64)
        if not totals[:, -1].isfinite().all():
            raise RollyardError("the model's logits are not finite; if it was being trained, lower learning_rate")
        if temperature:
            points = totals.new_tensor([streams[index].rng.random() for index in members]) * totals[row, -1]
            tokens = torch.stack(
                [torch.searchsorted(totals[r], p, right=True) for r, p in zip(row.tolist(), points, strict=True)]
            )
        else:
            tokens = logprobs.argmax(-1)[row]
        for index, token, logprob in zip(members, tokens.tolist(), logprobs[row, tokens].tolist(), strict=True):
            streams[index].tokens.append(token)
            streams[index].logprobs.append(logprob)
