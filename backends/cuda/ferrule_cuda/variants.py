"""The forms in which the hot kernels are compiled: the one table that host and device both use."""

from __future__ import annotations

from pathlib import Path

from ferrule import ir
from ferrule.kernelkit import read_defines
from ferrule.kernelkit.variants import Variant

_HEAD_WIDTHS = 64, 128, 256, 512


def number(kernel: str, define: str) -> int:
    """One of a kernel's own `#define`s."""
    return read_defines(Path(__file__).with_name("kernels") / f"{kernel}.cu")[define]


LEAN_TYPES = ir.Q8_0, ir.Q4_0, ir.Q5_0, ir.IQ4_NL, ir.Q6_K
"""Those that a lean variant of `tiled` reads."""

# The kind of weights, whether on tensor cores, whether lean, the threads, and the most blocks that
# fit together without spilling registers. Of two that have the same threads, the first is better.
_TILES = (
    ("SCALED", 1, 1, 256, 2),
    ("HALVES", 1, 0, 256, 2),
    ("SIDED", 1, 1, 128, 3),
    ("SIDED", 1, 0, 128, 2),
    *((kind, 1, 0, 128, 3) for kind in ("SCALED", "SHIFTED", "SIDED_SHIFTED", "HALVES")),
    *((kind, 0, 0, 128, 2) for kind in ("SCALED", "SHIFTED", "SIDED", "SIDED_SHIFTED", "FLOATS")),
)

VARIANTS: dict[str, tuple[Variant, ...]] = {
    # In order of preference. A group of a token takes 40 bytes of a block's 48 KiB.
    "matvec": (
        Variant(256, {"TOKENS": 4, "GROUPS": 288}, min_blocks=2),
        Variant(256, {"TOKENS": 2, "GROUPS": 576}, min_blocks=2),
        Variant(256, {"TOKENS": 1, "GROUPS": 512}, min_blocks=2),
        Variant(256, {"TOKENS": 1, "GROUPS": 1152}, min_blocks=2),
    ),
    "tiled": tuple(
        Variant(threads, {"KIND": number("tiled", kind), "CORES": cores, "LEAN": lean}, blocks)
        for kind, cores, lean, threads, blocks in _TILES
    ),
    # For each width: one query head to a KV head, and several.
    "attention": tuple(
        Variant(128, {"WIDTH": width, "HEADS": heads}, 3 if heads == 1 and width <= 256 else 2)
        for width in _HEAD_WIDTHS
        for heads in (1, 2 if width > 256 else 4)
    ),
    "attention_cores": tuple(Variant(128, {"WIDTH": width}, 2) for width in _HEAD_WIDTHS),
}
"""By the name of the kernel, whose source is kernels/NAME.cu."""
