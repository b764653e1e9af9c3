import pytest

from ferrule.kernelkit.cache import BinaryCache


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return BinaryCache("mine")


def test_entries_last_and_keys_are_any_text(cache):
    entries = {"../a/b": b"one", "ä\0" * 999: b"", "": b"three"}
    for key, data in entries.items():
        assert cache.load(key) is None
        cache.save(key, b"old")
        cache.save(key, data)
    assert {key: BinaryCache("mine").load(key) for key in entries} == entries
    assert len(list(cache.folder.iterdir())) == 3


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"!"])
def test_a_damaged_entry_is_a_miss(cache, damage):
    cache.save("key", b"binary")
    (path,) = cache.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.load("key") is None


def test_an_unwritable_cache_is_no_error(cache, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    cache.save("key", b"binary")
    assert cache.load("key") is None
