"""A checkpoint as an architecture sees it: checked settings, and weights by name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ferrule import ir
from ferrule.errors import ModelError
from ferrule.ir import Array, Tensor, Weight
from ferrule.nn.scales import check_scale

_MAX_COUNT = 1 << 24


@dataclass(frozen=True)
class Settings:
    """The metadata under an architecture's prefix. A key with no default must be there."""

    metadata: Mapping[str, Any]
    architecture: str
    layer: int | None = None

    def at(self, layer: int) -> Settings:
        """As one layer has them, where a key lists a value for each."""
        return replace(self, layer=layer)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and least <= value <= _MAX_COUNT

        return int(self._get(key, default, valid, f"an integer from {least} to {_MAX_COUNT:,}"))

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and (value == 0 or 1e-15 <= value <= 1e15)

        return float(self._get(key, default, valid, "0 or a number from 1e-15 to 1e15"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, (0, 1).__contains__, "true or false"))

    def counts(self, key: str, least: int) -> list[int]:
        """A list of `least` or more."""
        name = f"{self.architecture}.{key}"
        values = self.metadata.get(name)
        listed = isinstance(values, list) and len(values) >= least
        if not (listed and all(type(value) is int and value >= 0 for value in values or ())):
            raise ModelError(f"its {name} is {values!r:.60}, and Ferrule needs {least} integers")
        return list(values or ())

    def choice(self, key: str, *choices: str) -> str:
        """The default is the first choice."""
        return str(self._get(key, choices[0], choices.__contains__, f"one of {', '.join(choices)}"))

    def pattern(self, key: str, layers: int, period: int) -> Callable[[int], bool]:
        """Whether a layer is marked. A file has a flag for each, or else a period, whose last
        layer alone is not marked; a period of 0 marks them all."""
        name = f"{self.architecture}.{key}"
        if isinstance(flags := self.metadata.get(name), list):
            if len(flags) != layers or any(flag not in (0, 1) for flag in flags):
                raise ModelError(f"its {name} is {flags!r:.60}, and Ferrule needs {layers} flags")
            return lambda layer: bool(flags[layer])
        period = self.count(key, period, least=0)
        return lambda layer: not period or (layer + 1) % period > 0

    def _get(self, key: str, default: object, valid: Callable[[Any], bool], wanted: str) -> Any:
        name = f"{self.architecture}.{key}"
        value = self.metadata.get(name, default)
        if value is None:
            raise ModelError(f"its metadata has no {name}")
        if isinstance(value, list) and self.layer is not None and self.layer < len(value):
            value = value[self.layer]
        elif isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]  # Given for each layer, and the same in all.
        if not valid(value):
            raise ModelError(f"its {name} is {value!r:.60}, and Ferrule needs {wanted}")
        return value


@dataclass(frozen=True)
class Weights:
    """A place in the tree of tensor names: `w.blk[0].attn_q` holds `blk.0.attn_q.weight`."""

    _stored: Mapping[str, Weight]
    _path: str = ""
    _used: dict[str | Weight, Tensor] = field(default_factory=dict)
    _rows: tuple[int, int, int] | None = None
    """In a part of a fused weight: its first row, its end, and the rows of the whole."""
    _model: str = ""
    """The tensor whose shape says what this one's must be, if no key does."""

    def __getattr__(self, name: str) -> Weights:
        return Weights(self._stored, f"{self._path}{name}.", self._used)

    def __getitem__(self, index: int) -> Weights:
        return self.__getattr__(str(index))

    def __bool__(self) -> bool:
        """Whether the checkpoint has a weight here."""
        return self.has("weight")

    def has(self, name: str) -> bool:
        return self._path + name in self._stored

    def require(self, name: str) -> None:
        """For a tensor that the shared layers can do without, and this architecture cannot."""
        if not self.has(name):
            raise ModelError(f"it has no tensor {self._path}{name}")

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The shape is checked here, as ops would broadcast a length of 1. None is any length."""
        whole = self._tensor(self._path + name, vector=len(shape) == 1)
        if self._rows is None:
            return _shaped(whole, shape, self._model)
        start, stop, rows = self._rows
        assert isinstance(whole.origin, Weight)
        _shaped(whole, (rows, *shape[1:]))
        part = whole.origin.part(0, start, stop)
        return _shaped(self._used.setdefault(part, ir.constant(part)), shape)

    def weight(self, *shape: int | None) -> Tensor:
        weight = self.tensor("weight", *shape)
        # Not left to `unused`: a tied table's scale would count as used, for the head alone.
        if self.has("scale"):
            raise ModelError(
                f"it has a tensor {self._path}scale, and only the matrix of a linear layer can "
                "have a scale"
            )
        return weight

    def matrix(self, *shape: int | None) -> tuple[Tensor, Tensor | None]:
        """A weight, and the scale that its products must be multiplied by, if it has one. A stack
        of matrices has one for each."""
        name, scale = f"{self._path}weight", f"{self._path}scale"
        matrix = self.tensor("weight", *shape)
        if scale not in self._stored:
            return matrix, None
        check_scale(self._stored[scale], self._stored[name])
        return matrix, self._tensor(scale)

    def bias(self, *shape: int) -> Tensor | None:
        return self.like(self).tensor("bias", *shape) if self.has("bias") else None

    def integers(self, name: str) -> Array:
        """A list that the host reads, and no graph."""
        self.require(name)
        stored = self._stored[name := self._path + name]
        if stored.dtype is not ir.I32 or len(stored.shape) != 1 or not stored.nbytes:
            raise ModelError(f"its tensor {name} must be a list of integers")
        self._used[name] = ir.constant(stored)
        return stored.values().copy()

    def like(self, other: Weights) -> Weights:
        """Where a length is taken from `other`, so that an error in it names both."""
        return replace(self, _model=f"{other._path}weight")

    def split(self, *rows: int) -> tuple[Weights, ...]:
        """Takes a fused weight and its bias for several, with these counts of rows."""
        spans = itertools.pairwise(itertools.accumulate(rows, initial=0))
        return tuple(replace(self, _rows=(*span, sum(rows))) for span in spans)

    def ignore(self) -> None:
        """Allows a weight here that the architecture is known not to need."""
        if self:
            self._tensor(f"{self._path}weight")

    def ignore_blocks(self, numbers: range) -> None:
        """Likewise for all that is under these numbers."""
        for name in self._stored if numbers else ():
            number = name.removeprefix(self._path).partition(".")[0]
            if name.startswith(self._path) and number.isdecimal() and int(number[:9]) in numbers:
                self._tensor(name)

    def unused(self) -> list[str]:
        return [name for name in self._stored if name not in self._used]

    def _tensor(self, name: str, *, vector: bool = False) -> Tensor:
        if name not in self._used:
            if name not in self._stored:
                raise ModelError(f"it has no tensor {name}")
            stored = self._stored[name]
            if stored.dtype is ir.I32 or not stored.nbytes:
                raise ModelError(f"its tensor {name} is empty or holds integers")
            # To ggml a vector and a matrix of one row are the same, so a file may have either.
            vector = len(stored.shape) == 1 or (vector and stored.shape[:-1] == (1,))
            plain = not vector or (stored.dtype is ir.F32 and len(stored.shape) == 1)
            self._used[name] = ir.constant(stored if plain else stored.values().reshape(-1), name)
        return self._used[name]


def _shaped(tensor: Tensor, shape: tuple[int | None, ...], model: str = "") -> Tensor:
    assert isinstance(tensor.origin, Weight)
    found = tensor.type.bounds
    if len(found) != len(shape) or any(
        wanted not in (None, length) for wanted, length in zip(shape, found, strict=True)
    ):
        needed = ", ".join("any" if length is None else str(length) for length in shape)
        raise ModelError(
            f"its tensor {tensor.origin.name} has shape {list(found)}, and must have [{needed}]"
            + (f" beside {model}" if model else "")
        )
    return tensor
