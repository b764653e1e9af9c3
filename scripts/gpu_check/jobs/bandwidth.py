"""Measures a device's memory in bytes a second, given the device and how many bytes to use."""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ferrule import ir, runtime
from ferrule.errors import BackendError
from scripts.gpu_check.jobs.devices import emulated
from scripts.gpu_check.processes import emit

_WIDTH = 4096
_MATRICES = 8
_COPIES = 10


def product(device: str, nbytes: int) -> None:
    """It only reads, which memory can do faster than it copies."""
    x, values = ir.input("x", [_WIDTH]), _random(nbytes // _MATRICES).reshape(-1, _WIDTH)
    products = (ir.matmul(x, ir.constant(values + n, f"w{n}")) for n in range(_MATRICES))
    graph = ir.Graph({"y": ir.reduce_max(sum(products, start=next(products)))})
    with runtime.compile(graph, device, strict=True) as compiled:
        emit(product=_MATRICES * values.nbytes / _least_seconds(partial(compiled, x=values[0])))


def copy(index: int, nbytes: int) -> None:
    """No kernel of Ferrule's has a part in it."""
    from ferrule_cuda.api import attempt, driver
    from ferrule_cuda.api import call as checked

    call, half = partial(checked, doing="measuring a copy"), nbytes // 2
    call("cuInit", 0)
    device = call("cuDeviceGet", index)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", device))
    stream = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    source, target = call("cuMemAlloc", half), call("cuMemAlloc", half)
    values = _random(half // _MATRICES)
    for offset in range(0, _MATRICES * values.nbytes, values.nbytes):
        call("cuMemcpyHtoDAsync", int(source) + offset, values, values.nbytes, stream)

    def copies() -> None:
        for _ in range(_COPIES):
            call("cuMemcpyDtoDAsync", target, source, half, stream)
        call("cuStreamSynchronize", stream)

    emit(copy=2 * half * _COPIES / _least_seconds(copies))
    for memory in (source, target):
        call("cuMemFree", memory)
    attributes = "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"
    asked = [getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{x}") for x in attributes]
    if all(attempt("cuDeviceGetAttribute", attribute, device) for attribute in asked):
        kilohertz, bits = (call("cuDeviceGetAttribute", attribute, device) for attribute in asked)
        emit(peak=2 * kilohertz * 1000 * bits / 8)  # Two transfers to a clock.


def _random(nbytes: int) -> ir.Array:
    """Whole rows. Zeros can move faster than real data."""
    return np.random.default_rng(0).random(nbytes // (4 * _WIDTH) * _WIDTH, np.float32)


def _least_seconds(run: Callable[[], object]) -> float:
    """It goes on for long enough that an idle GPU raises its clocks."""
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < 0.3:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    backend, _, index = sys.argv[1].partition(":")
    try:
        if backend == "cuda":
            copy(int(index), int(sys.argv[2]))
    except BackendError:
        if not emulated():  # The stand-in need have only the calls that the backend makes.
            raise
    finally:
        product(sys.argv[1], int(sys.argv[2]))
