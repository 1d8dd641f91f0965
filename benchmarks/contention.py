"""The time of a step while other processes keep cores busy, with Rollyard's limit on torch's threads and without.

.venv/bin/python benchmarks/contention.py
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import workloads
from speed import in_new_process, table_row

STEPS = 2


def step_seconds(*, limits_threads):
    """The time of the last step of a short run, on one group of the Shared workload."""
    from rollyard.engine.cpu.threads import ThreadLimiter

    if not limits_threads:
        ThreadLimiter._choose_threads = lambda self, cores: None
    with tempfile.TemporaryDirectory() as scratch:
        metrics, _ = workloads.train("shared", scratch, max_steps=STEPS, groups_per_batch=1)
    return metrics[-1]["seconds"]


def measure(busy_processes):
    """A step's seconds with the limit and without it."""
    with ExitStack() as stack:
        for _ in range(busy_processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        return [in_new_process(step_seconds, limits_threads=limits) for limits in (True, False)]


def main():
    cores = os.cpu_count()
    results = {busy_processes: measure(busy_processes) for busy_processes in (0, cores // 2, cores)}
    print(f"| Busy processes, on {cores} cores | With the limit | Without it |\n|---|---|---|")
    for busy_processes, times in results.items():
        cells = (f"{seconds:.1f} s ({seconds / quiet:.1f})" for seconds, quiet in zip(times, results[0], strict=True))
        print(table_row(str(busy_processes), *cells))


if __name__ == "__main__":
    main()
