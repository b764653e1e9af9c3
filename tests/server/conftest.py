import anthropic
import openai
import pytest

from ferrule import runtime
from tests.models.tiny import TEMPLATE, write_llama
from tests.server.servers import KEY, THINKS, serving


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


@pytest.fixture(scope="module")
def oai(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client
