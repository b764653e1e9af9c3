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
_MOST_SNAPSHOTS = 4
"""Each is a whole recurrent state, to be stored and written in every step that checks a draft."""


def suffix(window: int) -> str:
    """It ends the names of the length and the inputs that belong to a window's pools."""
    return f".{window}" if window else ""


def window_of(dim: str) -> int:
    return int(dim.partition(".")[2] or 0)


def holds_states(dim: str) -> bool:
    return dim.endswith(STATES.name)


def limit_of(dim: str) -> int:
    return (STATES if holds_states(dim) else PAGES).limit


@dataclass(frozen=True)
class CacheLayout:
    dtype: DType
    context: int
    sequences: int = 1
    chunk: int = LoadOptions.prefill_chunk
    """The most tokens in a step."""
    snapshots: int = 0
    """The earlier recurrent states that a sequence keeps, to go back to if a draft fails."""
    slack: int = 0
    """How far before a step's first token a sequence may go back."""
    space: str = ""
    """It starts the names of the pools and their lengths, where a scheduler has two caches."""
    pictures: int = 0
    """The width of a picture's rows, if a sequence may have any."""

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.context // PAGE_SIZE)

    def per_sequence(self, dim: str) -> int:
        """The most that one holds of these pools. A step's tokens all keep their windows."""
        if holds_states(dim):
            return 1 + self.snapshots
        reach = (window_of(dim) or self.context) + self.slack + self.chunk - 2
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
        dtype = pool.dtype if holds_states(pool.type.dim.name) else stored_as or pool.dtype
        sizes[pool.type.dim.name] += dtype.nbytes(pool.type.bounds[1:])
    return sizes


def pool_bytes(graph: Graph) -> dict[str, dict[str, int]]:
    """What one page or one state takes of each pool, by their length's name and then by theirs."""
    found: dict[str, dict[str, int]] = {}
    for name, pool in graph.states.items():
        for dim, nbytes in entry_bytes([pool]).items():
            found.setdefault(dim, {})[name] = nbytes
    return found


def cache_layout(
    network: Encoder, options: LoadOptions, drafts: int = 0, pictures: int = 0
) -> CacheLayout:
    """`drafts` is the length of the longest."""
    context, chunk = options.context or network.context, options.prefill_chunk
    if not isinstance(network, Network):
        if context > network.context:
            raise InputError(f"This encoder's context is at most {network.context:,} tokens.")
        chunk = max(chunk, context)  # Its tokens look ahead, so a text cannot take two steps.
    snapshots = min(drafts, _MOST_SNAPSHOTS)
    return CacheLayout(
        KV_TYPES[options.kv_type], context, options.sequences, chunk, snapshots, pictures=pictures
    )
