"""The time to sample the Long workload from a hybrid model, by Rollyard's decoder and by one that shares nothing.

The model has Qwen3.5's layers, at a small size and with random weights. Run nothing else meanwhile.

    .venv/bin/python benchmarks/hybrid.py
"""

import time

import anyio
import torch
import transformers
from machine import describe
from workloads import RANK, StockDecoder, sample_long_group

from rollyard.engine.model.hardware import keep_freed_memory
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.model.lora import LoraShape
from rollyard.engine.sampling.padded_decoder import PaddedDecoder
from rollyard.engine.sampling.sampler import LocalSampler
from rollyard.records import SampleRequest

PROMPT_TOKENS = 1000
# Three layers of linear attention to one of full attention, as in Qwen3.5.
CONFIG = {
    "vocab_size": 40_000,
    "hidden_size": 384,
    "intermediate_size": 1344,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 6,
    "tie_word_embeddings": True,
}


@torch.no_grad()
def logprob_gap(model, turns):
    """The largest error in an episode's sampled log-probabilities, by one pass of transformers with no cache."""
    tokens = [*turns[-1].context, *turns[-1].sampled]
    positions = torch.tensor([len(turn.context) + index for turn in turns for index in range(len(turn.sampled))])
    ids = torch.tensor(tokens)
    logits = model.hf_model(input_ids=ids[None], use_cache=False, logits_to_keep=positions - 1).logits[0]
    expected = logits.log_softmax(-1)[range(len(positions)), ids[positions]]
    found = torch.tensor([logprob for turn in turns for logprob in turn.logprobs])
    return (found - expected).abs().max().item()


async def measure(model, decoder):
    sampler = LocalSampler(decoder, model.worker)
    await sampler.sample(SampleRequest([1, 2], 2))  # warms the model up
    decoder.computed_tokens = 0
    started = time.perf_counter()
    cpu_started = time.process_time()
    episodes = await sample_long_group(sampler, PROMPT_TOKENS)
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "tokens": decoder.computed_tokens,
        "gap": logprob_gap(model, episodes[-1]),
    }


def main():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **CONFIG)
    model = LanguageModel(transformers.AutoModelForCausalLM.from_config(config), lora=LoraShape(RANK))
    keep_freed_memory()
    ours = anyio.run(measure, model, PaddedDecoder(model))
    model.drop_caches()
    stock = anyio.run(measure, model, StockDecoder(model))

    print("| Decoder | Time | CPU time | Tokens computed | `logprob_gap` |\n|---|---|---|---|---|")
    for name, figures in (("Rollyard", ours), ("No sharing", stock)):
        print("| {} | {seconds:.1f} s | {cpu_seconds:.1f} s | {tokens:,} | {gap:.0e} |".format(name, **figures))
    ratios = [stock[key] / ours[key] for key in ("seconds", "cpu_seconds", "tokens")]
    print("| Ratio | **{:.1f}** | {:.1f} | {:.1f} | |".format(*ratios))
    print(describe("torch", "transformers"))


if __name__ == "__main__":
    main()
