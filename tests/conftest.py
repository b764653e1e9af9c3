import locale

import pytest


@pytest.fixture(autouse=True)
def steady_locale():
    """Compilers that are loaded into a process may change it, and so break a user's later reads."""
    before = locale.getencoding()
    yield
    assert locale.getencoding() == before
