"""A model's chat template. Rendering probe messages shows how the model ends turns, reasons and calls tools."""

import copy
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from rollyard.chat.encoding import MARK, Encoder
from rollyard.chat.parsers import CALL, END_THINK, PARSERS, THINK, split_reasoning
from rollyard.chat.prompted_tools import TemplateMessage, fold_system, with_prompted_tools, write_call
from rollyard.chat.tool_calls import arguments_or_empty, function_call
from rollyard.config import ToolFormat
from rollyard.errors import InputError, Unavailable
from rollyard.records import Message, ToolSchema

END_REASONING = f"\n{END_THINK}\n\n"
"""The text that goes between a reply's reasoning and its answer."""
_PROBE_USER: TemplateMessage = {"role": "user", "content": "ask"}
_PROBE_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "probe-description",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "key"}}},
    },
}
_PROBE_CALL = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_RENDERER_OPTIONS = ("self", "conversations", "messages")
"""Names that transformers uses to render a template, besides the parameters of `apply_chat_template`."""
_RENDERING_ERRORS = (TemplateError, TypeError, ValueError)
"""What a template raises for messages or variables that it cannot take."""


class Template:
    """Renders conversations in the format that the model was trained on."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        stop: Iterable[int] = (),
        tool_format: ToolFormat = "auto",
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Probe the chat template of a transformers tokenizer.

        `stop` adds the end tokens from the model's generation config. `variables` are passed on to the template.
        """
        self._variables = dict(variables or {})
        if not (tokenizer.chat_template or self._variables.get("chat_template")):
            raise InputError(f"{tokenizer.name_or_path} has no chat template: use the model's instruct or chat version")
        self._tokenizer = tokenizer
        self._model_stop = [*stop, tokenizer.eos_token_id]
        self._tool_format = tool_format
        self.encoder = Encoder(tokenizer.backend_tokenizer)
        self._probe()

    def with_variables(self, variables: Mapping[str, Any]) -> "Template":
        """The template with a request's variables laid over its own."""
        if not variables:
            return self
        options = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, *_RENDERER_OPTIONS}
        if refused := sorted(variables.keys() & options - {"documents"}):
            raise Unavailable(f'"{refused[0]}" is not a template variable: remove it from chat_template_kwargs')
        template = copy.copy(self)
        template._variables = self._variables | self.encoder.escape_special_tokens(dict(variables))
        template._probe()
        return template

    def _probe(self) -> None:
        """Find how the template, with its variables, writes system messages, reasoning, calls and the end of a turn."""
        tool_format = self._tool_format
        self._renders_system = "probe" in self._render_probe([{"role": "system", "content": "probe"}, _PROBE_USER])
        reasoning_reply = {"role": "assistant", "content": "reply", "reasoning_content": "probe"}
        self._renders_reasoning = "probe" in self._render_probe([_PROBE_USER, reasoning_reply])

        native_format = self._detect_call_format()
        self.call_format = tool_format if tool_format in PARSERS else (native_format or "hermes")
        """The name of the parser for this model's tool calls."""
        has_parser = native_format is not None or tool_format in PARSERS
        self.uses_prompted_tools = tool_format == "written" or not has_parser or not self._renders_tools()
        """Whether tools are written into the message text, instead of being passed to the template."""

        finished_turn = self._render_probe([_PROBE_USER, {"role": "assistant", "content": f"reply{MARK}"}])
        self.end_of_turn, _ = self.encoder.tag_at(finished_turn, finished_turn.find(MARK) + 1)
        end_tokens = [*self._model_stop, *self.encoder.encode(self.end_of_turn)]
        self.stop = frozenset(token for token in end_tokens if token is not None)
        """Every token that ends a turn."""

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        marked: Iterable[int] = (),
        *,
        prompt: bool = True,
    ) -> str:
        """Render a conversation to text.

        The messages at the indices in `marked` end in a `MARK`. `prompt` adds the generation prompt for the next reply.
        """
        prepared = [self._to_template_message(message) for message in messages]
        for index in marked:
            content = prepared[index]["content"]
            # The mark goes before any trailing white space, so that the template can still trim that.
            stripped = content.rstrip()
            prepared[index]["content"] = stripped + MARK + content[len(stripped) :]
        tools = self.encoder.escape_special_tokens(tools)
        if self.uses_prompted_tools:
            prepared = with_prompted_tools(prepared, tools, self.call_format)
            tools = []
        if not self._renders_system:
            prepared = fold_system(prepared)
        try:
            return self._apply(prepared, tools, prompt=prompt)
        except _RENDERING_ERRORS as error:
            roles = ", ".join(message["role"] for message in messages)
            raise Unavailable(f"the model's chat template refuses this conversation ({roles}): {error}") from None

    def with_start(self, prompt: str, messages: Sequence[Message], tools: Sequence[ToolSchema], start: str) -> str:
        """The rendered `prompt` of `messages`, changed so that the model goes on from the `start` of its reply.

        The start stays as it is, where a template would trim its white space or close its reasoning.
        """
        start = str(self.encoder.escape_special_tokens(start, "assistant"))
        reasoning, _ = split_reasoning(start)
        if reasoning is not None:
            return prompt + (_without_open_think(start, prompt) if opens_reasoning(prompt) else start)

        # Some templates put text between the generation prompt and the answer, such as an empty `<think>` block.
        # Only the text after the last message changes: a template may write earlier ones differently before a reply.
        last = len(messages) - 1
        prompted = self.render(messages, tools, [last])
        finished = self.render([*messages, {"role": "assistant", "content": ""}], tools, [last, last + 1], prompt=False)
        if prompted.count(MARK) != 1 or finished.count(MARK) != 2:
            raise Unavailable("the model's chat template drops or repeats a message's text, so it cannot be continued")
        _, before_reply = prompted.split(MARK)
        _, before_answer, _ = finished.split(MARK)
        return prompt.removesuffix(before_reply) + before_answer + start

    def begin_call(self, name: str | None) -> str:
        """The text that starts a tool call: up to the tool's name or, if `name` is given, up to its arguments."""
        call = write_call(self.call_format, "\0", {})  # NUL is a placeholder for the name; JSON writes it as \u0000
        if not self.uses_prompted_tools:  # Qwen's and Hermes' own templates put a newline after the tag
            call = call.replace(f"{CALL}{{", f"{CALL}\n{{")
        before_name, _, after_name = call.replace("\\u0000", "\0").partition("\0")
        if not name:
            return before_name
        before_arguments = re.split(r" \{\}|</function>", after_name)[0]
        return f"{before_name}{self.encoder.escape_special_tokens(name)}{before_arguments}"

    def _to_template_message(self, given: Message) -> TemplateMessage:
        """Convert an OpenAI-style message for a template: arguments as a dict, and content always a string."""
        message: TemplateMessage = {key: value for key, value in given.items() if value is not None and value != []}
        message.setdefault("content", "")
        if "tool_calls" in message:
            message["tool_calls"] = [_with_parsed_arguments(call) for call in message["tool_calls"]]
        if "reasoning_content" in message and not self._renders_reasoning:
            message["content"] = f"{THINK}\n{message.pop('reasoning_content')}{END_REASONING}{message['content']}"
        if message["role"] == "assistant" and self._renders_reasoning:
            _, answer = split_reasoning(message["content"])
            if END_THINK in answer:  # in a call's argument, where Qwen's templates would split the content
                message.setdefault("reasoning_content", "")
        return dict(self.encoder.escape_special_tokens(message, message["role"]))

    def _apply(self, messages: Sequence[TemplateMessage], tools: Sequence[ToolSchema], *, prompt: bool) -> str:
        options = {**self._variables, "tools": list(tools) or None, "add_generation_prompt": prompt, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **options))

    def _render_probe(self, messages: Sequence[TemplateMessage], tools: Sequence[ToolSchema] = ()) -> str:
        """Render probe messages, or return "" if the template rejects them."""
        with suppress(*_RENDERING_ERRORS):
            return self._apply(messages, tools, prompt=False)
        return ""

    def _renders_tools(self) -> bool:
        """Whether the template renders tool schemas, and tool results after a reply whose calls are in `content`."""
        result = {"role": "tool", "tool_call_id": "call00001", "name": "probe", "content": "probe-result"}
        text = self._render_probe([_PROBE_USER, {"role": "assistant", "content": "reply"}, result], [_PROBE_TOOL])
        return "probe-description" in text and "probe-result" in text

    def _detect_call_format(self) -> str | None:
        """The name of the parser that can read a tool call rendered by the template, or None."""
        text_reply = {"role": "assistant", "content": MARK}
        call_reply = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
        with_text = self._render_probe([_PROBE_USER, text_reply], [_PROBE_TOOL])
        with_call = self._render_probe([_PROBE_USER, call_reply], [_PROBE_TOOL])

        # The text around the mark is the template's framing of a reply. Without that, the call is what is left.
        head, _, tail = with_text.partition(MARK)
        call_start = len(head) if with_call.startswith(head) else with_call.rfind(_PROBE_USER["content"])
        call_text = with_call[call_start:].removesuffix(tail)

        expected = [function_call("probe", '{"key": "value"}')]
        for name, parse in PARSERS.items():
            _, calls = parse(call_text, [_PROBE_TOOL])
            if calls == expected:
                return name
        return None


def opens_reasoning(prompt: str) -> bool:
    """Whether the model's first token after this prompt is part of its reasoning."""
    return prompt.rstrip().endswith(THINK)


def _without_open_think(start: str, prompt: str) -> str:
    """A reply's start, without the `<think>` and the white space after it that the prompt already ends with."""
    if not start.lstrip().startswith(THINK):
        return start
    _, _, space = prompt.rpartition(THINK)
    return start.lstrip().removeprefix(THINK).removeprefix(space)


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": arguments_or_empty(function["arguments"])}}
