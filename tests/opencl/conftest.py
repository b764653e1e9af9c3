import pytest

from tests.opencl.setups import QUICK_POCL


@pytest.fixture(autouse=True)
def pocl(monkeypatch):
    for name, value in QUICK_POCL.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("FERRULE_OPENCL_KERNELS", raising=False)
