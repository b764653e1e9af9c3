"""A user's own graph, ready to be called on NumPy arrays."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ferrule.errors import InputError
from ferrule.ir import I32, Array, Graph, TensorType
from ferrule.ir.dtypes import array_type
from ferrule.scheduler.guard import Guard
from ferrule.scheduler.scheduler import Scheduler


class CompiledGraph:
    """Takes each input by name, and gives the outputs by name. States last between calls."""

    def __init__(self, graph: Graph, scheduler: Scheduler) -> None:
        self._types = {name: tensor.type for name, tensor in graph.inputs.items()}
        self._pools = {
            x.type.dim.name: x.type.dim.limit for x in graph.states.values() if x.type.dim
        }
        self._scheduler = scheduler
        self._plan = scheduler.plan(None, lambda: graph)
        self._guard = Guard("compiled graph", scheduler.close)
        self.placement = self._plan.placement

    def __call__(self, /, **inputs: ArrayLike) -> dict[str, Array]:
        if missing := self._types.keys() - inputs.keys():
            raise InputError(f"These inputs are missing: {', '.join(sorted(missing))}.")
        extents = dict(self._pools)
        arrays = {
            name: _checked(name, inputs[name], type, extents) for name, type in self._types.items()
        }
        return self._guard.call(self._scheduler.run, self._plan, arrays)

    def close(self) -> None:
        self._guard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked(name: str, given: ArrayLike, type: TensorType, extents: dict[str, int]) -> Array:
    """`given` in the input's own type. The first input to have a `Dim` decides its extent."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise InputError(f"Input {name} is not an array: {error}") from None
    if array.size and array.dtype.kind not in ("iub" if type.dtype is I32 else "iubf"):
        raise InputError(f"Input {name} is {type}, but was given {array.dtype} values.")
    if type.dim:
        extents.setdefault(type.dim.name, min(len(array) if array.ndim else 0, type.dim.limit))
    if array.shape != type.resolve(extents):
        raise InputError(
            f"Input {name} is {type}, here {type.resolve(extents)}, but was given {array.shape}."
        )
    converted = np.asarray(array, array_type(type.dtype), order="C")
    if type.dtype is I32 and (converted != array).any():
        raise InputError(f"Input {name} has values that do not fit in 32 bits.")
    return converted
