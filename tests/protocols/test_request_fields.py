"""The fields of a client's request: each that would change the prompt or the reply is honoured, refused or named."""

import json

import pytest
from scripted import GO

from rollyard.protocols.openai.requests import ApiError, ChatRequest, read_body
from rollyard.protocols.openenv.frames import WireObservation, decode_response, frame
from rollyard.protocols.openenv.remote_session import parse_as
from rollyard.records import PolicyRequest

PREFILLED = [*GO, {"role": "assistant", "content": "The sum is"}]


def read(messages=GO, **fields):
    return read_body(ChatRequest, json.dumps({"model": "m", "messages": messages, **fields}).encode())


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reasoning_effort", "low"),
        ("verbosity", "low"),
        ("functions", [{"name": "add"}]),
        ("parallel_tool_calls", False),
        ("documents", [{"text": "A fact."}]),
        ("chat_template", "{{ 1 }}"),
        ("add_generation_prompt", False),
        ("truncate_prompt_tokens", 9),
        ("min_tokens", 9),
        ("stop_token_ids", [9]),
        ("structured_outputs", {"choice": ["a"]}),
        ("echo", True),
        ("a_field_of_next_year", False),
    ],
)
def test_an_ignored_field_is_named(name, value):
    assert read(**{name: value}).unsupported_parameters() == [name]


def test_ignored_fields_of_messages_and_tools_are_named_once():
    message = {"role": "assistant", "function_call": {"name": "add", "arguments": "{}"}, "reasoning_details": [{}]}
    request = read([message, message], tools=[{"function": {"name": "add", "strict": True}}])
    assert request.unsupported_parameters() == ["messages.function_call", "messages.reasoning_details", "tools.strict"]


def test_fields_with_no_effect_are_not_named():
    echoed = {"role": "assistant", "content": "4", "refusal": None, "audio": None, "annotations": [], "name": "Al"}
    neutral = {"top_p": 1.0, "logit_bias": {}, "parallel_tool_calls": True, "add_generation_prompt": True}
    request = read([echoed], user="al", metadata={"a": "b"}, store=False, reasoning_effort=None, **neutral)
    assert request.unsupported_parameters() == []


def test_a_fields_name_cannot_write_lines_to_the_log():
    assert read(**{"a\n\x1b[2J": 1}).unsupported_parameters() == ["a???2J"]


@pytest.mark.parametrize("name", ["chat_template", "messages", "conversation", "tools", "tokenize", "eos_token"])
def test_template_arguments_cannot_replace_the_template_or_what_it_renders(name):
    request = read(chat_template_kwargs={name: "x", "enable_thinking": False})
    assert request.as_policy_request().template_args == {"enable_thinking": False}
    assert request.unsupported_parameters() == [f"chat_template_kwargs.{name}"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"content": "4", "reasoning": "Hm."}, {"content": "4", "reasoning_content": "Hm."}),
        ({"content": None, "refusal": "No."}, {"content": "No."}),
        ({"content": "4", "name": "Al"}, {"content": "4", "name": "Al"}),
        ({"content": parts("There are 12", "", "5 are sold")}, {"content": "There are 12\n5 are sold"}),
    ],
)
def test_a_messages_fields_reach_the_policy(given, expected):
    [message] = read([{"role": "assistant", **given}]).as_policy_request().messages
    assert message == {"role": "assistant", **expected}


def test_parts_are_joined_without_a_break_only_to_restore_a_reply():
    request = read([{"role": role, "content": parts("12", "5")} for role in ("user", "assistant")])
    assert [message["content"] for message in request.as_policy_request({"125"}).messages] == ["12\n5", "125"]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": GO},
        {"messages": [{"role": "assistant", "tool_calls": [{"name": "add"}]}]},
        {"messages": PREFILLED, "add_generation_prompt": True},
    ],
)
def test_a_request_that_cannot_be_continued_is_refused(fields):
    with pytest.raises(ApiError, match="continue_final_message"):
        read(continue_final_message=True, **fields)


def test_a_prefill_and_template_arguments_cross_to_another_process():
    request = read(PREFILLED, continue_final_message=True, chat_template_kwargs={"a": [1]}).as_policy_request()
    received = parse_as(WireObservation, decode_response(frame("observation", WireObservation([], ask=request))))
    assert received.ask == PolicyRequest(PREFILLED, continues=True, template_args={"a": [1]})


def test_a_request_from_a_process_of_the_first_release_is_read():
    ask = {"messages": GO, "tools": [], "max_tokens": None, "stop": [], "tool_choice": "auto", "tool": None}
    assert parse_as(WireObservation, {"messages": [], "ask": ask}).ask == PolicyRequest(GO)
