"""A prefix that spans several micro-batches is computed once, and the gradient is still the stock model's."""

import copy
from dataclasses import replace

import pytest
import tiny
import torch
from learners import FULL_VARIANTS, LORA_VARIANTS, TREE_MODELS, assert_close, cached_pair, model_pair, pop_gradient

from rollyard.engine.learning.interface import Objective, TokenSequence
from rollyard.engine.learning.learner import LocalLearner
from rollyard.engine.model.language_model import LanguageModel

pytestmark = pytest.mark.anyio

BUDGET = 40
CROSS_ENTROPY = Objective(loss="cross_entropy")


def group(prompt):
    """Eight examples, each with ten tokens of its own to compute after the prompt."""
    return [[TokenSequence([*prompt, token], [token, *range(3, 12)], [token / 10 - 1] * 10)] for token in range(4, 12)]


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


def stock_logprobs(stock, batch):
    return torch.stack([tiny.stock_logprobs(stock, sequence.context, sequence.targets) for [sequence] in batch])


def stock_gradient(stock, batch):
    weights = torch.tensor([sequence.token_weights for [sequence] in batch])
    (-weights * stock_logprobs(stock, batch)).sum().backward()
    return pop_gradient(stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", [*(variant for variant in FULL_VARIANTS if variant[0] in TREE_MODELS), *LORA_VARIANTS], ids=str
)
async def test_each_groups_prompt_is_computed_once_over_its_micro_batches(variant):
    model, stock = cached_pair(*variant)
    batch = group(range(3, 23)) + group(range(10, 30))
    learner = LocalLearner(model, micro_batch_tokens=BUDGET)
    result = await learner.forward_backward(batch, CROSS_ENTROPY)

    assert result.computed_tokens == 2 * (20 + 8 * 10)
    assert relative_error(pop_gradient(model.hf_model), stock_gradient(stock, batch)) < 1e-4
    assert_close(torch.tensor(await learner.logprobs(batch)), stock_logprobs(stock, batch))


async def test_no_pass_with_its_prefix_is_over_the_budget(monkeypatch):
    model, _ = model_pair("llama", 4)
    passes = []
    tree_states = model.tree_states
    monkeypatch.setattr(model, "tree_states", lambda ids, tree: passes.append(len(ids)) or tree_states(ids, tree))
    await LocalLearner(model, micro_batch_tokens=BUDGET).forward_backward(group(range(3, 23)), CROSS_ENTROPY)
    assert passes == [20] * 5


@pytest.mark.parametrize("targets", [["down_proj"], ["1.mlp.down_proj"]])
async def test_the_prefixs_keys_need_not_depend_on_the_adapter(targets):
    model, stock = model_pair("llama", 4, targets=targets)
    batch = group(range(3, 23))
    await LocalLearner(model, micro_batch_tokens=BUDGET).forward_backward(batch, CROSS_ENTROPY)
    assert relative_error(pop_gradient(model.hf_model), stock_gradient(stock, batch)) < 1e-4


@pytest.mark.parametrize("has_own_reference", [False, True])
async def test_the_reference_model_has_a_prefix_of_its_own(has_own_reference):
    model, stock = model_pair("llama", 4)
    batch = group(range(3, 23))
    sampled = zip(batch, stock_logprobs(stock, batch).tolist(), strict=True)
    batch = [[replace(sequence, sampled_logprobs=logprobs)] for [sequence], logprobs in sampled]
    objective = Objective(loss="importance_sampling", kl_weight=1)
    learners = [LocalLearner(model, micro_batch_tokens=budget) for budget in (BUDGET, 1000)]
    if has_own_reference:
        for learner in learners:
            await learner.set_reference()
        for parameter in model.trained_parameters:
            parameter.data *= 1.5

    in_parts = await learners[0].forward_backward(batch, objective)
    gradient = pop_gradient(model.hf_model)
    at_once = await learners[1].forward_backward(batch, objective)
    assert in_parts.kl == pytest.approx(at_once.kl, rel=1e-4)
    assert in_parts.kl > 0.01
    assert relative_error(gradient, pop_gradient(model.hf_model)) < 1e-4


async def test_gspo_on_episodes_of_two_turns_is_the_same_as_in_one_pass():
    model, stock = model_pair("llama")
    batch = []
    for [first] in group(range(3, 23)):
        second = replace(
            first,
            context=[*first.context, *first.targets[:2], 30],
            targets=[5, 6],
            token_weights=first.token_weights[:2],
        )
        turns = [(turn, tiny.stock_logprobs(stock, turn.context, turn.targets) - 0.1) for turn in (first, second)]
        batch.append([replace(turn, sampled_logprobs=logprobs.tolist()) for turn, logprobs in turns])
    objective = Objective(loss="gspo", kl_weight=1)

    in_parts = await LocalLearner(model, micro_batch_tokens=50, needs_reference=True).forward_backward(batch, objective)
    gradient = pop_gradient(model.hf_model)
    at_once = await LocalLearner(model, needs_reference=True).forward_backward(batch, objective)
    assert in_parts.computed_tokens == at_once.computed_tokens
    assert relative_error(gradient, pop_gradient(model.hf_model)) < 1e-4


async def test_in_bfloat16_the_gradient_is_near_the_stock_models_in_float32(device):
    stock = tiny.model("llama", initializer_range=0.05)
    model = LanguageModel(copy.deepcopy(stock).to(device), autocast=torch.bfloat16)
    batch = group(range(3, 23))
    result = await LocalLearner(model, micro_batch_tokens=BUDGET).forward_backward(batch, CROSS_ENTROPY)
    assert result.computed_tokens == 20 + 8 * 10
    assert relative_error(pop_gradient(model.hf_model), stock_gradient(stock, batch)) < 0.02
