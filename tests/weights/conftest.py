import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where quantized copies go, kept apart from the user's own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "ferrule" / "quantized"
