"""What every backend's rule for a matrix product needs, whichever fusion it is part of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ferrule.ir import Node, Tensor
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size, View
from ferrule.kernelkit.long_tail import LONG_TAIL
from ferrule.kernelkit.lowering import Argument, Lowering, Rule

Place = Tensor | View
Form = Literal["floats", "halves", "codes"]


@dataclass(frozen=True)
class Product:
    """`x`, normed if there is a `gain`, times some matrices; then a residual or a gate, if any."""

    x: Tensor
    targets: Sequence[tuple[Tensor, Tensor]]
    """Each matrix, and where its result goes."""
    gain: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None
    gate: Tensor | None = None

    @property
    def tokens(self) -> Size:
        return Size.of(*self.x.shape[:-1])

    @property
    def matrices(self) -> list[Tensor]:
        return [w for w, _ in self.targets] + ([self.gate] if self.gate else [])

    @property
    def ending(self) -> int:
        """As `endings.h` numbers them."""
        name = "GATED" if self.gate else "ADDED" if self.residual else "PLAIN"
        return read_defines(PORTABLE / "endings.h")[name]

    def in_threes(self) -> list[Product]:
        starts = range(0, len(self.targets), 3)
        return [replace(self, targets=self.targets[first : first + 3]) for first in starts]

    def slots(self) -> dict[str, Argument]:
        """For a kernel that takes three matrices at once: `w0`, `y0`, `rows0` and so on, with the
        gate as `w1`, and the gain or the residual as `other`. An unused slot has no rows."""
        slots: dict[str, Argument] = {"other": self.gain or self.residual or self.x}
        for slot in range(3):
            used = slot < len(self.targets)
            w, y = self.targets[slot * used]
            slots |= {f"w{slot}": w, f"y{slot}": y, f"rows{slot}": w.type.bounds[0] * used}
        return slots | ({"w1": self.gate} if self.gate else {})

    def arguments(self) -> dict[str, Argument]:
        """`slots()`, and the rest of what a kernel needs to compute the whole product."""
        norm: dict[str, Argument] = {"normed": self.gain is not None, "eps": self.eps}
        given: dict[str, Argument] = {"x": self.x, "width": self.x.width, "tokens": self.tokens}
        return self.slots() | norm | given | {"ending": self.ending}

    def one_by_one(
        self, kit: Lowering, multiply: Callable[[Tensor, Place, int, Place], None]
    ) -> None:
        """Calls `multiply(w, y, ending, other)` for each matrix, the gate first."""
        other: Place = self.residual or self.x
        if self.gate:
            gates = kit.scratch(4 * self.tokens.limit * self.gate.type.bounds[0])
            multiply(self.gate, gates, replace(self, gate=None).ending, other)
            other = gates
        for w, y in self.targets:
            multiply(w, y, self.ending, other)

    def operands(self, kit: Lowering) -> Callable[[Form], tuple[Place, Place]]:
        """Gives the tokens in a form, and their scales. Each form is made once, when it is first
        asked for. Floats have no scales, so `x` fills their place."""

        @functools.cache
        def made(form: Form) -> tuple[Place, Place]:
            if form == "floats":
                return self.normed(kit), self.x
            return self.halved(kit) if form == "halves" else self.quantized(kit)

        return made

    def normed(self, kit: Lowering) -> Place:
        """The tokens in f32."""
        if self.gain is None:
            return self.x
        x, y, rows = self.x, kit.scratch(self.x.type.nbytes), self.tokens
        sizes = {"rows": rows, "width": Size(x.width)}
        kit.launch("rms_norm", rows, x=x, gain=self.gain, y=y, eps=self.eps, **sizes)
        return y

    def halved(self, kit: Lowering) -> tuple[View, View]:
        """The tokens in f16, each padded to a multiple of 32, and a factor for each."""
        tokens, width = self.tokens.limit, self.x.width
        halves, factors = kit.scratch(2 * tokens * (width + -width % 32)), kit.scratch(4 * tokens)
        self._round(kit, "halve", halves=halves, factors=factors)
        return halves, factors

    def quantized(self, kit: Lowering) -> tuple[View, View]:
        """The tokens in int8, and a step and a sum for each 32 values."""
        count = self.tokens.limit * self.x.width
        codes, scales = kit.scratch(count), kit.scratch(count // 4)
        self._round(kit, "quantize", codes=codes, scales=scales)
        return codes, scales

    def _round(self, kit: Lowering, kernel: str, **outputs: View) -> None:
        x, tokens = self.x, self.tokens
        norm: dict[str, Argument] = {"gain": self.gain or x, "normed": self.gain is not None}
        kit.launch(
            kernel, tokens, x=x, width=x.width, eps=self.eps, tokens=tokens, **norm, **outputs
        )


def rules_for_products(lower: Callable[[Lowering, Product], None]) -> dict[str, Rule]:
    """Rules for `matmul` and its fusions. Batched matrices are left to the portable kernel."""

    def rule(kit: Lowering, node: Node) -> None:
        product = _read(node)
        if all(len(w.shape) == 2 and not w.type.dim for w in product.matrices):
            lower(kit, product)
        else:
            LONG_TAIL["matmul"].lower(kit, node)

    return {
        **dict.fromkeys(("matmul", "matmul_add"), Rule(rule, declines=_declines)),
        **dict.fromkeys(("norm_matmul", "norm_glu"), Rule(rule, ("eps",), _declines)),
    }


def _declines(node: Node) -> str | None:
    varying = node.op.name != "matmul" and any(w.type.dim for w in node.inputs[node.op.matrices])
    return "a fused matrix must have a fixed number of rows" if varying else None


def _read(node: Node) -> Product:
    x, second = node.inputs[:2]
    weights = node.inputs[node.op.matrices]
    product = Product(x, list(zip(weights[-len(node.outputs) :], node.outputs, strict=True)))
    if node.op.name == "matmul_add":
        return replace(product, residual=second)
    if node.op.name == "matmul":
        return product
    gate = weights[0] if node.op.name == "norm_glu" else None
    return replace(product, gain=second, eps=node.attrs["eps"], gate=gate)
