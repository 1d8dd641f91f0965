"""Operations that read and delete parameter searches. All searches belong to the default project."""

import logging
from dataclasses import replace

from rollyard.control.names import DEFAULT_PROJECT
from rollyard.control.operation import Caller, Limit, Page, Text, operation, paginate, threaded
from rollyard.errors import NotFound
from rollyard.store.files import Damaged
from rollyard.store.searches import Search, SearchFolder

log = logging.getLogger(__name__)


@operation("GET", "/searches")
@threaded
def list_searches(caller: Caller, cursor: Text | None = None, limit: Limit = 100) -> Page[Search]:
    """List searches, newest first. Each has its best trial, but not its list of trials."""
    ids = (id for id in SearchFolder.ids() if caller.can_read(DEFAULT_PROJECT) and (not cursor or id < cursor))
    page = paginate(ids, limit, str)
    searches = []
    for id in page.items:
        try:
            searches.append(replace(SearchFolder(id).read(), trials=[]))
        except Damaged as error:
            log.warning("Search %s is left out: %s", id, error)
    return Page(searches, page.next)


@operation("GET", "/searches/{id}")
@threaded
def get_search(caller: Caller, id: Text) -> Search:
    """Get a search, with all its trials."""
    return _find(caller, id).read()


@operation("DELETE", "/searches/{id}")
@threaded
def delete_search(caller: Caller, id: Text) -> str:
    """Delete a search that is not running, and return its id. The runs of its trials stay."""
    caller.require(DEFAULT_PROJECT, write=True)
    _find(caller, id).delete()
    return id


def _find(caller: Caller, id: str) -> SearchFolder:
    if not caller.can_read(DEFAULT_PROJECT) or id not in SearchFolder.ids():
        raise NotFound(f'there is no search "{id}"')
    return SearchFolder(id)
