"""The arguments that `check` makes up for a tool. The jsonschema package is the oracle."""

import jsonschema
import pytest

from rollyard.base.example_arguments import example_arguments

DEFINITIONS = {
    "Way": {"enum": ["left", "right"]},
    "Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "way": {"$ref": "#/$defs/Way"}}},
}


def with_parameter(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], "$defs": DEFINITIONS}


CASES = {
    "an enum": ({"enum": ["a", "b", "c"]}, ["a", "b", "c"]),
    "a reference": ({"$ref": "#/$defs/Way"}, ["left", "right"]),
    "a recursive reference": ({"$ref": "#/$defs/Node"}, []),
    "a constant": ({"const": 7}, [7]),
    "wide bounds": ({"type": "integer", "minimum": -40, "maximum": 900}, [-40, 900]),
    "narrow bounds": ({"type": "integer", "minimum": 20, "maximum": 24}, [20, 21, 22, 23, 24]),
    "exclusive bounds": ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.5]),
    "no bounds": ({"type": "integer"}, [-1, 0, 4]),
    "a multiple": ({"type": "integer", "minimum": 11, "multipleOf": 7}, [14]),
    "a list of types": ({"type": ["boolean", "null"]}, [True, False, None]),
    "a union": ({"anyOf": [False, {"$ref": "#/$defs/Way"}, {"type": "null"}]}, ["right", None]),
    "anything": (True, ["1", ""]),
    "an array": ({"type": "array", "items": {"$ref": "#/$defs/Way"}}, [[], ["right"]]),
    "an object": ({"type": "object", "properties": {"way": {"$ref": "#/$defs/Way"}}}, [{"way": "right"}]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_member_and_bound_is_tried_and_every_value_is_valid(case):
    parameter, expected = CASES[case]
    schema = with_parameter(parameter)
    plain, *others = example_arguments(schema)
    values = [arguments["x"] for arguments in [plain, *others]]
    assert [value for value in expected if value not in values] == []
    for arguments in others:
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("schema", [True, False, {}, {"type": "object"}, {"properties": 3}, {"$ref": "#"}])
def test_a_schema_with_no_properties_gets_empty_arguments(schema):
    assert example_arguments(schema) == [{}]


def test_each_branch_of_a_union_of_actions_is_tried():
    branches = [{"properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in ("walk", "jump")]
    assert example_arguments({"oneOf": branches}) == [{"kind": "walk"}, {"kind": "jump"}]
