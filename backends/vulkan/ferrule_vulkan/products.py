"""Chooses the shader and the tiles for each matrix product, and for what is fused with it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ferrule import ir
from ferrule.ir import Node, Tensor
from ferrule.kernelkit import LONG_TAIL, Argument, Lowering, Rule, Size, View, read_defines
from ferrule_vulkan.features import Features
from ferrule_vulkan.glsl import SHADERS, tuned

_THREADS = 256
_FEW_TOKENS = 16
"""Up to here, reading the weights again for each four tokens beats filling tiles with padding."""
_BUSY_GROUPS = 256
"""Work groups that fill a large GPU. A product takes smaller tiles to reach this many."""
_TILES = (128, 64), (64, 64), (64, 32)
"""Rows and tokens."""

Target = tuple[Tensor, Tensor | View]
"""A matrix, and where its product goes."""


@dataclass(frozen=True)
class _Product:
    x: Tensor
    targets: Sequence[Target]
    gain: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None
    gate: Tensor | None = None

    @property
    def tokens(self) -> Size:
        return Size.of(*self.x.shape[:-1])

    @property
    def ending(self) -> int:
        name = "GATED" if self.gate else "ADDED" if self.residual else "PLAIN"
        return read_defines(SHADERS / "endings.glsl")[name]

    @property
    def shape(self) -> dict[str, Argument]:
        return {"RAGGED": self.x.width % 8 != 0, "width": self.x.width, "tokens": self.tokens}


def product_rules(features: Features, deterministic: bool) -> dict[str, Rule]:
    def lower(kit: Lowering, node: Node) -> None:
        product = _read(node)
        if any(len(w.shape) > 2 or w.type.dim for w in node.inputs[node.op.matrices]):
            LONG_TAIL["matmul"].lower(kit, node)
        elif deterministic or product.tokens.limit <= _FEW_TOKENS:
            # One pipeline for every batch is what makes a row's bits the same in all of them.
            batch = 4 if deterministic or product.tokens.limit > 1 else 1
            for first in range(0, len(product.targets), 3):
                some = replace(product, targets=product.targets[first : first + 3])
                _matvec(kit, some, features, batch)
        else:
            _matmat(kit, product, features)

    return {
        **dict.fromkeys(("matmul", "matmul_add"), Rule(lower)),
        **dict.fromkeys(("norm_matmul", "norm_swiglu"), Rule(lower, ("eps",))),
    }


def _read(node: Node) -> _Product:
    x, second = node.inputs[:2]
    weights = node.inputs[node.op.matrices]
    product = _Product(x, list(zip(weights[-len(node.outputs) :], node.outputs, strict=True)))
    if node.op.name == "matmul_add":
        return replace(product, residual=second)
    if node.op.name == "matmul":
        return product
    gate = weights[0] if node.op.name == "norm_swiglu" else None
    return replace(product, gain=second, eps=node.attrs["eps"], gate=gate)


def _rows(w: Tensor) -> int:
    return w.type.bounds[0]


def _lanes(w: Tensor, most: int) -> int:
    """The widest team that leaves under a fifth of its lanes idle, over the steps of one row."""
    pieces = -(-w.width // (32 if w.dtype.quantized else 8))
    teams = (lanes for lanes in (32, 16, 8) if lanes <= most)
    return next((lanes for lanes in teams if -pieces % lanes * 4 < pieces), 4)


def _matvec(kit: Lowering, product: _Product, features: Features, batch: int) -> None:
    weights = [w for w, _ in product.targets]
    lanes = _lanes(weights[0], features.subgroup or 32)
    teams = _THREADS // lanes
    total = sum(map(_rows, weights))
    rows = next((rows for rows in (4, 2) if total >= _BUSY_GROUPS * teams * rows), 1)
    tiles = sum(-(-_rows(w) // (teams * rows)) for w in weights)
    slots: dict[str, Argument] = {}
    for slot in range(3):  # Unused slots repeat the first.
        w, y = product.targets[slot if slot < len(weights) else 0]
        slots |= {f"w{slot}": w, f"y{slot}": y, f"rows{slot}": _rows(w)}
    if product.gate:
        slots["w1"] = product.gate
    kit.launch(
        tuned("matvec"),
        product.tokens.tiles(batch) * tiles,
        _THREADS,
        x=product.x,
        other=product.gain or product.residual or product.x,
        MATRICES=len(weights),
        NORMED=product.gain is not None,
        ENDING=product.ending,
        TOKENS=batch,
        ROWS=rows,
        LANES=lanes,
        CHUNK=512 if batch == 1 else 256,
        eps=product.eps,
        **slots,
        **product.shape,
    )


def _matmat(kit: Lowering, product: _Product, features: Features) -> None:
    """Halves cannot hold every f32 or bf16 weight, so those stay off the matrix cores."""
    weights = [w for w, _ in product.targets] + ([product.gate] if product.gate else [])
    if features.cores and all(w.dtype not in (ir.F32, ir.BF16) for w in weights):
        kernel, threads = tuned("tiled_cores"), 4 * features.subgroup
        given = _halve(kit, product) | dict(zip("MNK", features.cores, strict=True))
    else:
        kernel, threads, given = tuned("tiled"), _THREADS, {"x": _normed(kit, product)}

    def multiply(w: Tensor, y: Tensor | View, ending: int, other: Tensor | View) -> None:
        for rows, tokens in _TILES:
            groups = product.tokens.tiles(tokens) * -(-_rows(w) // rows)
            if groups.limit >= _BUSY_GROUPS:
                break
        tile = {"TILE_ROWS": rows, "TILE_TOKENS": tokens, "rows": _rows(w), "ending": ending}
        kit.launch(kernel, groups, threads, w=w, y=y, other=other, **tile, **given, **product.shape)

    other: Tensor | View = product.residual or product.x
    if product.gate:
        gates = kit.scratch(4 * product.tokens.limit * _rows(product.gate))
        multiply(product.gate, gates, replace(product, gate=None).ending, other)
        other = gates
    for w, y in product.targets:
        multiply(w, y, product.ending, other)


def _normed(kit: Lowering, product: _Product) -> Tensor | View:
    if product.gain is None:
        return product.x
    x, y, rows = product.x, kit.scratch(product.x.type.nbytes), product.tokens
    sizes = {"rows": rows, "width": Size(x.width)}
    kit.launch("rms_norm", rows, 0, x=x, gain=product.gain, y=y, eps=product.eps, **sizes)
    return y


def _halve(kit: Lowering, product: _Product) -> dict[str, Argument]:
    x, tokens = product.x, product.tokens
    halves = kit.scratch(2 * tokens.limit * (x.width + -x.width % 32))
    made: dict[str, Argument] = {
        "halves": halves,
        "factors": kit.scratch(4 * tokens.limit),
    }
    norm: dict[str, Argument] = {
        "gain": product.gain or x,
        "NORMED": product.gain is not None,
        "eps": product.eps,
    }
    kit.launch(tuned("halve"), tokens, 0, x=x, **made, **norm, **product.shape)
    return made
