"""Measures how fast this machine reads its memory, which is what limits decoding on a CPU."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BUFFER_MIB = 512
_PASSES = 5


def read_bandwidth(threads: int) -> float:
    """In bytes a second. NumPy's `max` is vectorized and releases the GIL."""
    # Ones, since pages of zeros that were never written are all the same physical page.
    parts = np.array_split(np.ones(_BUFFER_MIB << 20, np.uint8), threads)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PASSES):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return (_BUFFER_MIB << 20) / min(seconds)


def method(threads: int) -> str:
    return f"best of {_PASSES} passes of numpy.max over {_BUFFER_MIB} MiB, threads: {threads}"
