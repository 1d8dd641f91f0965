"""Fitting torch's number of threads to the cores that other processes leave free.

Torch's threads wait for each other after every operation. So if one of them has to share its core, they all stall, and
a pass takes ten times as long as it would with one thread fewer.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

_MEASURING_SECONDS = 0.5
"""The number of threads is chosen again after passes that took this long in all."""
_TOLERATED_LOAD = 0.4
"""Other processes may use this much of a core before it counts as taken."""


class CpuUse(NamedTuple):
    """Running totals of time, for the cores that this process may run on."""

    cores: int
    seconds: float
    others_seconds: float
    """The CPU time of all other processes."""


def read_cpu_use() -> CpuUse:
    times = psutil.cpu_times(percpu=True)
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has none
        allowed = set(psutil.Process().cpu_affinity())
        times = [core for index, core in enumerate(times) if index in allowed]
    busy_seconds = sum(core.user + core.nice + core.system for core in times)
    return CpuUse(len(times), time.monotonic(), busy_seconds - time.process_time())


class ThreadLimiter:
    """Measures other processes' load during a model's passes, and gives the next passes only the free cores."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._seconds = 0.0
        self._others_seconds = 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Surround a pass. What others do between passes does not count: a sampler and a trainer may take turns."""
        if self._max_threads == 1:
            yield
            return
        before = read_cpu_use()
        yield
        after = read_cpu_use()
        self._seconds += after.seconds - before.seconds
        self._others_seconds += after.others_seconds - before.others_seconds
        if self._seconds >= _MEASURING_SECONDS:
            self._choose_threads(after.cores)

    def _choose_threads(self, cores: int) -> None:
        taken_cores = math.ceil(self._others_seconds / self._seconds - _TOLERATED_LOAD)
        threads = max(1, min(self._max_threads, cores - taken_cores))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._seconds = 0
        self._others_seconds = 0
