"""The page on which a person plays an episode of a deployed version."""

import json

from rollyard.base.json_schemas import JsonSchema
from rollyard.chat.tool_calls import function_call
from rollyard.control import versions
from rollyard.control.operation import Number
from rollyard.errors import Conflict
from rollyard.records import ToolSchema
from rollyard.server.dashboard.pages.request import PageRequest, View, view
from rollyard.store.episode_format import stored


async def start_play(request: PageRequest) -> str:
    project = request.param("project")
    request.caller.require(project, write=True)
    version = await request.control.call(
        versions.get_version, project, request.param("name"), request.param("version", Number)
    )
    task = request.param("task", Number) or 0
    seed = request.param("seed", Number) or 0
    play = request.plays.start(request.caller, str(version), task, seed, held_out=bool(request.param("held_out", bool)))
    await play.wait_for_environment()
    return f"/play/{play.id}"


async def show_play(request: PageRequest) -> View:
    play = request.plays.find(request.caller, request.param("play"))
    tools = [(tool["function"], _blank_arguments(tool)) for tool in play.request.tools]
    return view("play", play=play, tools=tools, episode=stored(play.episode) if play.episode else None)


async def send_reply(request: PageRequest) -> str:
    """Answer with a text, or with a call. As for a model, malformed arguments are the environment's to refuse."""
    play = request.plays.find(request.caller, request.param("play"))
    if not play.is_waiting_for_reply or (request.param("turn", Number) or 0) != play.turn:
        raise Conflict(
            "that turn has been answered already, or the episode has ended: go back, and load the page again"
        )
    text = request.form.get("text", "").replace("\r\n", "\n")  # a form sends its line breaks as CRLF
    if tool := request.param("tool"):
        play.answer("", [function_call(tool, text)])
    else:
        play.answer(text, [])
    await play.wait_for_environment()
    return f"/play/{play.id}#end"


async def end_play(request: PageRequest) -> str:
    play = request.plays.find(request.caller, request.param("play"))
    await play.end()
    return f"/play/{play.id}"


def _blank_arguments(tool: ToolSchema) -> str:
    """Arguments of the right shape, for a person to fill in."""
    example = JsonSchema(tool["function"].get("parameters", {})).example_object()
    return json.dumps(example, ensure_ascii=False)
