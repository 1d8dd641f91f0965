"""Comparing the starts of sequences."""

import operator
from collections.abc import Iterable
from itertools import takewhile


def common_prefix_length(one: Iterable[object], other: Iterable[object]) -> int:
    """The length of the longest common prefix."""
    return sum(takewhile(bool, map(operator.eq, one, other)))
