"""Parsing and validating chat completion requests, as OpenAI's clients send them.

The requests of the other APIs are translated into these.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar, cast

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from rollyard.chat.messages import join_parts
from rollyard.chat.preambles import with_preamble
from rollyard.chat.tool_calls import normalise_call
from rollyard.errors import InputError
from rollyard.protocols.openai.ignored_fields import ignored_fields
from rollyard.protocols.openai.structured_output import ResponseFormat
from rollyard.records import Message, PolicyRequest, ToolSchema

ModelT = TypeVar("ModelT", bound=BaseModel)

_RESERVED_TEMPLATE_ARGS = frozenset(
    {
        *("chat_template", "conversation", "conversations", "messages", "tools", "bos_token", "eos_token"),
        *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "self"),
        *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
        *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
    }
)
"""The names that a client cannot set in `chat_template_kwargs`: with them, transformers would render something else."""


class ApiError(InputError):
    """An error response: an HTTP status, and a body in OpenAI's format."""

    def __init__(self, message: str, code: str | None = None, *, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.api_code = code
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _read_text_parts(content: Any) -> list[str]:
    if content is None:
        return []
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("this model reads only text")
    return texts


TextParts = Annotated[list[str], BeforeValidator(_read_text_parts)]
"""The text of each part of some content, which a client gives as a string or as a list of parts."""
StopStrings = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=32)]


class _Function(BaseModel):
    """The function that a tool call names, with its arguments."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    """A tool call in an assistant message of the request."""

    id: str = ""
    function: _Function

    @model_validator(mode="before")
    @classmethod
    def _accept_flat_call(cls, call: Any) -> Any:
        """Also accept `{"name": ..., "arguments": ...}`, as calls may be written in an environment's `examples`."""
        if isinstance(call, dict):
            return {"function": call} | call
        return call


class _Message(BaseModel):
    """One message of the request."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextParts = []
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The older name of `reasoning`."""
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def as_message(self, replies: Container[str]) -> Message:
        message: dict[str, Any] = {"role": self.role.replace("developer", "system"), "content": self._text(replies)}
        message |= self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [normalise_call(call.model_dump(), "") for call in self.tool_calls]
        return cast(Message, message)

    def _text(self, replies: Container[str]) -> str:
        """The parts on lines of their own, unless they are one of the policy's `replies` that the client has cut up."""
        unbroken = "".join(self.content)
        if self.role == "assistant" and unbroken and unbroken.strip() in replies:
            return unbroken
        return join_parts([*self.content, self.refusal or ""])


class _Schema(BaseModel):
    """A tool's name, description and JSON schema."""

    model_config = ConfigDict(extra="allow")

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    """A tool that the request offers, or that its `tool_choice` names."""

    type: Literal["function"] = "function"
    function: _Schema

    def as_schema(self) -> ToolSchema:
        """The tool's schema, with the same keys in the same order as that of an environment's own tool."""
        function = {
            "name": self.function.name,
            "description": self.function.description or "",
            "parameters": self.function.parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}


def tool_schema(tool: object) -> ToolSchema:
    """Normalise a tool's schema, as is done for the tools of a request. A malformed one raises `ValueError`."""
    return _Tool.model_validate(tool).as_schema()


class _StreamOptions(BaseModel):
    """The request's `stream_options`."""

    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The body of a request to /v1/chat/completions. Unknown fields are allowed."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | None = None
    max_tokens: Annotated[int, Field(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Field(gt=0)] | None = None
    stop: StopStrings | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    # vLLM's fields.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    _ignored_in_translation: Sequence[str] = ()
    """If the request came through another API, its fields there that would have had an effect."""

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_single_stop_string(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_tool_choice(self) -> Self:
        names = [tool.function.name for tool in self.tools or ()]
        choice = self.tool_choice
        has_no_tool_to_require = choice == "required" and not names
        names_unknown_tool = isinstance(choice, _Tool) and choice.function.name not in names
        if has_no_tool_to_require or names_unknown_tool:
            raise ValueError("tool_choice asks for a tool that is not among the tools")
        return self

    @model_validator(mode="after")
    def _check_prefill(self) -> Self:
        if not self.continue_final_message:
            return self
        if self.add_generation_prompt:
            raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
        last = self.messages[-1]
        if last.role != "assistant" or last.tool_calls:
            raise ValueError("continue_final_message needs a last message from the assistant, with no tool calls")
        return self

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    def as_policy_request(self, replies: Container[str] = (), preamble: Sequence[Message] = ()) -> PolicyRequest:
        """Convert the request.

        Args:
            replies: The stripped texts that the policy has written for this client.
            preamble: Messages to put first. The request's own system message replaces the one here.
        """
        messages = with_preamble([message.as_message(replies) for message in self.messages], preamble)
        if self.response_format:
            messages = self.response_format.with_instruction(messages)
        choice = self.tool_choice
        template_args = self.chat_template_kwargs or {}
        return PolicyRequest(
            messages,
            [tool.as_schema() for tool in self.tools or ()],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop or [],
            tool_choice="required" if isinstance(choice, _Tool) else choice or "auto",
            tool=choice.function.name if isinstance(choice, _Tool) else None,
            continues=bool(self.continue_final_message),
            template_args={name: value for name, value in template_args.items() if name not in _RESERVED_TEMPLATE_ARGS},
        )

    def unsupported_parameters(self) -> list[str]:
        """The names of the request's fields that would change the prompt or the reply, but that are ignored."""
        names = [*self._ignored_in_translation, *ignored_fields(self.model_extra)]
        if self.response_format and not self.response_format.is_supported:
            names.append("response_format")
        if self.add_generation_prompt is False and not self.continue_final_message:
            names.append("add_generation_prompt")
        names += [
            f"chat_template_kwargs.{name}"
            for name in self.chat_template_kwargs or ()
            if name in _RESERVED_TEMPLATE_ARGS
        ]
        for message in self.messages:
            names += ignored_fields(message.model_extra, "messages.")
        for tool in self.tools or ():
            names += ignored_fields(tool.function.model_extra, "tools.")
        return list(dict.fromkeys(names))

    def prefill(self) -> Message | None:
        """The start of the reply, if the request asks for its last message to be continued."""
        return self.messages[-1].as_message(()) if self.continue_final_message else None


def translated_request(fields: dict[str, Any], ignored: Sequence[str]) -> ChatRequest:
    """The request that another API's was translated into. `ignored` names the fields that had no translation."""
    request = validated(ChatRequest, fields)
    request._ignored_in_translation = ignored
    return request


def refuse_fields(fields: Mapping[str, Any], remedies: Mapping[str, str]) -> None:
    """Raise `ApiError` for a field that cannot be honoured or ignored. `remedies` says what to do in its place."""
    for name, remedy in remedies.items():
        if fields.get(name):
            raise ApiError(f"{name} is not supported: {remedy}", "unsupported_parameter", param=name)


def read_body(model: type[ModelT], body: bytes) -> ModelT:
    """Parse a request's body. An invalid one raises `ApiError`."""
    try:
        data = pydantic_core.from_json(body)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError("the body must be a JSON object")
    return validated(model, data)


def validated(model: type[ModelT], data: object, *place: str) -> ModelT:
    """Validate a request, or its part at `place`. An `ApiError` names the first parameter at fault."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first_error = error.errors()[0]
        param = ".".join(map(str, [*place, *first_error["loc"]])) or None
        message = first_error["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param}: {message}" if param else message, param=param) from None
