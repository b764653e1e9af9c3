"""Builds the stand-in driver and the kernels that it runs, and keeps each by its hash."""

import functools
import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from ferrule_cuda import source
from tests.cpu.builds import COMPILER

_SHIM, _DRIVER = Path(__file__).with_name("shim"), Path(__file__).with_name("driver")
_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-fcf-protection=none")
_KERNEL_FLAGS = (
    *("-O1", "-mavx2", "-mf16c", "-mfma", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"),
    *("-fvisibility=hidden", "-fno-gnu-unique", "-Wl,-Bsymbolic", "-fno-exceptions", "-w"),
    *("-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all"),
)
_SHARED = re.compile(r"^((?:(?!//).)*\b__shared__\b([^;{]*);)", re.MULTILINE)


@functools.cache
def driver():
    text = "".join(f'#include "{path.name}"\n' for path in sorted(_DRIVER.glob("*.cpp")))
    flags = "-O2", "-fno-semantic-interposition", "-Wl,-soname,libcuda.so.1", "-Wl,-z,nodelete"
    return _build("libcuda.so.1", text, _DRIVER, flags, [*_DRIVER.iterdir(), _SHIM / "fibers.h"])


def kernels(name, unit):
    """A library of a `Unit`'s entries. Its faults give lines of the `name`.cu that lies by it."""
    lines = [_SHARED.sub(_with_garbage, unit.text)]
    for entry in unit.entries:
        scope = f"in_{entry}" * (f"namespace in_{entry} " in unit.text)
        lines.append(f"EXPORT_KERNEL({entry}, {scope}::{entry})")
    # The driver has the sanitizers' handlers, and comes before their own library.
    flags = *_KERNEL_FLAGS, "-nodefaultlibs"
    return _build(f"{name}.so", "\n".join(lines), _SHIM, flags, _SHIM.iterdir(), linked=True)


@functools.cache
def backend_kernels():
    driver()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return tuple(pool.map(lambda named: kernels(*named), source.units().items()))


def _with_garbage(declaration):
    bare = re.sub(r"\[[^]]*]|\([^)]*\)|<[^>]*>", "", declaration[2])
    names = [declarator.split()[-1] for declarator in bare.split(",")]
    return declaration[1] + "".join(f" START_SHARED({name})" for name in names)


def _build(name, text, include, flags, headers, linked=False):
    digest = hashlib.sha256(repr((COMPILER, _FLAGS, flags, name, text)).encode())
    for header in sorted(headers):
        digest.update(header.read_bytes())
    library = platformdirs.user_cache_path("ferrule-emulation") / digest.hexdigest()[:16] / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        shown = library.with_suffix(".cu")
        shown.write_text(text)
        partial = library.with_name(f"partial.{os.getpid()}")
        libraries = ("-xnone", driver(), "-lm", "-lc", "-lgcc") if linked else ()
        command = [COMPILER, *_FLAGS, *flags, f"-I{include}", "-xc++", "-", *libraries]
        done = subprocess.run(
            [*command, "-o", partial],
            input=f'#line 1 "{shown}"\n{text}',
            text=True,
            capture_output=True,
        )
        if done.returncode:
            raise RuntimeError(f"{COMPILER} cannot build {name}:\n{done.stderr[:6000]}")
        partial.replace(library)
    return library
