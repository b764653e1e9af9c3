"""Compiles every kernel to SPIR-V: `python -m ferrule_sycl.build FOLDER`.

The result is one archive, with a module for each kernel. It is named for the source that it was
made from, so one that is out of date is never used.
"""

from __future__ import annotations

import functools
import hashlib
import io
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from ferrule.plugin import BackendError
from ferrule_sycl import jit, packages, spirv
from ferrule_sycl.source import whole_source

_PACKAGE = "intel-sycl-rt"
_FLAGS = (
    "-O2",
    "-fsycl-device-code-split=per_kernel",
    # The host passes every parameter, and a launch may have more than 2^31 threads.
    "-fno-sycl-dead-args-optimization",
    "-fno-sycl-id-queries-fit-in-int",
    # Contraction would let two specializations of a kernel round differently.
    "-fno-fast-math",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    # A loop that became a memmove would keep its array out of registers.
    "-fno-builtin",
)


@functools.cache
def archive_name() -> str:
    rewriter = Path(spirv.__file__).read_text(encoding="utf-8")
    digest = hashlib.sha256(" ".join([whole_source(), *_FLAGS, rewriter]).encode())
    return f"{digest.hexdigest()[:16]}.zip"


def compiler() -> Path:
    library = packages.library(_PACKAGE, "libsycl-jit.so")
    found = metadata.version(_PACKAGE) if library else "missing"
    if not library or not found.startswith(f"{jit.RELEASE}."):
        raise BackendError(
            f"Compiling the SYCL kernels needs {_PACKAGE} {jit.RELEASE}, and it is {found}. "
            f"{packages.CURE}"
        )
    return library


def compile_archive(source: str) -> bytes:
    """Each module is stored under the name of its entry point."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-I", "-S", jit.__file__, str(compiler()), folder, *_FLAGS]
        done = subprocess.run(command, input=source.encode(), capture_output=True, cwd=folder)
        if done.returncode:
            raise BackendError(_failure(done.returncode, done.stderr.decode(errors="replace")))
        modules = [spirv.finished(path.read_bytes()) for path in sorted(Path(folder).glob("*.spv"))]
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for module in modules:
            for name in spirv.entry_points(module):
                archive.writestr(zipfile.ZipInfo(name), module, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def build(folder: Path) -> None:
    """If the compile fails, the folder is left as it was."""
    archive = folder / archive_name()
    if not archive.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            Path(private, "partial").write_bytes(compile_archive(whole_source()))
            Path(private, "partial").replace(archive)
    for stale in set(folder.glob("[0-9a-f]" * 16 + ".zip")) - {archive}:
        stale.unlink()


def _failure(status: int, log: str) -> str:
    cause = "cannot compile the kernels" if status > 0 else f"was stopped by signal {-status}"
    cure = "It needs the system's C++ headers, as in Debian's g++ package.\n"
    return f"The SYCL compiler {cause}. {cure * ('file not found' in log)}Its log:\n{log}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m ferrule_sycl.build FOLDER")
    try:
        build(Path(sys.argv[1]))
    except (BackendError, OSError) as error:
        sys.exit(str(error))
