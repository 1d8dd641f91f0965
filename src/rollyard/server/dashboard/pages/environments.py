"""The pages of deployed environments."""

from rollyard.control import leases, runs, versions
from rollyard.control.operation import Number
from rollyard.server.dashboard.pages.request import PAGE_SIZE, PageRequest, View, view

_MAX_LEASES = 200
_MAX_RECENT_RUNS = 10


async def list_environments(request: PageRequest) -> View:
    page = await request.control.call(versions.list_environments, cursor=request.param("cursor"), limit=PAGE_SIZE)
    lease_page = await request.control.call(leases.list_leases, limit=_MAX_LEASES)
    return view("environments", environments=page.items, next_page_url=request.next_page_url(page), leases=lease_page)


async def show_environment(request: PageRequest) -> View:
    project = request.param("project")
    name = request.param("name")
    page = await request.control.call(versions.list_versions, project, name, request.param("cursor", Number), PAGE_SIZE)
    recent_runs = await request.control.call(runs.list_runs, env=f"{project}/{name}", limit=_MAX_RECENT_RUNS)
    evaluations = await request.control.call(
        runs.list_runs, env=f"{project}/{name}", limit=_MAX_RECENT_RUNS, evaluations=True
    )
    return view(
        "environment",
        name=f"{project}/{name}",
        versions=page.items,
        next_page_url=request.next_page_url(page),
        runs=recent_runs,
        evaluations=evaluations,
    )
