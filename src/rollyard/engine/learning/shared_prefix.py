"""A prefix that several micro-batches have in common, and that goes through the model once in each direction."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollyard.engine.model.attention import AttentionMetadata
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.tree import Chain


class SharedPrefix:
    """The keys and values of a prefix, for one set of weights. None of its tokens may predict a trained target.

    Micro-batches attend to detached copies, in which their gradients add up until `backward`.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.states: Tensor | None = None
        """Its hidden states, with no gradient, once it has been computed."""
        self.logprobs: dict[tuple[int, int], float] = {}
        """The log-probabilities of the untrained targets that it has predicted so far, by position and token."""
        self._computed: list[Tensor] = []
        """Each layer's keys and values, with their autograd graph."""
        self._detached: list[Tensor] = []

    def kv_hook(self, model: LanguageModel) -> Callable[[Tensor], Tensor]:
        """For one forward pass: the function that each layer calls to prepend the prefix's keys and values to its own.

        The prefix is computed on the first call, and so uses that pass's weights and gradient mode.
        """
        if not self._computed:
            chain = Chain(range(len(self.tokens)), 0)
            metadata = AttentionMetadata([chain], model.device, kv_hook=self._keep)
            self.states = model.tree_states(self.tokens, metadata).detach()
        layers = iter(self._detached)
        return lambda kv: torch.cat([next(layers).to(kv.dtype), kv])

    def backward(self) -> None:
        """Backpropagate what the micro-batches have added up, and free the prefix."""
        outputs = []
        gradients = []
        for computed, detached in zip(self._computed, self._detached, strict=True):
            if detached.grad is not None:
                outputs.append(computed)
                gradients.append(detached.grad.to(computed.dtype))
        self._computed = []
        self._detached = []
        if outputs:
            torch.autograd.backward(outputs, gradients)

    def _keep(self, kv: Tensor) -> Tensor:
        self._computed.append(kv)
        # In bfloat16, a sum over many micro-batches would round the later ones away.
        self._detached.append(kv.detach().float().requires_grad_(kv.requires_grad))
        return kv
