"""Finding out what a chat template can render, and in which format, by rendering probe messages."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from rollyard.chat.encoding import MARK
from rollyard.chat.formats import FORMATS, V1_FORMATS
from rollyard.chat.prompted_tools import TemplateMessage
from rollyard.chat.reasoning import END_THINK, THINK_TAGS, Channels, ReasoningSyntax
from rollyard.chat.renderer import Renderer
from rollyard.chat.tool_calls import arguments_or_empty
from rollyard.records import ToolSchema

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SYSTEM: TemplateMessage = {"role": "system", "content": "probe-system"}
_SECOND_SYSTEM: TemplateMessage = {"role": "system", "content": "probe-second"}
_USER: TemplateMessage = {"role": "user", "content": "probe-task"}
_REPLY: TemplateMessage = {"role": "assistant", "content": "probe-reply"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": "probe-value"}}}
_CALL_REPLY: TemplateMessage = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: TemplateMessage = {"role": "tool", "tool_call_id": "call00001", "name": "probe", "content": "probe-result"}
_TOOLS: list[ToolSchema] = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": "probe-description",
            "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "key"}}},
        },
    }
]


@dataclass(frozen=True)
class Traits:
    """What a chat template does with each kind of message."""

    renderer: Renderer
    renders_task: bool
    """False if it leaves out the text of a user's message."""
    renders_system: bool
    renders_two_systems: bool
    renders_late_system: bool
    """Whether a system message may come after other messages."""
    format_name: str | None
    """The name of its format of calls, or None if that is not known."""
    renders_schemas: bool
    renders_calls: bool
    """Whether it renders a reply's `tool_calls` in that format, and their results."""
    renders_prose_with_calls: bool
    """Whether a reply with `tool_calls` may also have reasoning and content, and keeps them in its own turn."""
    renders_empty_content: bool
    """Whether it writes something for the empty content of a reply with `tool_calls`."""
    renders_results_after_text: bool
    """Whether it renders a result after a reply whose calls are in its content."""
    reasoning: ReasoningSyntax
    reasoning_key: str | None
    """The key of a message from which it takes reasoning. With none, reasoning goes in the content."""
    finished_turn: str
    """A rendered exchange with `MARK` after the reply's content. The template's end of a turn follows the mark."""


def probe(renderer: Renderer, added_tokens: Collection[str]) -> Traits:
    """Find the traits of a template. `added_tokens` are the tags that its tokenizer has tokens for."""
    with_parts = replace(renderer, takes_parts=True)
    if not _shows_task(renderer.attempt(_USER)) and _shows_task(with_parts.attempt(_USER)):
        renderer = with_parts
    renderer, rendered_format = _rendered_call_format(renderer)
    render = renderer.attempt

    with_system = render(_SYSTEM, _USER)
    text_round = render(_USER, _REPLY, _RESULT, tools=_TOOLS)
    call_round = render(_USER, _CALL_REPLY, _RESULT, tools=_TOOLS, prompt=True)
    renders_results_after_text = "probe-result" in text_round
    format_name = rendered_format
    if renders_results_after_text and "probe-value" not in call_round and not rendered_format:
        format_name = _detect_format_from_vocabulary(added_tokens)

    reasoning_key, with_reasoning = _render_reasoning(renderer)
    return Traits(
        renderer,
        renders_task=all(_shows_task(text) for text in (render(_USER), with_system) if text),
        renders_system="probe-system" in with_system,
        renders_two_systems=_has_both_systems(render(_SYSTEM, _SECOND_SYSTEM, _USER)),
        renders_late_system=_has_both_systems(render(_SYSTEM, _USER, _REPLY, _SECOND_SYSTEM, _USER)),
        format_name=format_name,
        renders_schemas="probe-description" in text_round + call_round,
        renders_calls=rendered_format is not None and "probe-result" in call_round,
        renders_prose_with_calls=_renders_prose_with_calls(renderer, reasoning_key),
        renders_empty_content=_renders_empty_content(renderer, call_round),
        renders_results_after_text=renders_results_after_text,
        reasoning=_reasoning_syntax(format_name, added_tokens, with_reasoning),
        reasoning_key=reasoning_key,
        finished_turn=render(_USER, {"role": "assistant", "content": f"probe-reply{MARK}"}),
    )


def _shows_task(text: str) -> bool:
    return "probe-task" in text.lower()


def _has_both_systems(text: str) -> bool:
    return "probe-system" in text and "probe-second" in text


def _rendered_call_format(renderer: Renderer) -> tuple[Renderer, str | None]:
    """The format whose parser reads a call that the template has rendered, and the renderer with which it did."""
    with_call = renderer.attempt(_USER, _CALL_REPLY, tools=_TOOLS)
    if name := _detect_by_parsing_reply(renderer, with_call) or _detect_by_finding_call(with_call):
        return renderer, name
    with_json = replace(renderer, takes_json_arguments=True)
    if name := _detect_by_finding_call(with_json.attempt(_USER, _CALL_REPLY, tools=_TOOLS)):
        return with_json, name
    return renderer, None


def _detect_by_parsing_reply(renderer: Renderer, with_call: str) -> str | None:
    """The first of the `V1_FORMATS` that can read the whole rendered reply."""
    # The text around the mark is the template's framing of a reply. Without that, the call is what is left.
    with_text = renderer.attempt(_USER, {"role": "assistant", "content": MARK}, tools=_TOOLS)
    head, _, tail = with_text.partition(MARK)
    call_start = len(head) if with_call.startswith(head) else with_call.rfind(_USER["content"])
    call_text = with_call[call_start:].removesuffix(tail)
    return next((name for name in V1_FORMATS if _reads_probe_call(name, call_text)), None)


def _detect_by_finding_call(with_call: str) -> str | None:
    """The first of the other formats that finds its own tags around the rendered call, and can read that call."""
    position = with_call.find("probe-value")
    if position < 0:
        return None
    for name, call_format in FORMATS.items():
        if name in V1_FORMATS:
            continue
        span = call_format.find_rendered_calls(with_call, position, position)
        if span and _reads_probe_call(name, with_call[slice(*span)]):
            return name
    return None


def _reads_probe_call(name: str, text: str) -> bool:
    _, calls = FORMATS[name].parse(text, _TOOLS)
    parsed = [(call["name"], arguments_or_empty(call["arguments"])) for call in calls]
    return parsed == [("probe", {"key": "probe-value"})]


def _detect_format_from_vocabulary(added_tokens: Collection[str]) -> str | None:
    """The format of a model whose template renders results but no calls, as the first ones of LFM2 and DeepSeek do."""
    for name in ("lfm2", "deepseek_v3"):  # a format that is named here must have `special_tokens`
        if all(tag in added_tokens for tag in FORMATS[name].special_tokens):
            return name
    return None


def _render_reasoning(renderer: Renderer) -> tuple[str | None, str]:
    """The key from which a template takes reasoning, and a reply that it has rendered with some."""
    for reply in (_REPLY, _CALL_REPLY):  # Gemma 4's earlier templates render it only before calls
        for key in _REASONING_KEYS:
            text = renderer.attempt(_USER, reply | {key: "probe-reasoning"})
            if "probe-reasoning" in text:
                return key, text
    return None, ""


def _reasoning_syntax(format_name: str | None, added_tokens: Collection[str], with_reasoning: str) -> ReasoningSyntax:
    syntax = FORMATS[format_name].reasoning_syntax if format_name else THINK_TAGS
    is_used = isinstance(syntax, Channels) or syntax.closing in added_tokens or syntax.closing in with_reasoning
    if is_used and syntax != THINK_TAGS:
        return syntax
    end = re.search(rf"probe-reasoning(\s*{END_THINK}\s*)probe-reply", with_reasoning)
    return replace(THINK_TAGS, after_reasoning=end[1]) if end else THINK_TAGS


def _renders_prose_with_calls(renderer: Renderer, reasoning_key: str | None) -> bool:
    reply = _CALL_REPLY | {"content": "probe-reply", reasoning_key or "reasoning_content": "probe-reasoning"}
    return "probe-reply" in renderer.attempt(_USER, reply, _RESULT, tools=_TOOLS).partition("probe-result")[0]


def _renders_empty_content(renderer: Renderer, call_round: str) -> bool:
    reply = {"role": "assistant", "tool_calls": [_CALL]}
    without_content = renderer.attempt(_USER, reply, _RESULT, tools=_TOOLS, prompt=True)
    before, _, after = without_content.partition("probe-value")
    return bool(after) and call_round.endswith(after) and len(before) < call_round.find("probe-value")
