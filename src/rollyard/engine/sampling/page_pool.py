"""The host's record of a paged KV cache: which pages are in use, and which prefixes they hold."""

from collections import OrderedDict, defaultdict
from itertools import count
from typing import NamedTuple

from rollyard.engine.model.paged_attention import SCRATCH

EMPTY_PREFIX = 0
"""The id of the prefix that comes before a sequence's first page."""

PageKey = tuple[int, tuple[int, ...]]
"""The id of the prefix before a page, and the first tokens in the page."""


class CachedPage(NamedTuple):
    """A page whose first `length` slots hold known tokens."""

    page: int
    length: int
    prefix: int
    """The id of the prefix that ends with those tokens."""


class PagePool:
    """Hands out pages, and finds those that hold a prefix already.

    A page that no sequence uses keeps its tokens until it is handed out again, least recently used first.
    """

    def __init__(self, pages: int) -> None:
        self._users = [0] * pages
        self._unused: OrderedDict[int, None] = OrderedDict.fromkeys(page for page in range(pages) if page != SCRATCH)
        self._cached: dict[PageKey, CachedPage] = {}
        self._keys_by_page: defaultdict[int, list[PageKey]] = defaultdict(list)
        self._prefix_ids = count(EMPTY_PREFIX + 1)

    def allocate(self) -> int | None:
        """A page to write to, or None if all are in use."""
        if not self._unused:
            return None
        page = next(iter(self._unused))
        for key in self._keys_by_page.pop(page, ()):
            del self._cached[key]
        self.share(page)
        return page

    def share(self, page: int) -> None:
        self._unused.pop(page, None)
        self._users[page] += 1

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            self._unused[page] = None

    def remember(self, key: PageKey, page: int) -> int:
        """Note that a page holds these tokens. Returns the id of the prefix that ends with them."""
        if key not in self._cached:
            self._cached[key] = CachedPage(page, len(key[1]), next(self._prefix_ids))
            self._keys_by_page[page].append(key)
        return self._cached[key].prefix

    def longest_match(self, key: PageKey) -> CachedPage | None:
        """The page that is known to hold the most of these tokens, from the first on."""
        prefix, tokens = key
        candidates = (self._cached.get((prefix, tokens[:length])) for length in range(len(tokens), 0, -1))
        return next(filter(None, candidates), None)
