import itertools

import numpy as np

from ferrule.kernelkit.heap import Heap


class Counted:
    def __init__(self, nbytes):
        self.nbytes = nbytes

    def write(self, offset, data):
        assert offset + len(data) <= self.nbytes


def test_a_large_model_takes_few_allocations_and_wastes_little():
    """The tensors of an 8B Llama in Q4_K."""
    layer = [16384, 9437184, 2359296, 3440640, 9437184, 16384, 33030144, 33030144, 48168960]
    sizes = [295501824, *layer * 32, 430940160]
    heap = Heap(Counted, threads=1)
    views = [heap.put(np.broadcast_to(np.uint8(0), size)) for size in sizes]
    buffers = {view.buffer for view in views}
    assert len(buffers) < len(sizes) / 2
    assert sum(buffer.nbytes for buffer in buffers) < 1.05 * sum(sizes)
    assert not any(view.offset % 256 for view in views)
    assert not any(a.overlaps(b) for a, b in itertools.combinations(views, 2))
