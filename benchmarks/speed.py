"""Training speed on four workloads, each compared with a baseline.

It writes speed.json, and the tables in docs/benchmarks.md. Every measurement has a process of its own.
Run nothing else meanwhile; on two cores it takes about half an hour.

    .venv/bin/python benchmarks/speed.py [WORKLOAD ...] [--trl 4 8 4-continuous]
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import machine
import peer
import workloads

RESULTS_FILE = Path(__file__).with_suffix(".json")
DOCS_PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
WORKLOADS = ["shared", "diverse", "long", "slow"]
TRL_SETTINGS = {"shared": ["2-keeping"], "diverse": ["8-keeping"]}
STEPS = {"shared": 6, "diverse": 3, "slow": 8}


def in_new_process(function, *arguments, **keywords):
    """Call a function in a fresh process, so that its time and peak memory are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def measure(workload, scratch, trl_settings):
    """A workload's entry in speed.json."""
    if workload == "long":
        return {
            "rollyard": in_new_process(workloads.long_episodes, 1000, padded=False),
            "flat": in_new_process(workloads.long_episodes, 1000, padded=True),
            "long_prompt": in_new_process(workloads.long_episodes, 1700, padded=False),
        }
    if workload == "slow":
        return {
            str(max_staleness): in_new_process(workloads.slow_tools, scratch, max_staleness, STEPS["slow"])
            for max_staleness in (0, 2)
        }
    return compare_with_trl(workload, scratch, trl_settings or TRL_SETTINGS[workload])


def compare_with_trl(workload, scratch, trl_settings):
    rates = in_new_process(machine.rates)
    # Rollyard runs before TRL and after it, so that a drift in the machine's speed favours neither.
    before, prompts = in_new_process(workloads.time_steps, workload, scratch, rates, STEPS[workload])
    # TRL counts its faster step of two, at its fastest setting.
    tried = {setting: in_new_process(peer.run_trl, workload, 2, scratch, prompts, setting) for setting in trl_settings}
    after, _ = in_new_process(workloads.time_steps, workload, scratch, rates, STEPS[workload])

    ours = {}
    for key in before:
        combine = max if key in ("peak_gb", "logprob_gap") else fmean
        ours[key] = combine([before[key], after[key]])
    fastest_trl = min(tried.values(), key=lambda figures: figures["seconds"])
    result = {"rates": rates, "rollyard": ours, "trl": fastest_trl, "tried": tried}
    if workload == "shared":
        result["tenfold"], _ = in_new_process(workloads.time_steps, workload, scratch, rates, 2, 10 * workloads.GROUPS)
    return result


def table_row(*cells):
    return f"| {' | '.join(cells)} |"


def speedup_table(results):
    """Each workload's speed, compared with its baseline's."""

    def row(name, baseline_name, ours, baseline):
        cells = (f"{figures['seconds']:.1f} s, {figures['peak_gb']:.1f} GB" for figures in (ours, baseline))
        return table_row(name, baseline_name, *cells, f"**{baseline['seconds'] / ours['seconds']:.1f}**")

    synchronous_rate = results["slow"]["0"]["trained_a_minute"]
    asynchronous_rate = results["slow"]["2"]["trained_a_minute"]
    return [
        "| Workload | Peer | Rollyard | The peer | Times as fast |",
        "|---|---|---|---|---|",
        row("Shared", "TRL", results["shared"]["rollyard"], results["shared"]["trl"]),
        row("Diverse", "TRL", results["diverse"]["rollyard"], results["diverse"]["trl"]),
        row("Long", "No sharing", results["long"]["rollyard"], results["long"]["flat"]),
        table_row(
            "Slow tools",
            "`max_staleness = 0`",
            f"{asynchronous_rate:.0f} episodes per minute",
            f"{synchronous_rate:.0f}",
            f"**{asynchronous_rate / synchronous_rate:.1f}**",
        ),
    ]


def efficiency_table(results):
    """The time of each phase of a step, and the share of the machine's limit that it reaches."""

    def cell(seconds, limit):
        return f"{seconds:.1f} s, {limit / seconds:.0%}"

    def row(name, ours, rates):
        return table_row(
            name,
            f"{rates['gflops']:.0f} GFLOP/s, {rates['gb_a_second']:.0f} GB/s",
            cell(ours["sampling_seconds"], ours["sampling_limit"]),
            cell(ours["training_seconds"], ours["training_limit"]),
            cell(ours["sampling_seconds"] + ours["training_seconds"], ours["sampling_limit"] + ours["training_limit"]),
        )

    shared = results["shared"]
    diverse = results["diverse"]
    return [
        "| Time, and share of the roofline | The machine | Sampling | Training | The step |",
        "|---|---|---|---|---|",
        row("Shared", shared["rollyard"], shared["rates"]),
        row("Shared, ten times the batch", shared["tenfold"], shared["rates"]),
        row("Diverse", diverse["rollyard"], diverse["rates"]),
    ]


def notes(results):
    """The list that follows the tables."""

    def sampled_tokens(workload):
        return " and ".join(f"{results[workload][side]['sampled_tokens']:,.0f}" for side in ("rollyard", "trl"))

    def long_time(case):
        figures = results["long"][case]
        return f"{figures['seconds']:.0f} s for {figures['distinct_tokens']:,} distinct tokens"

    tenfold = results["shared"]["tenfold"]
    tenfold_slowdown = tenfold["seconds"] / results["shared"]["rollyard"]["seconds"]
    slow = results["slow"]
    description = ", ".join(f"{key} {value}" for key, value in results["machine"].items())
    return [
        f"- Ten times the batch takes {tenfold_slowdown:.1f} times as long, and {tenfold['peak_gb']:.1f} GB.",
        f"- Tokens sampled in a step, by Rollyard and by TRL: {sampled_tokens('shared')}; {sampled_tokens('diverse')}.",
        f"- Long, with prompts of 1,000 tokens and of 1,700, which share more: "
        f"{long_time('rollyard')} and {long_time('long_prompt')}.",
        f"- Slow tools: at `max_staleness = 0` the model waits for {slow['0']['share_waiting']:.0%} of the time. "
        f"At 2, {slow['2']['stale']} episodes went stale.",
        f"- Measured on {description}.",
    ]


def markdown(results):
    """The generated section of docs/benchmarks.md."""
    return "\n".join([*speedup_table(results), "", *efficiency_table(results), "", *notes(results)])


def previous_results():
    """The figures in speed.json if they were measured on this machine, and otherwise none."""
    results = json.loads(RESULTS_FILE.read_text()) if RESULTS_FILE.exists() else {}
    description = machine.describe("torch", "transformers", "trl")
    return results if results.get("machine") == description else {"machine": description}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="*", help="shared, diverse, long or slow; the others keep their last figures")
    parser.add_argument(
        "--trl", nargs="+", help="micro-batch sizes to try; -continuous batches continuously, -keeping tunes malloc"
    )
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use otherwise
    results = previous_results()
    for workload in options.workload or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            results[workload] = measure(workload, scratch, options.trl)
        print(json.dumps({workload: results[workload]}), flush=True)
        RESULTS_FILE.write_text(json.dumps(results, indent=2) + "\n")
    if all(workload in results for workload in WORKLOADS):
        before, _, after = re.split(r"<!-- (?:speed\.py|end) -->", DOCS_PAGE.read_text())
        DOCS_PAGE.write_text(f"{before}<!-- speed.py -->\n{markdown(results)}\n<!-- end -->{after}")


if __name__ == "__main__":
    main()
