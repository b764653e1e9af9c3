"""Gathers, with a network, all that the check needs on a machine without one."""

from __future__ import annotations

import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from scripts.gpu_check import PYTHON, CheckError, checkout

LIMIT = 64 << 20

_UNUSED = {"huggingface_hub", "jinja2", "llguidance", "safetensors"}
"""The check reads only GGUF files, and never chats."""
_WITHOUT_DEPENDENCIES = {"gguf", "tokenizers"}
"""Theirs are for downloading, but for PyYAML, which gguf imports."""
_TOO_LARGE = {"sycl"}
"""The backends whose extras would not fit. `--installed` checks them."""
_COMPILERS = {"nvidia-cuda-nvrtc-cu12", "cuda-bindings"}
_LOADERS = ("libvulkan1", "libegl1", "libglvnd0", "libgl1", "libglx0", "libopengl0", "libgles2")
"""NVIDIA's Vulkan driver starts through the OpenGL loaders, even with no display."""


def pack(root: Path, folder: Path) -> str:
    """An earlier pack stays until the new one is whole."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise CheckError("Packing builds for x86-64 Linux, and must run there.")
    tools = "micromamba", "apt-get", "dpkg-deb", "c++", "strip", "git"
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise CheckError(f"Packing needs {', '.join(missing)} on PATH.")
    with tempfile.TemporaryDirectory() as temporary:
        conda, carried, draft = (Path(temporary, name) for name in ("conda", "tools", "pack"))
        # From a copy: an edit during the build must not pair new sources with old kernels.
        source = Path(temporary, "source")
        source_bytes = checkout.copy(root, source)
        manifest = {"commit": checkout.commit(root), "native": checkout.native_digest(source)}
        _step(
            f"Fetching Python {PYTHON} and glslc",
            *("micromamba", "create", "--yes", "--quiet", "--prefix", conda),
            *(
                "--override-channels",
                "-c",
                "conda-forge",
                f"python={PYTHON}",
                "pip",
                "shaderc>=2025",
            ),
        )
        pip = conda / "bin/python", "-I", "-m", "pip", "--quiet"
        resolved, bare = requirements(tomllib.loads((root / "pyproject.toml").read_text()))
        # Unpacked, since xz makes them much smaller than zip does.
        install = *pip, "install", "--only-binary=:all:", "--no-compile", "-t", carried / "site"
        _step("Fetching wheels", *install, *resolved)
        _step("Fetching the wheels that travel alone", *install, "--no-deps", *bare)
        _add_glslc(conda, carried / "glslc")
        _add_loaders(Path(temporary, "debian"), carried / "loaders")
        print("Compressing them.", file=sys.stderr)
        shutil.make_archive(str(draft / "tools"), "xztar", carried)
        _step(
            "Building Ferrule, which takes a few minutes",
            *(*pip, "wheel", "--no-deps", "--wheel-dir", draft, source),
            f"--config-settings=cmake.define.GLSLC={conda}/bin/glslc",
        )
        (draft / "manifest.json").write_text(json.dumps(manifest))
        summary = check_size(draft, source_bytes)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.move(draft, folder)
    return summary


def requirements(pyproject: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Those to fetch with their dependencies, and those without. A backend's extra has its name."""
    project = pyproject["project"]
    wanted = [*project["dependencies"], "pyyaml"]
    for backend in sorted(project["entry-points"]["ferrule.backends"].keys() - _TOO_LARGE):
        wanted += project["optional-dependencies"].get(backend, [])
    wanted += [line for line in pyproject["build-system"]["requires"] if _name(line) in _COMPILERS]
    return (
        [line for line in wanted if _name(line) not in _UNUSED | _WITHOUT_DEPENDENCIES],
        [line for line in wanted if _name(line) in _WITHOUT_DEPENDENCIES],
    )


def check_size(folder: Path, sources: int) -> str:
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    total = sources + sum(sizes.values())
    summary = f"The pack and the checkout take {total / 2**20:.1f} MiB of {LIMIT >> 20}."
    if total > LIMIT:
        largest = sorted([*sizes.items(), ("the checkout", sources)], key=lambda x: -x[1])[:4]
        listed = ", ".join(f"{name} ({size / 2**20:.1f})" for name, size in largest)
        raise CheckError(f"{summary} The largest are {listed}.")
    return summary


def _add_glslc(conda: Path, folder: Path) -> None:
    """It finds its libraries in ../lib."""
    glslc = conda / "bin/glslc"
    needed = re.findall(r"=> (/.*) \(", subprocess.check_output(["ldd", glslc], text=True))
    own = [Path(path) for path in needed if path.startswith(str(conda.resolve()))]
    for file in (glslc, *own):
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.parent.name)
    _step("Stripping glslc's C++ library", "strip", *folder.glob("lib/libstdc++*"))


def _add_loaders(scratch: Path, folder: Path) -> None:
    scratch.mkdir()
    folder.mkdir()
    doing = "Fetching the Vulkan loader, for which apt's lists must be up to date"
    _step(doing, "apt-get", "download", "-qq", *_LOADERS, cwd=scratch)
    for package in scratch.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, scratch], check=True)
    for library in scratch.glob("usr/lib/*/*.so.?"):
        shutil.copy(library, folder)


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _step(doing: str, *command: str | Path, cwd: Path | None = None) -> None:
    print(f"{doing}.", file=sys.stderr)
    if subprocess.run(command, cwd=cwd, stdout=sys.stderr).returncode:
        raise CheckError(f"{doing}: that failed, as shown above.")
