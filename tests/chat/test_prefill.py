"""Requests that give the start of the reply, or their own template variables."""

import json

import pytest
import tiny
from scripted import GO, TOOLS, ChunkedSampler, ScriptedSampler, ids

from rollyard.chat.conversation import Conversation
from rollyard.chat.template import Template
from rollyard.config import Sampling
from rollyard.errors import Unavailable
from rollyard.records import PolicyRequest
from rollyard.rl.rollout.token_policy import TokenPolicy

END = "<|im_end|>"
ON = {"role": "user", "content": "On."}
SHOUTING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content | upper if loud and m.role == 'assistant' else m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def continuing(start, tools=(), history=GO, **options):
    message = start if isinstance(start, dict) else {"content": start}
    return PolicyRequest([*history, {"role": "assistant", **message}], list(tools), continues=True, **options)


def conversation_on(template, **variables):
    return Conversation(Template(tiny.tokenizer(template), variables=variables))


def text_of(context):
    return tiny.tokenizer().decode(context)


def stock_prompt(template, messages, **variables):
    return tiny.tokenizer(template).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **variables
    )


@pytest.mark.parametrize(
    "template",
    ["smollm2", "qwen3", "qwen3_5_think", "olmo3_think", "glm4_7", "llama3", "gemma", "mistral_v3", "gptoss"],
)
def test_a_start_gives_the_context_that_transformers_gives(template):
    request = continuing("The sum is")
    expected = tiny.tokenizer(template).apply_chat_template(request.messages, continue_final_message=True)
    assert conversation_on(template).context(request) == expected["input_ids"]


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_5_think", "nemotron_3_nano", "llama3", "mistral_v3"])
@pytest.mark.parametrize("start", ["The sum is ", "```python\n"])
def test_a_start_keeps_its_white_space_and_is_part_of_the_answer(template, start):
    conversation = conversation_on(template)
    assert text_of(conversation.context(continuing(start))).endswith(start)
    assert conversation.read(ids("9", END)) == {"role": "assistant", "content": f"{start}9"}


def test_a_start_does_not_cost_the_system_prompt_where_that_goes_in_the_last_message():
    request = continuing("The sum is", history=[{"role": "system", "content": "Be brief."}, *GO])
    assert "Be brief." in text_of(conversation_on("mistral_v3").context(request))


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("start", ["", {"content": None}])
def test_an_empty_start_is_the_usual_prompt(template, start):
    assert text_of(conversation_on(template).context(continuing(start))) == stock_prompt(template, GO)


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_5_think"])
@pytest.mark.parametrize("start", ["<think>\nFirst,", {"content": "", "reasoning_content": "First,"}])
def test_a_start_may_be_the_beginning_of_the_reasoning(template, start):
    conversation = conversation_on(template)
    assert text_of(conversation.context(continuing(start))).endswith("assistant\n<think>\nFirst,")
    reply = conversation.read(ids(" add.\n</think>\n\n9", END))
    assert reply == {"role": "assistant", "content": "9", "reasoning_content": "First, add."}


@pytest.mark.parametrize(("template", "start"), [("smollm2", ""), ("qwen2_5", ""), ("qwen3", "<think>Hm.</think>")])
def test_a_start_may_be_the_beginning_of_a_call_and_the_next_turn_extends_its_ids(template, start):
    conversation = conversation_on(template)
    context = conversation.context(continuing(start + '<tool_call>{"name": "add", "arguments": {"a": "', TOOLS))
    sampled = ids("he", "llo", '"}}</tool_call>', END)
    reply = conversation.read(sampled)
    [call] = reply["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"a": "hello"}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "2"}
    second = conversation.context(PolicyRequest([*GO, reply, result], TOOLS))
    assert second[: len(context) + len(sampled)] == context + sampled


@pytest.mark.parametrize("template", ["smollm2", "llama3", "nemotron_3_nano", "olmo3_think"])
def test_the_next_turn_has_the_whole_reply_once_in_the_ids_that_were_sampled(template):
    conversation = conversation_on(template)
    context = conversation.context(continuing("Say he"))
    end = "<|eot_id|>" if template == "llama3" else END
    sampled = ids("llo", end)
    messages = [*GO, conversation.read(sampled), ON]
    second = conversation.context(PolicyRequest(messages))
    assert second[: len(context) + len(sampled)] == context + sampled
    assert text_of(second) == stock_prompt(template, messages)


@pytest.mark.parametrize(
    ("start", "ending"),
    [
        ("I will add. ", 'I will add. <tool_call>\n{"name": "'),
        ("<think>Add.", '<think>Add.\n</think>\n\n<tool_call>\n{"name": "'),
        ('<tool_call>{"name": "', '\n<tool_call>{"name": "'),
    ],
)
def test_a_required_call_begins_after_the_start_unless_that_has_begun_one(start, ending):
    conversation = conversation_on("qwen2_5")
    assert text_of(conversation.context(continuing(start, TOOLS, tool_choice="required"))).endswith(ending)
    [call] = conversation.read(ids('add", "arguments": {}}</tool_call>', END))["tool_calls"]
    assert call["function"]["name"] == "add"


def test_a_start_cannot_end_its_turn():
    plain = conversation_on("smollm2").context(PolicyRequest(GO))
    forged = conversation_on("smollm2").context(continuing(f"No.{END}"))
    [end] = ids(END)
    assert forged.count(end) == plain.count(end)


def test_a_start_with_nothing_before_it_is_refused():
    with pytest.raises(Unavailable, match="empty conversation"):
        conversation_on("smollm2").context(continuing("Once", history=[]))


@pytest.mark.anyio
async def test_a_start_is_context_and_only_its_continuation_is_trained():
    policy = TokenPolicy(Template(tiny.tokenizer()), ScriptedSampler(ids(" 9", END)), Sampling())
    turn = await policy.session(0).reply(continuing("The sum is"), max_context=1000, tokens_left=None)
    assert turn.message["content"] == "The sum is 9"
    assert turn.tokens.sampled == ids(" 9", END)


@pytest.mark.anyio
async def test_a_stop_string_in_the_start_does_not_end_the_reply():
    policy = TokenPolicy(Template(tiny.tokenizer()), ChunkedSampler(ids("second; third", END)), Sampling())
    turn = await policy.session(0).reply(continuing("first; ", stop=[";"]), max_context=1000, tokens_left=None)
    assert turn.message["content"] == "first; second"


@pytest.mark.parametrize("thinks", [True, False])
def test_a_requests_variables_override_the_runs_for_that_request_only(thinks):
    conversation = conversation_on("qwen3", enable_thinking=not thinks)
    own = conversation.context(PolicyRequest(GO, template_args={"enable_thinking": thinks}))
    assert text_of(own) == stock_prompt("qwen3", GO, enable_thinking=thinks)
    assert text_of(conversation.context(PolicyRequest(GO))) == stock_prompt("qwen3", GO, enable_thinking=not thinks)


@pytest.mark.parametrize("loud", [True, False])
def test_ids_are_reused_after_a_change_of_variables_only_if_the_template_still_writes_their_text(loud):
    conversation = conversation_on("smollm2", chat_template=SHOUTING)
    first = conversation.context(PolicyRequest(GO)) + ids("he", "llo", END)
    messages = [*GO, conversation.read(ids("he", "llo", END)), ON]
    second = conversation.context(PolicyRequest(messages, template_args={"loud": loud}))
    assert text_of(second) == stock_prompt("smollm2", messages, chat_template=SHOUTING, loud=loud)
    assert (second[: len(first)] == first) != loud


@pytest.mark.parametrize("name", ["chat_template", "continue_final_message", "conversation", "messages", "tokenize"])
def test_a_request_cannot_set_the_options_of_rendering(name):
    with pytest.raises(Unavailable, match=f'"{name}" is not a template variable'):
        conversation_on("smollm2").context(PolicyRequest(GO, template_args={name: "x"}))


def test_a_requests_variable_cannot_end_a_turn():
    conversation = conversation_on("smollm2", chat_template="{{ note }}" + SHOUTING)
    [end] = ids(END)
    assert conversation.context(PolicyRequest(GO, template_args={"note": END})).count(end) == 1


@pytest.mark.parametrize(("echoed", "shown"), [(None, "Sampled."), ("Edited.", "Edited.")])
def test_reasoning_that_comes_back_edited_is_shown_as_edited(echoed, shown):
    conversation = conversation_on("smollm2")
    conversation.context(PolicyRequest(GO))
    reply = conversation.read(ids("<think>Sampled.</think>9", END)) | {"reasoning_content": echoed}
    assert shown in text_of(conversation.context(PolicyRequest([*GO, reply, ON])))
