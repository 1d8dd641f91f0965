"""Rollyard's side of each workload of speed.py.

Rewards are random, so that every group has signal and no work is skipped.
"""

import itertools
import os
import random
import statistics
import time
from functools import partial, wraps
from pathlib import Path

import anyio
from machine import peak_gb
from rollyard.examples.calculator import environment as calculator

import rollyard
from rollyard import Environment, Limits
from rollyard.base.concurrency import gather
from rollyard.config import Settings
from rollyard.records import SampleRequest, TurnTokens

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The numbers of the model's weights that take part in matrix products.
BACKBONE_WEIGHTS = 106_168_320
HEAD_WEIGHTS = 28_311_552
GROUPS = 4
GROUP_SIZE = 8
RANK = 8
LEARNING_RATE = 1e-6
MAX_TOKENS = {"shared": 48, "diverse": 96, "slow": 48}
TOPICS = ["a lighthouse", "two rival bakers", "the last train", "a lost key", "a storm", "a map", "bees", "a robot"]
SETTINGS = {"model": MODEL, "lora_rank": RANK, "learning_rate": LEARNING_RATE, "device": "cpu", "dtype": "float32"}
LONG_TURNS = 8
LONG_REPLY_TOKENS = 16
GOLDEN_RATIO_FRACTION = 0.6180339887
AVERAGED_METRICS = [
    "seconds",
    "sampling_seconds",
    "training_seconds",
    "sampling_limit",
    "training_limit",
    "sampled_tokens",
    "flat_tokens",
    "computed_tokens",
]


def noise(episode):
    return random.random()


def environment(workload):
    if workload == "diverse":
        return Environment([{"prompt": f"Write a long story about {topic}."} for topic in TOPICS], rewards=[noise])
    calls = itertools.count(1)

    @wraps(calculator.calc)
    async def slow_calc(expression):
        # The latency is Pareto from 0.5 s, capped at 20 s. Its quantiles are evenly spread, and the same in every run.
        quantile = next(calls) * GOLDEN_RATIO_FRACTION % 1
        await anyio.sleep(min(20, 0.5 / quantile**1.1))
        return calculator.calc(expression)

    tool = slow_calc if workload == "slow" else calculator.calc
    turns = 2 if workload == "slow" else 1
    tasks = Path(calculator.__file__).with_name("tasks.jsonl")
    return Environment(tasks, examples=calculator.EXAMPLES, tools=[tool], rewards=[noise], limits=Limits(turns=turns))


def train(workload, scratch, **settings):
    """Train on a workload, and return the run's step metrics and its episodes."""
    os.environ.update(ROLLYARD_HOME=scratch, ROLLYARD_URL="")
    sizes = {"groups_per_batch": GROUPS, "group_size": GROUP_SIZE, "sampling": {"max_tokens": MAX_TOKENS[workload]}}
    run = rollyard.train(environment(workload), **(SETTINGS | sizes | settings))
    episodes = rollyard.Client().episodes(run.id)
    assert {episode["fate"] for episode in episodes} <= {"trained", "stale"}
    return rollyard.Client().metrics(run.id), episodes


def time_steps(workload, scratch, rates, steps, groups=GROUPS):
    """Train, and return the figures of a step, and the prompt of each group.

    The means leave out the first step, which also packs weights and maps memory.
    """
    metrics, episodes = train(workload, scratch, max_steps=steps, groups_per_batch=groups)
    for step in metrics:
        first_turns = [episode["turns"][0] for episode in episodes if episode["step"] == step["step"]]
        step |= hardware_limits(first_turns, rates)
    figures = {key: statistics.fmean(step[key] for step in metrics[1:]) for key in AVERAGED_METRICS}
    figures["first_step_seconds"] = metrics[0]["seconds"]
    figures["logprob_gap"] = max(step["logprob_gap"] for step in metrics)
    figures["peak_gb"] = peak_gb()
    prompts = [episode["turns"][0]["added"] for episode in episodes[::GROUP_SIZE]]
    return figures, prompts


def hardware_limits(turns, rates):
    """The seconds that a step's matrix products alone would take, on its distinct tokens.

    Each position in a reply takes a pass, which is bound by its arithmetic or by reading the float32 weights, whichever
    is slower. That is the limit of plain decoding: 16-bit weights and speculation can beat it.
    """
    flops = rates["gflops"] * 1e9
    bandwidth = rates["gb_a_second"] * 1e9
    prompt_tokens = len({tuple(turn["added"][: end + 1]) for turn in turns for end in range(len(turn["added"]))})
    branches = []  # for each position in a reply, the number of distinct contexts
    for position in range(max(len(turn["sampled"]) for turn in turns)):
        unfinished = [turn for turn in turns if position < len(turn["sampled"])]
        branches.append(len({(*turn["added"], *turn["sampled"][:position]) for turn in unfinished}))

    prefill_seconds = 2 * BACKBONE_WEIGHTS * prompt_tokens / flops
    weights = BACKBONE_WEIGHTS + HEAD_WEIGHTS
    decoding_seconds = sum(weights * max(4 / bandwidth, 2 * count / flops) for count in branches[1:])
    # Two operations per weight and token in the forward pass, and two in the backward pass to the inputs.
    training_operations = 4 * (BACKBONE_WEIGHTS * (prompt_tokens + sum(branches[1:])) + HEAD_WEIGHTS * sum(branches))
    return {"sampling_limit": prefill_seconds + decoding_seconds, "training_limit": training_operations / flops}


def slow_tools(scratch, max_staleness, steps):
    """The throughput with slow tools. It is over the whole run, so that filling and draining the pipeline count too."""
    from rollyard.engine.sampling.tree_decoder import TreeDecoder

    decoding_times = []
    advance = TreeDecoder.advance

    def timed_advance(*arguments):
        started = time.perf_counter()
        advance(*arguments)
        decoding_times.append(time.perf_counter() - started)

    TreeDecoder.advance = timed_advance
    metrics, _ = train("slow", scratch, max_steps=steps, max_staleness=max_staleness)
    seconds = sum(step["seconds"] for step in metrics)
    figures = {
        "trained_a_minute": 60 * sum(step["fates"]["trained"] for step in metrics) / seconds,
        "stale": sum(step["fates"].get("stale", 0) for step in metrics),
    }
    if max_staleness == 0:
        waiting_seconds = sum(step["sampling_seconds"] for step in metrics) - sum(decoding_times)
        figures["share_waiting"] = waiting_seconds / seconds
    return figures


class StockDecoder:
    """The peer that shares nothing: transformers' own forward pass and cache, with a group in one batch.

    Each turn reads its whole context again. The sequences must be equally long, and end together.
    """

    def __init__(self, model):
        self.model = model
        self.computed_tokens = 0

    def advance(self, sequences):
        import torch

        from rollyard.engine.sampling.sequences import sample_next_tokens

        cache = None
        while not sequences[0].done:
            ids = torch.tensor([sequence.tokens if cache is None else sequence.tokens[-1:] for sequence in sequences])
            with torch.no_grad():
                output = self.model.hf_model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
            cache = output.cache
            self.computed_tokens += ids.numel()
            sample_next_tokens(sequences, output.logits[:, -1], range(len(sequences)), self.model.version)


async def sample_long_group(sampler, prompt_length):
    """Sample a group of episodes that have 8 turns and end at 2,000 tokens. Returns each episode's turns.

    It works on token ids, as these models cannot keep up 8 real tool calls: each turn samples 16 tokens, and random
    ones stand for the prompt and the tools' results.
    """
    result_length = (2000 - prompt_length - LONG_TURNS * LONG_REPLY_TOKENS) // (LONG_TURNS - 1)
    token_ids = range(100, 40_000)
    prompt = random.Random(0).choices(token_ids, k=prompt_length)

    async def episode(index):
        rng = random.Random(1 + index)
        context = prompt
        turns = []
        for turn in range(LONG_TURNS):
            sample = await sampler.sample(SampleRequest(context, LONG_REPLY_TOKENS, seed=index * LONG_TURNS + turn))
            turns.append(TurnTokens(context, sample.tokens, sample.logprobs))
            context = [*context, *sample.tokens, *rng.choices(token_ids, k=result_length)]
        return turns

    return await gather(partial(episode, index) for index in range(GROUP_SIZE))


def logprob_gap(episodes, learner_logprobs):
    """The largest difference between the episodes' sampled log-probabilities and a learner's."""
    sampled = [logprob for turns in episodes for turn in turns for logprob in turn.logprobs]
    found = [logprob for example in learner_logprobs for logprob in example]
    return max(abs(one - other) for one, other in zip(sampled, found, strict=True))


def long_episodes(prompt_length, *, padded):
    """Time one step on a long group. `padded` samples with `StockDecoder`, and trains on padded batches."""
    from rollyard.engine.learning.interface import AdamParameters, Objective
    from rollyard.engine.learning.learner import LocalLearner
    from rollyard.engine.model import loading
    from rollyard.engine.model.language_model import LanguageModel
    from rollyard.engine.sampling.sampler import LocalSampler
    from rollyard.engine.sampling.tree_decoder import TreeDecoder
    from rollyard.rl.training.policy_gradient import example_with_uniform_advantage

    if padded:
        LanguageModel._try_tree_attention = lambda self: "the benchmark asks for that"
    settings = Settings(**SETTINGS)
    model = loading.load(settings, trainable=True).model
    decoder = StockDecoder(model) if padded else TreeDecoder(model)
    sampler = LocalSampler(decoder, model.worker)

    async def step():
        await sampler.sample(SampleRequest([1, 2], 2))  # warms the model up, as an earlier step would have
        started = time.perf_counter()
        episodes = await sample_long_group(sampler, prompt_length)
        sampled_at = time.perf_counter()
        rng = random.Random(0)
        batch = [example_with_uniform_advantage(turns, rng.random() - 0.5) for turns in episodes]
        learner = LocalLearner(model)
        objective = Objective(loss="importance_sampling", divisor=GROUP_SIZE * LONG_TURNS * LONG_REPLY_TOKENS)
        result = await learner.forward_backward(batch, objective)
        await learner.optim_step(AdamParameters(learning_rate=settings.learning_rate), 1)
        seconds = time.perf_counter() - started

        tokens_after_prompt = sum(len(turns[-1].context) + LONG_REPLY_TOKENS - prompt_length for turns in episodes)
        return {
            "seconds": seconds,
            "sampling_seconds": sampled_at - started,
            "distinct_tokens": prompt_length + tokens_after_prompt,
            "computed_tokens": result.computed_tokens,
            "logprob_gap": logprob_gap(episodes, result.logprobs),
            "peak_gb": peak_gb(),
        }

    return anyio.run(step)
