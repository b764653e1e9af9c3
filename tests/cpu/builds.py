"""Kernel libraries that only tests use: AVX-512 under emulation, and builds with sanitizers."""

import hashlib
import os
import subprocess
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "backends/cpu/native"
COMPILER = os.environ.get("CXX", "c++")

_SHIM = Path(__file__).with_name("emulated")
_FLAGS = (
    *("-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"),
    *(
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fwrapv",
        "-Wno-ignored-attributes",
    ),
)


def emulated_avx512() -> Path:
    simde = distribution("cmeel-simde").locate_file("cmeel.prefix/include")
    # SIMDe's intrinsics are loops, and optimizing them inside unrolled tiles is slow.
    return _build("avx512", "-Og", "-DSIMDE_NO_INLINE", f"-I{_SHIM}", f"-isystem{simde}")


def sanitized() -> Path:
    return _build("portable", "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def _build(tier: str, *flags: str) -> Path:
    """Compiles the kernels as one unit, unless these sources and flags have been built before."""
    command = [COMPILER, *_FLAGS, *flags, f'-DFERRULE_TIER="simd_{tier}.h"']
    digest = hashlib.sha256(repr(command).encode())
    for source in sorted([NATIVE / "abi.h", *NATIVE.glob("kernels/*"), *_SHIM.iterdir()]):
        digest.update(source.read_bytes())
    library = ROOT / "build/tests" / digest.hexdigest()[:16] / f"kernels_{tier}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unit = "".join(f'#include "{path}"\n' for path in sorted(NATIVE.glob("kernels/*.cpp")))
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-xc++", "-", "-o", partial], input=unit, text=True, check=True)
        partial.replace(library)
    return library
