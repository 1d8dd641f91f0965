"""Continuous batching over the token tree."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from rollyard.engine.model.attention import AttentionMetadata, KVCache
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.sampling.limits import MAX_RUNNING_SEQUENCES, default_capacity
from rollyard.engine.sampling.prompt_lookup import propose_drafts
from rollyard.engine.sampling.sequences import SequenceState, sample_next_tokens
from rollyard.engine.tree import Chain, TokenTree

_MEMORY_BOUND_TOKENS = {"cpu": 28, "accelerator": 128}
"""Up to about this many tokens, a pass is limited by reading the weights, so it can be filled with drafts for free."""
_HIDDEN_STATES = "states"
"""The name of the cache's table of last hidden states."""


class TreeDecoder:
    """The `Decoder` that advances many sequences a token at a time, computing each distinct prefix once.

    A node's row of the cache holds its keys, its values and its last hidden state. So a sequence that comes late to a
    path that another has taken, say after a slower tool, pays only for the LM head.
    """

    def __init__(
        self, model: LanguageModel, *, capacity: int | None = None, tokens_per_pass: int = 1024, speculate: bool = True
    ) -> None:
        """`capacity` is the cache's size in tokens. The default is `default_capacity`."""
        device_kind = "cpu" if model.device.type == "cpu" else "accelerator"
        self._max_tokens_with_drafts = _MEMORY_BOUND_TOKENS[device_kind] if speculate else 0
        self._model = model
        self._capacity = capacity
        self._tokens_per_pass = tokens_per_pass
        self._tree = TokenTree()
        self._cache: KVCache | None = None
        self._running: list[SequenceState] = []
        self._has_preempted = False
        self.computed_tokens = 0
        model.on_drop_caches(self._drop_cache)

    def advance(self, sequences: Sequence[SequenceState]) -> None:
        """Run one forward pass, for as many of the sequences as fit, oldest first."""
        if self._cache is None:
            self._cache = KVCache(self._capacity or default_capacity(self._model))
        cache = self._cache
        for sequence in sequences:
            if len(sequence.tokens) > cache.capacity:
                sequence.fail_as_too_long(cache.capacity)
        self._admit([sequence for sequence in sequences if not sequence.error])
        self._make_room(cache.capacity)
        # Inference mode has less overhead. But a model's own code might keep its tensors, which training cannot use.
        with torch.inference_mode() if self._model.is_fused else torch.no_grad():
            try:
                draft_nodes = self._forward(cache, self._drafts(cache.capacity))
            except BaseException:
                self._drop_cache()  # the tree has nodes whose rows were never written
                raise
            self._sample(cache, draft_nodes)

    def _admit(self, sequences: Sequence[SequenceState]) -> None:
        """Choose the running sequences, and extend their paths over the nodes that are already cached."""
        unfinished = [sequence for sequence in self._running if not sequence.done]
        if self._has_preempted and len(unfinished) == len(self._running):
            # After a preemption, nothing more fits until a running sequence has finished.
            self._running = unfinished
        else:
            self._running = list(sequences[:MAX_RUNNING_SEQUENCES])
            self._has_preempted = False
        for sequence in self._running:
            self._tree.follow(sequence.path, sequence.tokens)

    def _make_room(self, capacity: int) -> None:
        """Evict the nodes that no running sequence needs, and then preempt the youngest, to be recomputed later."""

        def fits() -> bool:
            return len(self._tree) + min(_uncomputed_tokens(self._running), self._tokens_per_pass) <= capacity

        while not fits():
            self._tree.prune(sequence.path for sequence in self._running)
            if fits():
                break
            if len(self._running) == 1:
                self._running.pop().fail_as_too_long(capacity)
                self._has_preempted = False
                return
            youngest = self._running.pop()
            youngest.path.clear()
            self._has_preempted = True

    def _drafts(self, capacity: int) -> dict[SequenceState, list[int]]:
        """Draft tokens to fill the spare room of the next pass."""
        # Sequences at the same node with the same tokens to add are one branch, and need one draft.
        branches = {
            (*sequence.path[-1:], *sequence.tokens[len(sequence.path) :]): sequence for sequence in self._running
        }
        max_tokens = min(self._max_tokens_with_drafts, self._tokens_per_pass, capacity - len(self._tree))
        spare = max_tokens - _uncomputed_tokens(branches.values())
        return propose_drafts(list(branches.values()), spare) if spare > 0 else {}

    def _forward(self, cache: KVCache, drafts: Mapping[SequenceState, list[int]]) -> list[int]:
        """Put the running sequences' new nodes through the model. Returns the nodes of the drafts.

        Prefill is chunked: a long prompt takes several passes, alongside the decoding of other sequences.
        """
        work: list[tuple[Chain, list[int]]] = []
        draft_nodes: list[int] = []
        room = self._tokens_per_pass
        for sequence in self._running:
            tokens = sequence.tokens
            path = sequence.path
            if sequence in drafts:
                tokens = tokens + drafts[sequence]
                path = path.copy()  # draft nodes join the sequence's own path only once they are sampled
            chain = self._tree.insert(path, tokens, max_new_nodes=room)
            self._tree.follow(sequence.path, sequence.tokens)
            draft_nodes += chain.path[len(sequence.tokens) :]
            if new_tokens := tokens[chain.start : len(chain.path)]:
                work.append((chain, new_tokens))
                room -= len(new_tokens)
        if work:
            work.sort()  # chains with a common prefix become neighbours, and so share a tile
            metadata = AttentionMetadata([chain for chain, _ in work], self._model.device, cache)
            states = self._model.tree_states([token for _, new_tokens in work for token in new_tokens], metadata)
            cache.write(_HIDDEN_STATES, metadata.nodes, states)
            self.computed_tokens += len(states)
        return draft_nodes

    def _sample(self, cache: KVCache, draft_nodes: Sequence[int]) -> None:
        """Sample a token for every fully computed sequence, and more for as long as the tokens match a draft."""
        ready = [sequence for sequence in self._running if len(sequence.path) == len(sequence.tokens)]
        if not ready:
            return
        rows = _number_distinct([*(sequence.path[-1] for sequence in ready), *draft_nodes])
        logits = self._model.logits(cache.tables[_HIDDEN_STATES][list(rows)])
        while ready:
            # Only the ready sequences' logits are passed on, so that the softmax skips the rest.
            last_nodes = [sequence.path[-1] for sequence in ready]
            ready_rows = _number_distinct(last_nodes)
            ready_logits = logits if list(ready_rows) == list(rows) else logits[[rows[node] for node in ready_rows]]
            sample_next_tokens(ready, ready_logits, [ready_rows[node] for node in last_nodes], self._model.version)
            for sequence in ready:
                self._tree.follow(sequence.path, sequence.tokens)
            ready = [
                sequence
                for sequence in ready
                if not sequence.done and len(sequence.path) == len(sequence.tokens) and sequence.path[-1] in rows
            ]

    def _drop_cache(self) -> None:
        self._tree = TokenTree()
        self._cache = None
        for sequence in self._running:
            sequence.path.clear()


def _uncomputed_tokens(sequences: Iterable[SequenceState]) -> int:
    return sum(len(sequence.tokens) - len(sequence.path) for sequence in sequences)


def _number_distinct(nodes: Iterable[int]) -> dict[int, int]:
    """Number the distinct nodes from 0, in order of first appearance."""
    return {node: number for number, node in enumerate(dict.fromkeys(nodes))}
