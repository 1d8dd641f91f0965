"""Rollyard teaches a language model to use your tools, by reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollyard.api import evaluate, train
    from rollyard.client.asynchronous import AsyncClient
    from rollyard.client.blocking import Client
    from rollyard.environment.environment import Environment
    from rollyard.environment.gym import Gym
    from rollyard.environment.judge import judge
    from rollyard.environment.openenv import OpenEnv
    from rollyard.environment.rewards import Reward
    from rollyard.errors import RollyardError, Unavailable
    from rollyard.records import Episode, Limits, Score, Step
    from rollyard.sandbox.box import Sandbox
    from rollyard.tools.functions import tool
    from rollyard.tools.mcp import MCP
    from rollyard.tools.tool import Tool

__all__ = [
    "MCP",
    "AsyncClient",
    "Client",
    "Environment",
    "Episode",
    "Gym",
    "Limits",
    "OpenEnv",
    "Reward",
    "RollyardError",
    "Sandbox",
    "Score",
    "Step",
    "Tool",
    "Unavailable",
    "evaluate",
    "judge",
    "tool",
    "train",
]

# Names load on first use, so that a command or an environment pays only for the parts that it needs.
_HOMES = {
    "api": ("evaluate", "train"),
    "client.asynchronous": ("AsyncClient",),
    "client.blocking": ("Client",),
    "environment.environment": ("Environment",),
    "environment.gym": ("Gym",),
    "environment.judge": ("judge",),
    "environment.openenv": ("OpenEnv",),
    "environment.rewards": ("Reward",),
    "errors": ("RollyardError", "Unavailable"),
    "records": ("Episode", "Limits", "Score", "Step"),
    "sandbox.box": ("Sandbox",),
    "tools.functions": ("tool",),
    "tools.mcp": ("MCP",),
    "tools.tool": ("Tool",),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"rollyard.{module}"), name)
        raise AttributeError(f"module 'rollyard' has no attribute {name!r}")
