"""Trains the agent in agent.py, as it is."""

import random

from agent import answer
from openai import AsyncOpenAI

from rollyard import Environment, Episode, Limits, Reward

WORDINGS = {
    "+": ["Add {a} and {b}.", "Find the sum of {a} and {b}.", "What is {a} plus {b}?"],
    "-": ["Subtract {b} from {a}.", "Find the difference between {a} and {b}.", "What is {a} minus {b}?"],
    "*": ["Multiply {a} by {b}.", "Find the product of {a} and {b}.", "What is {a} times {b}?"],
}


def task(seed: str) -> dict:
    rng = random.Random(seed)
    a, b, sign = rng.randint(1000, 9999), rng.randint(100, 999), rng.choice("+-*")
    result = {"+": a + b, "-": a - b, "*": a * b}[sign]
    return {"prompt": rng.choice(WORDINGS[sign]).format(a=a, b=b), "answer": str(result)}


async def agent(episode: Episode, endpoint) -> str:
    async with AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        return await answer(client, endpoint.model, episode.task["prompt"])


def correct(episode: Episode) -> bool:
    return episode.reply.strip() == episode.task["answer"]


def valid_call(episode: Episode) -> bool:
    return any(call.result and not call.result.startswith("Error") for call in episode.calls)


env = Environment(
    tasks=lambda index: task(f"train {index}"),
    eval_tasks=[task(f"eval {index}") for index in range(64)],
    agent=agent,
    rewards=[correct, Reward(valid_call, weight=0.2)],
    limits=Limits(turns=2),
)
