"""What a benchmark ran on."""

import os
import platform
import re
import resource
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path


def describe(*packages):
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "cpu": named[1] if named else platform.processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{package: version(package) for package in packages},
    }


def rates():
    """Of float32 matrix products, by the faster of torch's two libraries; and of reading memory."""
    import torch

    def seconds(job):
        times = []
        for _ in range(15):
            started = time.perf_counter()
            job()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    square, long = torch.randn(2048, 2048), torch.ones(1 << 27)
    products = [lambda: square @ square]
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], ""))
    return {
        "gflops": 2 * 2048**3 / min(map(seconds, products)) / 1e9,
        "gb_a_second": long.nbytes / seconds(long.sum) / 1e9,
    }


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
