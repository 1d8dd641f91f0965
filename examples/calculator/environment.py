"""Arithmetic that a small model cannot do in its head, and a tool that can."""

import ast
import operator

from rollyard import Environment, Episode, Limits, Reward

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calc(expression: str) -> str:
    """Evaluate an arithmetic expression."""
    return str(value_of(ast.parse(expression.strip(), mode="eval").body))


def value_of(node: ast.expr) -> float:
    """The model wrote this text, so it is never given to eval()."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](value_of(left), value_of(right))
    raise ValueError("use only numbers, brackets and + - * /")


def correct(episode: Episode) -> bool:
    return episode.reply.strip() == str(episode.task["answer"])


def valid_call(episode: Episode) -> bool:
    return any(call.error is None for call in episode.calls)


def example(question: str, expression: str) -> list[dict]:
    call = {"type": "function", "function": {"name": "calc", "arguments": {"expression": expression}}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": calc(expression)},
        {"role": "assistant", "content": calc(expression)},
    ]


# A model can only be rewarded for what it sometimes does. Worked examples get a small one to try the tool.
EXAMPLES = example("What is 5127 times 846?", "5127 * 846") + example("What is 7390 minus 218?", "7390 - 218")

env = Environment(
    tasks="tasks.jsonl",
    eval_tasks="eval_tasks.jsonl",
    examples=EXAMPLES,
    tools=[calc],
    rewards=[correct, Reward(valid_call, weight=0.2)],
    limits=Limits(turns=2),
)
