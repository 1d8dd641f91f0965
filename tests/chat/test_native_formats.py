"""Each family's own calls and reasoning, on the chat templates that trl ships."""

import ast
import json
import re
import time
from functools import cache

import families
import pytest
from families import PROMPTED, REASONING, TEMPLATES, TOOLS, family_of, stock_render
from hypothesis import given, settings
from hypothesis import strategies as st

from rollyard.chat.conversation import Conversation
from rollyard.chat.formats import FORMATS, V1_FORMATS
from rollyard.chat.reasoning import split_reasoning
from rollyard.chat.replies import ReplySyntax
from rollyard.chat.teacher_forcing import TeacherForcing
from rollyard.chat.template import Template
from rollyard.chat.tool_calls import InvalidCall, parse_arguments
from rollyard.errors import InputError, Unavailable
from rollyard.records import PolicyRequest

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add these."}]
CALL = {"name": "calc", "arguments": '{"text": "1+1"}'}
NATIVE = [
    *("gptoss", "gemma4_v5", "glm4_7", "mistral_medium_3_5", "deepseekv3_v4", "deepseekv3_v5", "deepseekv4_1_flash"),
    *("lfm2_2_5_vl", "olmo3_instruct", "muse_spark", "inkling"),
]
"""A template for each format but the three that test_chat.py covers."""


@cache
def default_template(name):
    return Template(families.tokenizer(name))


class Chat:
    """Drives a `Conversation` as the episode loop does, with the replies of the template's own family."""

    def __init__(self, name, tools=TOOLS, **options):
        self.family = family_of(name)
        self.tokenizer = families.tokenizer(name)
        self.template = Template(self.tokenizer, **options) if options else default_template(name)
        self.conversation = Conversation(self.template)
        self.tools = tools
        self.messages = list(PROMPT)

    def ids(self, text):
        """Ids that the tokenizer would not give, since "hello" is in two."""
        pieces = text.replace("hello", "he\0llo").split("\0")
        return [token for piece in pieces for token in self.tokenizer.encode(piece, add_special_tokens=False)]

    def context(self, **options):
        return self.conversation.context(PolicyRequest(self.messages, self.tools, **options))

    def text(self, **options):
        return self.tokenizer.decode(self.context(**options))

    def with_reasoning(self, text):
        """A reply that reasons first, unless the prompt has closed the reasoning already."""
        opening, closing = self.family.reasoning
        prompt = self.text().rstrip()
        if prompt.endswith(closing.strip()) and "<|start|>" not in closing and "<|message_model|>" not in closing:
            return text
        if prompt.endswith(opening.strip()):
            opening = ""
        return opening + REASONING + closing + text

    def call(self, text=None):
        return self.with_reasoning(text or self.family.call) + (self.family.end_of_calls or self.family.end)

    def answer(self, text="Two."):
        return self.with_reasoning(self.family.answer.format(text)) + self.family.end

    def turn(self, reply, result="the-result"):
        """Reply with the text or the ids, and get `result` back. Returns the context plus the reply's ids."""
        context = self.context()
        sampled = self.ids(reply) if isinstance(reply, str) else reply
        assert [token in self.conversation.stop_tokens for token in sampled].index(True) == len(sampled) - 1
        self.reply = self.conversation.read(sampled)
        calls = self.reply.get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in calls]
        self.messages += [self.reply, *(results or [{"role": "user", "content": result}])]
        return context + sampled

    def calls(self):
        return [call["function"] for call in self.reply.get("tool_calls", ())]


def squeezed(text):
    """The text without white space and quotes, in which the revisions of one family's template differ."""
    return re.sub(r"""[\s'"]""", "", text)


def as_stock_messages(name, chat):
    """The messages from the task on, for transformers, with all that the template cannot render written into their text."""
    tool_format = chat.family.tool_format
    source = chat.tokenizer.chat_template
    writes_calls = tool_format == PROMPTED or re.fullmatch("(lfm2|lfm2_v3|deepseekv3_v3)(_training)?", name)
    has_reasoning_key = re.search(r"reasoning_content|\.thinking|'thinking'", re.sub(r"(?s){#.*?#}", "", source))
    messages = []
    if not has_reasoning_key and tool_format in V1_FORMATS:  # Llama's would drop the content beside a call
        writes_calls = True
    for message in chat.messages[1:]:
        message = dict(message)
        if writes_calls and message.pop("tool_calls", None):
            message["content"] = chat.family.call
        if "reasoning_content" in message and not has_reasoning_key:
            opening, closing = chat.family.reasoning
            message["content"] = opening + message.pop("reasoning_content") + closing + message["content"]
        if message["role"] == "tool" and tool_format == PROMPTED:
            message = {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
        messages.append(message)
    return messages


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) if "_training" in name else name for name in TEMPLATES]
)
def test_a_tool_round_on_every_template(name):
    chat = Chat(name)
    assert chat.template.describe_tool_format() == chat.family.tool_format
    assert "Does sums." in chat.text()

    def stock():
        tools = None if "prompted" in chat.family.tool_format else TOOLS
        return from_the_task(stock_render(name, as_stock_messages(name, chat), tools))

    def from_the_task(text):
        if name.startswith("diffusion_gemma"):  # after a result, it writes a header that it does not prompt with
            text = text.replace("<|turn>model", "")
        return squeezed(text[text.index("Add these.") :])

    for text, calls, content in [(chat.call, [CALL], ""), (chat.call, [CALL], ""), (chat.answer, [], "Two.")]:
        reply = text()
        stock_prompt = stock()
        previous_ids = chat.turn(reply)
        assert [call | {"arguments": json.dumps(json.loads(call["arguments"]))} for call in chat.calls()] == calls
        assert chat.reply["content"] == content
        assert chat.reply.get("reasoning_content") == (REASONING if REASONING in reply else None)
        if name not in ("deepseekv3", "deepseekv3_training"):  # DeepSeek-R1's leaves a tag out of every later call
            assert from_the_task(chat.text()) == stock()
        assert chat.text().count("the-result") == len(chat.messages) // 2 - 1
        extends = chat.context()[: len(previous_ids)] == previous_ids
        assert extends == stock().startswith(stock_prompt + squeezed(reply))


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        *((name, {}) for name in NATIVE if name != "deepseekv3_v5"),
        *[("gemma4", {}), ("gemma4_v10", {"enable_thinking": True}), ("glm4moe", {}), ("lfm2_2_5_v3", {})],
    ],
)
def test_reasoning_and_sampled_ids_are_kept_after_each_call(name, variables):
    chat = Chat(name, variables=variables)
    for calls in (1, 2):
        previous_ids = chat.turn(chat.call())
        assert chat.context()[: len(previous_ids)] == previous_ids
        assert chat.text().count(REASONING) == calls


@pytest.mark.parametrize("name", NATIVE)
def test_a_history_that_was_not_sampled_is_what_transformers_renders(name):
    chat = Chat(name)
    chat.turn(chat.call())
    tools = None if "prompted" in chat.family.tool_format else TOOLS
    chat.reply.pop("reasoning_content", None)
    ours = chat.tokenizer.decode(Conversation(chat.template).context(PolicyRequest(chat.messages, TOOLS)))
    stock = stock_render(name, chat.messages, tools)
    assert ours.partition("Add these.")[2] == stock.partition("Add these.")[2]


@pytest.mark.parametrize("name", [*NATIVE, "lfm2", "deepseekv3"])
def test_text_beside_a_call_stays_before_its_result(name):
    chat = Chat(name)
    call = {"id": "call00000", "type": "function", "function": CALL}
    reply = {"role": "assistant", "content": "Adding.", "reasoning_content": REASONING, "tool_calls": [call]}
    chat.messages += [reply, {"role": "tool", "tool_call_id": "call00000", "content": "the-result"}]
    assert re.search(r"(?s)Adding\..*1\+1.*the-result", chat.text())


def test_gpt_oss_is_read_as_the_model_itself_writes():
    chat = Chat("gptoss")
    previous_ids = chat.turn(
        "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>commentary<|message|>Adding.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.calc <|constrain|>json<|message|>{"text": "1+1"}<|call|>'
    )
    assert (chat.reply["reasoning_content"], chat.reply["content"], chat.calls()) == ("Add.", "Adding.", [CALL])
    assert chat.tokenizer.decode(chat.context()[len(previous_ids) :]) == (
        '<|start|>functions.calc to=assistant<|channel|>commentary<|message|>"the-result"<|end|><|start|>assistant'
    )


@pytest.mark.parametrize(
    ("name", "reply", "joint"),
    [
        ("gptoss", "<|channel|>final<|message|>hello<|return|>", "hello<|end|><|start|>user"),
        ("glm5_3", "Hm.</think>hello<|observation|>", "hello<|user|>the-result"),
        ("gemma4_v5", f"hello{family_of('gemma4').call}<turn|>", "<tool_call|><|tool_response>response:calc"),
    ],
)
def test_an_end_token_that_the_next_message_cannot_follow_gives_way_to_the_templates(name, reply, joint):
    chat = Chat(name)
    previous_ids = chat.turn(reply)
    assert chat.context()[: len(previous_ids) - 1] == previous_ids[:-1]
    assert joint in chat.text()


def test_a_template_that_empties_old_reasoning_starts_a_branch():
    chat = Chat("glm4moe")
    chat.turn(chat.answer())
    assert chat.text() == stock_render("glm4moe", chat.messages)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "mistral_medium_3_5"])
def test_think_tags_are_reasoning_for_any_model(name):
    chat = Chat(name)
    chat.turn(chat.family.answer.format("<think>Hm.</think>Two.") + chat.family.end)
    assert chat.reply == {"role": "assistant", "content": "Two.", "reasoning_content": "Hm."}


@pytest.mark.parametrize("name", NATIVE)
def test_a_call_inside_reasoning_does_not_run(name):
    chat = Chat(name)
    opening, closing = chat.family.reasoning
    if chat.text().endswith(opening):
        opening = ""
    draft = chat.family.call.removesuffix("<|end_message|>")
    chat.turn(opening + draft + closing + chat.family.answer.format("Two.") + chat.family.end)
    assert (chat.reply["content"], chat.calls()) == ("Two.", [])


def streamed(chat, text):
    """Each partial reply, token by token, and then the whole one."""
    chat.context()
    sampled = chat.ids(text)
    partials = [chat.conversation.partial_reply(sampled[:length]) for length in range(1, len(sampled))]
    return partials, chat.conversation.read(sampled)


@pytest.mark.parametrize("name", [*NATIVE, "qwen3", "qwen3_coder"])
def test_what_is_streamed_is_the_start_of_the_reply(name):
    chat = Chat(name)
    syntax = chat.template.syntax
    tags = "</think></tool_call>[/THINK]<channel|>"
    call = syntax.write_body("Adding.", [{"name": "calc", "arguments": {"text": f"a{tags}b"}}])
    for text, content in [(chat.answer("Two and two."), "Two and two."), (chat.call(call), "Adding."), (call, None)]:
        partials, reply = streamed(chat, text if content else text + chat.family.end)
        for key in ("content", "reasoning_content"):
            assert [p[key] for p in partials if not reply.get(key, "").startswith(p.get(key, ""))] == []
        if content:
            assert reply["content"] == partials[-1]["content"] == content


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("tool", [None, "calc"])
@pytest.mark.parametrize("start", [None, "Adding.", "<think>Hm."])
def test_a_required_call_is_begun_in_the_models_own_format(name, tool, start):
    chat = Chat(name)
    messages = [*PROMPT, {"role": "assistant", "content": start}] if start else PROMPT
    request = PolicyRequest(messages, TOOLS, tool_choice="required", tool=tool, continues=bool(start))
    context = chat.conversation.context(request)
    call = chat.family.call.removeprefix("calc")  # Inkling's header may do without the name
    begun = next(n for n in range(len(call), 0, -1) if chat.tokenizer.decode(context).endswith(call[:n]))
    assert ("calc" in call[:begun]) == bool(tool)
    sampled = chat.ids(call[begun:] + (chat.family.end_of_calls or chat.family.end))
    reply = chat.conversation.read(sampled)
    assert [parse_arguments(call["function"]["arguments"]) for call in reply["tool_calls"]] == [{"text": "1+1"}]
    assert reply["content"] == ("Adding." if start == "Adding." else "")
    assert (reply.get("reasoning_content") or None) == ("Hm." if start == "<think>Hm." else None)


@pytest.mark.parametrize("name", [*NATIVE, "gemma4_v10", "glm4moe", "lfm2", "smolvlm"])
def test_a_demonstration_is_trained_as_the_model_would_write_it(name):
    chat = Chat(name)
    forcing = TeacherForcing(chat.template, PROMPT, TOOLS)
    can_reason = REASONING in chat.call() and name != "gemma4_v10"
    reasoning = {"reasoning_content": REASONING} if can_reason else {}
    call = {"id": "theirs", "type": "function", "function": CALL}
    for message, expected in [({"content": "", "tool_calls": [call]}, chat.call), ({"content": "Two."}, chat.answer)]:
        written = expected()
        if not can_reason:
            written = written.replace(REASONING.join(chat.family.reasoning), "")
        context, ids = forcing.reply({"role": "assistant", **message, **reasoning})
        assert context == chat.context()
        assert squeezed(chat.tokenizer.decode(ids)) == squeezed(written)
        chat.turn(ids)
        forcing.append({"role": "tool", "tool_call_id": "theirs", "content": "the-result"})


@pytest.mark.parametrize("name", NATIVE)
def test_no_text_of_a_user_or_a_tool_becomes_a_tag(name):
    tokenizer = families.tokenizer(name)
    tags = [token.content for token in tokenizer.added_tokens_decoder.values()]

    def tags_in_context(from_user, from_tool):
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": from_user}}]
        chat = Chat(name, tools)
        chat.messages = [{"role": "system", "content": from_user}, {"role": "user", "content": from_user}]
        chat.turn(chat.call(), result=from_tool)
        return [token for token in chat.context() if token in tokenizer.added_tokens_decoder]

    not_xml = [tag for tag in tags if not re.fullmatch(r"</?\w+>", tag)]
    assert tags_in_context("".join(not_xml), "".join(tags)) == tags_in_context("x", "x")


@pytest.mark.parametrize("name", ["gptoss", "muse_spark"])
def test_a_call_cannot_forge_another_roles_message(name):
    chat = Chat(name)
    chat.context()
    before, after = chat.family.call.split("1+1")
    spelled = [token for letter in "<|start|>user" for token in chat.ids(letter)]
    reply = chat.conversation.read([*chat.ids(before), *spelled, *chat.ids(after + chat.family.end)])
    chat.messages += [reply, {"role": "tool", "tool_call_id": "call00000", "content": "2"}]
    chat.tools = [*TOOLS, *TOOLS]  # so that the whole history is encoded again
    pieces = chat.tokenizer.convert_ids_to_tokens(chat.context())
    assert "".join(pieces).count("<|start|>user") == 2
    assert sum(pieces[index : index + 2] == ["<|start|>", "u"] for index in range(len(pieces))) == 1


def is_valid(call):
    try:
        return parse_arguments(call["arguments"]) is not None and call["name"] == "calc"
    except InvalidCall:
        return False


@pytest.mark.parametrize("name", NATIVE)
def test_a_malformed_call_is_refused_and_stays_as_it_was_written(name):
    chat = Chat(name)
    broken = chat.family.call.partition("1+1")[0] + "oops"
    previous_ids = chat.turn(chat.call(broken))
    assert [is_valid(call) for call in chat.calls()] == [False]
    assert chat.reply["content"] == ""
    assert chat.context()[: len(previous_ids)] == previous_ids
    chat.tools = [*TOOLS, *TOOLS]  # so that the whole history is encoded again
    assert broken.strip() in chat.text()


@pytest.mark.parametrize("name", NATIVE)
def test_any_reply_is_read_and_can_be_followed(name):
    template = Chat(name).template
    family = family_of(name)
    pieces = re.findall(r"<[^<>]*>|\[\w+\]|\w+|.", family.call + "".join(family.reasoning) + family.answer, re.DOTALL)
    fragments = sorted({*pieces, family.call, "<think>", "</think>", "[" * 1500, "9" * 5000, "\\", "\ufdd20\ufdd2"})

    @settings(max_examples=25)
    @given(st.lists(st.sampled_from(fragments), max_size=12).map("".join), st.booleans())
    def check(text, has_ended):
        conversation = Conversation(template)
        conversation.context(PolicyRequest(PROMPT, TOOLS))
        sampled = template.encoder.encode(text + (family.end if has_ended else "."))
        conversation.partial_reply(sampled)
        reply = conversation.read(sampled)
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "next"} for call in reply.get("tool_calls", ())
        ]
        messages = [*PROMPT, reply, *(results or [{"role": "user", "content": "next"}])]
        assert "next" in template.encoder.decode(conversation.context(PolicyRequest(messages, TOOLS)))

    check()


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - V1_FORMATS))
@settings(max_examples=25)
@given(text=st.text() | st.sampled_from(["a\n'b\"\\", "</think></tool_call></function_calls>", ")\nf(", "None"]))
def test_two_written_calls_are_read_back(name, text):
    syntax = ReplySyntax(FORMATS[name].reasoning_syntax, FORMATS[name])
    arguments = {"text": text, "größe": -(10**20), "max-items": [1.5, None, True, {"a b": "c"}]}
    reply = syntax.read(syntax.write_body("Both.", [{"name": "calc", "arguments": arguments}] * 2), TOOLS)
    assert (reply.reasoning, reply.prose.strip()) == (None, "Both.")
    assert [(call["name"], json.loads(call["arguments"])) for call in reply.calls] == [("calc", arguments)] * 2


@pytest.mark.parametrize(
    "literal", [r"'\x41\\d\'\u00e9'", "[1, -2.5e-3, None,]", "{'a=': 'f(x),)'}", "12345678901234567890"]
)
def test_a_value_in_pythons_syntax_is_what_python_reads(literal):
    _, [call] = FORMATS["olmo3"].parse(f"<function_calls>calc(\n  from={literal},\n)</function_calls>", TOOLS)
    assert json.loads(call["arguments"]) == {"from": ast.literal_eval(literal)}


@pytest.mark.parametrize("name", [name for name in NATIVE if name != "gptoss"])  # whose turn ends with its first call
def test_two_calls_that_the_template_has_written_are_read(name):
    arguments = [{"text": "it's\n7", "more": [1, None, {"a": True}]}, {}]
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "calc", "arguments": json.dumps(each)}}
        for number, each in enumerate(arguments)
    ]
    chat = Chat(name)
    prompt = stock_render(name, PROMPT).removesuffix("<think>")
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    finished = stock_render(name, [*PROMPT, reply], add_generation_prompt=False)
    text = finished.removeprefix(prompt).removeprefix("<think>").strip("\n")
    end = chat.family.end_of_calls or chat.family.end
    chat.turn(text.removesuffix(end) + end)
    assert [json.loads(call["arguments"]) for call in chat.calls()] == arguments


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(
    "function",
    [
        {"name": "calc"},
        {"name": "calc", "description": "Does sums.", "parameters": {"properties": {"text": True}}},
        {"name": "calc", "description": "", "parameters": {"properties": {"text": {"type": "array", "items": True}}}},
    ],
)
def test_a_schema_that_a_template_fails_on_is_shown_all_the_same(name, function):
    chat = Chat(name, [{"type": "function", "function": function}])
    assert "calc" in chat.text()
    previous_ids = chat.turn(chat.call())
    assert chat.context()[: len(previous_ids)] == previous_ids


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "glm4_7", "mistral_medium_3_5", "olmo3_instruct"])
@pytest.mark.parametrize("tool_format", ["written", "auto_v1"])
def test_stored_formats_still_prompt_the_tools(name, tool_format):
    chat = Chat(name, tool_format=tool_format)
    assert 'To use one, write:\n<tool_call>{"name": "NAME", "arguments": {"KEY": "VALUE"}}</tool_call>' in chat.text()
    chat.turn(chat.answer(families.HERMES))
    assert (chat.reply["content"], chat.calls()) == ("", [CALL])
    assert "<tool_response>the-result</tool_response>" in chat.text()


def test_auto_v1_keeps_the_formats_that_it_always_had():
    assert Chat("qwen3_6", tool_format="auto_v1").template.describe_tool_format() == "qwen3_xml"


def test_a_format_of_channels_is_refused_for_another_models_template():
    with pytest.raises(InputError, match='"harmony" needs a chat template that writes it'):
        Chat("qwen3", tool_format="harmony")


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma3", "gemma", "mistral", "gptoss", "gemma4", "qwen3"])
@pytest.mark.parametrize("position", [1, 3])
def test_every_system_message_is_shown(name, position):
    chat = Chat(name)
    chat.messages += [{"role": "assistant", "content": "Which?"}, {"role": "user", "content": "All."}]
    chat.messages.insert(position, {"role": "system", "content": "Be exact."})
    assert re.search(r"(?s)Be brief\..*Be exact\..*All\.", chat.text())


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma3", "mistral"])
def test_two_system_messages_are_joined_where_the_template_takes_one(name):
    chat = Chat(name, tools=[])
    chat.messages.insert(1, {"role": "system", "content": "Be exact."})
    joined = [{"role": "system", "content": "Be brief.\n\nBe exact."}, PROMPT[1]]
    assert chat.text() == stock_render(name, joined, tools=None)


@pytest.mark.parametrize("name", ["smolvlm", "idefics3", "llava_next"])
def test_a_template_that_takes_only_content_parts_is_given_those(name):
    text = Chat(name, tools=[]).text()
    assert "Add these." in text
    assert text == stock_render(name, PROMPT, tools=None)


@pytest.mark.parametrize("source", ["{{ messages[0].content }}", "{% for m in messages %}{{ m.text }}.{% endfor %}"])
def test_a_prompt_that_lacks_its_task_is_an_error(source):
    with pytest.raises(Unavailable, match="leaves out the user's message"):
        Chat("smollm2", variables={"chat_template": source}).context()


@pytest.mark.parametrize(
    "draft",
    [
        '<tool_call>{"name": "calc", "arguments": {"text": oops',
        '<tool_call>{"name": "calc", "arguments": {"text": "oops}}',
        '<tool_call>{"name": "calc", "arguments": {"text": "oops}}</tool_call>',
        '{"name": "calc", "parameters": {"text": 1+1}}',
        "<tool_call><function=calc><parameter=text>oops",
    ],
)
@pytest.mark.parametrize("answer", ["Two.", 'It is "two", I think.', '<tool_call>{"name": "oops}</tool_call>'])
def test_reasoning_with_no_opening_tag_ends_at_its_closing_tag_after_a_broken_call(draft, answer):
    assert split_reasoning(f"Maybe {draft}</think>{answer}") == (f"Maybe {draft}", answer)


def test_a_tag_in_the_argument_of_a_broken_call_is_only_text():
    call = '<tool_call>{"name": "calc", "arguments": {"text": "a</think>b", oops}}</tool_call>'
    assert split_reasoning(call) == (None, call)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", *NATIVE])
def test_a_reply_with_many_tags_is_read_in_linear_time(name):
    syntax = Chat(name).template.syntax
    family = family_of(name)
    unfinished = family.call.partition("1+1")[0]

    def seconds(unit, count):
        started = time.process_time()
        syntax.read(unit * count, TOOLS)
        return time.process_time() - started

    for unit in (unfinished, unfinished[:-1], syntax.calls.tags.opening + "{", "".join(family.reasoning)):
        seconds(unit, 1)
        assert seconds(unit, 4000) < 30 * seconds(unit, 400) + 0.05
