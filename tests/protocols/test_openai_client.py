"""Evaluation against a server on loopback that speaks OpenAI's chat completions."""

import json
import socket
from contextlib import aclosing
from itertools import count

import httpx
import pytest
from scripted import GO

import rollyard
from rollyard import Environment, Limits, RollyardError
from rollyard.config import Sampling
from rollyard.protocols.openai.client import ApiPolicy
from rollyard.records import ContextOverflow, PolicyRequest


def completion(message, finish_reason="stop"):
    """The status and body of a response with this message."""
    usage = {"prompt_tokens": 20, "completion_tokens": 5}
    return 200, {
        "choices": [{"message": {"role": "assistant", **message}, "finish_reason": finish_reason}],
        "usage": usage,
    }


def uses_the_tool(request):
    """Respond as a model that calls the tool on the prompt's number, and then replies with the tool's result."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        assistant_message = request["messages"][-2]
        assert last["tool_call_id"] == assistant_message["tool_calls"][0]["id"]
        return completion({"content": f"<think>So.</think>{last['content']}"})
    function = {"name": request["tools"][0]["function"]["name"], "arguments": json.dumps({"n": int(last["content"])})}
    return completion(
        {"content": None, "tool_calls": [{"id": "x", "type": "function", "function": function}]}, "tool_calls"
    )


def double(n: int) -> int:
    """Double it."""
    return 2 * n


def correct(episode):
    return int(episode.reply or 0) == 2 * int(episode.task["prompt"])


def doubling_env(**options):
    """An environment of nine tasks, each of which is to double a number."""
    defaults = {"tasks": [{"prompt": str(n)} for n in range(1, 10)], "tools": [double], "rewards": [correct]}
    return Environment(**defaults | options)


def test_a_tool_round_goes_through_the_server(serve, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    requests = []

    def respond(request):
        requests.append(request)
        return uses_the_tool(request)

    url = serve(respond)
    report = rollyard.evaluate(
        doubling_env(),
        base_url=url,
        model="m",
        api_key_env="MY_KEY",
        num_tasks=3,
        group_size=2,
        sampling={"max_tokens": 9},
    )
    assert report.episodes == 6
    assert report.reward == 1
    assert report.outcomes == {"completed": 6}
    assert report.tools["double"].calls == 6
    assert requests
    for request in requests:
        assert request["path"] == "/v1/chat/completions"
        assert request["key"] == "Bearer secret"
        assert request["model"] == "m"
        assert request["max_tokens"] == 9


def test_transient_failures_are_retried(serve):
    statuses = iter([429, 503, 500])

    def respond(request):
        if status := next(statuses, None):
            return status, {}
        return uses_the_tool(request)

    url = serve(respond)
    assert rollyard.evaluate(doubling_env(), base_url=url, num_tasks=1).reward == 1


@pytest.mark.slow
def test_a_task_that_the_server_keeps_failing_is_dropped_not_scored(serve):
    url = serve(lambda request: (500, {}) if request["messages"][0]["content"] == "3" else uses_the_tool(request))
    report = rollyard.evaluate(doubling_env(), base_url=url)
    assert report.dropped == 1
    assert report.reward == 1
    assert report.outcomes == {"completed": 8, "environment_failure": 1}


def test_a_judge_that_answers_429_on_a_third_of_calls_drops_those_episodes(serve):
    calls = count()
    judge_url = serve(lambda request: (429, {}) if next(calls) % 3 == 0 else (200, 1))

    def judged(episode):
        return httpx.post(judge_url, json={}).raise_for_status().json()

    report = rollyard.evaluate(doubling_env(rewards=[judged]), base_url=serve(uses_the_tool))
    assert report.dropped == 3
    assert report.reward == 1
    assert report.rewards == {"judged": 1}
    [cause] = report.errors
    assert "429" in cause


def overflows_on_the_second_turn(request):
    if len(request["messages"]) > 1:
        return 400, "maximum context length is 9"
    return uses_the_tool(request)


@pytest.mark.parametrize(
    ("respond", "limits", "outcome"),
    [
        (lambda request: completion({"content": "2"}, "length"), Limits(), "token_limit"),
        (uses_the_tool, Limits(sampled_tokens=5), "token_limit"),
        (uses_the_tool, Limits(tokens=20), "environment_failure"),
        (overflows_on_the_second_turn, Limits(), "token_limit"),
        (lambda request: (200, {"choices": []}), Limits(), "environment_failure"),
    ],
)
def test_limits_and_faults_get_their_outcomes(serve, respond, limits, outcome):
    assert rollyard.evaluate(doubling_env(limits=limits), base_url=serve(respond), num_tasks=1).outcomes == {outcome: 1}


def test_a_server_that_wants_max_completion_tokens_gets_it(serve):
    rejection = 400, {"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}}
    url = serve(lambda request: uses_the_tool(request) if request.get("max_completion_tokens") == 9 else rejection)
    assert rollyard.evaluate(doubling_env(), base_url=url, sampling={"max_tokens": 9}).reward == 1


def test_a_wrong_key_stops_the_evaluation(serve):
    with pytest.raises(RollyardError, match=r"answered 401.*the key"):
        rollyard.evaluate(doubling_env(), base_url=serve(lambda request: (401, {})))


@pytest.mark.slow
def test_a_server_that_is_not_there_stops_the_evaluation():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(RollyardError, match="is the server running"):
            rollyard.evaluate(doubling_env(), base_url=f"http://127.0.0.1:{reserved.getsockname()[1]}/v1", num_tasks=1)


def test_a_malformed_call_is_scored_even_if_the_server_refuses_to_see_it_again(serve):
    def respond(request):
        if len(request["messages"]) == 1:
            return completion({"tool_calls": [{"id": "x", "function": {"name": "double", "arguments": "{broken"}}]})
        return (400, {}) if "{broken" in str(request["messages"][1]) else completion({"content": "0"})

    report = rollyard.evaluate(doubling_env(), base_url=serve(respond), num_tasks=1)
    assert report.reward == 0
    assert report.tools["double"].failures == 1


@pytest.mark.slow
@pytest.mark.parametrize("finish_reason", ["error", "abort"])
def test_a_reply_that_the_server_keeps_failing_to_finish_is_dropped(serve, finish_reason):
    url = serve(lambda request: completion({"content": "2"}, finish_reason))
    report = rollyard.evaluate(doubling_env(), base_url=url, num_tasks=1)
    assert report.reward is None
    [cause] = report.errors
    assert finish_reason in cause


async def api_reply(url, request, **sampling):
    """The turn that the server at `url` gives for a request."""
    async with aclosing(ApiPolicy(url, "m", Sampling(**sampling), api_key=None, timeout=60)) as policy:
        return await policy.session(0).reply(request, max_context=1000, tokens_left=None)


@pytest.mark.anyio
async def test_a_reply_that_the_server_did_not_finish_is_requested_again(serve):
    answers = iter([completion({"content": "1"}, "abort"), (200, {"error": "Busy"}), completion({"content": "12"})])
    turn = await api_reply(serve(lambda request: next(answers)), PolicyRequest(GO))
    assert turn.message["content"] == "12"


def test_a_reply_that_was_filtered_is_scored(serve):
    url = serve(lambda request: completion({"content": None}, "content_filter"))
    assert rollyard.evaluate(doubling_env(), base_url=url, num_tasks=1).reward == 0


@pytest.mark.anyio
async def test_an_overflow_that_is_reported_with_the_status_200_is_an_overflow(serve):
    url = serve(lambda request: (200, {"error": {"code": 400, "message": "The maximum context length is 9"}}))
    assert isinstance(await api_reply(url, PolicyRequest(GO)), ContextOverflow)


@pytest.mark.anyio
async def test_a_requests_template_arguments_are_sent_over_the_runs_own(serve):
    url = serve(lambda request: completion({"content": json.dumps(request["chat_template_kwargs"])}))
    turn = await api_reply(url, PolicyRequest(GO, template_args={"b": 3}), template={"a": 1, "b": 2})
    assert json.loads(turn.message["content"]) == {"a": 1, "b": 3}


REASONED = [*GO, {"role": "assistant", "content": "4", "reasoning_content": "Hm."}, *GO]


@pytest.mark.anyio
async def test_the_historys_reasoning_reaches_the_server(serve):
    url = serve(lambda request: completion({"content": request["messages"][1].get("reasoning_content")}))
    assert (await api_reply(url, PolicyRequest(REASONED))).message["content"] == "Hm."


@pytest.mark.anyio
async def test_reasoning_that_the_server_rejects_is_left_out_with_a_warning(serve, caplog):
    url = serve(lambda request: (422, {}) if "Hm." in str(request) else completion({"content": "5"}))
    assert (await api_reply(url, PolicyRequest(REASONED))).message["content"] == "5"
    assert "rejects reasoning_content" in caplog.text


def prefill_server(kind, **continuation):
    """Respond as this kind of server does to messages that end with the assistant's."""

    def respond(request):
        is_asked = request.get("continue_final_message")
        is_contradictory = is_asked and request.get("add_generation_prompt", True)
        if (is_asked and kind == "openai") or (is_contradictory and kind in ("vllm", "llama.cpp")):
            return 400, {}
        continues = kind == "llama.cpp" or (is_asked and kind != "ignores it")
        repeated = request["messages"][-1]["content"] if kind == "llama.cpp" else ""
        message = continuation or {"content": f"{repeated}1" if continues else "A new reply."}
        status, body = completion(message)
        return status, body | {"usage": {"prompt_tokens": 20 if continues else 25}}

    return respond


def prefilled(start):
    return PolicyRequest([*GO, {"role": "assistant", "content": start}], continues=True)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["vllm", "sglang", "llama.cpp"])
async def test_a_prefill_is_continued_and_is_in_the_reply_once(serve, kind):
    turn = await api_reply(serve(prefill_server(kind)), prefilled("1"))
    assert turn.message == {"role": "assistant", "content": "11"}


@pytest.mark.anyio
@pytest.mark.parametrize("continuation", [{"content": " see.</think>9"}, {"reasoning": " see.", "content": "9"}])
async def test_a_prefill_may_end_inside_the_reasoning(serve, continuation):
    turn = await api_reply(serve(prefill_server("vllm", **continuation)), prefilled("<think>Let me"))
    assert turn.message == {"role": "assistant", "content": "9", "reasoning_content": "Let me see."}


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["openai", "ignores it"])
async def test_a_server_that_cannot_continue_a_prefill_stops_the_evaluation(serve, kind):
    with pytest.raises(RollyardError, match="continue_final_message") as raised:
        await api_reply(serve(prefill_server(kind)), prefilled("1"))
    assert not isinstance(raised.value, rollyard.Unavailable)
