"""The mutations, or tests, on other builds of the native code.

python -m tests.release.sanitized EXECUTOR KERNELS KIND COUNT
python -m tests.release.sanitized EXECUTOR KERNELS pytest ARGUMENT...
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest


def use(executor, kernels):
    loader = importlib.machinery.ExtensionFileLoader("ferrule_cpu._native", executor)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    sys.modules[loader.name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)

    from ferrule_cpu import memory, system, tiers

    assert tiers._native.__file__ == executor
    tiers.Tier.library = Path(kernels)
    # From the heap, where the address sanitizer guards each one's ends, as it does no mapping's.
    system.map_zeros = lambda nbytes, huge: np.zeros(nbytes, np.uint8)
    memory.WeightHeap.take = lambda heap, nbytes: np.zeros(nbytes, np.uint8)


if __name__ == "__main__":
    use(*sys.argv[1:3])
    if sys.argv[3] == "pytest":
        sys.exit(pytest.main(sys.argv[4:]))

    from tests.release import mutations

    mutations.main(*sys.argv[3:], slack=10)
