"""Compress 8 MB of log lines with zlib, in chunks, on several threads. Prints the time and the size as JSON."""

import argparse
import json
import random
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

parser = argparse.ArgumentParser(description=__doc__)
for flag in ("--level", "--chunk-kb", "--threads"):
    parser.add_argument(flag, type=int, required=True)
options = parser.parse_args()

rng = random.Random(0)
lines = (f"GET /items/{rng.randrange(9999)} {rng.choice([200, 200, 404])} {rng.random():.3f}\n" for _ in range(20_000))
data, size = ("".join(lines).encode() * 17)[: 8 << 20], options.chunk_kb << 10
chunks = [data[start : start + size] for start in range(0, len(data), size)]

started = time.perf_counter()
with ThreadPoolExecutor(options.threads) as pool:
    packed = sum(map(len, pool.map(partial(zlib.compress, level=options.level), chunks)))
print(json.dumps({"seconds": time.perf_counter() - started, "megabytes": packed / 1e6}))
