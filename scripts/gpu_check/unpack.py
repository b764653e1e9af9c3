"""Makes a private Ferrule from the pack and the checkout. It needs no pip and no C++ compiler."""

from __future__ import annotations

import json
import shutil
import sys
import tarfile
import zipfile
from lzma import LZMAError
from pathlib import Path

from scripts.gpu_check import PYTHON, CheckError, checkout
from scripts.gpu_check.processes import Processes
from scripts.gpu_check.report import Outcome, verbatim

_BUILT = (".so", ".ptx", ".spv")
_MOUNTED_DRIVER = "/usr/local/nvidia/share"
"""Some container runtimes put NVIDIA's driver here, where the loaders do not look."""
_VENDORS = Path("/etc/OpenCL/vendors")
_NVIDIA_OPENCL = b"libnvidia-opencl.so"


def unpack(root: Path, pack: Path, folder: Path, processes: Processes) -> set[str]:
    """Points `processes` at it, and gives the files in which the checkout differs from the pack."""
    if not (pack / "manifest.json").exists():
        raise CheckError(
            f"There is no pack in {pack}. Run scripts/gpu-check --pack, with a network."
        )
    if not sys.version.startswith(f"{PYTHON}."):
        raise CheckError(f"The pack is for Python {PYTHON}. Put python{PYTHON} on PATH.")
    if manifest(pack)["native"] != checkout.native_digest(root):
        raise CheckError("The CPU backend's C++ has changed. Run scripts/gpu-check --pack again.")
    site = folder / "site"
    try:
        shutil.unpack_archive(pack / "tools.tar.xz", folder, filter="data")
        for wheel in pack.glob("*.whl"):
            shutil.unpack_archive(wheel, site, "zip")
    except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, LZMAError, EOFError) as error:
        raise CheckError(f"The pack is damaged ({error}). Copy {pack} again.") from None
    processes.python = [sys.executable, "-S"]  # None of the machine's own packages.
    processes.environment["PYTHONPATH"] = str(site)
    return {
        f"{package.name}/{name}"
        for package in checkout.packages(root)
        for name in overlay(package, site / package.name)
    }


def manifest(pack: Path) -> dict[str, str | None]:
    found: dict[str, str | None] = json.loads((pack / "manifest.json").read_text())
    return found


def overlay(source: Path, installed: Path) -> set[str]:
    """Gives an installed package the checkout's sources, and names those that differed."""
    new, old = _sources(source), _sources(installed)
    for name in old.keys() - new.keys():
        (installed / name).unlink()
    for name, data in new.items() - old.items():
        (installed / name).parent.mkdir(parents=True, exist_ok=True)
        (installed / name).write_bytes(data)
    return {name for name, _ in new.items() ^ old.items()}


def stale_builds(folder: Path, changed: set[str]) -> dict[str, list[Path]]:
    """The arguments of each backend's `build` module that must run. The last is its output."""
    builds = {
        "cuda": [folder / "site/ferrule_cuda/ptx"],
        "vulkan": [folder / "glslc/bin/glslc", folder / "site/ferrule_vulkan/spirv"],
    }
    shared = "ferrule/kernelkit/", "ferrule/ir/dtypes.py"
    return {
        backend: arguments
        for backend, arguments in builds.items()
        if any(name.startswith((f"ferrule_{backend}/", *shared)) for name in changed)
    }


def build(processes: Processes, backend: str, arguments: list[Path], deadline: float) -> Outcome:
    output = arguments[-1]
    shutil.rmtree(output, ignore_errors=True)  # The old kernels must not pass for the new.
    command = *processes.python, "-m", f"ferrule_{backend}.build", *arguments
    done = processes.run(*command, deadline=deadline)
    if done.problem:
        shutil.rmtree(output, ignore_errors=True)
        return Outcome("failed", f"The compiler {done.problem}.", verbatim(done.log))
    return Outcome("passed", "Its sources differ from the pack's, so they were compiled here.")


def lend_loaders(folder: Path, processes: Processes, deadline: float) -> list[str]:
    """Only those that the machine lacks, since its own may be newer. Gives their names."""
    loaders = folder / "loaders"
    for library in sorted(loaders.iterdir()):
        probe = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
        if not processes.run(sys.executable, "-Sc", probe, library.name, deadline=deadline).problem:
            library.unlink()
    processes.prepend("LD_LIBRARY_PATH", loaders)
    if Path(_MOUNTED_DRIVER).is_dir():
        shares = processes.environment.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share"
        processes.environment["XDG_DATA_DIRS"] = f"{shares}:{_MOUNTED_DRIVER}"
        vendors = (f"{x}/glvnd/egl_vendor.d" for x in ("/etc", "/usr/share", _MOUNTED_DRIVER))
        processes.environment.setdefault("__EGL_VENDOR_LIBRARY_DIRS", ":".join(vendors))
    return sorted(library.name for library in loaders.iterdir())


def register_opencl(folder: Path, processes: Processes, vendors: Path = _VENDORS) -> None:
    """Container runtimes bring NVIDIA's OpenCL driver, and often not the file that names it. The
    loader passes over a driver that is not there."""
    known = {file.name: file.read_bytes() for file in vendors.glob("*.icd")}
    if not any(_NVIDIA_OPENCL in text for text in known.values()):
        (folder / "vendors").mkdir()
        for name, text in (known | {"lent-nvidia.icd": _NVIDIA_OPENCL + b".1\n"}).items():
            (folder / "vendors" / name).write_bytes(text)
        processes.environment.setdefault("OCL_ICD_VENDORS", str(folder / "vendors"))


def _sources(package: Path) -> dict[str, bytes]:
    return {
        str(file.relative_to(package)): file.read_bytes()
        for file in package.rglob("*")
        if file.is_file() and file.suffix not in _BUILT and "__pycache__" not in file.parts
    }
