import numpy as np
import pytest

from ferrule import ir
from ferrule.scheduler.parcel import Parcel

ROWS = ir.TensorType(ir.F32, (ir.Dim("rows", 40), 2))
ONE = ir.TensorType(ir.I32, ())
HUGE = ir.TensorType(ir.F32, (1 << 20,))


def test_each_input_lands_at_its_offset():
    parcel = Parcel({"n": (768, ONE), "x": (256, ROWS)})
    data = parcel.filled({"x": np.float32([[1, 2], [3, 4]]), "n": np.array(7, np.int32)})
    assert (parcel.offset, len(data)) == (256, 516)
    assert data[:16].view(np.float32).tolist() == [1, 2, 3, 4]
    assert data[512:].view(np.int32).tolist() == [7]


@pytest.mark.parametrize("second", [(512, ONE), (256, HUGE)], ids=["past a gap", "too large"])
def test_what_is_left_out(second):
    """A gap may hold a value that a later stage reads."""
    assert list(Parcel({"a": (0, ONE), "b": second}).places) == ["a"]
