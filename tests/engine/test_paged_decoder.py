"""The paged decoder: what it shares, and that a pass neither grows with the context nor waits for the device."""

import logging
from functools import partial

import pytest
import torch
from decoding import decode, paged_decoder, stock_sample
from learners import cached_pair
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from rollyard.engine.sampling.gpu_decoder import GpuDecoder
from rollyard.engine.sampling.paged_decoder import PagedDecoder
from rollyard.engine.sampling.sequences import SequenceState
from rollyard.engine.sampling.tree_decoder import TreeDecoder
from rollyard.records import SampleRequest


def test_a_group_computes_its_prompt_once_and_a_turn_only_what_is_new():
    decoder = paged_decoder(cached_pair("llama")[0], capacity=1000)
    preamble = [7] * 12
    requests = [SampleRequest([*preamble, *[task] * 7], 5, seed=seed) for task in (3, 4) for seed in range(4)]
    samples = decode(decoder, requests)
    # A prompt's last token is the first input of decoding, which each episode does by itself.
    assert decoder.computed_tokens == 12 + 2 * 6 + 8 * 5

    decoder.computed_tokens = 0
    histories = [[*request.prompt, *sample.tokens] for request, sample in zip(requests, samples, strict=True)]
    decode(decoder, [SampleRequest([*history, 10 + index, 9, 9], 1) for index, history in enumerate(histories)])
    assert decoder.computed_tokens == 8 * (1 + 3)  # the last sampled token, and the three new ones


def return_the_query(query, *_, **__):
    return query, None


class OperationLog(TorchDispatchMode):
    """Records each of torch's operations, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        shapes = [tuple(argument.shape) for argument in args if isinstance(argument, torch.Tensor)]
        self.operations.append((str(function), shapes))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_a_pass_has_the_same_operations_at_any_context_and_reads_nothing_back(architecture, monkeypatch):
    decoder = paged_decoder(cached_pair(architecture)[0], capacity=400, kernel=return_the_query)
    decode(decoder, [SampleRequest([3, 4], 2)])

    def operations_of_a_pass(lengths):
        sequences = [SequenceState(SampleRequest([length % 32] * length, 2)) for length in lengths]
        log = OperationLog()
        original = decoder._decoding_pass

        def logged(*arguments):
            with log:
                return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(decoder, "_decoding_pass", logged)
            decoder.advance(sequences)
        for sequence in sequences:
            sequence.abandoned = True
        return log.operations

    short = operations_of_a_pass([3])
    assert len(short) > 100
    assert operations_of_a_pass([40, 90, 17]) == short
    reads_back = ("_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select", "unique")
    assert [name for name, _ in short if name.split(".")[1] in reads_back] == []


def test_the_kernel_is_given_the_cache_itself_and_only_the_pages_in_the_window():
    calls = []

    def kernel(query, keys, values, block_mask, **_):
        calls.append((keys, block_mask))
        return query, None

    decoder = paged_decoder(cached_pair("mistral")[0], capacity=400, kernel=kernel)
    decode(decoder, [SampleRequest([3] * 90, 1)])
    keys, block_mask = calls[0]
    assert keys.data_ptr() == decoder._cache.kv.tables[1].data_ptr()
    assert block_mask.kv_num_blocks[0].item() == 2  # a window of 4 tokens, across two pages of 4


def test_a_paged_decoder_that_fails_its_self_test_is_replaced_with_a_warning(caplog):
    model, stock = cached_pair("llama")
    request = SampleRequest([3, 4], 3)
    working = GpuDecoder(model, partial(paged_decoder, capacity=400))
    decode(working, [request])
    assert isinstance(working.chosen, PagedDecoder)

    broken = GpuDecoder(model, partial(paged_decoder, capacity=400, kernel=return_the_query))
    with caplog.at_level(logging.WARNING):
        [sample] = decode(broken, [request])
    assert isinstance(broken.chosen, TreeDecoder)
    assert "paged attention does not work here" in caplog.text
    assert sample.tokens == stock_sample(stock, request).tokens


def test_the_self_test_compiles_the_kernel_for_every_batch_size():
    batch_sizes = set()

    def kernel(query, *_, **__):
        batch_sizes.add(len(query))
        return query, None

    model, _ = cached_pair("llama")
    decode(GpuDecoder(model, partial(PagedDecoder, capacity=16384, kernel=kernel)), [SampleRequest([3, 4], 1)])
    assert batch_sizes == {16, 64, 256}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_itself_samples_what_the_stock_model_does_with_sinks_and_a_window():
    model, stock = cached_pair("gpt_oss")
    request = SampleRequest([3, 4, 5, 6, 7, 8], 2)
    [found] = decode(paged_decoder(model, capacity=40, kernel=flex_attention), [request])
    assert found.logprobs == pytest.approx(stock_sample(stock, request).logprobs, abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(("architecture", "heads"), [("qwen3", 6), ("gemma2", 4)])
def test_the_compiled_kernel_samples_what_the_stock_model_does(architecture, heads):
    model, stock = cached_pair(architecture, head_dim=16, num_attention_heads=heads, hidden_size=48)
    requests = [
        SampleRequest([3 + position % 7 for position in range(length)], 6, seed=length) for length in (5, 126, 300)
    ]
    for request, found in zip(requests, decode(PagedDecoder(model, capacity=1024), requests), strict=True):
        assert found.logprobs == pytest.approx(stock_sample(stock, request).logprobs, abs=1e-3)
