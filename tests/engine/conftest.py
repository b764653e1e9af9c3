import pytest

from ferrule import runtime
from tests.models.tiny import write_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("engine") / "tiny.gguf")


@pytest.fixture
def model(tiny):
    with runtime.load(tiny, "cpu", threads=1, deterministic=True) as model:
        yield model
