"""Training and decoding over the token tree give the results of the stock model, run on one sequence at a time."""

import math
from collections import Counter
from itertools import product

import anyio
import pytest
import tiny
import torch
from decoding import decode, stock_sample
from hypothesis import given, settings
from hypothesis import strategies as st
from learners import (
    FUSED_MODELS,
    PADDED_MODELS,
    TREE_MODELS,
    VARIANTS,
    assert_close,
    backward,
    cached_pair,
    model_pair,
    pop_gradient,
    reinforce_loss,
    scored_episode,
)

from rollyard.config import Settings
from rollyard.engine.cpu import linear
from rollyard.engine.learning import packed_batch
from rollyard.engine.learning.packed_batch import PackedBatch
from rollyard.engine.model import attention, tiles
from rollyard.engine.sampling.tree_decoder import TreeDecoder
from rollyard.engine.tree import TokenTree
from rollyard.records import SampleRequest, TurnTokens
from rollyard.rl.training.policy_gradient import example_with_uniform_advantage


@st.composite
def batches(draw):
    """Batches of (turns, advantage), where a turn is (context, sampled tokens).

    There are so few token values that turns share prefixes, repeat each other, and branch off anywhere.
    """
    tokens = st.lists(st.integers(3, 5), min_size=1, max_size=5)
    batch = []
    history = [[]]
    for _ in range(draw(st.integers(1, 5))):
        turns = []
        for _ in range(draw(st.integers(1, 3))):
            earlier = draw(st.sampled_from(history))
            keep = draw(st.just(len(earlier)) | st.integers(0, len(earlier)))
            context = earlier[:keep]
            if not context or not draw(st.booleans()):
                context += draw(tokens)
            sampled = draw(tokens)
            turns.append((context, sampled))
            history.append(context + sampled)
        batch.append((turns, draw(st.sampled_from([-1.5, -0.25, 0, 0.5, 1]))))
    return batch


def on_policy_episodes(batch, stock, temperature=1.0):
    """The batch as episodes that the stock model sampled."""

    def turn_tokens(context, sampled):
        return TurnTokens(context, sampled, tiny.stock_logprobs(stock, context, sampled, temperature).tolist())

    return [scored_episode([turn_tokens(*turn) for turn in turns], advantage) for turns, advantage in batch]


def run_backward(*arguments):
    return anyio.run(backward, *arguments)


def spy_on(monkeypatch, owner, name):
    """Make a function record its arguments. Returns the list of them, with one tuple per call."""
    calls = []
    original = getattr(owner, name)

    def recording(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, recording)
    return calls


@pytest.mark.parametrize("architecture", TREE_MODELS + PADDED_MODELS)
def test_tree_attention_is_used_exactly_for_the_models_that_support_it(architecture):
    model, _ = cached_pair(architecture)
    assert (model.why_padded is None) == (architecture in TREE_MODELS)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "rank", "round_weights"), VARIANTS)
@settings(max_examples=15)
@given(batch=batches(), budget=st.sampled_from([1, 12, 1000]), tile_size=st.sampled_from([2, 5, 256]))
def test_logprobs_and_gradients_equal_the_stock_models(architecture, rank, round_weights, batch, budget, tile_size):
    model, stock = cached_pair(architecture, rank, round_weights)
    config = Settings(micro_batch_tokens=budget, sampling={"temperature": 0.7})
    episodes = on_policy_episodes(batch, stock, 0.7)
    turns = [turn.tokens for episode in episodes for turn in episode.turns]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_MAX_TILE_QUERIES", {"cpu": tile_size, "accelerator": tile_size})
        patch.setattr(attention, "_MAX_FOLDED_QUERIES", 3)
        patch.setattr(tiles, "_MIN_CAUSAL_TILE_QUERIES", 4 if tile_size == 5 else 999)
        found = PackedBatch(example_with_uniform_advantage(turns, 0), padded=architecture in PADDED_MODELS).logprobs(
            model, 0.7
        )
        run_backward(model, episodes, config)
    assert_close(found, torch.tensor([logprob for turn in turns for logprob in turn.logprobs]))
    reinforce_loss(episodes, stock, 0.7).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["k_proj", "up_proj"], ["down_proj"], ["1.self_attn.o_proj"]]
)
@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
def test_an_adapter_of_some_layers_with_its_own_alpha_equals_pefts(architecture, targets):
    model, stock = model_pair(architecture, 4, alpha=6, targets=targets)
    episodes = on_policy_episodes([([([3, 4], [5, 6, 7])], 1), ([([3, 4], [5, 8])], -1)], stock)
    run_backward(model, episodes, Settings())
    reinforce_loss(episodes, stock).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))
    request = SampleRequest([3, 4], 5)
    [sample] = decode(TreeDecoder(model), [request])
    assert sample.logprobs == pytest.approx(stock_sample(stock, request).logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
def test_logits_taken_in_chunks_give_the_same_gradient(monkeypatch, architecture):
    monkeypatch.setattr(linear, "_MAX_LOGITS_PER_CHUNK", 1)
    monkeypatch.setattr(linear, "_MIN_TOKENS_PER_CHUNK", 5)
    monkeypatch.setattr(packed_batch, "_MAX_LOGITS_PER_CHUNK", 1)
    model, stock = cached_pair(architecture, 4)
    torch.manual_seed(0)
    episodes = on_policy_episodes(
        [([([3, 4], torch.randint(32, (100,)).tolist())], sign) for sign in (1, -1, 0.5)], stock
    )
    run_backward(model, episodes, Settings())
    reinforce_loss(episodes, stock).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))


def test_only_distinct_tokens_that_lead_to_a_loss_are_computed(monkeypatch):
    model, stock = model_pair("llama")
    prompt = [9] * 50
    logits_calls = spy_on(monkeypatch, model, "logits")
    batch = [
        ([(prompt, [3, 4, 5])], 1),
        ([(prompt, [3, 4, 5])], 1),
        ([(prompt, [3, 6, 7])], -2),
        ([(prompt, [8, 8])], 0),
    ]
    update = run_backward(model, on_policy_episodes(batch, stock), Settings())
    assert update.computed_tokens == 53
    assert update.flat_tokens == 156
    assert update.trained_tokens == 11
    assert [len(states) for (states,) in logits_calls] == [4]


def test_masks_grow_in_proportion_to_the_batch(device):
    def mask_entries(groups):
        tree = TokenTree()
        rows = [[group] * 40 + [token] * 60 for group in range(groups) for token in range(100, 108)]
        metadata = attention.AttentionMetadata([tree.insert([], row) for row in rows], device)
        return sum(mask.numel() for mask in metadata.tiles_and_masks(None, torch.float32)[1])

    assert mask_entries(40) <= 10.5 * mask_entries(4)


@pytest.mark.parametrize("architecture", ["mistral", "llama4_text", "gemma4_text"])
def test_a_sliding_window_costs_in_proportion_to_the_context(architecture, monkeypatch):
    monkeypatch.setitem(tiles._MAX_TILE_QUERIES, "accelerator", 128)
    model, _ = cached_pair(architecture)
    calls = spy_on(monkeypatch, attention, "_attend_tile")

    def mask_entries(length):
        calls.clear()
        PackedBatch(example_with_uniform_advantage([TurnTokens([3] * length, [4], [0.0])], 0)).logprobs(model, 1)
        return sum(mask.numel() for _, _, mask, *_ in calls)

    assert 0 < mask_entries(3200) <= 4.2 * mask_entries(800)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "temperature"), [("llama", 1.0), ("qwen3", 0.6), ("mistral", 1.0)])
def test_episodes_that_share_a_path_still_sample_from_the_stock_models_distribution(architecture, temperature):
    model, stock = model_pair(architecture, vocab_size=24)
    prompt = [3, 4, 5, 6, 7]
    count = 6000
    requests = [SampleRequest(prompt, 2, frozenset(), temperature, seed) for seed in range(count)]
    samples = decode(TreeDecoder(model), requests)
    seen = Counter(tuple(sample.tokens) for sample in samples)
    expected = {
        reply: count * tiny.stock_logprobs(stock, prompt, reply, temperature).sum().exp().item()
        for reply in product(range(24), repeat=2)
    }
    # A chi-square test, in which the replies that are expected fewer than 5 times share one cell.
    cells = [(seen[reply], mean) for reply, mean in expected.items() if mean >= 5]
    cells.append((count - sum(found for found, _ in cells), count - sum(mean for _, mean in cells)))
    chi_square = sum((found - mean) ** 2 / mean for found, mean in cells)
    degrees_of_freedom = len(cells) - 1
    assert degrees_of_freedom > 50
    assert abs(chi_square - degrees_of_freedom) < 4 * math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize("stagger", [0, 2])
def test_the_sampler_computes_each_distinct_prefix_once(stagger):
    decoder = TreeDecoder(cached_pair("llama")[0], speculate=False)
    requests = [SampleRequest([7] * 20 + [task], 6, temperature=0.3, seed=seed) for task in (3, 4) for seed in range(8)]
    samples = decode(decoder, requests, stagger=stagger)
    rows = [[*request.prompt, *sample.tokens] for request, sample in zip(requests, samples, strict=True)]
    distinct = {tuple(row[:end]) for row in rows for end in range(1, len(row))}
    assert decoder.computed_tokens == len(distinct)
    assert len(distinct) < 22 + 16 * 5  # so some sampled tokens were shared, and not only the prompts


@pytest.mark.anyio
@pytest.mark.parametrize("temperature", [1.0, 0.6])
async def test_before_any_update_the_ratio_is_one(temperature):
    model, _ = model_pair("qwen3", 4)
    requests = [SampleRequest([3, 4, 5], 8, temperature=temperature, seed=seed) for seed in range(6)]
    episodes = [
        scored_episode([TurnTokens([3, 4, 5], sample.tokens, sample.logprobs)], 1)
        for sample in decode(TreeDecoder(model), requests)
    ]
    update = await backward(model, episodes, Settings(sampling={"temperature": temperature}))
    assert update.loss == pytest.approx(-1, abs=1e-5)


@pytest.mark.parametrize("architecture", [*FUSED_MODELS, "gemma2", "granite"])
def test_the_cpu_optimisations_are_used_only_where_they_are_exact(architecture, device):
    model, _ = cached_pair(architecture, 4, round_weights=True)
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert model.is_fused == (is_x86 and architecture in FUSED_MODELS)
    assert (model.plain_head is not None) == model.is_fused
    if model.plain_head:
        assert model.plain_head.joined.float16 is not None
        unrounded_model, _ = cached_pair(architecture, 4, round_weights=False)
        assert unrounded_model.plain_head.joined.float16 is None


def test_a_layer_that_has_changed_is_not_fused(monkeypatch):
    mlp = type(tiny.model("llama").model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", lambda self, x, forward=mlp.forward: 1.1 * forward(self, x))
    model, stock = model_pair("llama", 4)
    request = SampleRequest([3, 4], 5)
    [found] = decode(TreeDecoder(model), [request])
    assert not model.is_fused
    assert found.logprobs == pytest.approx(stock_sample(stock, request).logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", TREE_MODELS)
def test_branches_decoded_in_a_padded_tile_sample_what_each_would_alone(architecture, monkeypatch):
    monkeypatch.setitem(tiles._CALL_COST, "accelerator", tiles._CALL_COST["cpu"])
    model, stock = cached_pair(architecture)
    padded_tile_calls = spy_on(monkeypatch, tiles, "_padded_tile")
    requests = [SampleRequest([3 + seed] * (2 + seed), 6, seed=seed) for seed in range(6)]
    for request, found in zip(requests, decode(TreeDecoder(model, speculate=False), requests), strict=True):
        assert found.logprobs == pytest.approx(stock_sample(stock, request).logprobs, abs=1e-4)
    assert padded_tile_calls


def test_speculation_saves_passes_and_changes_no_sample(monkeypatch):
    model, _ = cached_pair("llama")
    passes = spy_on(monkeypatch, model, "tree_states")
    # At this temperature the replies soon repeat themselves, which prompt lookup can draft.
    requests = [SampleRequest([3, 4, 5], 150, temperature=0.02, seed=seed) for seed in range(2)]
    plain_samples = decode(TreeDecoder(model, speculate=False), requests)
    plain_passes = len(passes)
    speculative_samples = decode(TreeDecoder(model), requests)
    speculative_passes = len(passes) - plain_passes
    for found, expected in zip(speculative_samples, plain_samples, strict=True):
        assert found.tokens == expected.tokens
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert speculative_passes < 0.8 * plain_passes


def test_long_episodes_still_share_their_prompt_when_each_is_over_the_budget():
    model, stock = cached_pair("llama", 4, round_weights=True)
    episodes = on_policy_episodes([([([9] * 100, [token] * 10)], token - 6.5) for token in range(3, 11)], stock)
    assert run_backward(model, episodes, Settings(micro_batch_tokens=64)).computed_tokens == 100 + 8 * 9
    reinforce_loss(episodes, stock).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))


def test_a_training_pass_is_never_mistaken_for_decoding():
    """The batch has as many chains as new tokens, like a decoding pass, but its chains do not have one each."""
    model, stock = cached_pair("llama")
    episodes = on_policy_episodes([([([first, 4], [5])], 1) for first in range(3, 31) for _ in range(2)], stock)
    turns = [turn.tokens for episode in episodes for turn in episode.turns]
    assert_close(
        PackedBatch(example_with_uniform_advantage(turns, 0)).logprobs(model, 1),
        torch.tensor([turn.logprobs[0] for turn in turns]),
    )


@pytest.mark.slow
def test_a_prompt_past_every_budget_is_still_shared_and_needs_no_mask():
    model, stock = cached_pair("llama", 4, round_weights=True)
    episodes = on_policy_episodes([([([9] * 1000, [token, 4, 5])], token - 7.5) for token in range(6, 10)], stock)
    assert run_backward(model, episodes, Settings(micro_batch_tokens=64)).computed_tokens == 1000 + 4 * 2
    reinforce_loss(episodes, stock).backward()
    assert_close(pop_gradient(model.hf_model), pop_gradient(stock))
    chain = TokenTree().insert([], [9] * 1000)
    metadata = attention.AttentionMetadata([chain], model.device)
    _, [mask] = metadata.tiles_and_masks(None, torch.float32, sdpa_heads=2)
    assert mask.numel() == 0
