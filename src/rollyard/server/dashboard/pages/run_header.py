"""The heading that all pages of a run share: why it is in its state, and what can be done with it."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple

from rollyard.control import admission, run_index
from rollyard.control.operation import Caller, threaded
from rollyard.errors import RollyardError
from rollyard.records import LIVE_STATES, Run
from rollyard.server.dashboard.pages.request import PageRequest, View, view
from rollyard.store.runs import RunFolder
from rollyard.store.verification import TO_RESUME, damage_to


class HeaderAction(NamedTuple):
    """What the heading offers: a button, a command to type in its place, or a text that says why there is neither."""

    kind: Literal["stop", "resume", "extend", "command", "text"]
    text: str = ""


async def run_view(request: PageRequest, template: str, run: Run, **values: Any) -> View:
    """A view of a template that extends `run_base.html`."""
    action = await _action(request.caller, run) if request.caller.write else None
    waiting = await _why_queued(request.caller, run) if run.state == "queued" else None
    return view(template, run=run, action=action, waiting=waiting, **values)


@threaded
def _action(caller: Caller, run: Run) -> HeaderAction | None:
    folder = RunFolder(run.id)
    if run.state in LIVE_STATES:
        return None if folder.stop_request.exists() else HeaderAction("stop")
    if run.method == "eval":
        hint = f"To go on, repeat its command with --resume {run.id}"
        return HeaderAction("text", hint) if run.state != "completed" else None

    is_at_end = run.state == "completed" and run.step >= run.max_steps
    try:
        settings = folder.settings()
        admission.check_resumable(Caller(projects=caller.projects), settings)
    except RollyardError as error:
        return None if is_at_end else HeaderAction("text", f"It cannot be resumed: {error}")
    last_step = max(folder.expected_checkpoints(), default=0)
    if last_step and damage_to(TO_RESUME, folder.checkpoint_damage(last_step)):
        return HeaderAction("text", f"Its last checkpoint is damaged: `rollyard runs resume {run.id}` offers another")
    with suppress(RollyardError):  # the server has fewer rights than the owner of its machine
        admission.check_resumable(caller, settings)
        return HeaderAction("extend" if is_at_end else "resume")
    more_steps = " --max-steps N" if is_at_end else ""
    return HeaderAction("command", f"rollyard runs resume {run.id}{more_steps}")


@threaded
def _why_queued(caller: Caller, run: Run) -> str:
    if caller.projects:  # the counts would tell of other projects
        return "It is waiting for one of the server's slots."
    live = run_index.refresh()
    running = sum(other.state == "running" for other in live)
    queue = [other.id for other in live if other.state == "queued"]
    ahead = queue.index(run.id) if run.id in queue else 0
    return f"It is waiting for one of the server's slots, with {running} running and {ahead} ahead of it in the queue."
