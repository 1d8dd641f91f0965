"""The host's time for one decoding pass of 256 sequences, in the paged decoder and in the tree decoder.

The model's layers are left out, since a GPU would run them. What is timed is scheduling, block tables or tiles, masks,
and sampling from a small vocabulary. Here the CPU also does the device's share of those.

    .venv/bin/python benchmarks/host_time.py
"""

import random
import statistics
import time
from types import SimpleNamespace

import torch
from transformers.masking_utils import causal_mask_function

from rollyard.engine.model.attention import AttentionMetadata, MaskRule
from rollyard.engine.sampling.paged_decoder import PagedDecoder
from rollyard.engine.sampling.sequences import SequenceState
from rollyard.engine.sampling.tree_decoder import TreeDecoder
from rollyard.records import SampleRequest

GROUPS = 32
GROUP_SIZE = 8
CONTEXTS = (1000, 8000)
MAX_CONTEXT = 32768
VOCABULARY = 256
CAPACITY = 1 << 19
PASSES = {"paged": 200, "tree": 5}
RULE = MaskRule(causal_mask_function)


class ModelWithoutLayers:
    """Stands in for a `LanguageModel`. In decoding, it has the masks made, as a model's first layer would."""

    device = torch.device("cpu")
    version = 0
    is_fused = False
    hf_model = SimpleNamespace(
        config=SimpleNamespace(get_text_config=lambda: SimpleNamespace(max_position_embeddings=MAX_CONTEXT))
    )

    def __init__(self):
        self.is_decoding = False

    def on_drop_caches(self, callback):
        pass

    def tree_states(self, tokens, attention):
        if self.is_decoding and isinstance(attention, AttentionMetadata):
            attention.tiles_and_masks(RULE, torch.float32, sdpa_heads=4)
        elif self.is_decoding:
            attention._block_mask(attention._cache.first_visible(1, RULE)[attention.positions], query_count=4)
        return torch.zeros(len(tokens), 1)

    def logits(self, states):
        return torch.zeros(len(states), VOCABULARY)


def milliseconds_per_pass(kind, context):
    model = ModelWithoutLayers()
    if kind == "paged":
        decoder = PagedDecoder(model, capacity=CAPACITY)
    else:
        decoder = TreeDecoder(model, capacity=CAPACITY, tokens_per_pass=CAPACITY)
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCABULARY), k=context) for _ in range(GROUPS)]
    requests = [SampleRequest(prompt, 1000, seed=rng.getrandbits(31)) for prompt in prompts for _ in range(GROUP_SIZE)]
    sequences = [SequenceState(request) for request in requests]
    while min(len(sequence.logprobs) for sequence in sequences) < 3:
        decoder.advance(sequences)

    model.is_decoding = True
    decoder.advance(sequences)
    seconds = []
    for _ in range(PASSES[kind]):
        started = time.perf_counter()
        decoder.advance(sequences)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.fmean(seconds)


def main():
    torch.set_num_threads(1)
    print("| Context | Paged decoder | Tree decoder | Times as fast |\n|---|---|---|---|")
    for context in CONTEXTS:
        paged = milliseconds_per_pass("paged", context)
        tree = milliseconds_per_pass("tree", context)
        print(f"| {context:,} | {paged:.1f} ms | {tree:.0f} ms | {tree / paged:.0f} |")


if __name__ == "__main__":
    main()
