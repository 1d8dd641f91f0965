"""The pages of parameter searches."""

from typing import Any

from rollyard.base.numbers import NumberFormat
from rollyard.control import searches
from rollyard.control.search_charts import search_charts
from rollyard.server.dashboard.pages.request import PAGE_SIZE, PageRequest, View, view
from rollyard.store.searches import Search


async def list_searches(request: PageRequest) -> View:
    page = await request.control.call(searches.list_searches, request.param("cursor"), PAGE_SIZE)
    with_trials = [await request.control.call(searches.get_search, search.id) for search in page.items]
    return view(
        "searches", searches=[(each, _formats(each)) for each in with_trials], next_page_url=request.next_page_url(page)
    )


async def show_search(request: PageRequest) -> View:
    search = await request.control.call(searches.get_search, request.param("id"))
    return view("search", search=search, formats=_formats(search), charts=search_charts(search) if search.best else [])


def _formats(search: Search) -> dict[str, Any]:
    """The formats that tell a search's trials apart: for the reward, and for each parameter and metric."""
    trials = search.trials
    return {
        "reward": NumberFormat(trial.reward for trial in trials),
        "params": {name: NumberFormat(trial.params.get(name) for trial in trials) for name in search.params},
        "metrics": {name: NumberFormat(trial.metrics[name] for trial in trials) for name in search.metrics},
    }
