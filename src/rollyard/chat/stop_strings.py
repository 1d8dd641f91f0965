"""Finding the token at which a reply reaches a stop string."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def length_through_stop_string(
    tokens: Sequence[int], stop_strings: Sequence[str], decode: Callable[[Sequence[int]], str]
) -> int | None:
    """The length of the shortest prefix of `tokens` whose text holds a stop string, or None if none does."""

    def has_stop_string(count: int) -> bool:
        text = decode(tokens[:count])
        return any(stop in text for stop in stop_strings)

    if not stop_strings or not has_stop_string(len(tokens)):
        return None
    return bisect_left(range(len(tokens)), True, key=has_stop_string)
