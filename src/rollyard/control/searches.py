"""Reading the searches of this home. They belong to the default project."""

from dataclasses import replace

from rollyard.control.names import DEFAULT_PROJECT
from rollyard.control.operation import Caller, Limit, Page, Text, operation, page, threaded
from rollyard.errors import NotFound
from rollyard.store.searches import Search, SearchFolder


@operation("GET", "/searches")
@threaded
def list_searches(caller: Caller, cursor: Text | None = None, limit: Limit = 100) -> Page[Search]:
    """Newest first, each with its best trial and no others."""
    ids = (id for id in SearchFolder.ids() if caller.sees(DEFAULT_PROJECT) and (not cursor or id < cursor))
    found = page(ids, limit, str)
    return Page([replace(SearchFolder(id).read(), trials=[]) for id in found.items], found.next)


@operation("GET", "/searches/{id}")
@threaded
def get_search(caller: Caller, id: Text) -> Search:
    if not caller.sees(DEFAULT_PROJECT) or id not in SearchFolder.ids():
        raise NotFound(f'there is no search "{id}"')
    return SearchFolder(id).read()
