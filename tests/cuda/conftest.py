import contextlib

import pytest

from tests.cuda.emulation.gpu import Gpu


@pytest.fixture
def gpu():
    """This process has an emulated GPU. A complaint of its driver that a test leaves fails it."""
    with contextlib.closing(Gpu()) as gpu:
        yield gpu
        assert not gpu.take_complaints()
