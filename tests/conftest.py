import locale
import signal

import pytest


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the processes that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def steady_locale():
    """Compilers that are loaded into a process may change it, and so break a user's later reads."""
    before = locale.getencoding()
    yield
    assert locale.getencoding() == before
