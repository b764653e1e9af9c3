"""Kernels as only tests build them: under emulation, with sanitizers, and for another CPU."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import nanobind

from ferrule_cpu import tiers

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "backends/cpu/native"
COMPILER = os.environ.get("CXX", "c++")
ARM_COMPILER = "aarch64-linux-gnu-g++"
QEMU = Path(__file__).with_name("qemu")
EMULATED = ("avx512", "avxvnni")

_SHIM = Path(__file__).with_name("emulated")
_LIBRARY = ("-shared", "-fPIC", "-fvisibility=hidden", "-Wno-psabi", "-Wno-ignored-attributes")
_SANITIZERS = {
    "address": ("libasan.so", ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]),
    "thread": ("libtsan.so", ["-Og", "-fsanitize=thread"]),
}


def shipped_flags() -> tuple[list[str], dict[str, list[str]]]:
    """What CMakeLists.txt gives the compiler for every tier, and what it adds for each."""
    script = (NATIVE.parent / "CMakeLists.txt").read_text()
    for name, value in re.findall(r"set\((\w+) (-.*)\)", script):
        script = script.replace(f"${{{name}}}", value)
    (shared,) = re.findall(r"target_compile_options\(kernels_\S+ PRIVATE([^$]*)", script)
    added = re.findall(r"^ *add_tier\((\w+)(.*)\)", script, re.MULTILINE)
    return shared.split(), {name: flags.split() for name, flags in added}


def emulated(tier: str) -> Path:
    simde = distribution("cmeel-simde").locate_file("cmeel.prefix/include")
    # SIMDe's intrinsics are loops, and optimizing them inside unrolled tiles is slow.
    return _library(tier, "-Og", "-DSIMDE_NO_INLINE", f"-I{_SHIM}", f"-isystem{simde}")


def sanitized(sanitizer: str = "address", tier: str | None = None) -> Path:
    """By default, the tier that this CPU runs."""
    tier = tier or tiers.chosen().name
    return _library(tier, *shipped_flags()[1][tier], *_SANITIZERS[sanitizer][1])


def sanitized_executor(sanitizer: str) -> Path:
    """The extension module, with its thread pool."""
    home = Path(nanobind.__file__).parent
    includes = sysconfig.get_path("include"), home / "include", home / "ext/robin_map/include"
    flags = *_SANITIZERS[sanitizer][1], "-fno-strict-aliasing", *(f"-isystem{x}" for x in includes)
    sources = [NATIVE / f"{name}.cpp" for name in ("module", "executor", "pool")]
    return _build(
        "_native.so", [COMPILER, *_LIBRARY, *flags], [*sources, home / "src/nb_combined.cpp"]
    )


def sanitizer_environment(sanitizer: str = "address") -> dict[str, str]:
    """Python is built without it, so its runtime must be loaded first."""
    paths = (
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in (_SANITIZERS[sanitizer][0], "libstdc++.so")
    )
    return {
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16",
        "TSAN_OPTIONS": "halt_on_error=1:allocator_may_return_null=1",
    }


def proxy() -> Path:
    return _build("kernels_proxy.so", [COMPILER, *_LIBRARY], [QEMU / "proxy.cpp"])


def arm_program(*sources: Path) -> Path:
    return _build(sources[0].stem, [ARM_COMPILER, "-static", "-O2"], list(sources))


def arm_guest(tier: str) -> Path:
    """A program that serves the proxy with a tier, compiled as it ships."""
    shared, added = shipped_flags()
    command = [ARM_COMPILER, "-static", "-fPIC", *shared, *added[tier], _header(tier)]
    return _build(tier, command, [*_kernels(), QEMU / "guest.cpp"])


def assert_kernels_pass(library: Path, executor: Path | None = None, **environment: str) -> None:
    """Runs all the tests of kernels on a library, in a process of their own."""
    names = "kernels", "matmul", "attention", "experts", "recurrent", "encoders"
    files = [f"tests/cpu/test_{name}.py" for name in names]
    start = ["tests.release.sanitized", executor, library] if executor else []
    run = subprocess.run(
        [sys.executable, "-m", *start, "pytest", "-xq", "--capture=sys", *files],
        cwd=ROOT,
        env={**os.environ, "FERRULE_TEST_KERNELS": str(library), **environment},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[:4000]


def _kernels() -> list[Path]:
    return sorted(NATIVE.glob("kernels/*.cpp"))


def _header(tier: str) -> str:
    return f'-DFERRULE_TIER="simd_{tier}.h"'


def _library(tier: str, *flags: str) -> Path:
    arithmetic = [flag for flag in shipped_flags()[0] if flag.startswith("-f")]
    command = [COMPILER, *_LIBRARY, *arithmetic, "-DFERRULE_COMPACT", *flags, _header(tier)]
    return _build(f"kernels_{tier}.so", command, _kernels())


def _build(name: str, command: list[str], sources: list[Path]) -> Path:
    """Compiles the sources as one unit, unless the same text has been built in the same way."""
    command = [*command, "-std=c++20", f"-I{NATIVE}", "-xc++", "-"]
    unit = "".join(f'#include "{path}"\n' for path in sources).encode()
    text = subprocess.run([*command, "-E", "-P"], input=unit, stdout=subprocess.PIPE, check=True)
    digest = hashlib.sha256(repr(command).encode() + text.stdout)
    built = ROOT / "build/tests" / digest.hexdigest()[:16] / name
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", partial], input=unit, check=True)
        partial.replace(built)
    return built
