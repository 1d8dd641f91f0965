"""Training on padded batches stays within the token budget, and gives the stock model's gradient."""

from random import Random
from types import SimpleNamespace

import pytest
import tiny
import torch
from learners import assert_close, cached_pair, pop_gradient

from rollyard.engine.learning.interface import Objective, TokenSequence
from rollyard.engine.learning.learner import LocalLearner
from rollyard.engine.learning.micro_batches import plan_micro_batches

pytestmark = pytest.mark.anyio

BUDGET = 48


def turn(context, seed, advantage=1.0):
    return TokenSequence(context, Random(seed).choices(range(3, 32), k=3), [advantage] * 3, [-3.5] * 3)


def rewritten_episode(seed, advantage):
    """Turns that share a prompt, of which none is a prefix of another."""
    return [turn([9] * 16 + [3 + number] * (1 + number), seed + number, advantage) for number in range(4)]


def growing_episode(seed, advantage):
    first = turn([9] * 4, seed, advantage)
    return [first, turn([*first.context, *first.targets, 5], seed + 1, advantage)]


BATCHES = {
    "rewritten histories": [rewritten_episode(0, 1.0), rewritten_episode(10, -0.5), growing_episode(20, 0.5)],
    "a long row among short ones": [[turn([9] * 30, 0)], *([turn([task], task, -0.5)] for task in range(3, 9))],
}


@pytest.fixture
def passes(monkeypatch):
    """A function that returns a list, which gets the shape of each of a model's passes."""

    def record(model):
        shapes = []
        forward = model.padded_states
        monkeypatch.setattr(model, "padded_states", lambda ids: shapes.append(ids.shape) or forward(ids))
        return shapes

    return record


def example_logprobs(stock, example):
    return torch.cat([tiny.stock_logprobs(stock, sequence.context, sequence.targets) for sequence in example])


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2", "mamba"])
@pytest.mark.parametrize("name", BATCHES)
async def test_no_pass_exceeds_the_budget_with_its_padding(architecture, name, passes):
    model, stock = cached_pair(architecture)
    batch = BATCHES[name]
    shapes = passes(model)
    await LocalLearner(model, micro_batch_tokens=BUDGET).forward_backward(batch, Objective(loss="cross_entropy"))
    sum(-example[0].token_weights[0] * example_logprobs(stock, example).sum() for example in batch).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))
    assert max(shape.numel() for shape in shapes) <= BUDGET


def squared_sum(logprobs, sampled_logprobs, advantages):
    return advantages[0] * (logprobs - sampled_logprobs).sum().square() / 10


def gspo_without_clipping(logprobs, sampled_logprobs, advantages):
    return -advantages[0] * (logprobs - sampled_logprobs).mean().exp()


@pytest.mark.parametrize(("loss", "formula"), [("gspo", gspo_without_clipping), (squared_sum, squared_sum)])
async def test_a_loss_of_whole_examples_stays_within_the_budget(loss, formula, passes):
    model, stock = cached_pair("lfm2", 4)
    batch = BATCHES["rewritten histories"]
    shapes = passes(model)
    objective = Objective(loss=loss, divisor=3, clip=(1, 1000), kl_weight=0.1)
    result = await LocalLearner(model, micro_batch_tokens=BUDGET).forward_backward(batch, objective)

    expected = 0
    for example in batch:
        logprobs = example_logprobs(stock, example)
        base_ratios = (example_logprobs(model.base, example).detach() - logprobs).exp()
        kl = (logprobs + 3.5).exp() * (base_ratios - 1 - base_ratios.log())
        expected += formula(logprobs, -3.5, example[0].token_weights) / 3 + 0.1 * kl.sum()
    expected.backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))
    assert result.loss == pytest.approx(expected.item(), rel=1e-4)
    assert max(shape.numel() for shape in shapes) <= BUDGET


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "lfm2", "mamba"])
async def test_a_row_over_the_budget_runs_alone_with_gradient_checkpointing(architecture, passes):
    model, stock = cached_pair(architecture)
    batch = [[turn([9] * 60, 0)], [turn([3], 1)], [turn([4], 2)]]
    shapes = passes(model)
    widths = []
    [first_module, *_] = model.checkpointable_layers[0].children()
    with first_module.register_forward_pre_hook(lambda *_: widths.append(shapes[-1][1])):
        await LocalLearner(model, micro_batch_tokens=BUDGET).forward_backward(batch, Objective(loss="cross_entropy"))
    sum(-example_logprobs(stock, example).sum() for example in batch).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))
    assert shapes == [(1, 62), (2, 3)]
    assert widths == [62, 62, 3]


async def test_turns_and_episodes_that_are_prefixes_of_a_row_share_it(passes):
    model, _ = cached_pair("lfm2")
    shapes = passes(model)
    await LocalLearner(model, micro_batch_tokens=BUDGET).logprobs([growing_episode(0, 1)] * 8)
    assert shapes == [(1, 10)]


def test_ranks_divide_the_rows_and_keep_an_example_of_one_row_whole():
    model, _ = cached_pair("lfm2")
    batch = [growing_episode(seed, 1) for seed in (0, 0, 2, 4, 6)]
    batch[1] = [batch[1][0], turn([*batch[1][1].context, 6], 9)]  # its first turn is also in the first episode's row
    planned = [
        [(entry.example, entry.index_in_example) for entry in entries]
        for rank in range(2)
        for part in plan_micro_batches(batch, model, SimpleNamespace(rank=rank, size=2), 12, keep_examples_whole=True)
        for entries in part.micro_batches
    ]
    assert sorted(planned) == [[(example, 0), (example, 1)] for example in range(5)]
