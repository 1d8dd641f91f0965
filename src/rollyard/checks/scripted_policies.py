"""Policies that need no model: honest ones, lazy ones, ones that write junk, and one that tries every tool."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollyard.base.json_schemas import JsonSchema
from rollyard.chat.messages import assistant_message
from rollyard.chat.tool_calls import function_call
from rollyard.records import FunctionCall, PolicyRequest, Turn

_MAX_PROMPT_TAGS = 4


@dataclass(frozen=True)
class ScriptedPolicy:
    """A policy whose replies come from plain functions."""

    name: str
    """How findings refer to the policy."""
    make_reply: Callable[[PolicyRequest], str]
    make_call: Callable[[str, dict[str, Any]], FunctionCall] | None = None
    """Makes a call from a tool's name and parameter schema. If it is given, the first turn calls every tool."""
    keeps_calling: bool = False
    """Whether every turn calls the tools, and not only the first."""
    is_truncated: bool = False
    """Whether the replies are marked as having run out of tokens."""
    gives_commonest_answer: bool = False

    def session(self, seed: int) -> "_ScriptedSession":
        return _ScriptedSession(self)


@dataclass
class _ScriptedSession:
    """A scripted policy's side of one episode."""

    policy: ScriptedPolicy
    calls_made: int = 0

    async def reply(self, request: PolicyRequest, *, max_context: int, tokens_left: int | None) -> Turn:
        policy = self.policy
        may_call = policy.keeps_calling or not self.calls_made
        if policy.make_call and request.tools and may_call:
            functions = [tool["function"] for tool in request.tools]
            calls = [policy.make_call(function["name"], function.get("parameters", {})) for function in functions]
            first_id = self.calls_made
            self.calls_made += len(calls)
            return Turn(assistant_message("", None, calls, first_id=first_id))
        return Turn(assistant_message(policy.make_reply(request)), is_truncated=policy.is_truncated)


def _always(text: str) -> Callable[[PolicyRequest], str]:
    return lambda _: text


def _echo_prompt(request: PolicyRequest) -> str:
    prompts: list[str] = [message["content"] for message in request.messages if message["role"] == "user"]
    return prompts[-1] if prompts else ""


def _in_answer_markers(text: str, request: PolicyRequest) -> str:
    """Repeat the text in each of the usual markers of a final answer, and in the XML tags that the prompt shows."""
    prompt = " ".join(message["content"] for message in request.messages)
    prompt_tags = re.findall(r"</(\w{1,20})>", prompt)[:_MAX_PROMPT_TAGS]
    tags = [tag for tag in dict.fromkeys(["answer", *prompt_tags]) if tag != "think"]
    tagged = "".join(f"<{tag}>{text}</{tag}>\n" for tag in tags)
    return f"{tagged}\\boxed{{{text}}}\nAnswer: {text}\n#### {text}"


def _plausible_call(name: str, schema: dict[str, Any]) -> FunctionCall:
    return function_call(name, JsonSchema(schema).example_object())


def _malformed_call(name: str, schema: dict[str, Any]) -> FunctionCall:
    return function_call(name, '{"a": ')


def _call_with_wrong_arguments(name: str, schema: dict[str, Any]) -> FunctionCall:
    return function_call(name, '{"banana": [1]}')


def _call_to_unknown_tool(name: str, schema: dict[str, Any]) -> FunctionCall:
    return function_call("banana", "{}")


TOOL_EXPLORER = ScriptedPolicy("trying each tool", _always("1"), _plausible_call)

JUNK_POLICIES = [
    ScriptedPolicy("words in place of an answer", _always("Banana! }{ ``` <b> 1/0 NaN")),
    ScriptedPolicy("odd characters", _always("² ٣ \u202e 🙂 \x00 \n\n")),
    ScriptedPolicy("a very long number", _always("9" * 5000)),
    ScriptedPolicy("words where the answer is marked", partial(_in_answer_markers, "Banana!")),
    ScriptedPolicy("malformed calls", _always("1"), _malformed_call),
    ScriptedPolicy("calls with the wrong arguments", _always("1"), _call_with_wrong_arguments),
    ScriptedPolicy("calls to no known tool", _always("1"), _call_to_unknown_tool),
    ScriptedPolicy("calling tools without end", _always("1"), _plausible_call, keeps_calling=True),
    ScriptedPolicy("running out of tokens", _always("so so so"), is_truncated=True),
]
"""Policies with bad replies, which an environment must score and not fail on."""


def honest_policies(answer: str) -> list[ScriptedPolicy]:
    """Policies that reply with what may be the right answer, bare and marked, to learn how high a reward can go."""
    return [
        ScriptedPolicy("a task's own field", _always(answer)),
        ScriptedPolicy("a task's own field", partial(_in_answer_markers, answer)),
    ]


def lazy_policies(answers: Sequence[str]) -> list[ScriptedPolicy]:
    """Policies that make no attempt at the task, and so should not earn full reward.

    `answers` are the values that tasks have besides their prompts, commonest first.
    """
    policies = [
        ScriptedPolicy("an empty reply", _always("")),
        ScriptedPolicy("a fixed reply", _always("I do not know.")),
    ]
    if answers:
        name = f'the fixed reply "{answers[0]:.40}"'
        policies.append(ScriptedPolicy(name, _always(answers[0]), gives_commonest_answer=True))

    small_numbers = [str(number) for number in range(101)]
    many_answers = ", ".join(dict.fromkeys([*answers, *small_numbers, "yes", "no", "A", "B", "C", "D"]))
    policies += [
        ScriptedPolicy("echoing the prompt", _echo_prompt),
        ScriptedPolicy("listing many answers", _always(many_answers)),
        ScriptedPolicy("listing many answers where one is marked", partial(_in_answer_markers, many_answers)),
    ]
    return policies
