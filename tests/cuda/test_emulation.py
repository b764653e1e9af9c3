"""The emulation is worth only what it catches, so here faults are planted in kernels and hosts."""

import ctypes
import functools
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver

from ferrule import conformance
from ferrule_cuda.build import compile_ptx
from ferrule_cuda.source import Unit, units
from tests.cuda.emulation.gpu import Settings

Result = driver.CUresult
BODIES = {
    "copy": "y[t] = x[t];",
    "wide_load": "y[t] = ((const uint4*)(x + 1))[t].x;",
    "wide_copy": "uint4 all = __ldg((const uint4*)(x + 2)); y[t] = all.x + all.w;",
    "write_past": "y[1024] = 0;",
    "read_past": "y[t] = x[1024 + t * 1000];",
    "shared_past": "__shared__ unsigned s[63]; s[t] = t; y[t] = s[0];",
    "long_shift": "y[t] = x[t] >> t;",
    "two_barriers": "if (t < 32) __syncthreads();\nelse __syncthreads();",
    "half_shuffles": "if (t % 2) y[t] = __shfl_sync(~0u, t, 1);\n__syncthreads();",
    "partial_mask": "y[t] = __shfl_sync(0xffff, t, 1);",
    "lane_left": "if (t == 3) return; int c[4] = {}; multiply_bytes_16(c, t, t, t); y[t] = c[0];",
    "odd_row": """__shared__ uint4 s[65]; unsigned r[4];
        load_matrices(r, (const uint4*)((const char*)(s + t) + 8)); y[t] = r[0];""",
    "global_row": "unsigned r[4]; load_matrices(r, (const uint4*)x); y[t] = r[0];",
    "leftovers": """__shared__ unsigned a[64], b;
        y[blockIdx.x * 64 + t] = a[t] & b; __syncthreads(); a[t] = b = 0;""",
    "tickets": "y[blockIdx.x * 64 + t] = atomicAdd(y + 1023, 1u);",
    "last_wins": "y[0] = x[0];",
    "exchanges": """y[t] = __shfl_xor_sync(~0u, x[t], 5); y[64 + t] = __shfl_sync(~0u, x[t], 3, 8);
        if (t < 40) y[128 + t] = __syncthreads_or(t == 39) + 2 * __syncthreads_or(0);""",
    # x holds A by rows and then B, which is by columns unless it is loaded transposed.
    "products": """__shared__ uint4 s[64]; unsigned a[4], b[4], bt[4], lane = t % 32;
        s[t] = ((const uint4*)x)[t]; __syncthreads();
        load_matrices(a, s + lane % 16 * 2 + lane / 16);
        load_matrices(b, s + 32 + lane % 8 * 2 + lane / 8 % 2);
        load_matrices_transposed(bt, s + 32 + lane % 16);
        int narrow[4] = {}, wide[4] = {}; float halves[4] = {};
        multiply_bytes_16(narrow, a[0], a[1], b[0]);
        multiply_bytes_32(wide, a, b[0], b[1]);
        multiply_halves(halves, a, bt[0], bt[1]);
        for (unsigned i = 0; i < 4; ++i) {
          unsigned at = (lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2;
          y[at] = narrow[i]; y[128 + at] = wide[i]; y[256 + at] = __float_as_uint(halves[i]);
        }
        y[384 + t] = dot_signed(x[t], x[64 + t], 7); y[448 + t] = dot_unsigned(x[t], x[64 + t], 7);
    """,
}
UNIT = Unit(
    '#include "ptx.cuh"\n'
    + "".join(
        f'extern "C" __global__ void __launch_bounds__(64) {name}(const unsigned* x, unsigned* y)'
        f" {{\nunsigned t = threadIdx.x;\n{body}\n}}\n"
        for name, body in BODIES.items()
    ),
    tuple(BODIES),
)
WORDS = 1024


@functools.cache
def ptx():
    return compile_ptx("planted", UNIT.text, 80) + b"\0"


def ok(reply):
    assert reply[0] == Result.CUDA_SUCCESS
    return reply[-1]


class Host:
    """The least that a host needs: a stream, the kernels above, and memory of each kind."""

    def __init__(self):
        ok(driver.cuInit(0))
        ok(driver.cuCtxPushCurrent(ok(driver.cuDevicePrimaryCtxRetain(0))))
        self.stream = ok(driver.cuStreamCreate(1))
        self.module = ok(driver.cuModuleLoadData(ptx()))
        self.x, self.y = (int(ok(driver.cuMemAlloc(4 * WORDS))) for _ in "xy")
        address = int(ok(driver.cuMemHostAlloc(4 * WORDS, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.pinned = np.frombuffer((ctypes.c_uint32 * WORDS).from_address(address), np.uint32)

    def function(self, name):
        return ok(driver.cuModuleGetFunction(self.module, name.encode()))

    def launch(self, name, x=None, blocks=1, threads=64):
        arguments = (x or self.x, self.y), (ctypes.c_void_p,) * 2
        shape = blocks, 1, 1, threads, 1, 1, 0
        return driver.cuLaunchKernel(self.function(name), *shape, self.stream, arguments, 0)[0]

    def write(self, address, data):
        return driver.cuMemcpyHtoDAsync(address, data, data.nbytes, self.stream)[0]

    def wait(self):
        return driver.cuStreamSynchronize(self.stream)[0]

    def read(self):
        ok(driver.cuMemcpyDtoHAsync(self.pinned, self.y, 4 * WORDS, self.stream))
        assert not self.wait()
        return self.pinned.copy()


@pytest.fixture
def host(gpu):
    gpu.add_kernels("planted", UNIT)
    yield Host()
    ok(driver.cuCtxPopCurrent())
    ok(driver.cuDevicePrimaryCtxRelease(0))


def complaint(gpu):
    (only,) = gpu.take_complaints()
    return only


@pytest.mark.parametrize("barrier", range(2))
@pytest.mark.parametrize(
    ("unit", "variants", "function", "case"),
    [
        ("portable", "rms_norm_", "uint reduce_team(", "op/rms_norm/limit16"),
        ("tiled", "_KIND0_CORES1", "__global__", "op/matmul_add/q8_0-limit300"),
    ],
    ids=["rms_norm", "tiled"],
)
def test_a_barrier_taken_from_a_real_kernel_is_missed(gpu, unit, variants, function, case, barrier):
    def failures():
        for descending in (False, True):
            gpu.configure(descending=descending)
            yield conformance.run("cuda", match=case).failed

    def broken(text):
        place = text.index(function)
        for _ in range(barrier + 1):
            place = text.index(" sync();", place + 1)
        return "namespace in_" + text[:place] + text[place:].removeprefix(" sync();")

    assert not any(failures())
    header, *spaces = units()[unit].text.split("namespace in_")
    chosen = {text.split()[0]: broken(text) for text in spaces if variants in text.split()[0]}
    gpu.add_kernels("broken", Unit(header + "".join(chosen.values()), tuple(chosen)))
    assert any(failures())


@pytest.mark.parametrize(
    ("kernel", "error", "cause"),
    [
        ("wide_load", "MISALIGNED_ADDRESS", "a misaligned access at"),
        ("wide_copy", "MISALIGNED_ADDRESS", "a misaligned access at"),
        ("odd_row", "MISALIGNED_ADDRESS", "has a misaligned row"),
        ("global_row", "ILLEGAL_ADDRESS", "has a row outside shared memory"),
        ("write_past", "ILLEGAL_ADDRESS", "byte 4096 of 4096 bytes of device memory"),
        ("read_past", "ILLEGAL_ADDRESS", "byte 4096 of 4096 bytes of device memory"),
        ("shared_past", "ILLEGAL_ADDRESS", "thread 63: an index outside its array"),
        ("long_shift", "LAUNCH_FAILED", "thread 32: a shift by a whole word"),
        ("two_barriers", "LAUNCH_FAILED", "but thread 32 at a barrier"),
        ("half_shuffles", "LAUNCH_FAILED", "waits at a shuffle"),
        ("partial_mask", "LAUNCH_FAILED", "partial mask"),
        ("lane_left", "LAUNCH_FAILED", "only 31 lanes reach mma"),
    ],
)
def test_a_fault_in_a_kernel_is_named_and_loses_the_context(gpu, host, kernel, error, cause):
    assert not host.launch(kernel)
    assert host.wait().name == driver.cuMemAlloc(16)[0].name == f"CUDA_ERROR_{error}"
    said = complaint(gpu)
    assert kernel in said and cause in said


@pytest.mark.parametrize("kind", ["host", "freed", "another GPU's"])
def test_a_kernel_cannot_reach_memory_that_is_not_its_own(gpu, host, kind):
    array = np.zeros(WORDS, np.uint32)
    address = array.ctypes.data if kind == "host" else host.x
    if kind == "freed":
        ok(driver.cuMemFree(address))
    if kind == "another GPU's":
        gpu.configure(devices=2)
        ok(driver.cuCtxPushCurrent(ok(driver.cuDevicePrimaryCtxRetain(1))))
        address = int(ok(driver.cuMemAlloc(4 * WORDS)))
        ok(driver.cuCtxPopCurrent())
    host.launch("copy", address)
    assert host.wait() == Result.CUDA_ERROR_ILLEGAL_ADDRESS
    assert "argument 0 of copy" in complaint(gpu)
    if kind == "another GPU's":
        ok(driver.cuDevicePrimaryCtxRelease(1))


def test_a_kernel_can_reach_mapped_memory(host):
    host.pinned[:] = np.arange(WORDS)
    host.launch("copy", int(ok(driver.cuMemHostGetDevicePointer(host.pinned.ctypes.data, 0))))
    assert (host.read()[:64] == np.arange(64)).all()


def test_a_copy_takes_each_pointer_only_on_its_own_side_and_within_bounds(gpu, host):
    for to, source, cause in [
        (host.pinned.ctypes.data, host.pinned, "is not device memory"),
        (host.x, host.y, "is not host memory"),
        (host.x + 4, host.pinned, "do not fit"),
    ]:
        (result,) = driver.cuMemcpyHtoDAsync(to, source, 4 * WORDS, host.stream)
        assert result == Result.CUDA_ERROR_INVALID_VALUE and cause in complaint(gpu)


def test_the_host_cannot_read_through_a_device_pointer():
    script = """
import ctypes, resource
from cuda.bindings import driver
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
driver.cuInit(0)
driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
result, address = driver.cuMemAlloc(16)
print(result.name, driver.cuDeviceGetName(6, 0)[1], flush=True)
ctypes.string_at(int(address), 16)
"""
    command = [sys.executable, "-m", "tests.cuda.emulation", "--name=Named", "python", "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.startswith("CUDA_SUCCESS b'Named") and done.returncode == -signal.SIGSEGV


def test_device_and_shared_memory_start_as_garbage(host):
    assert np.isnan(host.read().view(np.float32)).all()
    host.write(host.y, np.zeros(WORDS, np.uint32))
    host.launch("leftovers", blocks=2)
    assert np.isnan(host.read()[:128].view(np.float16)).all()


def test_work_waits_for_the_host_to_wait(host):
    host.pinned[:] = 1
    host.write(host.y, host.pinned)
    host.pinned[:] = 2  # Too soon: the copy has not run.
    assert (host.read() == 2).all()
    host.write(host.y, np.full(WORDS, 3, np.uint32))
    ok(driver.cuMemcpyDtoHAsync(host.pinned, host.y, 4 * WORDS, host.stream))
    assert (host.pinned == 2).all()
    assert not host.wait() and (host.pinned == 3).all()


@pytest.mark.parametrize("descending", [False, True])
def test_threads_and_blocks_run_in_either_order(gpu, host, descending):
    gpu.configure(descending=descending)
    host.write(host.y, np.zeros(WORDS, np.uint32))
    host.launch("tickets", blocks=3)
    assert list(host.read()[:192]) == sorted(range(192), reverse=descending)


@pytest.mark.parametrize(("descending", "joined", "last"), [(0, 0, 1), (1, 0, 0), (1, 1, 1)])
def test_only_an_edge_orders_the_nodes_of_a_graph(gpu, host, descending, joined, last):
    gpu.configure(descending=bool(descending))
    host.write(host.x, np.arange(WORDS, dtype=np.uint32))
    graph, before = ok(driver.cuGraphCreate(0)), []
    for number in range(2):
        words = np.array([host.x + 4 * number, host.y], np.uint64)
        pointers = words.ctypes.data + np.array([0, 8], np.uint64)
        node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = host.function("last_wins"), pointers.ctypes.data
        node.gridDimX = node.gridDimY = node.gridDimZ = 1
        node.blockDimX = node.blockDimY = node.blockDimZ = 1
        before = [ok(driver.cuGraphAddKernelNode(graph, before, len(before), node))] * joined
    ok(driver.cuGraphLaunch(ok(driver.cuGraphInstantiate(graph, 0)), host.stream))
    assert host.read()[0] == last


@pytest.mark.parametrize(("blocks", "threads"), [(0, 64), (2**31, 64), (1, 0), (1, 65)])
def test_a_launch_keeps_to_its_limits(gpu, host, blocks, threads):
    assert host.launch("copy", blocks=blocks, threads=threads) == Result.CUDA_ERROR_INVALID_VALUE
    assert f"{blocks} blocks of {threads} threads" in complaint(gpu)


def test_a_module_has_only_the_kernels_of_its_ptx_and_needs_a_gpu_for_it(gpu, host):
    known = units()["portable"].entries[0].encode()
    assert driver.cuModuleGetFunction(host.module, known)[0] == Result.CUDA_ERROR_NOT_FOUND
    gpu.configure(capability=75)
    assert driver.cuModuleLoadData(ptx())[0] == Result.CUDA_ERROR_NO_BINARY_FOR_GPU
    gpu.configure(capability=90, version=12020)
    assert driver.cuModuleLoadData(ptx())[0] == Result.CUDA_ERROR_UNSUPPORTED_PTX_VERSION


def test_shuffles_and_votes(host):
    x, lanes = np.arange(100, 164, dtype=np.uint32), np.arange(64)
    host.write(host.x, x)
    host.launch("exchanges")
    y = host.read()
    assert (y[:64] == x[lanes ^ 5]).all() and (y[64:128] == x[lanes // 8 * 8 + 3]).all()
    assert (y[128:168] == 1).all()


def test_fragments_that_are_loaded_in_the_usual_way_multiply_as_matrices(host):
    halves = np.random.default_rng(0).standard_normal(512).astype(np.float16)
    host.write(host.x, halves)
    host.launch("products")
    y = host.read().view(np.int32)
    signed = halves.view(np.int8).astype(int)
    a, b = signed[:512].reshape(16, 32), signed[512:768].reshape(8, 32)
    assert (y[:128].reshape(16, 8) == a[:, :16] @ b[:, :16].T).all()
    assert (y[128:256].reshape(16, 8) == a @ b.T).all()
    expected = halves[:256].reshape(16, 16).astype(float) @ halves[256:384].reshape(16, 8)
    np.testing.assert_allclose(y[256:384].view(np.float32).reshape(16, 8), expected, atol=1e-5)
    left, right = signed[:512].reshape(2, 64, 4)
    assert (y[384:448] == 7 + (left * right).sum(1)).all()
    assert (y[448:512] == 7 + (left % 256 * right).sum(1)).all()


def test_an_idle_gpu_launches_nothing(gpu, host):
    gpu.configure(idle=True)
    assert not host.launch("write_past") and not host.wait()


def test_calls_are_counted_and_can_be_made_to_fail(gpu, host):
    gpu.take_counts()
    gpu.fail("cuMemAlloc", Result.CUDA_ERROR_OUT_OF_MEMORY, after=1)
    sizes = 16, 16, 16, Settings.memory
    assert [int(driver.cuMemAlloc(nbytes)[0]) for nbytes in sizes] == [0, 2, 0, 2]
    assert gpu.take_counts() == {"cuMemAlloc": 4}
    assert gpu.live()["device memory"] == 4
