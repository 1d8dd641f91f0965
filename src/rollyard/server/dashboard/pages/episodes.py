"""The pages that show what a run played, or was shown: its episodes, their tokens, and its demonstrations."""

from itertools import islice
from typing import Any, Literal, get_args

from rollyard.control import results
from rollyard.control.operation import Number, paginate, threaded
from rollyard.control.results import EpisodeOrder
from rollyard.errors import NotFound
from rollyard.records import Fate, Outcome, Run
from rollyard.server.dashboard import tokens
from rollyard.server.dashboard.histograms import Bin, histogram
from rollyard.server.dashboard.pages.request import PAGE_SIZE, PageRequest, View
from rollyard.server.dashboard.pages.run_header import run_view
from rollyard.store.damage import ALL_STEPS, episode_damage
from rollyard.store.episodes import file_name
from rollyard.store.files import Damaged, decode
from rollyard.store.runs import RunFolder

_MAX_GROUP_EPISODES = 32
_DEMONSTRATIONS_PER_PAGE = 12

TaskSplit = Literal["training", "held-out"]


async def list_episodes(request: PageRequest) -> View:
    run, folder = await request.find_run()
    filter_types = {"step": Number, "outcome": Outcome, "fate": Fate, "min_reward": float, "max_reward": float}
    filters = {name: request.param(name, annotation) for name, annotation in filter_types.items()}
    filters["env"] = request.param("env")
    kind = request.param("kind", TaskSplit)
    order: EpisodeOrder = request.param("order", EpisodeOrder) or "played"
    if order != "played" and filters["step"] is None and run.method != "eval":  # sorting reads all that it sorts
        evaluated_steps = [report.step for report in run.evals if report.episodes]
        is_held_out = kind == "held-out" or run.method == "sft"
        filters["step"] = evaluated_steps[-1] if is_held_out and evaluated_steps else run.step
    page = await request.control.call(
        results.list_episodes,
        run.id,
        **filters,
        cursor=request.param("cursor"),
        limit=PAGE_SIZE,
        held_out=kind == "held-out" if kind else None,
        order=order,
    )
    has_spread = filters["step"] and kind != "held-out"
    return await run_view(
        request,
        "episodes",
        run,
        episodes=page.items,
        damaged=page.damaged,
        next_page_url=request.next_page_url(page),
        filters=filters | {"kind": kind, "order": order},
        outcomes=get_args(Outcome),
        fates=get_args(Fate),
        bins=await _spread_of_step(folder, filters["step"]) if has_spread else [],
    )


@threaded
def _spread_of_step(folder: RunFolder, step: int) -> list[Bin]:
    episodes = (episode for episode in folder.episodes.of_file(file_name(step)) if episode["fate"] != "stale")
    return histogram([episode["reward"] for episode in episodes if episode["reward"] is not None])


async def show_group(request: PageRequest) -> View:
    """Show an episode beside the others of its group. Of a large group, show a slice that includes the episode."""
    run, _, group, episode = await find_episode(request, request.param("run"), request.param("episode"))
    start = max(0, group.index(episode) + 1 - _MAX_GROUP_EPISODES)
    shown = group[start : start + _MAX_GROUP_EPISODES]
    return await run_view(request, "group", run, group=shown, group_size=len(group), episode=episode)


async def show_tokens(request: PageRequest) -> View:
    run, folder, _, episode = await find_episode(request, request.param("run"), request.param("episode"))
    if run.method == "eval":
        raise NotFound("an evaluation that stands alone keeps no token ids")
    start = request.param("start", Number) or 0
    turns = await threaded(list)(tokens.turn_views(episode, folder.tokenizer, start))  # decoded off the event loop
    total = sum(len(turn.get("sampled", ())) for turn in episode["turns"])
    return await run_view(
        request, "tokens", run, episode=episode, turns=turns, start=start, total=total, page_size=tokens.PAGE_TOKENS
    )


async def list_demonstrations(request: PageRequest) -> View:
    run, folder = await request.find_run()
    if run.method != "sft":
        raise NotFound(f"{run.id} did not learn from demonstrations")
    start = request.param("cursor", Number) or 0
    rows = await _demonstrations(folder, start)
    page = paginate(rows, _DEMONSTRATIONS_PER_PAGE, lambda _: start + _DEMONSTRATIONS_PER_PAGE)
    return await run_view(request, "demonstrations", run, rows=page.items, next_page_url=request.next_page_url(page))


@threaded
def _demonstrations(folder: RunFolder, start: int) -> list[dict[str, Any]]:
    """A page of a run's demonstrations, and one more if there is one."""
    if problem := folder.input_damage(thorough=False).get(folder.demonstrations.name):
        raise Damaged(f"{folder.demonstrations} {problem}")
    with folder.demonstrations.open("rb") as file:
        lines = islice(file, start, start + _DEMONSTRATIONS_PER_PAGE + 1)
        return [decode(line, folder.demonstrations) for line in lines]


async def find_episode(
    request: PageRequest, run_name: str, episode_id: str
) -> tuple[Run, RunFolder, list[dict[str, Any]], dict[str, Any]]:
    """Return a run, its folder, the group that an episode is in, and that episode."""
    run, folder = await request.find_run(run_name)
    group = await threaded(folder.episodes.group_of)(episode_id)
    for episode in group:
        if episode["id"] == episode_id:
            return run, folder, group, episode
    damaged = [damage for damage in await damage_at(run, folder) if episode_id.partition(":")[0] in damage]
    raise NotFound("; ".join([f'run {run.id} has no episode "{episode_id}"', *damaged]))


@threaded
def damage_at(run: Run, folder: RunFolder, step: int | None = None) -> list[str]:
    """What is wrong with the episodes of one step, or of all."""
    return episode_damage(folder, run, folder.metrics(), ALL_STEPS if step is None else [step])
