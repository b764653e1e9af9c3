"""Given a size, a file type and a path, writes a synthetic model and the CPU's logits for it."""

import sys
from pathlib import Path

import numpy as np

from benchmarks import synthetic
from ferrule import ir, runtime


def probe(model: runtime.Model) -> ir.Array:
    """A prompt and a lone token, which take different kernels."""
    ids = np.random.default_rng(0).integers(model.info.vocabulary, size=21).tolist()
    return np.concatenate([model.logits(ids[1:]), model.logits(ids[:1])])


if __name__ == "__main__":
    size, file_type, path = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    synthetic.write(path, synthetic.SIZES[size], file_type)
    with runtime.load(path, "cpu") as reference:
        np.save(path.with_suffix(".npy"), probe(reference))
