import subprocess

import pytest

from tests.cpu import builds


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["portable", pytest.param(None, id="chosen")])
def test_kernels_under_address_and_undefined_behaviour_sanitizers(tier):
    built = builds.sanitized(tier=tier), builds.sanitized_executor("address")
    builds.assert_kernels_pass(*built, **builds.sanitizer_environment())


@pytest.mark.slow
def test_the_pool_under_the_thread_sanitizer(tmp_path):
    sources = builds.ROOT / "tests/cpu/pool_stress.cpp", builds.NATIVE / "pool.cpp"
    flags = "-std=c++20", "-O1", "-fsanitize=thread", f"-I{builds.NATIVE}"
    subprocess.run([builds.COMPILER, *flags, *sources, "-o", tmp_path / "stress"], check=True)
    run = subprocess.run([tmp_path / "stress"], capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
