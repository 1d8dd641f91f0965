"""Running decoders in tests, and what they should sample."""

import torch
from torch.nn.attention import flex_attention as flex

from rollyard.engine.model import paged_attention
from rollyard.engine.sampling.padded_decoder import PaddedDecoder
from rollyard.engine.sampling.paged_decoder import PagedDecoder
from rollyard.engine.sampling.sequences import SequenceState


def decode(decoder, requests, *, stagger=0):
    """Run requests to their ends, a new one joining after every `stagger` passes. A failed one gives its error."""
    sequences = [SequenceState(request) for request in requests]
    passes = 0
    while not all(sequence.done for sequence in sequences):
        arrived = sequences[: passes // stagger + 1] if stagger else sequences
        if waiting := [sequence for sequence in arrived if not sequence.done]:
            decoder.advance(waiting)
        passes += 1
    return [sequence.error or sequence.to_sample() for sequence in sequences]


def stock_sample(stock, request):
    """What a request samples from the stock model by itself, with the same random numbers."""
    sequence = SequenceState(request)
    while not sequence.done:
        logits = stock(input_ids=torch.tensor([sequence.tokens]), use_cache=False).logits[0, -1].detach()
        logprobs = (logits / request.temperature).log_softmax(-1)
        cumulative = logprobs.double().exp().cumsum(0)
        token = int((cumulative <= sequence.rng.random()).sum())
        sequence.tokens.append(token)
        sequence.logprobs.append(logprobs[token].item())
    return sequence.to_sample()


def unfused_flex_attention(query, keys, values, *, block_mask, **options):
    """PyTorch's reference for the kernel. That ignores the lists of pages, so here a page that is not listed is hidden."""
    counts = block_mask.kv_num_blocks[:, 0, 0]
    indices = block_mask.kv_indices[:, 0, 0]
    page_size = block_mask.BLOCK_SIZE[1]
    is_listed = torch.zeros(len(query), keys.shape[2] // page_size, dtype=torch.bool, device=query.device)
    for row, count in enumerate(counts.tolist()):
        is_listed[row, indices[row, :count].long()] = True
    mask_mod = block_mask.mask_mod
    mask = flex.BlockMask.from_kv_blocks(
        block_mask.kv_num_blocks,
        block_mask.kv_indices,
        BLOCK_SIZE=block_mask.BLOCK_SIZE,
        mask_mod=lambda row, head, query, slot: mask_mod(row, head, query, slot) & is_listed[row, slot // page_size],
        seq_lengths=block_mask.seq_lengths,
        compute_q_blocks=False,
    )
    return flex.flex_attention(query, keys, values, block_mask=mask, **options)


def padded_decoder(model, *, capacity, **options):
    """A `PaddedDecoder` with the memory for one row of `capacity` tokens."""
    return PaddedDecoder(model, max_bytes=model.cache_support.row_bytes(capacity), **options)


def paged_decoder(model, **options):
    """A `PagedDecoder` with pages of 4 tokens, so that short tests cross them, and with a kernel that is not compiled."""
    flex._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True
    if paged_attention.flex_attention is flex.flex_attention:
        paged_attention.flex_attention = unfused_flex_attention
    return PagedDecoder(model, page_size=4, compiled=False, **options)
