"""Reading another model's server's responses. The values are those that the named servers send."""

import pytest

from rollyard.base.http_client import ErrorInBody
from rollyard.chat.completions import read_chat_completion
from rollyard.env.messages import checked_messages


def response(reason="stop", message=None, **choice):
    return {"choices": [{"finish_reason": reason, "message": message or {"content": "4"}, **choice}]}


@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        *[(reason, "stop") for reason in ("stop", "STOP", "tool_calls", "eos", "eos_token", "stop_sequence", None, "")],
        *[(reason, "length") for reason in ("length", "model_length", "MAX_TOKENS", "repetition")],
        *[(reason, "filtered") for reason in ("content_filter", "SAFETY", "content_filter: PROHIBITED_CONTENT")],
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "filtered"),
    ],
)
def test_an_ending_that_the_model_caused_is_a_reply(reason, finish):
    assert read_chat_completion(response(reason)).finish == finish


@pytest.mark.parametrize(
    "reason", ["error", "ERROR", "abort", "aborted", "insufficient_system_resource", "load", "novel", {"type": "abort"}]
)
def test_any_other_ending_is_the_servers_failure_even_with_text(reason):
    with pytest.raises(ErrorInBody, match="did not finish"):
        read_chat_completion(response(reason))


@pytest.mark.parametrize(
    "body",
    [
        None,
        [],
        {},
        {"choices": []},
        {"choices": [None]},
        {"choices": [{"finish_reason": "stop"}]},
        {"error": "Overloaded"},
        response() | {"error": {"message": "Overloaded"}},
        response(error={"code": 502, "message": "The provider went away"}),
        response(None, {"content": ""}),
        response("stop", {"content": 4}),
        response("stop", {"content": "4", "reasoning": 4}),
        response("stop", {"tool_calls": [{}]}),
        response() | {"usage": {"prompt_tokens": "many"}},
    ],
    ids=range(14),
)
def test_a_body_that_holds_no_finished_reply_is_the_servers_failure(body):
    with pytest.raises(ErrorInBody):
        read_chat_completion(body)


@pytest.mark.parametrize(
    "body",
    [
        response("stop", {"content": None}) | {"error": None},
        response(None, {"content": ""}) | {"usage": {"completion_tokens": 1}},
        {"choices": [{"finish_reason": "content_filter"}]},
        response("error", {"content": ""}, native_finish_reason="MALFORMED_FUNCTION_CALL"),
    ],
    ids=range(4),
)
def test_a_model_cannot_dodge_its_score_with_an_empty_reply(body):
    assert read_chat_completion(body).text == ""


def test_a_refusal_is_the_replys_text():
    assert read_chat_completion(response("stop", {"content": None, "refusal": "No."})).text == "No."


def test_content_in_parts_is_split_into_text_and_reasoning():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = [thinking, {"type": "text", "text": "12"}, {"type": "text", "text": "5"}]
    completion = read_chat_completion(response("stop", {"content": parts}))
    assert completion.text == "12\n5"
    assert completion.reasoning == "Hm."


@pytest.mark.parametrize(
    "message",
    [
        {"tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
        {"function_call": {"name": "add", "arguments": '{"a": 1}'}},
    ],
)
def test_calls_in_older_shapes_are_read(message):
    assert read_chat_completion(response("stop", message)).calls == [{"name": "add", "arguments": '{"a": 1}'}]


def test_the_text_parts_of_an_authors_message_are_kept_apart():
    parts = [{"type": "text", "text": text} for text in ("There are 12", "", "5 are sold")]
    [message] = checked_messages([{"role": "user", "content": parts}], "prompt")
    assert message["content"] == "There are 12\n5 are sold"


def test_an_authors_message_may_give_its_reasoning_under_vllms_name():
    [message] = checked_messages([{"role": "assistant", "content": "4", "reasoning": "Hm."}], "examples")
    assert message == {"role": "assistant", "content": "4", "reasoning_content": "Hm."}
