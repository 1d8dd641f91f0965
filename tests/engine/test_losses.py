"""The losses and the optimiser step. Expected values enumerate every reply of a model with four tokens."""

import math
from itertools import product
from unittest import mock

import pytest
import tiny
import torch
from learners import assert_close, backward, cached_pair, model_pair, pop_gradient, scored_episode

from rollyard.config import Settings
from rollyard.engine.learning.interface import AdamParameters, Objective, TokenSequence
from rollyard.engine.learning.learner import LocalLearner
from rollyard.errors import RollyardError
from rollyard.jobs.settings_files import load_settings
from rollyard.records import TurnTokens

pytestmark = pytest.mark.anyio

PROMPT = [3, 1]
VOCAB_SIZE = 4
SELF_TEST_SEQUENCES = [[1, 2, 3, 0, 1, 2], [1, 2, 0, 3, 3, 1], [2, 1, 0, 0, 3, 2]]
"""Replaces the tokens of `LanguageModel`'s self-tests, which need a larger vocabulary."""


def replies(length):
    return [list(reply) for reply in product(range(VOCAB_SIZE), repeat=length)]


def logprobs(model, reply, temperature=1.0):
    return tiny.stock_logprobs(model, PROMPT, reply, temperature)


def reward(reply):
    """An arbitrary function of a reply."""
    return math.sin(1 + 3 * reply[0] + 7 * reply[-1] ** 2)


def small_pair(rank):
    with mock.patch("rollyard.engine.model.language_model._SELF_TEST_SEQUENCES", SELF_TEST_SEQUENCES):
        return model_pair("llama", rank, vocab_size=VOCAB_SIZE)


def perturbed_learner(rank):
    """A learner, its model and the stock twin, whose weights have moved well away from the base model's."""
    model, stock = small_pair(rank)
    learner = LocalLearner(model, needs_reference=True)
    perturb(model, stock)
    return learner, model, stock


def perturb(model, stock):
    """Add the same random noise to the trained weights of both models."""
    twins = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    for ours, twin in zip(model.trained_parameters, twins, strict=True):
        ours.data += 0.03 * torch.randn_like(ours)
        twin.data.copy_(ours.data)
    model.drop_caches()


async def expected_gradient(learner, model, sampler, length, objective, advantage=reward):
    """The mean gradient and the mean KL estimate over all replies, weighted by their probability under `sampler`."""
    mean_gradient = 0
    mean_kl = 0
    for reply in replies(length):
        sampled = logprobs(sampler, reply, objective.temperature).detach()
        sequence = TokenSequence(PROMPT, reply, [advantage(reply)] * length, sampled.tolist())
        result = await learner.forward_backward([[sequence]], objective)
        probability = sampled.sum().exp().item()
        mean_gradient += probability * pop_gradient(model.hf_model)
        mean_kl += probability * result.kl
    return mean_gradient, mean_kl


def expected_reward(model, length, temperature=1.0):
    return sum(logprobs(model, reply, temperature).sum().exp() * reward(reply) for reply in replies(length))


def next_token_distribution(model):
    return torch.distributions.Categorical(logits=model(torch.tensor([PROMPT])).logits[0, -1])


def divergence(model, other):
    """KL(model || other) of the next token."""
    return torch.distributions.kl_divergence(next_token_distribution(model), next_token_distribution(other))


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "cispo", "gspo"])
async def test_on_policy_each_loss_climbs_the_expected_reward(loss, temperature):
    learner, model, stock = perturbed_learner(4)
    clip = load_settings(None, {"loss": loss}).clip
    divisor = 1 if loss == "gspo" else 2  # gspo takes the mean over a reply's tokens itself
    objective = Objective(loss=loss, divisor=divisor, clip=clip, temperature=temperature)
    found, _ = await expected_gradient(learner, model, stock, 2, objective)
    (-expected_reward(stock, 2, temperature) / 2).backward()
    assert found.norm() > 0.1
    assert_close(found, pop_gradient(stock))


async def test_off_policy_importance_sampling_still_climbs_the_expected_reward():
    learner, model, stock = perturbed_learner(4)
    found, _ = await expected_gradient(learner, model, model.base, 1, Objective(loss="importance_sampling"))
    (-expected_reward(stock, 1)).backward()
    assert_close(found, pop_gradient(stock))


@pytest.mark.parametrize("is_stale", [False, True])
@pytest.mark.parametrize("rank", [0, 4])
async def test_the_kl_penalty_descends_the_divergence_of_the_policy_from_the_base(rank, is_stale):
    learner, model, stock = perturbed_learner(rank)
    sampler = model.base if is_stale else stock
    objective = Objective(loss="importance_sampling", kl_weight=1)
    found, estimate = await expected_gradient(learner, model, sampler, 1, objective, advantage=lambda reply: 0)

    expected = divergence(stock, model.base)
    expected.backward()
    assert estimate == pytest.approx(expected.item(), rel=1e-3)
    assert_close(found, pop_gradient(stock))

    # The KL divergence in the other direction has a gradient that this test can tell apart.
    divergence(model.base, stock).backward()
    assert (found - pop_gradient(stock)).norm() > 0.02 * found.norm()


@pytest.mark.parametrize("rank", [0, 4])
async def test_set_reference_measures_the_kl_from_the_weights_at_that_call(rank):
    learner, model, stock = perturbed_learner(rank)
    await learner.set_reference()
    _, start = small_pair(rank)
    start.load_state_dict(stock.state_dict())
    perturb(model, stock)
    objective = Objective(loss="importance_sampling", kl_weight=1)
    found, estimate = await expected_gradient(learner, model, stock, 1, objective, advantage=lambda reply: 0)
    expected = divergence(stock, start)
    expected.backward()
    assert estimate == pytest.approx(expected.item(), rel=1e-3)
    assert_close(found, pop_gradient(stock))


async def gradient_weight(ratios, advantage, **settings):
    """The factor by which these settings scale the REINFORCE gradient of a reply with these importance ratios."""
    model, stock = cached_pair("llama")
    reply = [5 + index % 7 for index in range(len(ratios))]
    current = logprobs(stock, reply)
    sampled = (current.detach() - torch.tensor(ratios).log()).tolist()
    await backward(
        model, [scored_episode([TurnTokens(PROMPT, reply, sampled)], advantage)], load_settings(None, settings)
    )
    (-advantage * current.mean()).backward()
    reinforce_gradient = pop_gradient(stock)
    found = pop_gradient(model.hf_model)
    weight = (found @ reinforce_gradient / (reinforce_gradient @ reinforce_gradient)).item()
    torch.testing.assert_close(found, weight * reinforce_gradient, atol=1e-4 * max(1, weight), rtol=1e-3)
    return weight


@pytest.mark.parametrize(
    ("loss", "ratio", "weight_if_positive", "weight_if_negative"),
    [
        ("importance_sampling", 0.5, 0.5, 0.5),
        ("importance_sampling", 3, 3, 3),
        ("ppo", 0.5, 0.5, 0),
        ("ppo", 0.9, 0.9, 0.9),
        ("ppo", 1.25, 1.25, 1.25),
        ("ppo", 1.5, 0, 1.5),
        ("cispo", 0.01, 0.01, 0.01),
        ("cispo", 3, 3, 3),
        ("cispo", 50, 5, 5),
        ("gspo", 0.999, 0.999, 0),
        ("gspo", 1.0002, 1.0002, 1.0002),
        ("gspo", 1.001, 0, 1.001),
    ],
)
async def test_each_loss_clips_where_its_paper_does(loss, ratio, weight_if_positive, weight_if_negative):
    assert await gradient_weight([ratio], 1, loss=loss) == pytest.approx(weight_if_positive, abs=1e-4)
    assert await gradient_weight([ratio], -1, loss=loss) == pytest.approx(weight_if_negative, abs=1e-4)


async def test_gspo_clips_a_long_episode_of_small_ratios():
    ratios = [math.exp(0.1)] * 200
    assert await gradient_weight(ratios, 1, loss="gspo") == 0
    assert await gradient_weight(ratios, 1, loss="gspo", clip=(0.2, 0.28)) == pytest.approx(math.exp(0.1), abs=1e-3)


@pytest.mark.parametrize("off_policy", [{"max_staleness": 1}, {"updates_per_batch": 2}], ids=str)
@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "gspo"])
async def test_off_policy_importance_ratios_are_truncated(loss, off_policy):
    assert await gradient_weight([3000], -1, loss=loss, **off_policy) == pytest.approx(2, abs=1e-3)
    assert await gradient_weight([1.9], -1, loss=loss, **off_policy) == pytest.approx(1.9, abs=1e-3)


async def test_gspo_weighs_episodes_alike_however_long_and_however_packed():
    model, stock = cached_pair("llama")
    episodes = []
    expected = 0
    for length, advantage in [(2, 1), (9, -0.5), (4, 0)]:
        turns = [([3, turn + 4], [6] * length) for turn in range(2)]
        current = [tiny.stock_logprobs(stock, *turn) for turn in turns]
        turn_tokens = [TurnTokens(*turn, sampled.tolist()) for turn, sampled in zip(turns, current, strict=True)]
        episodes.append(scored_episode(turn_tokens, advantage))
        expected -= advantage * torch.cat(current).mean() / 3
    expected.backward()
    await backward(model, episodes, load_settings(None, {"loss": "gspo", "micro_batch_tokens": 4}))
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))


@pytest.mark.parametrize("budget", [4, 1000])
async def test_a_users_loss_sees_one_example_at_a_time(budget):
    def squared_total(logprobs, sampled_logprobs, advantages):
        return (advantages * (logprobs - sampled_logprobs)).sum() ** 2

    model, stock = cached_pair("llama")
    batch = [
        [TokenSequence([3, 4], [5, 6], [1, 2], [-1, -2]), TokenSequence([3, 9], [7], [3], [-3])],
        [TokenSequence([3, 4], [5, 8], [-1, 1], [-1, -1])],
    ]
    learner = LocalLearner(model, micro_batch_tokens=budget)
    result = await learner.forward_backward(batch, Objective(loss=squared_total, divisor=10))

    a, b = tiny.stock_logprobs(stock, [3, 4], [5, 6])
    [c] = tiny.stock_logprobs(stock, [3, 9], [7])
    d, e = tiny.stock_logprobs(stock, [3, 4], [5, 8])
    expected = ((a + 2 * b + 3 * c + 14) ** 2 + (e - d) ** 2) / 10
    expected.backward()
    assert result.loss == pytest.approx(expected.item(), rel=1e-4)
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (lambda *_: 0.5, "must return a tensor"),
        (lambda logprobs, *_: logprobs.detach(), "no gradient"),
    ],
)
async def test_a_faulty_loss_raises_its_cause_and_leaves_no_gradient(function, message):
    model, _ = cached_pair("llama")
    learner = LocalLearner(model)
    batch = [[TokenSequence([3], [4], [1], [-1])]]
    await learner.forward_backward(batch, Objective(loss="cross_entropy"))
    with pytest.raises(RollyardError, match=message):
        await learner.forward_backward(batch, Objective(loss=function))
    assert not pop_gradient(model.hf_model).any()


async def test_gradient_accumulation_and_optimiser_steps_match_torchs_adamw():
    model, stock = model_pair("qwen2", 4)
    learner = LocalLearner(model)
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.5, 0.7), weight_decay=0.3)
    for version, rate in enumerate([1e-3, 3e-3, 2e-3], 1):
        for targets, weights in [([4, 5], [1.0, 0.5]), ([version], [2.0])]:
            await learner.forward_backward([[TokenSequence([3], targets, weights)]], Objective(loss="cross_entropy"))
            (-torch.tensor(weights) @ tiny.stock_logprobs(stock, [3], targets)).backward()
        adam = AdamParameters(learning_rate=rate, betas=(0.5, 0.7), weight_decay=0.3, max_grad_norm=0.25)
        norm = await learner.optim_step(adam, version)
        assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(trained, 0.25).item(), rel=1e-3)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    [found] = await learner.logprobs([[TokenSequence([3], [4, 5, 6])]])
    assert found == pytest.approx(tiny.stock_logprobs(stock, [3], [4, 5, 6]).tolist(), abs=1e-3)
    assert model.version == 3


async def test_a_gradient_that_is_not_finite_is_not_applied():
    model, stock = model_pair("llama")
    learner = LocalLearner(model)
    await backward(model, [scored_episode([TurnTokens([3], [4], [-500.0])], 1)], Settings(), learner)
    with pytest.raises(RollyardError, match="not finite"):
        await learner.optim_step(AdamParameters(learning_rate=1e-4), 1)
    for parameter, original in zip(model.hf_model.parameters(), stock.parameters(), strict=True):
        assert torch.equal(parameter.cpu(), original)
