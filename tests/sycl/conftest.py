import pytest

from ferrule_sycl import api


class Spy:
    """Stands for dpctl's C interface. It logs each call, and can answer one without making it."""

    def __init__(self, library):
        self._library = library
        self._handle = library._handle  # By which ctypes finds the C++ functions.
        self.calls = []
        self.answers = {}

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            if name in self.answers:
                return self.answers[name]
            return getattr(self._library, name)(*arguments)

        return call

    def commands(self):
        """What was put on a queue, in order."""
        return [x.removeprefix("DPCTLQueue_") for x in self.calls if x.startswith("DPCTLQueue_")]


@pytest.fixture
def spy(monkeypatch):
    spy = Spy(api.lib())
    monkeypatch.setattr(api, "lib", lambda: spy)
    return spy
