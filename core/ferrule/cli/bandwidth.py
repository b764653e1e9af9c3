"""Measures how fast a device reads its memory, which is what limits decoding."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ferrule import ir, runtime

_BUFFER_MIB = 512
_PASSES = 5
_WIDTH = 4096


def of_host(threads: int) -> tuple[float, str]:
    """Bytes a second, and the method. NumPy's `max` is vectorized and releases the GIL."""
    # Ones, since pages of zeros that were never written are all the same physical page.
    parts = np.array_split(np.ones(_BUFFER_MIB << 20, np.uint8), threads)
    with ThreadPoolExecutor(threads) as pool:
        rate = _best_rate(lambda: list(pool.map(np.max, parts)))
    return rate, f"best of {_PASSES} passes of numpy.max over {_BUFFER_MIB} MiB, threads: {threads}"


def of_device(device: str) -> tuple[float, str]:
    """A product with f32 weights does the least arithmetic for each byte."""
    x = ir.input("x", [_WIDTH])
    w = ir.constant(np.ones(((_BUFFER_MIB << 20) // (4 * _WIDTH), _WIDTH), np.float32))
    with runtime.compile(ir.Graph({"y": ir.reduce_max(ir.matmul(x, w))}), device) as compiled:
        rate = _best_rate(functools.partial(compiled, x=np.ones(_WIDTH, np.float32)))
    return rate, f"best of {_PASSES} products with {_BUFFER_MIB} MiB of f32 on {device}"


def _best_rate(read_all: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_PASSES):
        started = time.perf_counter()
        read_all()
        seconds.append(time.perf_counter() - started)
    return (_BUFFER_MIB << 20) / min(seconds)
