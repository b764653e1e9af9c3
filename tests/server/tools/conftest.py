import ctypes

import pytest

from ferrule.server.tools import child
from tests.server.tools.mocks import Mock

PR_SET_CHILD_SUBREAPER = 36


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def mock(tmp_path):
    return Mock(tmp_path / "journal")


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(child, "GRACE_SECONDS", 0.3)


@pytest.fixture
def as_init():
    """Orphans come to this process, as they do to the first process of a container."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    yield
    prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
