"""One training step of Rollyard beside one of TRL's GRPOTrainer.

Both get the same model, prompt ids, groups, token caps, LoRA, dtype and threads. Rewards are random, so that every
group has signal and neither side can skip work. Each measurement has a process of its own, and counts its faster step.

    .venv/bin/python benchmarks/training_step.py [--workload calculator] [--trl 4 8 32 4-continuous]
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from machine import describe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, RANK, LEARNING_RATE = 4, 8, 8, 1e-6
MAX_TOKENS = {"calculator": 48, "diverse": 96}
TRL_MICRO_BATCH = {"calculator": ["2"], "diverse": ["4", "8"]}
TOPICS = ["a lighthouse", "two rival bakers", "the last train", "a lost key", "a storm", "a map", "bees", "a robot"]


def environment(workload):
    from rollyard.examples.calculator import environment as calculator

    from rollyard import Environment, Limits

    def noise(episode):
        return random.random()

    if workload == "diverse":
        return Environment([{"prompt": f"Write a long story about {topic}."} for topic in TOPICS], rewards=[noise])
    tasks = Path(calculator.__file__).with_name("tasks.jsonl")
    return Environment(
        tasks, examples=calculator.EXAMPLES, tools=[calculator.calc], rewards=[noise], limits=Limits(turns=1)
    )


def run_rollyard(workload, steps, scratch):
    import rollyard

    os.environ["ROLLYARD_HOME"] = scratch
    run = rollyard.train(
        environment(workload),
        model=MODEL,
        max_steps=steps,
        groups_per_batch=GROUPS,
        group_size=GROUP_SIZE,
        lora_rank=RANK,
        learning_rate=LEARNING_RATE,
        device="cpu",
        dtype="float32",
        sampling={"max_tokens": MAX_TOKENS[workload]},
    )
    episodes = [row for file in sorted(Path(run.folder, "episodes").iterdir()) for row in read_lines(file)]
    assert all(episode["fate"] == "trained" for episode in episodes)
    best = min(read_lines(Path(run.folder, "metrics.jsonl")), key=lambda step: step["seconds"])
    keys = ("seconds", "sampling_seconds", "training_seconds", "sampled_tokens", "flat_tokens", "computed_tokens")
    prompts = [episode["turns"][0]["added"] for episode in episodes[::GROUP_SIZE]]
    return {key: best[key] for key in keys} | {"peak_gb": peak_gb()}, prompts


def run_trl(workload, steps, scratch, prompts, setting):
    import datasets
    import peft
    import transformers
    import trl

    micro_batch, _, continuous = setting.partition("-")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer.decode(prompt) for prompt in prompts]
    assert tokenizer(texts)["input_ids"] == prompts
    starts, times, lengths = [], [], []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            starts.append(time.monotonic())

        def on_step_end(self, *_, **__):
            times.append(time.monotonic() - starts[-1])

    def noise(completion_ids, **_):
        lengths.append(sum(map(len, completion_ids)))
        return [random.random() for _ in completion_ids]

    config = trl.GRPOConfig(
        output_dir=scratch,
        max_steps=steps,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=GROUPS * GROUP_SIZE // int(micro_batch),
        max_completion_length=MAX_TOKENS[workload],
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        # What makes it fastest: no recomputation, no reference model, no dropout, no padding, nothing written.
        activation_checkpointing=False,
        beta=0.0,
        disable_dropout=True,
        pad_to_multiple_of=None,
        use_transformers_continuous_batching=bool(continuous),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = trl.GRPOTrainer(
        MODEL,
        reward_funcs=noise,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": texts}),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Stopwatch()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    seconds, sampled_tokens = min(zip(times, lengths, strict=True))
    return {"seconds": seconds, "sampled_tokens": sampled_tokens, "peak_gb": peak_gb()}


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", nargs="+", choices=MAX_TOKENS, default=list(MAX_TOKENS))
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--trl", nargs="+", help="micro-batch sizes to try; N-continuous batches continuously")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use otherwise
    print(json.dumps(describe("torch", "transformers", "trl")), flush=True)
    for workload in options.workload:
        with tempfile.TemporaryDirectory() as scratch:
            ours, prompts = alone(run_rollyard, workload, options.steps, scratch)
            theirs = {
                setting: alone(run_trl, workload, options.steps, scratch, prompts, setting)
                for setting in options.trl or TRL_MICRO_BATCH[workload]
            }
        ratio = min(each["seconds"] for each in theirs.values()) / ours["seconds"]
        print(json.dumps({"workload": workload, "times_faster": ratio, "rollyard": ours, "trl": theirs}), flush=True)


if __name__ == "__main__":
    main()
