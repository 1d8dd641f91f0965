"""Training speed on four workloads, each beside a peer. It writes speed.json, and the tables in docs/benchmarks.md.

Every measurement has a process of its own. Run nothing else meanwhile; on two cores it takes about 20 minutes.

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

RESULTS, PAGE = Path(__file__).with_suffix(".json"), Path(__file__).parents[1] / "docs/benchmarks.md"
TRL_MICRO_BATCH = {"shared": ["2-keeping"], "diverse": ["8-keeping"]}
STEPS = {"shared": 6, "diverse": 3, "slow": 8}


def alone(function, *arguments, **keywords):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def measure(workload, scratch, trl_settings):
    if workload == "long":
        cases = {"rollyard": (1000, False), "flat": (1000, True), "long_prompt": (1700, False)}
        return {name: alone(workloads.long_episodes, prompt, flat=flat) for name, (prompt, flat) in cases.items()}
    if workload == "slow":
        return {str(ahead): alone(workloads.slow_tools, scratch, ahead, STEPS["slow"]) for ahead in (0, 2)}
    rates = alone(machine.rates)
    ours, prompts = alone(workloads.steps, workload, scratch, rates, STEPS[workload])
    # TRL counts its faster step of two, at its fastest setting.
    tried = {
        each: alone(peer.run_trl, workload, 2, scratch, prompts, each)
        for each in trl_settings or TRL_MICRO_BATCH[workload]
    }
    # Rollyard runs before TRL and after it, so that a drift in the machine's speed favours neither.
    again, _ = alone(workloads.steps, workload, scratch, rates, STEPS[workload])
    ours = {key: (max if key in ("peak_gb", "logprob_gap") else fmean)([ours[key], again[key]]) for key in ours}
    result = {
        "rates": rates,
        "rollyard": ours,
        "trl": min(tried.values(), key=lambda each: each["seconds"]),
        "tried": tried,
    }
    if workload == "shared":
        result["tenfold"], _ = alone(workloads.steps, workload, scratch, rates, 2, 10 * workloads.GROUPS)
    return result


def tables(results):
    shared, diverse, long, slow = (results[name] for name in ("shared", "diverse", "long", "slow"))

    def beside(name, label, ours, theirs):
        cells = (f"{each['seconds']:.1f} s, {each['peak_gb']:.1f} GB" for each in (ours, theirs))
        return f"| {name} | {label} | {' | '.join(cells)} | **{theirs['seconds'] / ours['seconds']:.1f}** |"

    def shares(name, ours, rates):
        phases = [(ours[f"{phase}_seconds"], ours[f"{phase}_limit"]) for phase in ("sampling", "training")]
        cells = (
            f"{seconds:.1f} s, {limit / seconds:.0%}"
            for seconds, limit in [*phases, map(sum, zip(*phases, strict=True))]
        )
        return f"| {name} | {rates['gflops']:.0f} GFLOP/s, {rates['gb_a_second']:.0f} GB/s | {' | '.join(cells)} |"

    def sampled(result):
        return " and ".join(f"{result[side]['sampled_tokens']:,.0f}" for side in ("rollyard", "trl"))

    waiting, ahead = (slow[key]["trained_a_minute"] for key in ("0", "2"))
    tenfold, each_token = shared["tenfold"], [long[key] for key in ("rollyard", "long_prompt")]
    return "\n".join(
        [
            "| Workload | Peer | Rollyard | The peer | Times as fast |\n|---|---|---|---|---|",
            beside("Shared", "TRL", shared["rollyard"], shared["trl"]),
            beside("Diverse", "TRL", diverse["rollyard"], diverse["trl"]),
            beside("Long", "Flat mode", long["rollyard"], long["flat"]),
            f"| Slow tools | `max_staleness = 0` | {ahead:.0f} episodes a minute | {waiting:.0f} "
            f"| **{ahead / waiting:.1f}** |",
            "\n| Time, and share of the limit | The machine | Sampling | Training | The step |\n|---|---|---|---|---|",
            shares("Shared", shared["rollyard"], shared["rates"]),
            shares("Shared, ten times the batch", tenfold, shared["rates"]),
            shares("Diverse", diverse["rollyard"], diverse["rates"]),
            f"\n- Ten times the batch takes {tenfold['seconds'] / shared['rollyard']['seconds']:.1f} times as long, "
            f"and {tenfold['peak_gb']:.1f} GB.",
            "- Tokens sampled in a step, by Rollyard and by TRL: " + "; ".join(map(sampled, (shared, diverse))) + ".",
            "- Long, with a prompt of 1,000 tokens and of 1,700: "
            + " and ".join(
                f"{each['seconds']:.0f} s for {each['distinct_tokens']:,} distinct tokens" for each in each_token
            )
            + ".",
            f"- Slow tools: at `max_staleness = 0` the model waits for {slow['0']['share_waiting']:.0%} of the time. "
            f"At 2, {slow['2']['stale']} episodes went stale.",
            "- Measured on " + ", ".join(f"{key} {value}" for key, value in results["machine"].items()) + ".",
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="*", help="shared, diverse, long or slow; the others keep their last figures")
    parser.add_argument(
        "--trl", nargs="+", help="micro-batch sizes to try; -continuous batches continuously, -keeping tunes malloc"
    )
    options, names = parser.parse_args(), ["shared", "diverse", "long", "slow"]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use otherwise
    results, here = (
        json.loads(RESULTS.read_text()) if RESULTS.exists() else {},
        machine.describe("torch", "transformers", "trl"),
    )
    results = results if results.get("machine") == here else {"machine": here}
    for workload in options.workload or names:
        with tempfile.TemporaryDirectory() as scratch:
            results[workload] = measure(workload, scratch, options.trl)
        print(json.dumps({workload: results[workload]}), flush=True)
        RESULTS.write_text(json.dumps(results, indent=2) + "\n")
    if all(name in results for name in names):
        before, _, after = re.split(r"<!-- (?:speed\.py|end) -->", PAGE.read_text())
        PAGE.write_text(f"{before}<!-- speed.py -->\n{tables(results)}\n<!-- end -->{after}")


if __name__ == "__main__":
    main()
