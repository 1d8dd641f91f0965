"""Tokenizing a demonstration into a training example, with its environment's system prompt, examples and tools."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from rollyard.chat.preambles import leading_system, with_preamble
from rollyard.chat.teacher_forcing import TeacherForcing
from rollyard.chat.template import Template
from rollyard.chat.tool_calls import call_problem
from rollyard.engine.learning.interface import TokenSequence, TrainingExample
from rollyard.errors import InputError, Unavailable
from rollyard.records import InitialObservation, Message, ToolSchema
from rollyard.sft.formats import Demonstration, is_trained

T = TypeVar("T")


@dataclass(frozen=True)
class ExampleMaker:
    """Gives a demonstration the token ids that its conversation would have in an episode, or when served."""

    template: Template
    file: str
    """The name of the file that the rows came from, for errors."""
    initial_observations: Sequence[InitialObservation] = ()
    """How a few of the environments' tasks begin. The rows get their preamble and tools from these."""
    system_prompt: str | None = None
    """The text of system_prompt_file, which replaces every row's own."""
    max_tokens: int | None = None

    def make(self, row: Demonstration) -> TrainingExample:
        """Tokenize a row into one sequence per trained message. An `InputError` names the row's place in its file."""
        try:
            return self._sequences(row)
        except (InputError, Unavailable) as error:
            raise InputError(f"{self.file} {row.place}: {error}") from None

    def preamble(self, row: Demonstration) -> list[Message]:
        """The system message and the few-shot examples that the model sees before the rest of the row."""
        system = leading_system(row.messages)
        if self.system_prompt:
            system = [{"role": "system", "content": self.system_prompt}]
        env_preambles = [initial.messages[: initial.preamble_length] for initial in self.initial_observations]
        candidates = [with_preamble(system, env_preamble) for env_preamble in env_preambles]
        return with_preamble(system, _common_value(candidates, "system message"))

    def mismatches(self, row: Demonstration) -> list[str]:
        """Which of "a system prompt" and "tools" the row has that match none of the environments' episodes."""
        system = leading_system(self.preamble(row))
        if not self.initial_observations:
            return []
        mismatches = []
        if all(system != leading_system(initial.messages) for initial in self.initial_observations):
            mismatches.append("a system prompt")
        if all(self._tools(row) != initial.tools for initial in self.initial_observations):
            mismatches.append("tools")
        return mismatches

    def failing_call(self, row: Demonstration) -> str | None:
        """What is wrong with the row's first trained call that does not fit its tool's parameters, if it has one."""
        functions = [tool["function"] for tool in self._tools(row)]
        schemas = {function["name"]: function.get("parameters") or {} for function in functions}
        calls = (call for message in row.messages if is_trained(message) for call in message.get("tool_calls", ()))
        return next(filter(None, (call_problem(call["function"], schemas) for call in calls)), None)

    def _tools(self, row: Demonstration) -> list[ToolSchema]:
        """The row's own tools, or else the environments'."""
        return row.tools or _common_value([initial.tools for initial in self.initial_observations], '"tools"')

    def _sequences(self, row: Demonstration) -> list[TokenSequence]:
        conversation = TeacherForcing(self.template, self.preamble(row), self._tools(row))
        sequences = []
        for message in row.messages[len(leading_system(row.messages)) :]:
            unweighted = message.copy()
            unweighted.pop("weight", None)
            if is_trained(message):
                context, targets = conversation.reply(unweighted)
                sequences.append(TokenSequence(context, targets, [1.0] * len(targets)))
            else:
                conversation.append(unweighted)
        length = max(len(sequence.context) + len(sequence.targets) for sequence in sequences)
        if self.max_tokens and length > self.max_tokens:
            raise InputError(
                f"has {length:,} tokens, and the limit is {self.max_tokens:,}. Shorten or remove it or, "
                "if the model takes more, raise limits.tokens"
            )
        return sequences


def _common_value(values: Sequence[list[T]], description: str) -> list[T]:
    """The value that all the environments' episodes agree on, or [] if there are none. Raises if they disagree."""
    if any(value != values[0] for value in values):
        raise InputError(
            f"what comes before a task differs between the environments or their tasks, so it cannot be filled in. "
            f"Give the row its own {description}, or name one environment"
        )
    return values[0] if values else []
