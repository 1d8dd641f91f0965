"""The vLLM sampler's reading of unusual answers: a reply that the server did not finish, or a list with no length."""

from contextlib import aclosing

import pytest

from rollyard import RollyardError
from rollyard.engine.sampling.vllm import VllmSampler
from rollyard.records import SampleRequest

pytestmark = pytest.mark.anyio


async def sample_from(serve, reasons):
    """Sample from a server whose nth answer is the token n, with the nth of these reasons."""
    answers = enumerate(reasons)

    def respond(request):
        token, reason = next(answers)
        tokens = {"token_ids": [token], "prompt_token_ids": request["prompt"], "logprobs": {"token_logprobs": [-1]}}
        return 200, {"model": request["model"], "choices": [{"finish_reason": reason, **tokens}]}

    async with aclosing(VllmSampler(serve(respond), api_key=None, timeout=60)) as sampler:
        return await sampler.sample(SampleRequest([7], max_tokens=1))


async def test_an_unfinished_reply_is_sampled_again(serve):
    sample = await sample_from(serve, ["abort", "error", None, "length"])
    assert sample.tokens == [3]


async def test_a_server_that_keeps_aborting_stops_the_run(serve):
    with pytest.raises(RollyardError, match=r"sampling.url: .*abort"):
        await sample_from(serve, ["abort"] * 5)


async def context_length_from(serve, status, body):
    url = serve(lambda _: (status, body), allow_get=True)
    async with aclosing(VllmSampler(url, api_key=None, timeout=60)) as sampler:
        return await sampler.context_length()


@pytest.mark.parametrize(("status", "body"), [(200, {"data": [{"id": "model"}]}), (404, {"detail": "Not Found"})])
async def test_a_proxy_that_lists_no_length_sets_no_limit(serve, status, body):
    assert await context_length_from(serve, status, body) is None


@pytest.mark.parametrize(("status", "cause"), [(200, "not a list of models"), (401, "401"), (503, "503")])
async def test_a_failure_to_list_the_models_names_the_setting(serve, status, cause):
    with pytest.raises(RollyardError, match=f"sampling.url: .*{cause}"):
        await context_length_from(serve, status, {"error": "no"})
