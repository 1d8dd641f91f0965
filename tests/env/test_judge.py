"""A judge that is wrapped in an author's own function, and one whose reply did not finish."""

import asyncio
import threading
import time
from functools import partial

import pytest
from chat_servers import Recorder, text_of
from scripted import EnvHarness, Script, play

from rollyard import Environment, Reward, judge
from rollyard.base.concurrency import gather

pytestmark = pytest.mark.anyio


def completion(finish_reason, content='{"score": 1}'):
    return 200, {"choices": [{"finish_reason": finish_reason, "message": {"content": content}}]}


def judged_env(url, wrap=lambda inner: inner, **options):
    inner = judge("Is it kind?", model="big", base_url=url, **options)
    return Environment([{"prompt": "Go."}], rewards=[Reward(wrap(inner), name="kind")])


def in_async_function(inner):
    async def reward(episode):
        return await inner(episode)

    return reward


def in_sync_function(inner):
    return lambda episode: asyncio.run(inner(episode))


def in_lambda(inner):
    return lambda episode: inner(episode)


class InObject:
    def __init__(self, inner):
        self.inner = inner

    async def __call__(self, episode):
        return await self.inner(episode)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [partial, in_lambda, in_async_function, in_sync_function, InObject])
async def test_a_wrapped_judge_keeps_its_slots_and_its_queue_does_not_time_out(serve, wrap):
    slot = threading.Lock()
    found_the_slot_free = []

    def answer(request):
        found_the_slot_free.append(not slot.locked())
        with slot:
            time.sleep(0.25)
        return completion("stop")

    async with EnvHarness(judged_env(serve(answer), wrap, max_concurrency=1), timeouts={"environment": 0.8}) as harness:
        episodes = await gather([partial(harness.play, Script("a"))] * 5)
    assert [episode.reward for episode in episodes] == [1] * 5
    assert found_the_slot_free == [True] * 5


async def test_the_wrappers_own_time_still_counts(serve):
    def then_hang(inner):
        async def reward(episode):
            await inner(episode)
            await asyncio.sleep(60)

        return reward

    env = judged_env(serve(lambda request: completion("stop")), then_hang)
    episode = await play(env, "a", timeouts={"environment": 0.1})
    assert episode.outcome == "metric_failure"


@pytest.mark.parametrize(
    ("finish_reason", "cause"),
    [("length", "ran out of tokens"), ("content_filter", "filtered"), ("error", "not finish"), ("abort", "not finish")],
)
async def test_a_score_in_a_reply_that_the_judge_did_not_end_is_not_used(serve, finish_reason, cause):
    unfinished = completion(finish_reason, 'At first I thought {"score": 1}, but')
    episode = await play(judged_env(serve(lambda request: unfinished)), "a")
    assert episode.outcome == "metric_failure"
    assert cause in episode.error


@pytest.mark.parametrize("finish_reason", ["length", "abort"])
async def test_a_judge_that_did_not_finish_is_asked_again(serve, finish_reason):
    answers = iter([completion(finish_reason), completion("stop", [{"type": "text", "text": '{"score": 0.5}'}])])
    episode = await play(judged_env(serve(lambda request: next(answers))), "a")
    assert episode.reward == 0.5


async def test_the_judge_sees_the_prompt_once_however_its_column_is_spelled(serve):
    server = Recorder(lambda request: '{"score": 1}')
    kind = judge("Is it kind?", model="big", base_url=serve(server))
    await play(Environment([{"Prompt": "Greet Ada."}], rewards=[kind]), "Hello.")
    [request] = server.requests
    assert text_of(request).count("Greet Ada.") == 1
