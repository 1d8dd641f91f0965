"""Decoding for models that do not support tree attention, such as those with recurrent layers."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.model.stock_cache import CachedModel, CacheSupport, Row
from rollyard.engine.sampling.limits import MAX_RUNNING_SEQUENCES, default_cache_bytes
from rollyard.engine.sampling.sequences import SequenceState, sample_next_tokens
from rollyard.engine.sampling.state_tree import Node, StateTree

_SHORT_ROW_TOKENS = 512
"""Padding may double a row's size. A row shorter than this counts as this long, since a second pass would cost more."""


class _Segment(NamedTuple):
    """Tokens of a prompt that one pass can read, on the way from a node that has a state to the prompt's node."""

    start: Node
    tokens: list[int]
    prompt: Node
    is_cut: bool
    """Whether it ends only because a pass holds no more."""


class PaddedDecoder:
    """The `Decoder` that uses the model's stock attention and cache.

    It keeps the model's state at the end of each prompt and each reply, and where prompts branch. A new sequence goes
    on from the last state on its path, so a group's prompt is read once, and a later turn reads only what is new.
    """

    def __init__(self, model: LanguageModel, *, max_bytes: int | None = None, tokens_per_pass: int = 1024) -> None:
        """`max_bytes` bounds the running and the kept states together. The default is `default_cache_bytes`."""
        self._model = model
        self._requested_bytes = max_bytes
        self._max_bytes = 0
        self._tokens_per_pass = tokens_per_pass
        self._tree = StateTree()
        self._reading: dict[SequenceState, Node] = {}
        """The sequences whose prompts are being read, and the prompts' nodes."""
        self._rows: dict[SequenceState, Row] = {}
        """The sequences that are being decoded. Between passes, a row lacks only its sequence's last token."""
        self.computed_tokens = 0
        model.on_drop_caches(self._drop_cache)

    @property
    def kept_bytes(self) -> int:
        """The size of the states that are kept for later requests."""
        return self._tree.nbytes

    @torch.no_grad()
    def advance(self, sequences: Sequence[SequenceState]) -> None:
        """Read some of the new prompts, and sample a token for each sequence whose prompt has been read."""
        cached_model = CachedModel(self._model.padded_states, self._model.device, self._support)
        self._max_bytes = self._max_bytes or self._requested_bytes or default_cache_bytes(self._model)
        try:
            running = self._admit(sequences)
            spare_bytes = self._max_bytes - self._bytes_of(running)
            self._read_prompts(cached_model, spare_bytes)
            self._decode(cached_model)
            self._sample()
            self._evict(spare_bytes)
        except BaseException:
            self._drop_cache()  # a pass changes its rows in place, layer by layer
            raise
        self.computed_tokens += cached_model.computed_tokens

    @property
    def _support(self) -> CacheSupport:
        return self._model.cache_support

    def _admit(self, sequences: Sequence[SequenceState]) -> list[SequenceState]:
        """Choose the oldest sequences that fit half of the memory, or else the oldest alone. Set the rest aside."""
        for sequence in sequences:
            if self._support.row_bytes(len(sequence.tokens)) > self._max_bytes:
                sequence.fail_as_too_long(self._support.tokens_in(self._max_bytes))
        running = [sequence for sequence in sequences if not sequence.error]
        del running[min(MAX_RUNNING_SEQUENCES, self._tokens_per_pass) :]
        counts = range(2, len(running) + 1)
        del running[1 + bisect_right(counts, self._max_bytes // 2, key=lambda count: self._bytes_of(running[:count])) :]

        for sequence in self._rows.keys() - running:
            self._set_aside(sequence)
        for sequence in self._reading.keys() - running:
            self._tree.release(self._reading.pop(sequence))
        for sequence in running:
            if sequence not in self._rows and sequence not in self._reading:
                self._reading[sequence] = self._tree.insert(sequence.tokens)
                self._reading[sequence].readers += 1
        return running

    def _read_prompts(self, cached_model: CachedModel, spare_bytes: int) -> None:
        """Run passes over prompts, oldest first, until all are read or a full pass's worth of tokens has been."""
        self._start_decoding()
        while self._reading and cached_model.computed_tokens < self._tokens_per_pass:
            segments = self._next_segments()
            tokens = [segment.tokens for segment in segments]
            states = [segment.start.state for segment in segments if segment.start.state]
            rows = cached_model.extend(states, tokens) if states else cached_model.start(tokens)
            for segment, row in zip(segments, rows, strict=True):
                self._keep(self._tree.ancestor(segment.prompt, row.length), row, is_intermediate=segment.is_cut)
            self._start_decoding()
            self._evict(spare_bytes)

    def _start_decoding(self) -> None:
        """Give a row to each sequence whose prompt has a state, at its last token or the one before."""
        for sequence, prompt in list(self._reading.items()):
            start, _ = self._tree.last_state_and_next(prompt)
            if start.state and start.length >= prompt.length - 1:
                self._rows[sequence] = start.state
                self._tree.release(self._reading.pop(sequence))

    def _next_segments(self) -> list[_Segment]:
        """The next segment of the oldest unread prompt, and those of others that can share its pass."""
        segments: dict[Node, _Segment] = {}
        for sequence, prompt in self._reading.items():
            if self._support.extends:
                start, end = self._tree.last_state_and_next(prompt)
                length = min(end.length, start.length + self._tokens_per_pass)
            else:
                start, end = self._tree.root, prompt
                length = prompt.length
            if end not in segments:
                segments[end] = _Segment(start, sequence.tokens[start.length : length], prompt, length < end.length)

        oldest = next(iter(segments.values()))
        alike = [
            segment
            for segment in segments.values()
            if len(segment.tokens) == len(oldest.tokens) and bool(segment.start.state) == bool(oldest.start.state)
        ]
        batch = next(batch for batch in self._batches(segment.start.length for segment in alike) if 0 in batch)
        return [alike[index] for index in sorted(batch)[: self._rows_per_pass(len(oldest.tokens))]]

    def _decode(self, cached_model: CachedModel) -> None:
        """Extend each row by its sequence's last token. Sequences with the same row and token stay on one row."""
        steps = {
            sequence: (row, sequence.tokens[-1])
            for sequence, row in self._rows.items()
            if row.length < len(sequence.tokens)
        }
        distinct = list(dict.fromkeys(steps.values()))
        extended: dict[tuple[Row, int], Row] = {}
        for indexes in self._batches(row.length for row, _ in distinct):
            batch = [distinct[index] for index in indexes]
            size = len(batch) if self._support.decodes else self._rows_per_pass(batch[0][0].length + 1)
            for first in range(0, len(batch), size):
                together = batch[first : first + size]
                rows = cached_model.extend([row for row, _ in together], [[token] for _, token in together])
                extended.update(zip(together, rows, strict=True))
        self._rows.update((sequence, extended[step]) for sequence, step in steps.items())

    def _sample(self) -> None:
        """Sample a token for each sequence that has a row, and keep the states of those that it ends."""
        if not self._rows:
            return
        sequences = list(self._rows)
        numbers = {row: number for number, row in enumerate(dict.fromkeys(self._rows.values()))}
        logits = self._model.logits(torch.stack([row.hidden_state for row in numbers]))
        sample_next_tokens(sequences, logits, [numbers[row] for row in self._rows.values()], self._model.version)
        for sequence in sequences:
            if sequence.done:
                self._set_aside(sequence)

    def _set_aside(self, sequence: SequenceState) -> None:
        """Stop decoding a sequence, and keep its state for whatever goes on from it."""
        row = self._rows.pop(sequence)
        self._keep(self._tree.insert(sequence.tokens[: row.length]), row, is_intermediate=True)

    def _keep(self, node: Node, row: Row, *, is_intermediate: bool) -> None:
        if not node.state:
            self._tree.keep(node, row.snapshot(), self._support.row_bytes(row.length), is_intermediate=is_intermediate)

    def _evict(self, spare_bytes: int) -> None:
        """Drop kept states until they fit, except those from which a prompt is being read."""
        self._tree.evict(spare_bytes, {self._tree.last_state_and_next(prompt)[0] for prompt in self._reading.values()})

    def _batches(self, row_lengths: Iterable[int]) -> list[list[int]]:
        """Group rows that can share a pass. Returns each batch's indexes, with the longest row first."""
        lengths = list(row_lengths)
        batches: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if not batches or not self._can_pad(lengths[index], lengths[batches[-1][0]]):
                batches.append([])
            batches[-1].append(index)
        return batches

    def _can_pad(self, length: int, width: int) -> bool:
        support = self._support
        if not support.pads:
            return length == width
        return support.row_bytes(width) <= 2 * support.row_bytes(max(length, _SHORT_ROW_TOKENS))

    def _rows_per_pass(self, tokens_per_row: int) -> int:
        return max(1, self._tokens_per_pass // tokens_per_row)

    def _bytes_of(self, sequences: Sequence[SequenceState]) -> int:
        """The size of the sequences' rows, with their padding."""
        lengths = [len(sequence.tokens) for sequence in sequences]
        return sum(len(batch) * self._support.row_bytes(lengths[batch[0]]) for batch in self._batches(lengths))

    def _drop_cache(self) -> None:
        self._tree = StateTree()
        self._reading.clear()
        self._rows.clear()
        self._max_bytes = 0
