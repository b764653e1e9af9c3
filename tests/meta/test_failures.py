"""One member's trouble ends the call, and leaves no other waiting and nothing held."""

import signal
import threading
import time

import numpy as np
import pytest

from ferrule import BackendError, DeviceLostError, OutOfMemoryError, runtime
from ferrule.engine.cache import PAGES
from tests.meta.models import IDS
from tests.models.tiny import random_ids
from tests.plugin import fakes
from tests.plugin.fakes import MeteredBackend, install, metered_host


@pytest.fixture
def members(monkeypatch):
    members = [MeteredBackend(name=name) for name in "abc"]
    install(monkeypatch, *members, metered_host(), meta=True)
    yield members
    assert [(each.open_devices, each.held_bytes()) for each in members] == [(0, 0)] * 3
    assert not [x for x in threading.enumerate() if x.name == "ferrule-meta"]


def load(path):
    return runtime.load(path, "meta", devices=list("abc"), threads=1, fit=False)


@pytest.mark.parametrize("member", [0, 2])
@pytest.mark.parametrize(
    ("method", "nth"), [("open", 0), ("allocate", 0), ("upload", 5), ("compile", 3), ("compile", 8)]
)
def test_a_failed_load_holds_nothing(path, members, member, method, nth):
    members[member].fault = method, nth, OutOfMemoryError
    with pytest.raises(OutOfMemoryError, match=f"{'abc'[member]}:0 ran out of memory"):
        load(path)


@pytest.mark.parametrize("member", [0, 1])
@pytest.mark.parametrize(("method", "nth"), [("run", 0), ("run", 3), ("write", 9), ("read", 5)])
def test_a_failed_step_leaves_the_model_usable(path, members, member, method, nth):
    with load(path) as model:
        expected = model.logits(IDS)
        members[member].fault = method, nth, ZeroDivisionError
        with pytest.raises(BackendError, match=f"on {'abc'[member]}:0 .*ZeroDivisionError"):
            model.logits(IDS)
        np.testing.assert_array_equal(model.logits(IDS), expected)


def test_a_cache_that_cannot_grow_on_one_member_shrinks_back_on_all(path, members):
    with load(path) as model:
        for _ in range(2):  # With its prefix cached, the prompt needs another plan.
            expected = model.generate(IDS, max_tokens=3, temperature=0).tokens
        before = [each.held_bytes() for each in members]
        members[1].fault = "allocate", 2, OutOfMemoryError
        with pytest.raises(OutOfMemoryError, match="b:0"):
            model._engine.scheduler.grow(PAGES.name, 64)
        assert model.generate(IDS, max_tokens=3, temperature=0).tokens == expected
        assert [each.held_bytes() for each in members] == before
        members[1].fault = "allocate", 2, OutOfMemoryError
        assert model.generate(random_ids(1100), max_tokens=1).tokens  # It tries again.


def test_a_lost_member_loses_the_group(path, members):
    with load(path) as model:
        members[2].fault = "run", 1, DeviceLostError
        for _ in range(2):
            with pytest.raises(DeviceLostError, match="c:0 was lost"):
                model.logits(IDS)


def test_members_run_at_once(monkeypatch, path, members):
    meeting, run = threading.Barrier(3, timeout=20), fakes._Held.run
    with load(path) as model:
        monkeypatch.setattr(fakes._Held, "run", lambda *args: (meeting.wait(), run(*args)))
        assert model.logits(IDS[:1]).any()


@pytest.fixture
def interruptible():
    """A test run that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_does_not_wait_for_the_step(monkeypatch, path, members):
    run = fakes._Held.run

    def slowly(held, *arguments):
        if held._backend is members[1] and not members[1].counts()["run"]:
            signal.raise_signal(signal.SIGINT)  # In this thread, so that it wakes no other.
            time.sleep(1)
        run(held, *arguments)

    with load(path) as model:
        expected = model.logits(IDS)
        whole = members[1].counts()["run"]
        members[1].calls.clear()
        monkeypatch.setattr(fakes._Held, "run", slowly)
        with pytest.raises(KeyboardInterrupt):
            model.logits(IDS)
        np.testing.assert_array_equal(model.logits(IDS), expected)
        assert members[1].counts()["run"] <= whole + 2
