"""A transposed product whose weights are decoded a slice at a time. The rule is kernelkit's."""

import pytest

from ferrule import conformance
from ferrule.kernelkit import Lowering, transposed


@pytest.mark.parametrize(("nbytes", "slices"), [(1, 5), (96 * 2 * 96, 2), (64 * 2 * 96, 3)])
def test_the_slices_add_up(monkeypatch, nbytes, slices):
    launched, launch = [], Lowering.launch

    def noted(kit, kernel, *rest, **arguments):
        launched.append(kernel)
        launch(kit, kernel, *rest, **arguments)

    monkeypatch.setattr(transposed, "SLICE_BYTES", nbytes)
    monkeypatch.setattr(Lowering, "launch", noted)
    report = conformance.run("opencl", match="^op/matmul_transposed/q8_0-129x65-limit300$")
    assert report.passed == 1, str(report)
    assert launched.count("turn_to_halves") == slices
