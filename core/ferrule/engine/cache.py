"""The shape of what sequences leave behind: pools of KV pages, and of recurrent states.

Pools whose first axis is the same `Dim` are handed out together. There is one for the layers that
see everything, one for each length of window, and one for recurrent states.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ferrule.engine.options import KV_TYPES, LoadOptions
from ferrule.errors import InputError
from ferrule.ir import Dim, DType, Graph, Tensor
from ferrule.nn import Encoder, Network

PAGE_SIZE = 32
PAGES = Dim("pages", 2**31 // PAGE_SIZE)
"""Its limit keeps a slot number within an i32."""
STATES = Dim("states", 1 << 12)


def suffix(window: int) -> str:
    """It ends the names of the length and the inputs that belong to a window's pools."""
    return f".{window}" if window else ""


def window_of(dim: str) -> int:
    return int(dim.partition(".")[2] or 0)


@dataclass(frozen=True)
class CacheLayout:
    dtype: DType
    context: int
    sequences: int = 1
    chunk: int = LoadOptions.prefill_chunk
    """The most tokens in a step."""

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // PAGE_SIZE)

    def per_sequence(self, dim: str) -> int:
        """The most that one holds of these pools. A step's tokens all keep their windows."""
        if dim == STATES.name:
            return 1
        reach = (window_of(dim) or self.context) + self.chunk - 2
        return min(self.pages_per_sequence, -(-reach // PAGE_SIZE) + 1)

    def extents(self, graph: Graph) -> dict[str, int]:
        """The lengths of a step's pools, with every sequence's context full."""
        dims = entry_bytes(graph.states.values())
        return {dim: self.sequences * self.per_sequence(dim) for dim in dims}


def entry_bytes(pools: Iterable[Tensor], stored_as: DType | None = None) -> Counter[str]:
    """What one page or one state takes of all these pools, by their length's name. Pages count as
    if they were `stored_as` that type."""
    sizes: Counter[str] = Counter()
    for pool in pools:
        assert pool.type.dim
        dtype = pool.dtype if pool.type.dim == STATES else stored_as or pool.dtype
        sizes[pool.type.dim.name] += dtype.nbytes(pool.type.bounds[1:])
    return sizes


def cache_layout(network: Encoder, options: LoadOptions) -> CacheLayout:
    context, chunk = options.context or network.context, options.prefill_chunk
    if not isinstance(network, Network):
        if context > network.context:
            raise InputError(f"This encoder's context is at most {network.context:,} tokens.")
        chunk = max(chunk, context)  # Its tokens look ahead, so a text cannot take two steps.
    return CacheLayout(KV_TYPES[options.kv_type], context, options.sequences, chunk)
