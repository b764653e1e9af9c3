"""What a user installs works away from the checkout. Both tests build the last commit."""

import os
import platform
import subprocess
import venv
import zipfile
from pathlib import Path, PurePosixPath

import pytest

from ferrule_cuda.features import ARCHITECTURES, ptx_name
from ferrule_cuda.source import units
from ferrule_vulkan.glsl import every_shader
from tests.vulkan.setups import SETUPS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
_OWN_TIERS = {"x86_64": ["avx2", "avxvnni", "avx512"], "aarch64": ["neon_dotprod", "neon_i8mm"]}
TIERS = ["portable", *_OWN_TIERS.get(platform.machine(), [])]


def call(folder, *command, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["VK_ICD_FILENAMES"] = SETUPS["baseline"].environment()["VK_ICD_FILENAMES"]
    environment |= variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, *arguments):
    venv.create(folder / "venv", with_pip=True)
    call(folder, folder / "venv/bin/pip", "install", *arguments)


def answer(folder, *options, **variables):
    model, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    flags = ["--quantize=q8_0", "--temperature=0", "--max-tokens=16"]
    return call(
        folder, folder / "venv/bin/ferrule", "run", model, prompt, *flags, *options, **variables
    )


@pytest.mark.conda
def test_the_release_wheel(tmp_path):
    call(tmp_path, ROOT / "scripts/release", tmp_path)
    (wheel,) = tmp_path.glob("ferrule-*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    files = {PurePosixPath(name) for name in names if ".dist-info/" not in name}
    backends = "cpu", "cuda", "vulkan", "opencl", "sycl", "meta"
    packages = {"ferrule", *(f"ferrule_{x}" for x in backends)}
    assert {file.parts[0] for file in files} == packages
    (native,) = (str(file) for file in files if file.match("ferrule_cpu/_native.*.so"))
    assert {str(file) for file in files if file.suffix == ".so"} == {
        native,
        *(f"ferrule_cpu/kernels_{tier}.so" for tier in TIERS),
    }
    shaders = {shader.file_name for shader in every_shader()}
    assert {file.name for file in files if file.suffix == ".spv"} == shaders
    assert sum(file.match("ferrule_sycl/compiled/*.zip") for file in files) == 1
    assert {str(file) for file in files if file.suffix == ".ptx"} == {
        f"ferrule_cuda/ptx/{ptx_name(unit, sm)}" for unit in units() for sm in ARCHITECTURES
    }
    tracked = call(ROOT, "git", "ls-files", "core", "backends/*/ferrule_*").split()
    assert {file.name for file in files if file.suffix not in (".so", ".spv", ".ptx", ".zip")} == {
        PurePosixPath(name).name for name in tracked
    }
    install(tmp_path, f"{wheel}[all]")
    assert "nvidia" not in call(tmp_path, tmp_path / "venv/bin/pip", "list")
    for backend in "cpu", "vulkan":  # With no compiler to be found.
        assert "Paris" in answer(tmp_path, f"--backend={backend}", "--strict", PATH="/nonexistent")
    for backend in "opencl", "sycl":
        assert "Paris" in answer(tmp_path, f"--backend={backend}", "--strict")


def test_a_git_url_with_no_glslc(tmp_path):
    blind = "--config-settings=cmake.define.GLSLC=OFF"
    install(tmp_path, blind, f"git+{ROOT.as_uri()}", "vulkan")
    assert "Paris" in answer(tmp_path)
    assert "no glslc" in " ".join(call(tmp_path, tmp_path / "venv/bin/ferrule", "devices").split())
