"""Decoding an episode's stored token ids for display: its context, its sampled tokens and their probabilities."""

import math
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from rollyard.store.files import Damaged
from rollyard.store.integrity import damage_of

_PROBABILITY_BAND_EDGES = (0.02, 0.2, 0.6, 0.95)
_MAX_SAMPLED_TOKENS_SHOWN = 20_000


class TokenView(NamedTuple):
    """One sampled token."""

    text: str
    id: int
    probability: float

    @property
    def band(self) -> int:
        """The probability's band, from 0 for the least likely, which sets the token's colour."""
        return bisect(_PROBABILITY_BAND_EDGES, self.probability)


class TurnView(NamedTuple):
    """One turn: the context that it adds, and the tokens sampled after that."""

    branches_at: int | None
    """How many of the previous turn's tokens this turn keeps, or None if it keeps them all."""
    context: str
    context_tokens: int
    sampled: list[TokenView]


def turn_views(episode: Mapping[str, Any], tokenizer_file: Path) -> Iterator[TurnView]:
    """Decode the turns of a stored episode.

    A stored turn's context is the first `kept` tokens of the previous turn, followed by the ids in `added`.
    """
    tokenizer = _load_tokenizer(tokenizer_file)
    previous_length = 0
    tokens_left = _MAX_SAMPLED_TOKENS_SHOWN
    for turn in episode["turns"]:
        if "sampled" not in turn:
            continue
        ids = turn["sampled"][:tokens_left]
        sampled = [
            TokenView(text, token_id, math.exp(logprob))
            for text, token_id, logprob in zip(_token_texts(tokenizer, ids), ids, turn["logprobs"], strict=False)
        ]
        yield TurnView(
            branches_at=turn["kept"] if turn["kept"] < previous_length else None,
            context=tokenizer.decode(turn["added"], skip_special_tokens=False),
            context_tokens=len(turn["added"]),
            sampled=sampled,
        )
        previous_length = turn["kept"] + len(turn["added"]) + len(turn["sampled"])
        tokens_left -= len(ids)


def _token_texts(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[str]:
    """Yield the text of each token.

    A token is decoded together with the one before it, since some tokenizers drop the space at the start of a text.
    """
    for index in range(len(ids)):
        start = max(0, index - 1)
        previous = tokenizer.decode(ids[start:index], skip_special_tokens=False)
        pair = tokenizer.decode(ids[start : index + 1], skip_special_tokens=False)
        if pair.startswith(previous):
            yield pair[len(previous) :]
        else:
            yield tokenizer.decode(ids[index : index + 1], skip_special_tokens=False)


@lru_cache(4)
def _load_tokenizer(file: Path) -> Tokenizer:
    if problem := damage_of(file, None, thorough=False):
        raise Damaged(f"{file} {problem}, so the tokens cannot be shown")
    return Tokenizer.from_file(str(file))
