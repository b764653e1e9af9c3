"""The whole command, on the software devices."""

import os
import subprocess
import sys

import pytest

from scripts.gpu_check import ROOT
from tests.cuda.emulation.gpu import Settings
from tests.opencl.setups import QUICK_POCL
from tests.vulkan.setups import SETUPS

BACKENDS = "cuda", "opencl", "sycl", "vulkan"


def check(report, *flags):
    driver = {"VK_ICD_FILENAMES": SETUPS["baseline"].environment()["VK_ICD_FILENAMES"]}
    environment = os.environ | Settings().environment() | driver | QUICK_POCL
    command = [sys.executable, "-m", "scripts.gpu_check", "--installed", report, *flags]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def outcomes(report):
    rows = report.read_text(encoding="utf-8").split("\n\n")[2].splitlines()[2:]
    return {name.removeprefix("| "): status for name, status, *_ in (x.split(" | ") for x in rows)}


def test_software_devices_are_not_gpus(tmp_path):
    assert check(tmp_path / "r.md").returncode == 1
    assert outcomes(tmp_path / "r.md") == {"devices": "failed"}
    page = (tmp_path / "r.md").read_text(encoding="utf-8")
    assert all(f"| {backend}:0 | software | no |" in page for backend in BACKENDS)


def test_some_parts_of_a_rehearsal(tmp_path):
    done = check(tmp_path / "r.md", "--rehearse", "--only=cuda:0 (conformance|tiny Q4)")
    page = (tmp_path / "r.md").read_text(encoding="utf-8")
    assert done.returncode == 0 and page.startswith("# Rehearsal: passed"), page
    assert list(outcomes(tmp_path / "r.md")) == [
        *("devices", "cuda:0 conformance", *(f"{backend}:0 bandwidth" for backend in BACKENDS)),
        *("write tiny Q4_K_M", "cuda:0 tiny Q4_K_M"),
    ]
    assert "| matvec (norm_glu) | q4_k 512x256, q4_k 512x256 | 2 | ? |" in page


@pytest.mark.slow
def test_a_rehearsal_times_the_kernels_for_experts(tmp_path):
    done = check(tmp_path / "r.md", "--rehearse", "--only=cuda:0 qwen3moe")
    page = (tmp_path / "r.md").read_text(encoding="utf-8")
    assert done.returncode == 0, page
    assert "| matvec (expert_glu) | q4_k 16x256x256, q4_k 16x256x256 | 2 | ? |" in page


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("no/r.md", (), "folder that exists"),
        ("m.gguf", (), ".md"),
        ("r.md", ["--only=("], "regular"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, name, flags, message):
    done = check(tmp_path / name, *flags)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and message in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_whole_rehearsal(tmp_path):
    """But for the sanitizers, which do not take the emulation."""
    done = check(tmp_path / "r.md", "--rehearse", "--seconds=900", "--only=^(?!.*check)")
    assert done.returncode == 0, (tmp_path / "r.md").read_text(encoding="utf-8")
    assert list(outcomes(tmp_path / "r.md").values()) == ["passed"] * (7 + 8 * len(BACKENDS))
