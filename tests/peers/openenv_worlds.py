"""OpenEnv environments, written with OpenEnv's own package. One app serves them all, each under a path."""

import itertools
from pathlib import Path

from fastapi import FastAPI
from fastmcp import FastMCP
from fastmcp.tools.tool import ToolResult
from mcp.types import ImageContent
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State
from pydantic import field_validator


class CounterEnvironment(MCPEnvironment):
    """Keeps a total. Each call earns 1, or -0.25 if it fails, and the episode ends once the total reaches 10."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("counter")

        @server.tool
        def add(amount: int) -> str:
            """Add to the total."""
            if amount < 0:
                raise ValueError("only upwards")
            self.total += amount
            return f"the total is {self.total}"

        @server.tool
        def plot() -> ToolResult:
            """Draw the total."""
            return ToolResult([ImageContent(type="image", data="AAAA", mimeType="image/png")], {"total": self.total})

        super().__init__(server)

    def reset(self, seed=None, start=0, **_):
        self.total = start
        return Observation(metadata={"hidden": "the target is 10"})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(observation, CallToolObservation):
            observation.reward = -0.25 if observation.error else 1
            observation.done = self.total >= 10
            observation.metadata = {"left": 10 - self.total}
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


class Move(Action):
    direction: int

    @field_validator("direction")
    @classmethod
    def is_not_negative(cls, direction):
        if direction < 0:
            raise ValueError("must not be negative")
        return direction


class Position(Observation):
    cell: int


class CorridorEnvironment(Environment):
    """Each move costs 0.1, and reaching cell 3 earns 1. Direction 0 is left, 1 is right, and any other raises.

    Direction 9 also breaks its own session for good. Every move raises while the file `outage` exists.
    """

    def reset(self, seed=None, start=0, outage=None):
        self.cell = start
        self.outage = outage
        self.is_broken = False
        return self._observe(0.5)

    def step(self, action):
        self.is_broken |= action.direction == 9
        if self.is_broken or (self.outage and Path(self.outage).exists()):
            raise ConnectionError("the simulator is down")
        self.cell += [-1, 1][action.direction]
        return self._observe(1 if self.cell == 3 else -0.1)

    def _observe(self, reward):
        return Position(cell=self.cell, reward=reward, done=self.cell == 3, metadata={"exit": 3, "solution": "right"})

    @property
    def state(self):
        return State()


class Answer(Action):
    word: str


class Question(Observation):
    question: str


class QuizEnvironment(Environment):
    """Asks the next question of the whole server, unless it is given a `number`. It raises at all but yes and no."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    numbers = itertools.count()

    def reset(self, seed=None, number=None):
        return Question(question=f"Is {next(self.numbers) if number is None else number} even?")

    def step(self, action):
        return Question(question="", reward={"yes": 1, "no": 0}[action.word], done=True)

    @property
    def state(self):
        return State()


app = FastAPI()
app.get("/health")(lambda: {"status": "healthy"})
app.mount("/counter", create_app(CounterEnvironment, CallToolAction, CallToolObservation, max_concurrent_envs=4))
app.mount("/corridor", create_app(CorridorEnvironment, Move, Position))  # with room for one session
app.mount("/quiz", create_app(QuizEnvironment, Answer, Question, max_concurrent_envs=8))
