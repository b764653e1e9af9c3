"""What is shipped: every variant is in it, and NVIDIA's assembler takes it for each generation."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from ferrule import BackendError
from ferrule.kernelkit import Launch, Size, portable_kernels
from ferrule_cuda.backend import CudaBackend
from ferrule_cuda.build import compile_ptx
from ferrule_cuda.features import ARCHITECTURES, ptx_name
from ferrule_cuda.source import KERNELS, locate, tuned, units
from ferrule_cuda.variants import VARIANTS

UNITS = units()
TARGETS = 75, 80, 90


def shipped(unit, target):
    return CudaBackend()._folder() / ptx_name(unit, max(x for x in ARCHITECTURES if x <= target))


def spills(ptx, target, folder):
    """The bytes that each function spills. It is relocatable, as the driver's linker makes it."""
    (ptxas,) = (x for x in metadata.files("nvidia-cuda-nvcc-cu12") if x.name == "ptxas")
    flags = f"--gpu-name=sm_{target}", "--compile-only", "--verbose", "--warning-as-error"
    command = [ptxas.locate(), *flags, ptx, "--output-file", folder / f"{target}.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"properties for (\S+)\n.* (\d+) bytes spill stores", done.stderr)
    return {name: int(nbytes) for name, nbytes in found}


def launch(kernel, threads, constants):
    arguments = tuple(constants.get(field.name, 0) for field in kernel.fields)
    return Launch(kernel, None, Size(1), threads, arguments)


@pytest.mark.parametrize("unit", UNITS)
def test_it_assembles_for_each_generation_and_no_hot_kernel_spills(unit, tmp_path):
    with ThreadPoolExecutor() as pool:
        reports = pool.map(lambda sm: spills(shipped(unit, sm), sm, tmp_path), TARGETS)
    for target, spilled in zip(TARGETS, reports, strict=True):
        assert spilled.keys() >= set(UNITS[unit].entries)
        if unit in VARIANTS:
            assert not {name: n for name, n in spilled.items() if n}, f"sm_{target}"


def test_a_spill_would_be_seen(tmp_path):
    hoarder = """extern "C" __global__ void __launch_bounds__(1024) hoard(volatile float* x) {
      float held[100];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 100; ++i) x[i] = held[99 - i];
    }"""
    (tmp_path / "hoard.ptx").write_bytes(compile_ptx("hoard", hoarder, 90))
    assert spills(tmp_path / "hoard.ptx", 90, tmp_path)["hoard"] > 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_all_that_the_host_can_choose_is_shipped(architecture):
    assert {path.stem for path in KERNELS.glob("*.cu")} == VARIANTS.keys()
    choices = [launch(kernel, 128, {}) for kernel in portable_kernels().values()] + [
        launch(tuned(name), variant.threads, variant.constants)
        for name, variants in VARIANTS.items()
        for variant in variants
    ]
    found = {}
    for unit in UNITS:
        ptx = shipped(unit, architecture).read_text()
        assert f".version 8.4\n.target sm_{architecture}\n" in ptx  # Driver 550 reads no newer.
        for name, head in re.findall(r"\.entry (\w+)\(([^{]*)", ptx):
            found[unit, name] = head.count(".param"), int(re.search(r"\.maxntid (\d+)", head)[1])
    chosen = {
        (unit, entry.name): (1 + len(entry.passed), choice.threads)
        for choice in choices
        for unit, entry in [locate(choice)]
    }
    assert found == chosen and len(chosen) == len(choices)


def test_a_launch_with_no_variant_is_refused():
    with pytest.raises(BackendError, match="copy has no variant for 64 threads"):
        locate(launch(portable_kernels()["copy"], 64, {}))
    for name, variants in VARIANTS.items():
        if all(variant.constants for variant in variants):
            unheard_of = {key: 12345 for variant in variants for key in variant.constants}
            with pytest.raises(BackendError, match=f"{name} has no variant.*12345"):
                locate(launch(tuned(name), variants[0].threads, unheard_of))


def test_a_failed_compile_shows_the_log():
    with pytest.raises(BackendError, match=r'(?s)broken for sm_75.*broken.cu\(1\).*"missing"'):
        compile_ptx("broken", "__global__ void f() { missing(); }", 75)
