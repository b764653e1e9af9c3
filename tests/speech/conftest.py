import pytest
import soundfile

from ferrule import runtime
from tests.speech.agreement import EXACT
from tests.speech.files import write_files
from tests.speech.oracle import RATE, oracle, recording


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    voices = {"alba": recording(0.5), "marius": recording(3)}
    return write_files(tmp_path_factory.mktemp("speech"), oracle(), voices=voices)


@pytest.fixture(scope="session")
def model(files):
    with runtime.load(files[0], "cpu", **EXACT) as model:
        yield model


@pytest.fixture(scope="session")
def wav(tmp_path_factory):
    soundfile.write(
        path := tmp_path_factory.mktemp("voices") / "anna.wav", recording(1), RATE, "FLOAT"
    )
    return path
