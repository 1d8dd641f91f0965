"""Static checks of an environment's tasks, examples and tool schemas. They are cheap, so every run does them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from rollyard.chat.tool_calls import call_problem
from rollyard.env.session import LocalTaskSet
from rollyard.env.tasks import Task
from rollyard.env.tools.functions import class_of
from rollyard.env.tools.interface import ToolFunction
from rollyard.errors import InputError
from rollyard.records import Finding

_MAX_ROWS = 50_000


async def inspect(training: LocalTaskSet, held_out: LocalTaskSet | None) -> list[Finding]:
    """Run all the static checks. No episode is played."""
    training_rows = await training.tasks.first(_MAX_ROWS)
    findings = list(_check_user_prompt(training, training_rows, "tasks"))
    training_rows = _without_seed_rows(training_rows, training)
    findings += _check_duplicates(training_rows, "tasks", is_generated=training.size is None)
    if held_out:
        held_out_rows = await held_out.tasks.first(_MAX_ROWS)
        findings += _check_user_prompt(held_out, held_out_rows, "eval_tasks")
        held_out_rows = _without_seed_rows(held_out_rows, held_out)
        findings += _check_duplicates(held_out_rows, "eval_tasks", is_generated=held_out.size is None)
        by_prompt = not (training.world or training.environment.agent or training.environment.user)
        findings += _check_overlap(training_rows, held_out_rows, by_prompt=by_prompt)
    findings += _check_examples(training)
    for function in training.toolbox.functions.values():
        findings += _check_schema(function)
    return findings


def _without_seed_rows(rows: list[Task], tasks: LocalTaskSet) -> list[Task]:
    """The rows, or none if they only stand for seeds: they are all the same, and a reset or a user makes the task."""
    env = tasks.environment
    makes_tasks = env.openenv or env.user or hasattr(class_of(env.world), "reset")
    if makes_tasks and len(rows) > 1 and all(_canonical_json(row) == _canonical_json(rows[0]) for row in rows):
        return []
    return rows


def _check_duplicates(rows: list[Task], keyword: str, *, is_generated: bool) -> Iterator[Finding]:
    """Warn of repeated tasks. Up to half of the tasks that a function generates may be repeats."""
    indices_by_row = defaultdict(list)
    for index, row in enumerate(rows):
        if row:  # an empty task only stands for a seed
            indices_by_row[_canonical_json(row)].append(index)
    duplicate_sets = [indices for indices in indices_by_row.values() if len(indices) > 1]
    repeats = sum(len(indices) - 1 for indices in duplicate_sets)
    tolerated = len(rows) / 2 if is_generated else 0
    if repeats > tolerated:
        first, second = duplicate_sets[0][:2]
        yield Finding(
            "duplicates",
            "warning",
            f"{repeats} of {len(rows)} {keyword} repeat an earlier one",
            f"tasks {first} and {second} are the same",
            "Remove the repeats, unless they are meant to count for more",
        )


def _check_overlap(training: list[Task], held_out: list[Task], *, by_prompt: bool) -> Iterator[Finding]:
    """Warn of held-out tasks that are also trained on. Compares prompts or whole rows, ignoring case and spacing."""

    def key(row: Task) -> str:
        text = _canonical_json(row.get("prompt") if by_prompt else row)
        return " ".join(text.replace("\\n", " ").casefold().split())

    training_indices = {key(row): index for index, row in enumerate(training) if row}
    overlaps = [
        (index, training_indices[key(row)]) for index, row in enumerate(held_out) if key(row) in training_indices
    ]
    if overlaps:
        held_out_index, training_index = overlaps[0]
        yield Finding(
            "overlap",
            "warning",
            f"{len(overlaps)} of {len(held_out)} eval_tasks are also trained on, so evaluation would measure memory",
            f"held-out task {held_out_index} is training task {training_index}",
            "Take them out of one of the two",
        )


def _check_user_prompt(tasks: LocalTaskSet, rows: list[Task], keyword: str) -> Iterator[Finding]:
    """Report the first task whose fields do not fit the simulated user's prompt."""
    user = tasks.environment.user
    if not user:
        return
    for index, row in enumerate(rows):
        try:
            user.instructions(row)
        except InputError as error:
            remedy = "Give every task the prompt's fields, and write {{ or }} for a brace"
            yield Finding(
                "user", "error", "the simulated user cannot play a task", f"{keyword}[{index}]: {error}", remedy
            )
            return


def _check_examples(tasks: LocalTaskSet) -> Iterator[Finding]:
    """Warn of the first call in the examples that would fail. It is no error: an example may show how to recover."""
    env = tasks.environment
    if env.agent or env.openenv:  # their tools are not known until an episode begins
        return
    schemas = {name: function.parameters for name, function in tasks.toolbox.functions.items()}
    for number, message in enumerate(env.examples, 1):
        for call in message.get("tool_calls", ()):
            if problem := call_problem(call["function"], schemas):
                yield Finding(
                    "examples",
                    "warning",
                    "an example shows a call that would fail",
                    f"message {number}: {problem}",
                    "Correct it: the model will copy it",
                )
                return


def _check_schema(function: ToolFunction) -> Iterator[Finding]:
    """Report a tool whose schema is invalid, or which has no description."""
    if problem := _schema_problem(function.parameters):
        remedy = "Correct it where the tool is defined"
        yield Finding("schemas", "error", f'the schema of tool "{function.name}" is not valid', problem, remedy)
    elif not function.description.strip():
        evidence = _canonical_json(function.parameters)[:200]
        remedy = "Say in a sentence what it does: that is all that the model knows of it"
        yield Finding("schemas", "warning", f'tool "{function.name}" has no description', evidence, remedy)


def _schema_problem(schema: dict[str, Any]) -> str | None:
    from jsonschema import Draft202012Validator, SchemaError, validators

    try:
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        return f"{error.json_path}: {error.message:.200}"
    if schema.get("type", "object") != "object":
        return f"its parameters are of the type {schema['type']}, not an object"
    return None


def _canonical_json(value: Any) -> str:
    """Any value as JSON text to compare by, with a mapping's top-level keys sorted."""
    if isinstance(value, Mapping):
        value = dict(sorted(value.items(), key=lambda item: str(item[0])))
    try:
        return json.dumps(value, default=repr, skipkeys=True)
    except ValueError:  # it holds itself
        return repr(value)
