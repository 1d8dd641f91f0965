"""The program between a background run's output and its log. It copies its input, with control characters spelled out.

It is a process of its own, so that it also gets what the run's child processes print, and the last output of a crash.
"""

import codecs
import os
import signal
from contextlib import suppress

from rollyard.base.escapes import spell_out

_CHUNK_BYTES = 1 << 16


def main() -> None:
    # A run cannot print without this process, so it lasts until its input ends, through a shutdown or a full disk.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    chunks = iter(lambda: os.read(0, _CHUNK_BYTES), b"")
    for text in codecs.iterdecode(chunks, "utf-8", errors="replace"):
        with suppress(OSError):
            os.write(1, spell_out(text).encode())


if __name__ == "__main__":
    main()
