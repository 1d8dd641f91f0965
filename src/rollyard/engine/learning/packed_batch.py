"""The log-probabilities of target tokens, from one forward pass over the tree that their sequences make."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollyard.engine.learning.interface import TokenSequence
from rollyard.engine.learning.shared_prefix import SharedPrefix
from rollyard.engine.model.attention import AttentionMetadata
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.tree import Chain, TokenTree

_MAX_LOGITS_PER_CHUNK = 1 << 22
_MIN_ROWS_PER_CHUNK = 128

_Prediction = tuple[int, int]
"""A node, and a target that its hidden state predicts. The nodes of a shared prefix have the first numbers."""


def input_tokens(sequence: TokenSequence) -> list[int]:
    """The tokens that go through the model: the context, and all but the last of the targets that follow it."""
    return list(sequence.context) if sequence.positions else [*sequence.context, *sequence.targets[:-1]]


def padded_rows(inputs: Sequence[list[int]]) -> list[list[int]]:
    """Share rows among inputs: one that is a prefix of another needs no row of its own.

    Returns, for each row, the indexes of the inputs that it holds. The first is the row itself.
    """
    rows: list[list[int]] = []
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index], reverse=True):
        tokens = inputs[index]
        if not rows or inputs[rows[-1][0]][: len(tokens)] != tokens:
            rows.append([])
        rows[-1].append(index)
    return rows


class PackedBatch:
    """Sequences laid out for one forward pass: as a tree or, for a model without tree attention, as padded rows."""

    def __init__(self, batch: Sequence[TokenSequence], *, padded: bool = False, prefix_length: int = 0) -> None:
        """A tree leaves out the sequences' first `prefix_length` tokens, which `logprobs` gets as a `SharedPrefix`."""
        self.tokens: list[int] = []
        """The tokens that go through the model, in the order of their hidden states."""
        self._padded_rows: list[list[int]] = []
        self._chains: list[Chain] = []
        inputs = [input_tokens(sequence) for sequence in batch]
        paths = self._pack_as_rows(inputs) if padded else self._pack_as_tree(inputs, prefix_length)

        self._prefix_length = prefix_length
        self._is_trained: list[bool] = []
        self._trained: list[_Prediction] = []
        self._untrained: list[_Prediction] = []
        for index, sequence in enumerate(batch):
            nodes = (paths[index][position] for position in sequence.predicting_positions)
            predictions = list(zip(nodes, sequence.targets, strict=True))
            self._untrained += predictions[: sequence.num_untrained]
            self._trained += predictions[sequence.num_untrained :]
            self._is_trained += (number >= sequence.num_untrained for number in range(len(predictions)))

    def _pack_as_tree(self, inputs: list[list[int]], prefix_length: int) -> dict[int, Sequence[int]]:
        """Lay the inputs out as a tree. Returns, for each input, its nodes."""
        tree = TokenTree()
        # The shared prefix is computed elsewhere. Inserted first, it takes the lowest node numbers, and is in no chain.
        tree.insert([], inputs[0][:prefix_length] if inputs else [])
        paths = {}
        for index in sorted(range(len(inputs)), key=lambda index: inputs[index]):
            chain = tree.insert([], inputs[index])
            self._chains.append(chain)
            self.tokens += inputs[index][chain.start :]
            paths[index] = chain.path
        return paths

    def _pack_as_rows(self, inputs: list[list[int]]) -> dict[int, Sequence[int]]:
        """Lay the inputs out as padded rows. Returns, for each input, the indexes of its row's tokens in `tokens`."""
        width = max(len(tokens) for tokens in inputs)
        paths: dict[int, Sequence[int]] = {}
        for indexes in padded_rows(inputs):
            tokens = inputs[indexes[0]]
            paths |= dict.fromkeys(indexes, range(len(self.tokens), len(self.tokens) + width))
            self._padded_rows.append(tokens + [0] * (width - len(tokens)))
            self.tokens += self._padded_rows[-1]
        return paths

    def logprobs(self, model: LanguageModel, temperature: float, prefix: SharedPrefix | None = None) -> Tensor:
        """The log-probability of each target of each sequence, in the order of the batch."""
        device = model.device
        if self._padded_rows:
            states = model.padded_states(torch.tensor(self._padded_rows, device=device))[0].flatten(0, 1)
        else:
            kv_hook = prefix.kv_hook(model) if prefix and prefix.tokens else None
            states = model.tree_states(self.tokens, AttentionMetadata(self._chains, device, kv_hook=kv_hook))
        own_predictions = [(node - self._prefix_length, target) for node, target in self._trained]
        trained = _head_logprobs(model, states, own_predictions, temperature)
        if not self._untrained:
            return trained
        is_trained = torch.tensor(self._is_trained, device=device)
        logprobs = trained.new_empty(len(is_trained))
        logprobs[~is_trained] = trained.new_tensor(self._untrained_logprobs(model, states, temperature, prefix))
        return logprobs.masked_scatter(is_trained, trained)

    @torch.no_grad()
    def _untrained_logprobs(
        self, model: LanguageModel, states: Tensor, temperature: float, prefix: SharedPrefix | None
    ) -> list[float]:
        """The untrained targets' log-probabilities. Those that the prefix predicts are computed only once."""
        known = dict(prefix.logprobs) if prefix else {}
        if prefix and prefix.states is not None:
            states = torch.cat([prefix.states, states])
        if missing := list(set(self._untrained) - known.keys()):
            known.update(zip(missing, _head_logprobs(model, states, missing, temperature).tolist(), strict=True))
        if prefix:
            prefix.logprobs = {key: logprob for key, logprob in known.items() if key[0] < self._prefix_length}
        return [known[prediction] for prediction in self._untrained]


def _head_logprobs(
    model: LanguageModel, states: Tensor, predictions: Sequence[_Prediction], temperature: float
) -> Tensor:
    """The log-probability of each prediction's target, from its node's row of `states`."""
    nodes, rows = torch.tensor([node for node, _ in predictions], device=model.device).unique(return_inverse=True)
    targets = torch.tensor([target for _, target in predictions], device=model.device)
    if model.plain_head:
        return model.plain_head.logprobs(states[nodes], rows, targets, temperature)
    return _chunked_logprobs(model, states[nodes], rows, targets, temperature)


def _chunked_logprobs(
    model: LanguageModel, states: Tensor, rows: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """The log-probability of each target, from its row of `states`.

    Logits dwarf the other activations, so if there are many, they are computed in chunks and not saved: the backward
    pass recomputes them.
    """

    def target_logprobs(states: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        logits = model.logits(states)
        if temperature != 1:
            logits = logits / temperature
        return logits.log_softmax(-1)[rows, targets]

    vocab_size = model.hf_model.config.get_text_config().vocab_size
    chunk_size = max(_MIN_ROWS_PER_CHUNK, _MAX_LOGITS_PER_CHUNK // vocab_size)
    if len(states) <= chunk_size:
        return target_logprobs(states, rows, targets)
    logprobs = states.new_zeros(len(targets), dtype=torch.float32)
    for chunk_index, chunk in enumerate(states.split(chunk_size)):
        in_chunk = rows // chunk_size == chunk_index
        logprobs[in_chunk] = checkpoint(
            target_logprobs, chunk, rows[in_chunk] % chunk_size, targets[in_chunk], use_reentrant=False
        )
    return logprobs
