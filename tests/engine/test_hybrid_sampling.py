"""Sampling from models with recurrent layers: what is shared, by counts of tokens, and that the samples stay exact."""

import copy
from random import Random

import checkpoints
import pytest
import tiny
import torch
from decoding import decode_sequences
from learners import cached_pair, model_pair

from rollyard.chat.template import Template
from rollyard.config import Sampling
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.sampling.padded_decoder import PaddedDecoder
from rollyard.engine.sampling.sampler import LocalSampler
from rollyard.engine.sampling.sequences import SequenceState
from rollyard.records import PolicyRequest, SampleRequest
from rollyard.rl.rollout.token_policy import TokenPolicy

MAMBA_FAMILY = ["mamba", "jamba"]
HYBRIDS = ["qwen3_5_text", "lfm2", *MAMBA_FAMILY, "mamba2", "falcon_h1", "granitemoehybrid", "nemotron_h"]
MAIN_HYBRIDS = ["qwen3_5_text", "lfm2", "mamba"]


def random_tokens(length, seed=0):
    return Random(seed).choices(range(3, 32), k=length)


def assert_exact(stock, sequences):
    for sequence in sequences:
        sample = sequence.to_sample()
        assert len(sample.tokens) == sequence.request.max_tokens
        with torch.no_grad():
            expected = tiny.stock_logprobs(stock, sequence.request.prompt, sample.tokens)
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def distinct_tokens(sequences):
    """The number of distinct contexts that the sequences need computed, which their last tokens are not."""
    return len({tuple(sequence.tokens[:end]) for sequence in sequences for end in range(1, len(sequence.tokens))})


def play_turns(decoder):
    """Three turns of two groups that share a preamble. The results differ in length. Returns every turn's sequence."""
    preamble = random_tokens(12)
    contexts = [preamble + [3 + task] * (2 + task) for task in range(2) for _ in range(2)]
    played = []
    for turn in range(3):
        requests = [SampleRequest(context, 3, seed=10 * turn + index) for index, context in enumerate(contexts)]
        sequences = decode_sequences(decoder, requests)
        played += sequences
        contexts = [sequence.tokens + random_tokens(2 + index % 3, index) for index, sequence in enumerate(sequences)]
    return played


def record_passes(monkeypatch, model):
    """Returns a list that gets the shape of each forward pass that a decoder makes."""
    assert model.cache_support  # runs the self-test, whose passes are not the decoder's
    shapes = []
    forward = model.padded_states

    def recording(ids, **keywords):
        shapes.append(tuple(ids.shape))
        return forward(ids, **keywords)

    monkeypatch.setattr(model, "padded_states", recording)
    return shapes


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [*HYBRIDS, "bloom"])
def test_preambles_prompts_and_histories_are_computed_once_and_exactly(architecture):
    model, stock = cached_pair(architecture)
    decoder = PaddedDecoder(model)
    sequences = play_turns(decoder)
    assert_exact(stock, sequences)
    assert decoder.computed_tokens == distinct_tokens(sequences)


def test_qwen3_5_shares_as_it_is_published_with_a_vision_tower(device):
    stock = checkpoints.build("qwen3_5").eval()
    model = LanguageModel(copy.deepcopy(stock).to(device))
    decoder = PaddedDecoder(model)
    sequences = play_turns(decoder)
    assert_exact(stock, sequences)
    assert decoder.computed_tokens == distinct_tokens(sequences)
    assert model.cache_support.pads


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_rows_of_different_lengths_are_exact_past_a_sliding_window(architecture):
    model, stock = model_pair(architecture)
    with model.stock_attention():
        assert model.cache_support.pads
        assert_exact(stock, play_turns(PaddedDecoder(model)))


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_only_mambas_scan_must_take_one_token_at_a_time(architecture):
    model, _ = cached_pair(architecture)
    assert model.cache_support.needs_stepwise_scan == (architecture in MAMBA_FAMILY)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scan_that_ignores_its_state_is_found_even_where_rounding_hides_it(dtype, device):
    model = LanguageModel(tiny.model("mamba", initializer_range=0.002).to(device, dtype))
    assert model.cache_support.needs_stepwise_scan


@pytest.mark.parametrize("architecture", [*HYBRIDS, "bloom"])
def test_sequences_of_different_lengths_decode_in_one_pass(architecture, monkeypatch):
    model, _ = cached_pair(architecture)
    passes = record_passes(monkeypatch, model)
    decode_sequences(PaddedDecoder(model), [SampleRequest([3 + index] * (2 + 3 * index), 3) for index in range(3)])
    assert passes == [(1, 2), (1, 5), (1, 8), (3, 1), (3, 1)]


def test_short_sequences_are_not_padded_to_a_far_longer_one(monkeypatch):
    model, _ = cached_pair("lfm2")
    passes = record_passes(monkeypatch, model)
    requests = [SampleRequest([3] * 1500, 2), SampleRequest([4, 4], 5), SampleRequest([5, 5, 5], 5)]
    decode_sequences(PaddedDecoder(model, tokens_per_pass=2000), requests)
    assert max(rows for rows, _ in passes) == 2


@pytest.mark.parametrize("stagger", [1, 3, 20])
def test_episodes_that_come_late_share_a_prompt_that_is_read_in_chunks(stagger, monkeypatch):
    model, stock = cached_pair("lfm2")
    passes = record_passes(monkeypatch, model)
    decoder = PaddedDecoder(model, tokens_per_pass=16)
    sequences = decode_sequences(
        decoder, [SampleRequest(random_tokens(70), 1, seed=seed) for seed in range(4)], stagger=stagger
    )
    assert_exact(stock, sequences)
    assert decoder.computed_tokens == 70
    assert max(rows * tokens for rows, tokens in passes) == 16


def test_no_pass_holds_more_than_the_budget_however_many_sequences_wait(monkeypatch):
    model, stock = cached_pair("lfm2")
    passes = record_passes(monkeypatch, model)
    requests = [SampleRequest([first] * 4, 2, seed=first) for first in range(3, 15)]
    assert_exact(stock, decode_sequences(PaddedDecoder(model, tokens_per_pass=8), requests))
    assert max(rows * tokens for rows, tokens in passes) == 8


def test_a_preamble_is_read_twice_at_most_when_prompts_come_one_by_one():
    decoder = PaddedDecoder(cached_pair("lfm2")[0])
    for task in range(3, 9):
        decode_sequences(decoder, [SampleRequest(random_tokens(50) + [task] * 10, 1)])
    assert decoder.computed_tokens == 2 * 50 + 6 * 10


def test_a_history_is_read_twice_at_most_when_the_template_rewrites_the_end_of_each_prompt():
    model, stock = cached_pair("qwen3_5_text")
    decoder = PaddedDecoder(model)
    history = []
    for turn in range(6):
        history += random_tokens(10, turn)
        assert_exact(stock, decode_sequences(decoder, [SampleRequest([*history, 1, 1], 1)]))
    assert decoder.computed_tokens == 6 * 12 + 5 * 10


async def reply_with_stop_string(decoder, model, max_tokens):
    sampler = LocalSampler(decoder, model.worker)
    policy = TokenPolicy(Template(tiny.tokenizer()), sampler, Sampling(max_tokens=max_tokens))
    request = PolicyRequest([{"role": "user", "content": "hello"}], stop=["never said"])
    return await policy.session(0).reply(request, max_context=1000, tokens_left=None)


@pytest.mark.anyio
@pytest.mark.parametrize("architecture", MAIN_HYBRIDS)
async def test_checking_for_a_stop_string_computes_no_token_twice(architecture):
    model, _ = cached_pair(architecture, vocab_size=len(tiny.tokenizer()))
    decoder = PaddedDecoder(model)
    turn = await reply_with_stop_string(decoder, model, 40)
    assert len(turn.tokens.sampled) > 18
    assert decoder.computed_tokens == len(turn.tokens.context) + len(turn.tokens.sampled) - 1


def test_a_reply_in_chunks_keeps_few_states_and_can_be_cut_within_its_last_chunk():
    model, stock = cached_pair("mamba")
    decoder = PaddedDecoder(model)
    tokens = random_tokens(20)
    for chunk in range(8):
        [sequence] = decode_sequences(decoder, [SampleRequest(tokens, 6, seed=chunk)])
        tokens = sequence.tokens
    assert decoder.kept_bytes == 3 * model.cache_support.bytes_per_row

    before = decoder.computed_tokens
    assert_exact(stock, decode_sequences(decoder, [SampleRequest([*tokens[:-4], 1, 1], 1)]))
    assert decoder.computed_tokens - before == 3 + 2


@pytest.mark.parametrize("architecture", MAIN_HYBRIDS)
@pytest.mark.parametrize("rows", [1, 5])
def test_with_little_memory_states_are_evicted_and_samples_stay_exact(architecture, rows):
    model, stock = cached_pair(architecture)
    sequences = play_turns(PaddedDecoder(model, max_bytes=rows * model.cache_support.row_bytes(32)))
    assert_exact(stock, sequences)


def test_kept_states_stay_within_their_memory_and_one_in_use_outlasts_the_rest():
    model, _ = cached_pair("lfm2")
    max_bytes = 6 * model.cache_support.row_bytes(25)
    decoder = PaddedDecoder(model, max_bytes=max_bytes)
    for task in range(3, 23):
        decode_sequences(decoder, [SampleRequest(random_tokens(20) + [task] * 3, 2)])
        assert decoder.kept_bytes <= max_bytes
    assert decoder.computed_tokens == 2 * 20 + 20 * 4


def test_a_request_that_outgrows_memory_fails_alone():
    model, stock = cached_pair("lfm2")
    decoder = PaddedDecoder(model, max_bytes=model.cache_support.row_bytes(20))
    requests = [SampleRequest([3] * 30, 2), SampleRequest([4] * 18, 9), SampleRequest([5, 6], 4)]
    too_long, outgrown, short = decode_sequences(decoder, requests)
    assert "only 20 tokens" in str(too_long.error)
    assert "only 20 tokens" in str(outgrown.error)
    assert len(outgrown.tokens) == 21
    assert_exact(stock, [short])


def test_a_cancelled_request_leaves_the_others_exact():
    model, stock = cached_pair("qwen3_5_text")
    decoder = PaddedDecoder(model, tokens_per_pass=4)
    reading, decoding, other = (SequenceState(SampleRequest([3, 4] + [5] * count, 6)) for count in (30, 0, 3))
    for _ in range(3):
        decoder.advance([decoding, other, reading])
    while not other.done:
        decoder.advance([other])
    assert_exact(stock, [other, *decode_sequences(decoder, [reading.request])])


@pytest.mark.parametrize("architecture", MAIN_HYBRIDS)
def test_new_weights_drop_every_state_even_in_the_middle_of_a_reply(architecture):
    model, stock = model_pair(architecture)
    decoder = PaddedDecoder(model)
    sequence = SequenceState(SampleRequest(random_tokens(9), 6))
    for _ in range(3):
        decoder.advance([sequence])
    for parameter in [*model.hf_model.parameters(), *stock.parameters()]:
        parameter.data *= 1.2
    model.drop_caches()
    assert decoder.kept_bytes == 0
    while not sequence.done:
        decoder.advance([sequence])
    expected = tiny.stock_logprobs(stock, sequence.tokens[:12], sequence.tokens[12:])
    assert sequence.logprobs[3:] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_pass_that_fails_leaves_no_half_written_state():
    model, stock = model_pair("qwen3_5_text")
    decoder = PaddedDecoder(model)
    sequence = SequenceState(SampleRequest([3, 4, 5], 5))
    for _ in range(2):
        decoder.advance([sequence])
    with model.backbone.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        decoder.advance([sequence])
    while not sequence.done:
        decoder.advance([sequence])
    assert_exact(stock, [sequence])


def ignore_positions(inputs):
    inputs.pop("position_ids", None)


def ignore_the_mask(inputs):
    inputs.pop("attention_mask", None)


def forget_before_several_tokens(inputs):
    if inputs["input_ids"].shape[1] > 1:
        inputs["cache"] = None


def forget_always(inputs):
    inputs["cache"] = None


@pytest.mark.parametrize(
    ("fault", "lost"),
    [
        (ignore_positions, "pads"),
        (ignore_the_mask, "pads"),
        (forget_before_several_tokens, "extends"),
        (forget_always, "decodes"),
    ],
)
def test_a_shortcut_that_a_model_gets_wrong_is_not_taken(fault, lost, device):
    stock = tiny.model("lfm2")
    faulty = copy.deepcopy(stock).to(device)
    faulty.model.register_forward_pre_hook(lambda _, __, inputs: fault(inputs), with_kwargs=True)
    model = LanguageModel(faulty)
    assert not getattr(model.cache_support, lost)
    assert_exact(stock, play_turns(PaddedDecoder(model)))


def test_a_model_with_no_usable_cache_says_so_and_stays_within_the_budget(monkeypatch, caplog, device):
    stock = tiny.model("lfm2")
    faulty = copy.deepcopy(stock).to(device)
    faulty.model.register_forward_pre_hook(lambda _, __, inputs: forget_always(inputs), with_kwargs=True)
    model = LanguageModel(faulty)
    assert not model.cache_support.decodes
    assert "reads its whole context again" in caplog.text
    passes = record_passes(monkeypatch, model)
    requests = [SampleRequest([first] * 5, 4, seed=first) for first in range(3, 9)]
    assert_exact(stock, decode_sequences(PaddedDecoder(model, tokens_per_pass=16), requests))
    assert max(rows * tokens for rows, tokens in passes) == 16
