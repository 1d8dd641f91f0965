"""An ordinary agent, written with the `openai` package. It knows nothing of Rollyard."""

import json
import operator
import re

from openai import AsyncOpenAI

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALC = {
    "name": "calc",
    "description": "Evaluate an arithmetic expression.",
    "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
}


def calc(arguments: str) -> str:
    """A bad call is answered, not raised: an agent that crashes gets its episode dropped, and learns nothing."""
    try:
        left, sign, right = re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", json.loads(arguments)["expression"]).groups()
        return str(OPERATORS[sign](int(left), int(right)))
    except (ValueError, LookupError, TypeError, AttributeError):
        return 'Error: give an expression such as {"expression": "12 * 3"}'


def example(id: str, question: str, expression: str) -> list[dict]:
    call = {"name": "calc", "arguments": json.dumps({"expression": expression})}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": id, "content": calc(call["arguments"])},
        {"role": "assistant", "content": calc(call["arguments"])},
    ]


EXAMPLES = example("a", "What is 5127 times 846?", "5127 * 846") + example("b", "What is 7390 minus 218?", "7390 - 218")


async def answer(client: AsyncOpenAI, model: str, question: str) -> str:
    messages = [*EXAMPLES, {"role": "user", "content": question}]
    while True:
        completion = await client.chat.completions.create(
            model=model, messages=messages, tools=[{"type": "function", "function": CALC}]
        )
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            result = calc(call.function.arguments) if call.function.name == "calc" else "Error: the only tool is calc"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
