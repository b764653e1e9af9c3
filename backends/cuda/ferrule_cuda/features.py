"""What the choice of kernels depends on."""

from __future__ import annotations

from dataclasses import dataclass

CUDA_VERSION = (12, 4)
"""Of the compiler that makes the PTX, and so of the oldest driver that can read it."""
DRIVER_RELEASE = 550
"""The first with that version."""
ARCHITECTURES = (75, 80)
"""Those that PTX is shipped for. A GPU takes the last one that is not newer than itself."""


@dataclass(frozen=True)
class Features:
    architecture: int
    """The compute capability, such as 80 for 8.0."""
    multiprocessors: int
    tensor_cores: bool
    """Turing's smallest chips accept the instructions, and run them slower than dp4a."""


def ptx_name(unit: str, architecture: int) -> str:
    return f"{unit}.sm_{architecture}.ptx"
