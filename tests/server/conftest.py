import pytest

from ferrule import runtime
from tests.models.tiny import TEMPLATE, write_llama
from tests.server.servers import THINKS, serving


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    metadata = {"tokenizer.chat_template": TEMPLATE + THINKS}
    return write_llama(tmp_path_factory.mktemp("server") / "tiny.gguf", metadata=metadata)


@pytest.fixture(scope="session")
def server(path):
    with serving(path, "-c", 2048) as server:
        yield server


@pytest.fixture(scope="session")
def model(path):
    with runtime.load(path, "cpu", threads=1) as model:
        yield model
