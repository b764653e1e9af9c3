"""What a user installs works away from the checkout. Both tests build the last commit."""

import os
import platform
import subprocess
import sys
import venv
import zipfile
from pathlib import Path, PurePosixPath

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
TIERS = ["portable", "avx2", "avx512"] if platform.machine() == "x86_64" else ["portable"]


def call(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def answer_after_installing(requirement, folder):
    venv.create(folder / "venv", with_pip=True)
    call(folder, folder / "venv/bin/pip", "install", requirement)
    model, prompt = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    flags = ["--quantize=q8_0", "--temperature=0", "--max-tokens=16"]
    return call(folder, folder / "venv/bin/ferrule", "run", model, prompt, *flags)


def test_a_wheel(tmp_path):
    call(tmp_path, "git", "clone", ROOT, "source")
    call(tmp_path, sys.executable, "-m", "pip", "wheel", "--no-deps", "./source")
    (wheel,) = tmp_path.glob("ferrule-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    files = {PurePosixPath(name) for name in names if ".dist-info/" not in name}
    assert {file.parts[0] for file in files} == {"ferrule", "ferrule_cpu"}
    (native,) = (str(file) for file in files if file.match("ferrule_cpu/_native.*.so"))
    assert {str(file) for file in files if file.suffix not in (".py", ".pyi")} == {
        native,
        "ferrule/py.typed",
        "ferrule_cpu/py.typed",
        *(f"ferrule_cpu/kernels_{tier}.so" for tier in TIERS),
    }
    assert "Paris" in answer_after_installing(wheel, tmp_path)


def test_a_git_url(tmp_path):
    assert "Paris" in answer_after_installing(f"git+{ROOT.as_uri()}", tmp_path)
