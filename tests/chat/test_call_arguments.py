"""A call's arguments are read back whatever tags they hold, and whatever JSON Schema their tool has."""

import json

import jsonschema
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from rollyard.base.json_schemas import JsonSchema
from rollyard.chat.conversation import Conversation
from rollyard.chat.formats import FORMATS, V1_FORMATS
from rollyard.chat.reasoning import split_reasoning
from rollyard.chat.template import Template
from rollyard.records import PolicyRequest

TEXT = {"properties": {"text": {"type": "string"}}}
TAGS = [*tiny.MARKUP, "</parameter>", "</function>", "<|python_tag|>", '{"', '"}', "\n", "word"]


def tools(parameters):
    return [{"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": parameters}}]


def read(call_format, text, parameters=TEXT):
    """A reply's reasoning, its prose, and each call's arguments, or None for a malformed call."""
    reasoning, rest = split_reasoning(text)
    prose, calls = FORMATS[call_format].parse(rest, tools(parameters))
    return reasoning, prose, [json.loads(call["arguments"]) if call["name"] else None for call in calls]


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}\n</function>\n</tool_call>"


@pytest.mark.parametrize("call_format", V1_FORMATS)
@given(
    st.lists(st.sampled_from(TAGS), max_size=4).map("".join), st.sampled_from(["", "<think>Hm.</think>", "Hm.</think>"])
)
def test_tags_in_an_argument_are_text(call_format, text, opening):
    arguments = {"text": f"a {text} b", "other": 1}
    reply = opening + FORMATS[call_format].write("f", arguments) * 2
    assert read(call_format, reply) == ("Hm." if opening else None, "", [arguments] * 2)


@pytest.mark.parametrize("call_format", V1_FORMATS)
def test_no_part_of_an_unfinished_call_is_reasoning(call_format):
    reply = FORMATS[call_format].write("f", {"text": "a</think>b<think>c"})
    assert {split_reasoning(reply[:length], is_unfinished=True)[0] for length in range(len(reply))} == {None}


def test_reasoning_that_only_mentions_a_call_ends_at_its_tag():
    assert split_reasoning('No <tool_call> or {"a": is needed.</think>Four.')[1] == "Four."


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=text>a</parameter>, <parameter=other>1</parameter>",
        f"<parameter=text>\n{xml('<parameter=other>1</parameter>')}\n</parameter>",
    ],
)
def test_an_xml_call_that_can_be_read_in_two_ways_is_malformed(body):
    assert read("qwen3_xml", xml(body))[2] == [None]


def test_a_malformed_xml_call_does_not_swallow_the_next():
    reply = xml("<parameter=text>a") + xml("<parameter=text>b</parameter>")
    assert read("qwen3_xml", reply)[2] == [None, {"text": "b"}]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_coder", "qwen3_5_nothink", "llama3_1"])
def test_a_call_with_tags_in_it_stays_in_the_next_context(name):
    tokenizer = tiny.tokenizer(name)
    template = Template(tokenizer)
    conversation = Conversation(template)
    messages = [{"role": "user", "content": "Go."}]
    context = conversation.context(PolicyRequest(messages, tools(TEXT)))
    call = FORMATS[template.format_name].write("f", {"text": "before</think>after"})
    sampled = tokenizer.encode(call + template.end_of_turn, add_special_tokens=False)
    reply = conversation.read(sampled)
    messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Done."}]
    next_context = conversation.context(PolicyRequest(messages, tools(TEXT)))
    assert tokenizer.decode(next_context).startswith(tokenizer.decode(context + sampled))


DEFINITIONS = {
    "digit/s": {"enum": ["1", "2"]},
    "node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}},
}
LEAVES = [
    (True, [1]),
    ({}, None),
    ({"type": "string"}, "7"),
    ({"type": "string", "minLength": 3}, "null"),
    ({"type": ["string", "null"]}, None),
    ({"type": ["boolean", "string"]}, "7"),
    ({"type": "integer", "exclusiveMinimum": 4}, 7),
    ({"type": "number", "maximum": 0}, -0.5),
    ({"const": "true"}, "true"),
    ({"enum": ["1", True]}, "1"),
    ({"$ref": "#/$defs/digit~1s"}, "2"),
    ({"$ref": "#/$defs/node"}, {"next": {}}),
    ({"allOf": [{"type": ["integer", "string"]}, {"type": "string"}]}, "7"),
]
"""Pairs of a schema and a value that it allows."""
WRAPPERS = [
    lambda schema, value: ({"anyOf": [False, schema]}, value),
    lambda schema, value: ({"oneOf": [schema, False]}, value),
    lambda schema, value: ({"allOf": [True, schema]}, value),
    lambda schema, value: ({"type": "array", "items": schema, "minItems": 1}, [value]),
    lambda schema, value: ({"type": ["array", "string"], "prefixItems": [schema]}, [value]),
    lambda schema, value: ({"type": "object", "properties": {"type": schema}, "required": ["type"]}, {"type": value}),
]
ROOTS = [
    lambda schema: {"type": "object", "properties": {"key": schema}, "required": ["key"]},
    lambda schema: {"additionalProperties": schema},
    lambda schema: {"patternProperties": {"^k": schema}, "additionalProperties": False},
    lambda schema: {"allOf": [{"properties": {"key": schema}}, {"required": ["key"]}]},
    lambda schema: {"anyOf": [{"properties": {"other": {}}, "required": ["other"]}, {"properties": {"key": schema}}]},
    lambda schema: {"$ref": "#/definitions/call", "definitions": {"call": {"properties": {"key": schema}}}},
]


@st.composite
def schemas_and_arguments(draw):
    schema, value = draw(st.sampled_from(LEAVES))
    for wrap in draw(st.lists(st.sampled_from(WRAPPERS), max_size=2)):
        schema, value = wrap(schema, value)
    return draw(st.sampled_from(ROOTS))(schema) | {"$defs": DEFINITIONS}, {"key": value}


@given(schemas_and_arguments())
def test_arguments_keep_their_types_in_every_format(case):
    schema, arguments = case
    jsonschema.Draft202012Validator(schema).validate(arguments)
    for call_format in FORMATS:
        assert read(call_format, FORMATS[call_format].write("f", arguments), schema)[2] == [arguments]


@given(schemas_and_arguments())
def test_a_schemas_example_is_valid(case):
    schema, _ = case
    jsonschema.Draft202012Validator(schema).validate(JsonSchema(schema).example_object())


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_coder", "qwen3_5_think", "nemotron_3_nano", "llama3_1"])
def test_a_template_renders_any_schema(name):
    schemas = [{}, *(root(schema) for root in ROOTS for schema, _ in LEAVES)]
    text = Template(tiny.tokenizer(name)).render([{"role": "user", "content": "Go."}], [tools(s)[0] for s in schemas])
    assert text.count("Does it.") == len(schemas)


KEYWORDS = ["type", "properties", "key", "$ref", "allOf", "anyOf", "oneOf", "enum", "const", "items", "required"]
JUNK = st.recursive(
    st.sampled_from([None, True, False, 1, "#", "#/properties/key", "other.json", "key", "array", "object"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=8,
)


@given(JUNK, st.sampled_from([7, [[7]], {"key": 7}]))
def test_a_malformed_or_circular_schema_costs_no_call(junk, value):
    for schema in (junk, {"properties": {"key": junk}}):
        assert list(read("qwen3_xml", FORMATS["qwen3_xml"].write("f", {"key": value}), schema)[2][0]) == ["key"]
        assert isinstance(JsonSchema(schema).example_object(), dict)
