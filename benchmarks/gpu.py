"""The time and memory of a training step on a GPU, beside a padded one by transformers and peft.

The model has the shape of Qwen3-1.7B and random weights, so nothing is downloaded. On a CPU, everything is small: that
only shows that the script works.

    .venv/bin/python benchmarks/gpu.py [--device cuda] [--output FILE]
"""

import argparse
import gc
import random
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import peft
import torch
import transformers
from machine import describe

from rollyard.base.concurrency import gather
from rollyard.config import Settings
from rollyard.engine.learning.interface import AdamParameters, Objective, TokenSequence
from rollyard.engine.learning.learner import LocalLearner
from rollyard.engine.model import process_state
from rollyard.engine.model.language_model import LanguageModel
from rollyard.engine.model.lora import LoraShape
from rollyard.jobs.assembly import local_sampler
from rollyard.records import SampleRequest

RANK = 8
GROUP_SIZE = 8
TIMED_STEPS = 2
LEARNING_RATE = 1e-6
BASELINE_MICRO_BATCH_TOKENS = 8192
QWEN3_1_7B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
SMALL = QWEN3_1_7B | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}


class Workload(NamedTuple):
    """A step's prompts have a preamble in common, and each group's has a task of its own."""

    groups: int
    preamble_tokens: int
    task_tokens: int
    reply_tokens: int

    def prompts(self, vocab_size, step):
        """Each step's tasks are a token longer than the last's, since no two steps of a real run have one shape."""
        tokens = partial(random.Random(step).choices, range(vocab_size))
        preamble = tokens(k=self.preamble_tokens)
        tasks = [tokens(k=self.task_tokens + step) for _ in range(self.groups)]
        return [preamble + task for task in tasks for _ in range(GROUP_SIZE)]


WORKLOADS = {"Shared": Workload(8, 1000, 50, 48), "Diverse": Workload(8, 20, 20, 192)}
SMALL_WORKLOADS = {"Shared": Workload(2, 12, 2, 2), "Diverse": Workload(2, 2, 2, 4)}


def random_model(device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3", **SMALL if device.type == "cpu" else QWEN3_1_7B)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


class RollyardStep:
    """A step by Rollyard's sampler and learner."""

    def __init__(self, hf_model):
        model = LanguageModel(hf_model, lora=LoraShape(RANK))
        self._model = model
        self._sampler = local_sampler(model, Settings())
        self._learner = LocalLearner(model)

    async def sample(self, prompts, reply_tokens):
        requests = [SampleRequest(prompt, reply_tokens, seed=seed) for seed, prompt in enumerate(prompts)]
        return await gather(partial(self._sampler.sample, request) for request in requests)

    async def train(self, prompts, samples, advantages):
        batch = [
            [TokenSequence(prompt, sample.tokens, [advantage] * len(sample.tokens), sample.logprobs)]
            for prompt, sample, advantage in zip(prompts, samples, advantages, strict=True)
        ]
        await self._learner.forward_backward(batch, Objective(loss="importance_sampling", divisor=len(batch)))
        await self._learner.optim_step(AdamParameters(learning_rate=LEARNING_RATE), self._model.version + 1)


class PaddedStep:
    """A step by `generate`, and by forward and backward passes with a row for each episode."""

    def __init__(self, hf_model):
        self._model = peft.get_peft_model(hf_model, peft.LoraConfig(r=RANK, target_modules="all-linear")).eval()
        trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=LEARNING_RATE, fused=True)

    async def sample(self, prompts, reply_tokens):
        ids = torch.tensor(prompts, device=self._model.device)
        options = {"max_new_tokens": reply_tokens, "do_sample": True, "top_k": 0}
        return self._model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)

    async def train(self, prompts, rows, advantages):
        reply_tokens = rows.shape[1] - len(prompts[0])
        size = max(1, BASELINE_MICRO_BATCH_TOKENS // rows.shape[1])
        weights = torch.tensor(advantages, device=rows.device) / len(rows)
        for ids, weight in zip(rows.clone().split(size), weights.split(size), strict=True):
            logits = self._model(input_ids=ids[:, :-1], logits_to_keep=reply_tokens, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, -reply_tokens:, None])
            (-weight @ logprobs.sum((1, 2))).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def now(device):
    """The time, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


async def time_step(step, workload, prompts, device):
    """The seconds of sampling and of training."""
    advantages = [random.random() - 0.5 for _ in prompts]
    started = now(device)
    samples = await step.sample(prompts, workload.reply_tokens)
    sampled_at = now(device)
    await step.train(prompts, samples, advantages)
    return sampled_at - started, now(device) - sampled_at


async def measure(make_step, workloads, device):
    """For each workload, the seconds of sampling and of training in its fastest step, and the peak memory as text."""
    gc.collect()  # frees the previous model
    hf_model = random_model(device)
    step = make_step(hf_model)
    figures = {}
    for name, workload in workloads.items():
        first, *later = (workload.prompts(hf_model.config.vocab_size, number) for number in range(1 + TIMED_STEPS))
        await time_step(step, workload, first, device)  # compiles kernels
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        seconds = min([await time_step(step, workload, prompts, device) for prompts in later], key=sum)
        memory = f", {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB" if device.type == "cuda" else ""
        figures[name] = seconds, memory
    return figures


def speed_table(device):
    """The results, in Markdown."""
    workloads = SMALL_WORKLOADS if device.type == "cpu" else WORKLOADS
    with process_state.restored_on_exit():  # which turns off cuDNN's attention, for the peer too
        padded = anyio.run(measure, PaddedStep, workloads, device)
        ours = anyio.run(measure, RollyardStep, workloads, device)

    def cell(seconds, memory):
        return "{:.2f} s + {:.2f} s{}".format(*seconds, memory)

    lines = ["| Workload | Rollyard: sampling + training | Padded transformers | Times as fast |", "|---|---|---|---|"]
    for name in workloads:
        ratio = sum(padded[name][0]) / sum(ours[name][0])
        lines.append(f"| {name} | {cell(*ours[name])} | {cell(*padded[name])} | **{ratio:.1f}** |")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU, at a toy size"
    return "\n".join([*lines, "", f"Measured on {hardware}, in bfloat16: {describe('torch', 'transformers')}", ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--output", type=Path, help="a file to write the table to as well")
    options = parser.parse_args()
    table = speed_table(options.device)
    print(table)
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(table)


if __name__ == "__main__":
    main()
