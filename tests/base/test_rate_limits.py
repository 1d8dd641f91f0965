"""Waiting out a server's rate limit, on a clock that only the client's waits advance."""

import random
import time
from email.utils import formatdate
from functools import partial
from types import SimpleNamespace

import anyio.lowlevel
import httpx
import pytest

from rollyard.base import retrying
from rollyard.base.http_client import JsonClient
from rollyard.chat.completions import read_chat_completion
from rollyard.errors import Unavailable

pytestmark = pytest.mark.anyio

OK = {"choices": [{"finish_reason": "stop", "message": {"content": "4"}}]}


@pytest.fixture
def waits(monkeypatch):
    """The waits so far, none of which takes any time."""
    waits = []

    async def sleep(seconds):
        waits.append(seconds)
        await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(retrying, "anyio", SimpleNamespace(sleep=sleep))
    return waits


@pytest.fixture
def connect(monkeypatch):
    """Makes a function that posts to a stand-in server, given a function from a request to its response."""
    http_client = httpx.AsyncClient

    def connect(respond, timeout=1):
        monkeypatch.setattr(httpx, "AsyncClient", partial(http_client, transport=httpx.MockTransport(respond)))
        client = JsonClient("http://127.0.0.1/v1", token=None, timeout=timeout, max_concurrency=8)
        return partial(client.post, body={}, read=read_chat_completion)

    return connect


def refusing_while(is_limited, status=429, **refusal):
    return lambda request: httpx.Response(status, **refusal) if is_limited() else httpx.Response(200, json=OK)


@pytest.mark.parametrize(
    "refusal",
    [
        {},
        {"headers": {"Retry-After": "1"}},
        {"headers": {"retry-after-ms": "20"}},
        {"headers": {"Retry-After": "soon"}},
        {"headers": {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}},
        {"text": "You exceeded your current quota. GenerateRequestsPerMinutePerProjectPerModel-FreeTier"},
        {"text": "Rate limit reached on tokens per day (TPD)", "headers": {"Retry-After": "30"}},
        {"status": 200, "json": {"error": {"code": 429, "message": "Rate limited upstream"}}},
    ],
    ids=range(8),
)
async def test_a_limit_per_minute_is_waited_out_in_few_requests(connect, waits, refusal):
    post = connect(refusing_while(lambda: sum(waits) < 60, **refusal))
    assert (await post("")).text == "4"
    assert len(waits) < 20


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"retry-after-ms": "40500"},
        lambda: {"retry-after-ms": "40500", "Retry-After": "55"},
        lambda: {"Retry-After": "40"},
        lambda: {"Retry-After": formatdate(time.time() + 41, usegmt=True)},
    ],
)
async def test_the_wait_is_the_one_that_the_server_asks_for(connect, waits, status, headers):
    await connect(refusing_while(lambda: not waits, status, headers=headers()))("")
    assert waits == [pytest.approx(40, abs=5)]


@pytest.mark.parametrize(
    "refusal",
    [
        {"json": {"error": {"code": "insufficient_quota"}}},
        {"text": "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 40000"},
        {"text": "You exceeded your current quota. GenerateRequestsPerDayPerProjectPerModel-FreeTier"},
        {"text": "Rate limit exceeded: free-models-per-day"},
        {"headers": {"Retry-After": "3600"}},
    ],
    ids=range(5),
)
async def test_a_quota_that_waiting_cannot_mend_fails_at_once(connect, waits, refusal):
    with pytest.raises(Unavailable, match="the account's quota"):
        await connect(refusing_while(lambda: True, **refusal))("")
    assert waits == []


async def test_a_limit_that_never_lifts_is_waited_for_once_and_not_by_every_request(connect, waits):
    post = connect(refusing_while(lambda: True))
    for _ in range(10):
        with pytest.raises(Unavailable, match=r"429.*no request got through"):
            await post("")
    assert 60 < sum(waits) < 180


async def test_a_server_that_has_recovered_is_waited_for_again(connect, waits):
    post = connect(lambda request: httpx.Response(200 if is_open(request) else 429, json=OK))

    def is_open(request):
        return request.url.path.endswith("open") or (request.url.path.endswith("later") and sum(waits) > 190)

    with pytest.raises(Unavailable):
        await post("never")
    await post("open")
    assert (await post("later")).text == "4"


async def test_a_request_keeps_waiting_while_others_get_through(connect, waits):
    def respond(request):
        is_limited = request.url.path.endswith("unlucky") and sum(waits) < 600
        return httpx.Response(429 if is_limited else 200, json=OK)

    async def post_others():
        while True:
            await post("lucky")

    post = connect(respond)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(post_others)
        completion = await post("unlucky")
        tasks.cancel_scope.cancel()
    assert completion.text == "4"


async def test_a_wait_is_reported_once(connect, waits, caplog):
    await connect(refusing_while(lambda: len(waits) < 3))("")
    assert caplog.text.count("Waiting for a rate limit") == 1


@pytest.mark.parametrize("status", [429, 500])
async def test_retries_leave_the_callers_random_numbers_alone(connect, waits, status):
    state = random.getstate()
    await connect(refusing_while(lambda: len(waits) < 3, status))("")
    assert random.getstate() == state


async def test_a_server_that_sends_only_whitespace_times_out(connect, waits):
    async def whitespace():
        while True:
            yield b"\n"
            await anyio.sleep(0.005)

    post = connect(lambda request: httpx.Response(200, content=whitespace()), timeout=0.02)
    with anyio.fail_after(5), pytest.raises(Unavailable, match="no answer"):
        await post("chat/completions")
