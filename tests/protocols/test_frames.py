"""What frames carry between a remote session and its handler, in one process."""

import json
from contextlib import AsyncExitStack
from functools import partial

import pytest
from scripted import Script

from rollyard import Environment, Step
from rollyard.config import Settings
from rollyard.protocols.local import open_environment
from rollyard.protocols.openenv.frames import WireObservation, decode_response, frame
from rollyard.protocols.openenv.remote_session import RemoteTaskSet, parse_as
from rollyard.protocols.openenv.session_handler import SessionHandler
from rollyard.records import PolicyRequest
from rollyard.rl.rollout.episode import GroupSpec, LocalRolloutRunner

pytestmark = pytest.mark.anyio


class Blackjack:
    def reset(self, episode):
        return Step("21.", reward=1.5, done=True) if episode.task["is_dealt_21"] else "12."

    def step(self, reply):
        return Step("Bust.", reward=-1, done=True)


class DirectConnection:
    """A `Connection` straight to a handler."""

    def __init__(self, handler):
        self.connect_and_send = self.send = handler.answer
        self.close = handler.close


@pytest.fixture
async def handler():
    env = Environment([{"is_dealt_21": True}, {"is_dealt_21": False}], world=Blackjack)
    async with AsyncExitStack() as stack:
        yield SessionHandler(await open_environment("cards", env, Settings(), stack))


async def exchange(handler, kind, **data):
    return json.loads(await handler.answer(frame(kind, data)))["data"]


async def test_a_remote_episode_that_is_done_at_reset_has_no_turn(handler):
    tasks = RemoteTaskSet("cards", 2, False, partial(DirectConnection, handler), Settings())
    episode = await LocalRolloutRunner(Script(), Settings().rewards).play(GroupSpec(tasks, 0, 0), 0)
    assert episode.messages == [{"role": "user", "content": "21."}]
    assert episode.outcome == "completed"
    assert episode.reward == 1.5


async def test_any_client_is_told_that_a_reset_has_ended_the_episode(handler):
    response = await exchange(handler, "reset", task=0)
    assert response["done"] is True
    assert response["reward"] == 1.5


async def test_a_client_that_steps_after_such_a_reset_gets_its_result(handler):
    await exchange(handler, "reset", task=0)
    response = await exchange(handler, "step", message="Hit.")
    assert response["observation"]["ended_by"] == "completed"
    assert response["observation"]["messages"] == []
    assert response["reward"] == 1.5


async def test_the_next_episode_is_played_as_usual(handler):
    await exchange(handler, "reset", task=0)
    assert (await exchange(handler, "reset", task=1))["done"] is False
    assert (await exchange(handler, "step", message="Hit."))["reward"] == -1


def test_an_agents_prefill_and_template_arguments_cross_a_frame():
    request = PolicyRequest([{"role": "assistant", "content": "So"}], continues=True, template_args={"think": False})
    sent = frame("observation", WireObservation([], ask=request))
    assert parse_as(WireObservation, decode_response(sent)).ask == request
