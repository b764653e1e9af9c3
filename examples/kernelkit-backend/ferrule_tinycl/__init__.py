"""A small OpenCL backend: kernelkit's portable kernels, and one of its own."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyopencl as cl

from ferrule import ir, kernelkit, plugin

DIALECT = Path(__file__).with_name("dialect.h").read_text(encoding="utf-8")
KERNELS = kernelkit.read_kernels(Path(__file__).with_name("kernels.c"))


def lower_matmul(kit: kernelkit.Lowering, node: ir.Node) -> None:
    (x, w), (y,) = node.inputs, node.outputs
    count = kernelkit.Size.of(*y.shape)
    kit.each(KERNELS["q8_matmul"], count, x=x, w=w, y=y, rows=y.width, groups=x.width // 32)


def declines_matmul(node: ir.Node) -> str | None:
    w = node.inputs[1]
    suits = w.dtype is ir.Q8_0 and len(w.shape) == 2 and isinstance(w.origin, ir.Weight)
    return None if suits else "it is not one Q8_0 weight"


RULES = {"matmul": kernelkit.Rule(lower_matmul, declines=declines_matmul)}


def source(kernel: kernelkit.Kernel, threads: int) -> str:
    parameters, lines, end = ["In _table"], [], "}"
    for field in kernel.fields:
        kind, name = field.kind, field.name
        if kind == "Shared":
            lines.append(f"__local uint {name}[{threads * kernel.shared_depth}];")
            end = "sync(); }"  # PoCL 3.1 needs it after an early return and a barrier.
        elif kind in ("In", "Out"):
            parameters.append(f"{kind} _{name}_memory, ulong _{name}_offset")
            lines.append(f"{kind} {name} = _{name}_memory + _{name}_offset / 4;")
        else:
            parameters.append(f"{kind} {name}")
    head = f"#define THREADS {threads}u", DIALECT, kernelkit.foundation(), kernel.preamble
    entry = f"__kernel void run({', '.join(parameters)}) {{"
    return "\n".join([*head, entry, *lines, kernel.prologue, kernel.body, end])


class Memory(cl.Buffer):
    """A subclass can be weakly referenced."""


class Stream:
    threads = 64

    def __init__(self, device: cl.Device) -> None:
        self.up, self.down = memoryview(bytearray(16 << 20)), memoryview(bytearray(16 << 20))
        self.programs: dict[str, cl.Program] = {}
        with self:
            self.queue = cl.CommandQueue(cl.Context([device]))
            self.fault = self.allocate(16)

    def __enter__(self) -> None:
        """OpenCL has no current context to take up."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, cl.MemoryError):
            raise plugin.OutOfMemoryError(str(error))
        if isinstance(error, cl.Error):
            raise plugin.BackendError(str(error))

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self.queue.device.max_mem_alloc_size:
            raise plugin.OutOfMemoryError(f"No buffer holds {nbytes:,} bytes.")
        memory = Memory(self.queue.context, cl.mem_flags.READ_WRITE, nbytes)
        cl.enqueue_fill_buffer(self.queue, memory, np.uint32(0), 0, nbytes)
        return memory

    def upload(self, memory: Memory, offset: int, nbytes: int, place: int) -> None:
        cl.enqueue_copy(self.queue, memory, self.up[place : place + nbytes], dst_offset=offset)

    def download(self, memory: Memory, offset: int, nbytes: int, place: int) -> None:
        cl.enqueue_copy(self.queue, self.down[place : place + nbytes], memory, src_offset=offset)

    def record(self, segment: kernelkit.Segment, find: Callable, table: Memory) -> Recording:
        return Recording(self.queue, segment, [self.bind(x, find, table) for x in segment.launches])

    def bind(self, launch: kernelkit.Launch, find: Callable, table: Memory) -> cl.Kernel:
        text, given = source(launch.kernel, launch.threads), [table]
        if text not in self.programs:
            self.programs[text] = cl.Program(self.queue.context, text).build(["-w"])
        for field, argument in zip(launch.kernel.fields, launch.arguments, strict=True):
            if isinstance(argument, kernelkit.View):
                given += find(argument), np.uint64(argument.offset)
            elif field.kind == "Fault":
                given.append(self.fault)
            elif field.kind != "Shared":
                given.append(np.float32(argument) if field.kind == "float" else np.uint32(argument))
        kernel = cl.Kernel(self.programs[text], "run")
        kernel.set_args(*given)
        return kernel

    def wait(self) -> tuple[int, int] | None:
        cl.enqueue_copy(self.queue, report := np.empty(3, np.int32), self.fault)
        raised, index, bound = report.tolist()
        if raised:
            cl.enqueue_copy(self.queue, self.fault, np.zeros_like(report))
        return (index, bound) if raised else None

    def close(self) -> None:
        self.queue.finish()


class Recording:
    def __init__(self, queue: cl.CommandQueue, segment: kernelkit.Segment, kernels: list) -> None:
        self.queue, self.segment, self.kernels = queue, segment, kernels

    def resize(self, extents: Sequence[int]) -> None:
        sized = zip(self.kernels, self.segment.launches, self.segment.groups(extents), strict=True)
        self.calls = [(kernel, (max(n, 1) * x.threads,), (x.threads,)) for kernel, x, n in sized]

    def replay(self) -> None:
        for call in self.calls:
            cl.enqueue_nd_range_kernel(self.queue, *call)

    def time(self) -> list[tuple[float, float]]:
        origin, times = time.perf_counter(), []
        for call in self.calls:
            start = time.perf_counter()
            cl.enqueue_nd_range_kernel(self.queue, *call).wait()
            times.append((start - origin, time.perf_counter() - start))
        return times


def found() -> list[cl.Device]:
    try:
        return [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise plugin.BackendError(f"Install an OpenCL driver: {error}.") from None


class Backend:
    name = "tinycl"
    api_version = 1

    def devices(self) -> list[plugin.DeviceInfo]:
        gpu = cl.device_type.GPU
        return [
            plugin.DeviceInfo(self.name, i, x.name, x.global_mem_size, software=not x.type & gpu)
            for i, x in enumerate(found())
        ]

    def open(self, info: plugin.DeviceInfo, options: plugin.DeviceOptions) -> plugin.Device:
        return kernelkit.KernelDevice(Stream(found()[info.index]), RULES, options)


@plugin.hookimpl
def ferrule_backend() -> Backend:
    return Backend()
