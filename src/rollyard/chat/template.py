"""A model's chat template: it renders conversations, and knows how the model ends turns, reasons and calls tools."""

import copy
import inspect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from rollyard.chat.call_tags import CALL
from rollyard.chat.encoding import MARK, SLOT, Encoder
from rollyard.chat.formats import DETECTED_BY, FORMATS, NAME_PLACEHOLDER, V1_FORMATS
from rollyard.chat.probing import probe
from rollyard.chat.prompted_tools import TemplateMessage, with_prompted_results, with_prompted_schemas
from rollyard.chat.reasoning import END_THINK, Channels, split_reasoning
from rollyard.chat.renderer import RENDERING_ERRORS, Renderer
from rollyard.chat.replies import ReplySyntax
from rollyard.chat.system_messages import fold_system, join_leading_system, move_system_first
from rollyard.chat.tool_calls import arguments_or_empty
from rollyard.config import ToolFormat
from rollyard.errors import InputError, Unavailable
from rollyard.records import Message, ToolCall, ToolSchema

_RENDERER_OPTIONS = ("self", "conversations", "messages")
"""Names that transformers uses to render a template, besides the parameters of `apply_chat_template`."""


class SampledReply(Message):
    """A reply whose calls stay in `content` as the model wrote them, since a malformed one could not be rebuilt."""

    calls_in_content: list[ToolCall]
    """Those calls, parsed."""


class _CallRendering(Enum):
    """How a reply's tool calls reach the chat template. A reply that the model sampled must keep its exact text."""

    AS_GIVEN = auto()
    """A sampled reply's calls stay in its content. Any other reply's are passed as `tool_calls`."""
    PLACEHOLDERS = auto()
    """The template shows a result only after `tool_calls`. So a sampled reply is rendered with placeholder calls, which
    are then replaced by its text."""
    CONTENT_ONLY = auto()
    """The template ignores `tool_calls`, so every reply's calls are written into its content."""
    PROMPTED = auto()
    """The template is told nothing of tools: Rollyard writes schemas, calls and results into the messages' text."""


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
        source = str(self._variables.get("chat_template") or tokenizer.chat_template)
        self.encoder = self.encoder.with_control_tags(source + "".join(self.syntax.special_tokens))
        if self.syntax.calls_are_messages and self.format_name != self._traits.format_name:
            raise InputError(
                f'sampling.tool_format "{tool_format}" needs a chat template that writes it, and that of '
                f'{tokenizer.name_or_path} does not: use "auto"'
            )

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

    def describe_tool_format(self) -> str:
        """The format of calls that was chosen, and how much of the tools is prompted."""
        if self.uses_prompted_tools:
            return f"{self.format_name}, with prompted tools"
        return self.format_name if self._traits.renders_schemas else f"{self.format_name}, with prompted schemas"

    def _probe(self) -> None:
        """Find what the template does with its variables, and choose the format of calls and the end tokens."""
        traits = probe(Renderer(self._tokenizer, self._variables), self.encoder.tags)
        self._traits = traits
        chosen_format = self._named_or_detected_format()
        self.format_name = chosen_format or "hermes"
        """The name of the format of this model's tool calls."""
        self._call_rendering = self._choose_call_rendering(chosen_format)
        self.syntax = ReplySyntax(traits.reasoning, FORMATS[self.format_name])

        end_of_turn_tokens = FORMATS[traits.format_name].end_of_turn_tokens if traits.format_name else ()
        self.end_of_turn_tokens = end_of_turn_tokens if self.encoder.tags.issuperset(end_of_turn_tokens) else ()
        """The tags that end a turn with calls and a turn without. Empty if it does not matter which token ends one."""
        rendered_end, _ = self.end_of_reply(traits.finished_turn, traits.finished_turn.find(MARK) + 1)
        self.end_of_turn = rendered_end or "".join(self.end_of_turn_tokens[1:])
        end_tokens = [*self._model_stop, *self.encoder.encode("".join([self.end_of_turn, *self.end_of_turn_tokens]))]
        self.stop = frozenset(token for token in end_tokens if token is not None)
        """Every token that ends a turn."""

    def _named_or_detected_format(self) -> str | None:
        """The format that the `tool_format` setting names, or else the detected one if that setting allows it."""
        detected = self._traits.format_name
        if self._tool_format in FORMATS:
            return self._tool_format
        return detected if detected and detected in DETECTED_BY[self._tool_format] else None

    def _choose_call_rendering(self, chosen_format: str | None) -> _CallRendering:
        traits = self._traits
        if self._tool_format == "written" or chosen_format is None:
            return _CallRendering.PROMPTED
        if chosen_format in V1_FORMATS or chosen_format != traits.format_name:
            renders_tools = traits.renders_schemas and traits.renders_results_after_text
            return _CallRendering.AS_GIVEN if renders_tools else _CallRendering.PROMPTED
        if traits.renders_calls:
            return _CallRendering.PLACEHOLDERS
        return _CallRendering.CONTENT_ONLY if traits.renders_results_after_text else _CallRendering.PROMPTED

    @property
    def uses_prompted_tools(self) -> bool:
        return self._call_rendering is _CallRendering.PROMPTED

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema],
        mark_ends_of: Collection[int] = (),
        *,
        prompt: bool = True,
    ) -> str:
        """Render a conversation to text.

        A `MARK`, a character that shows where a message's text ends, is put after each message whose index is in
        `mark_ends_of`. `prompt` adds the generation prompt for the next reply.
        """
        if not self._traits.renders_task:
            raise Unavailable("the model's chat template leaves out the user's message, so the model would see no task")
        prepared = []
        bodies: dict[str, str] = {}
        for index, given in enumerate(messages):
            message = self._to_template_message(given, is_marked=index in mark_ends_of)
            if calls := message.pop("calls_in_content", None):
                slot = f"{SLOT}{index}{SLOT}"
                bodies[slot] = message["content"]
                message |= {"content": "", "tool_calls": [_placeholder_call(call, slot) for call in calls]}
            prepared.append(self._with_reasoning_placed(message))
        try:
            text = self._apply(prepared, self.encoder.escape_special_tokens(tools), prompt=prompt)
        except RENDERING_ERRORS as error:
            roles = ", ".join(message["role"] for message in messages)
            raise Unavailable(f"the model's chat template refuses this conversation ({roles}): {error}") from None
        for slot, body in bodies.items():
            text = self._with_placeholders_replaced(text, slot, body)
        return text

    def with_prefill(self, prompt: str, messages: Sequence[Message], tools: Sequence[ToolSchema], prefill: str) -> str:
        """The rendered `prompt` of `messages`, changed so that the model goes on from `prefill`.

        The prefill stays as it is, where a template would trim its white space or close its reasoning.
        """
        prefill = self.encoder.escape_reply(prefill, self.syntax.special_tokens)
        if not self.syntax.begins_with_answer(prefill):
            if self.syntax.opens_reasoning(prompt):
                prefill = _without_opening(prefill, prompt, self.syntax.reasoning.opening)
            return prompt + prefill

        # Some templates put text between the generation prompt and the answer, such as an empty `<think>` block.
        # Only the text after the last message changes: a template may write earlier ones differently before a reply.
        last = len(messages) - 1
        prompted = self.render(messages, tools, [last])
        finished = self.render([*messages, {"role": "assistant", "content": ""}], tools, [last, last + 1], prompt=False)
        if prompted.count(MARK) != 1 or finished.count(MARK) != 2:
            raise Unavailable("the model's chat template drops or repeats a message's text, so it cannot be continued")
        _, before_reply = prompted.split(MARK)
        _, before_answer, _ = finished.split(MARK)
        return prompt.removesuffix(before_reply) + before_answer + prefill

    def begin_call(self, name: str | None) -> str:
        """The text that starts a tool call: up to the tool's name or, if `name` is given, up to its arguments."""
        beginning = self.syntax.calls.call_prefill
        if not self.uses_prompted_tools:  # Qwen's and Hermes' own templates put a newline after the tag
            beginning = beginning.replace(f"{CALL}{{", f"{CALL}\n{{")
        if not name:
            return beginning.partition(NAME_PLACEHOLDER)[0]
        return beginning.replace(NAME_PLACEHOLDER, self.encoder.escape_special_tokens(name))

    def end_of_reply(self, text: str, position: int) -> tuple[str, int]:
        """The tag that ends the turn whose text ends at `position`, and where it ends. With none, "" and `position`."""
        syntax = self._traits.reasoning
        if isinstance(syntax, Channels) and syntax.ends_last_message and text.startswith(syntax.message_end, position):
            position += len(syntax.message_end)
        return self.encoder.tag_at(text, position)

    def _to_template_message(self, given: Message, *, is_marked: bool) -> TemplateMessage:
        """Convert an OpenAI-style message for a template: escaped, with arguments as a dict and content as text."""
        message: TemplateMessage = {key: value for key, value in given.items() if value is not None and value != []}
        content = message.pop("content", "")
        if "tool_calls" in message:
            message["tool_calls"] = [_with_parsed_arguments(call) for call in message["tool_calls"]]
        if message["role"] == "assistant":
            message = self._to_template_reply(message, content, was_sampled="calls_in_content" in given)
        else:
            message = self.encoder.escape_special_tokens(message | {"content": content}, message["role"])
        if is_marked:
            # The mark goes before any trailing white space, so that the template can still trim that.
            stripped = message["content"].rstrip()
            message["content"] = stripped + MARK + message["content"][len(stripped) :]
        return message

    def _to_template_reply(self, message: TemplateMessage, content: str, *, was_sampled: bool) -> TemplateMessage:
        """An escaped reply. It has `calls_in_content` only if the template must also be given them as `tool_calls`."""
        if not (was_sampled or self.syntax.uses_think_tags or "reasoning_content" in message):
            reasoning, answer = split_reasoning(content)
            if reasoning is not None:
                message["reasoning_content"] = reasoning
                content = answer
        special_tokens = (
            self.syntax.body_special_tokens if "calls_in_content" in message else self.syntax.calls.special_tokens
        )
        reply: TemplateMessage = self.encoder.escape_special_tokens(message, "assistant")
        reply["content"] = self.encoder.escape_reply(content, special_tokens)
        if "tool_calls" in reply and not self._can_render_calls(reply):
            calls = reply.pop("tool_calls")
            reply["content"] = self.syntax.write_body(reply["content"], [call["function"] for call in calls])
            reply["calls_in_content"] = calls
        if self._call_rendering is not _CallRendering.PLACEHOLDERS:
            reply.pop("calls_in_content", None)
        return reply

    def _can_render_calls(self, reply: TemplateMessage) -> bool:
        """Whether the template can be left to write the `tool_calls` of a reply that was not sampled."""
        if self._call_rendering is _CallRendering.PLACEHOLDERS:
            return self._traits.renders_prose_with_calls or not reply["content"]
        return self._call_rendering is _CallRendering.AS_GIVEN

    def _with_reasoning_placed(self, message: TemplateMessage) -> TemplateMessage:
        """The message with its reasoning under the key that the template reads, or else at the start of its content."""
        key = self._traits.reasoning_key
        reasoning = message.pop("reasoning_content", None)
        if key and reasoning is not None:
            message[key] = reasoning
        elif reasoning is not None:
            syntax = self.syntax.reasoning
            message["content"] = syntax.before_reasoning + reasoning + syntax.after_reasoning + message["content"]
        elif key and message["role"] == "assistant" and END_THINK in split_reasoning(message["content"])[1]:
            message[key] = ""  # the tag is in a call's argument, where Qwen's templates would split the content
        if self._traits.renders_empty_content and "tool_calls" in message and not message["content"]:
            del message["content"]
        return message

    def _apply(self, messages: Sequence[TemplateMessage], tools: Sequence[ToolSchema], *, prompt: bool) -> str:
        """Render escaped messages and tools, after writing into the messages what the template would leave out."""
        traits = self._traits

        def apply(messages: Sequence[TemplateMessage], tools: Sequence[ToolSchema]) -> str:
            if not traits.renders_system:
                messages = fold_system(messages)
            return traits.renderer.apply(messages, tools, prompt=prompt)

        if not traits.renders_late_system:
            messages = move_system_first(messages)
        if not traits.renders_two_systems:
            messages = join_leading_system(messages)
        if self.uses_prompted_tools:
            messages = with_prompted_results(messages)
        elif not tools:
            return apply(messages, [])
        elif traits.renders_schemas:
            with suppress(*RENDERING_ERRORS):  # gpt-oss's and Gemma 4's templates fail on some valid schemas
                return apply(messages, tools)
        return apply(with_prompted_schemas(messages, tools, self.syntax), [])

    def _with_placeholders_replaced(self, text: str, slot: str, body: str) -> str:
        """Rendered text, with the `body` of a reply in place of the calls whose argument is `slot`."""
        if slot not in text:  # the template has dropped that reply
            return text
        span = self.syntax.calls.find_rendered_calls(text, text.find(slot), text.rfind(slot))
        if not span:
            raise Unavailable("the model's chat template writes tool calls in more than one format")
        start, end = span
        return text[:start] + body + text[end:]


def _without_opening(prefill: str, prompt: str, opening: str) -> str:
    """A prefill, without the tag that opens reasoning and the white space after it that the prompt ends with."""
    if not prefill.lstrip().startswith(opening):
        return prefill
    _, _, space = prompt.rpartition(opening)
    return prefill.lstrip().removeprefix(opening).removeprefix(space)


def _placeholder_call(call: dict[str, Any], slot: str) -> dict[str, Any]:
    """A well-formed call for the template to render. It has the id and name of `call`, which a result may repeat."""
    name = re.sub(r"[^\w.-]", "", call["function"]["name"]) or "unknown"
    return call | {"function": {"name": name, "arguments": {"key": slot}}}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": arguments_or_empty(function["arguments"])}}
