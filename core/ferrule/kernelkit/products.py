"""What every backend's rule for a matrix product needs, whichever op it is part of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ferrule.ir import BF16, F32, MXFP4, Tensor
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size, View
from ferrule.kernelkit.long_tail import activation_code
from ferrule.kernelkit.lowering import Argument, Lowering
from ferrule.plugin import FEW_TOKENS

Place = Tensor | View
Form = Literal["floats", "halves", "codes"]

BEYOND_HALVES = F32, BF16, MXFP4
"""The types of weights whose range a half does not have."""


@dataclass(frozen=True)
class Product:
    """`x`, normed if there is a `gain`, times some matrices; then a residual or a gate, if any.

    With `ids` the matrices are stacks of experts, and each slot of each token counts as a token.
    """

    x: Tensor
    targets: Sequence[tuple[Tensor, Place]]
    """Each matrix, and where its result goes."""
    gain: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None
    gate: Tensor | None = None
    activation: str = "silu"
    ids: Tensor | None = None
    routes: View | None = None
    sources: View | None = None
    """What `group_pairs` makes of the ids, once the product is `grouped`."""

    @property
    def tokens(self) -> Size:
        return Size.of(*(self.ids.shape if self.ids else self.x.shape[:-1]))

    @property
    def few(self) -> bool:
        """Whether reading the weights again for every few tokens beats padding tiles."""
        return (self.ids.type.bounds[0] if self.ids else self.tokens.limit) <= FEW_TOKENS

    @property
    def experts(self) -> int:
        return self.matrices[0].type.bounds[0] if self.ids else 0

    @property
    def chosen(self) -> int:
        """How many matrices of a stack each token meets."""
        return self.ids.width if self.ids else 1

    @property
    def matrices(self) -> list[Tensor]:
        return [w for w, _ in self.targets] + ([self.gate] if self.gate else [])

    @property
    def heights(self) -> list[int]:
        """The rows of each target's matrix, or of one of its experts."""
        return [w.type.bounds[-2] for w, _ in self.targets]

    @property
    def ragged(self) -> bool:
        """Whether a row ends within a piece of eight values."""
        return self.x.width % 8 != 0

    @property
    def ending(self) -> int:
        """As `endings.h` numbers them."""
        code = read_defines(PORTABLE / "endings.h")
        if self.gate:
            return code["GATED"] + activation_code(self.activation)
        return code["ADDED" if self.residual else "PLAIN"]

    def row_tiles(self, rows: int) -> int:
        """How many tiles of that many rows the targets have in all."""
        return sum(-(-height // rows) for height in self.heights)

    def batch(self, kit: Lowering, most: int) -> int:
        """How many tokens share a read of the weights: one, or `most`. One form of a kernel for
        every batch is what makes a row's bits the same in all of them."""
        return most if (kit.deterministic or self.tokens.limit > 1) and not self.ids else 1

    def slots(self) -> dict[str, Argument]:
        """For a kernel that takes three matrices at once: `w0`, `y0`, `rows0` and so on, with the
        gate as `w1`, and the gain or the residual as `other`. An unused slot has no rows. With
        `experts` it must take one token at a time, of which `share` read each row of `x`."""
        slots: dict[str, Argument] = {"other": self.gain or self.residual or self.x}
        slots |= {"ids": self.ids or self.x, "experts": self.experts, "share": self._share}
        for slot in range(3):
            used = slot < len(self.targets)
            w, y = self.targets[slot * used]
            slots |= {f"w{slot}": w, f"y{slot}": y, f"rows{slot}": w.type.bounds[-2] * used}
        return slots | ({"w1": self.gate} if self.gate else {})

    def arguments(self) -> dict[str, Argument]:
        """`slots()`, and the rest of what a kernel needs to compute the whole product."""
        norm: dict[str, Argument] = {"normed": self.gain is not None, "eps": self.eps}
        given: dict[str, Argument] = {"x": self.x, "width": self.x.width, "tokens": self.tokens}
        return self.slots() | norm | given | {"ending": self.ending}

    def grouped(self, kit: Lowering, length: int) -> Product:
        """Ready for tiles of `length` tokens. With experts, its operands are sorted by those."""
        if not self.ids:
            return self
        pairs = self.tokens.limit
        routes = kit.scratch(16 * self.spans(length).limit + 4 * pairs)
        sources = kit.scratch(4 * pairs)
        kit.launch(
            "group_pairs",
            Size(self.experts),
            ids=self.ids,
            routes=routes,
            sources=sources,
            experts=self.experts,
            share=self._share,
            length=length,
            tokens=self.tokens,
        )
        return replace(self, routes=routes, sources=sources)

    def spans(self, length: int) -> Size:
        """At least as many as `span_count` in `spans.h` gives."""
        if self.ids:
            return Size(self.tokens.limit // length + self.experts)
        return self.tokens.tiles(length)

    def tiling(self) -> dict[str, Argument]:
        """The `width`, and what `spans.h` takes, for a product that is `grouped`."""
        routing: dict[str, Argument] = {"routes": self.routes or self.x, "experts": self.experts}
        return routing | {"width": self.x.width, "tokens": self.tokens}

    def one_by_one(self, kit: Lowering) -> Iterator[tuple[Tensor, int, dict[str, Argument]]]:
        """For a kernel that takes one matrix: each of them, the gate first, with its height and
        its arguments, which are `w`, `y`, `rows`, `ending`, `other` and the `tiling`."""

        def job(w: Tensor, **own: Argument) -> tuple[Tensor, int, dict[str, Argument]]:
            rows = w.type.bounds[-2]
            return w, rows, self.tiling() | own | {"w": w, "rows": rows}

        other: Place = self.residual or self.x
        if self.gate:
            gates = kit.scratch(4 * self.tokens.limit * self.heights[0])
            yield job(self.gate, y=gates, ending=replace(self, gate=None).ending, other=other)
            other = gates
        for w, y in self.targets:
            yield job(w, y=y, ending=self.ending, other=other)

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
        x, rows = self.x, Size.of(*self.x.shape[:-1])
        if self.gain:
            y, sizes = kit.scratch(x.type.nbytes), {"rows": rows, "width": Size(x.width)}
            kit.launch("rms_norm", rows, x=x, gain=self.gain, y=y, eps=self.eps, **sizes)
            return y
        if self.sources:
            count, sizes = self.tokens * x.width, {"rows": rows, "picks": self.tokens}
            y = kit.scratch(4 * count.limit)
            kit.each("gather", count, table=x, indices=self.sources, y=y, inner=x.width, **sizes)
            return y
        return x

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

    @property
    def _share(self) -> int:
        return self.chosen if self.x.shape[1:-1] in ((), (1,)) else 1

    def _round(self, kit: Lowering, kernel: str, **outputs: View) -> None:
        x, tokens = self.x, self.tokens
        given: dict[str, Argument] = {"gain": self.gain or x, "normed": self.gain is not None}
        given |= {"sources": self.sources or x, "picked": self.sources is not None}
        kit.launch(
            kernel, tokens, x=x, width=x.width, eps=self.eps, tokens=tokens, **given, **outputs
        )
