"""DFlash2: DFlash with a short convolution on both sides of each sublayer, and a selector.

The rows of a block are scored at once, so none knows what the row before it chose. The selector
adds a low-rank score for each pair of neighbouring candidates.
"""

from __future__ import annotations

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor, Weight
from ferrule.models.dflash import BlockStep, DFlash, Sublayer
from ferrule.nn import Settings, Weights
from ferrule.nn.decoder import Decoder


class DFlash2(DFlash):
    def __init__(self, settings: Settings, w: Weights, target: Decoder) -> None:
        super().__init__(settings, w, target)
        self.taps, self.group = (
            settings.count("conv_kernel_size"),
            settings.count("conv_group_size"),
        )
        if self.cfg.width % self.group:
            raise ModelError(
                f"its conv_group_size ({self.group}) must divide its width ({self.cfg.width})"
            )
        self.logit_scale = settings.number("logit_scale", 0)
        self.softcap = settings.number("final_logit_softcapping", 0)
        self.rank, self.top_k = settings.count("selector_rank"), settings.count("selector_top_k")
        self.predecessors = self._codebook(w.selector_predecessor)
        self.successors = self._codebook(w.selector_successor)

    def around(
        self, sublayer: Sublayer, x: Tensor, w: Weights, name: str, step: BlockStep
    ) -> Tensor:
        """A tap's weight is fixed for each channel, plus a part from `x` for each group of them."""
        tokens, groups = x.shape[0], x.width // self.group
        fixed = w.tensor(f"{name}_conv_base", 2, self.taps, x.width)
        fixed = ir.cast(fixed, dtype=ir.F32).reshape(2 * self.taps, groups, self.group)
        varying = nn.linear(x, getattr(w, f"{name}_conv_proj"), 2 * self.taps * groups)
        weights = (varying.reshape(tokens, 2 * self.taps, groups, 1) + fixed).reshape(
            tokens, 2 * self.taps * x.width
        )

        def convolve(y: Tensor, side: int) -> Tensor:
            starts = range(side * self.taps * x.width, (side + 1) * self.taps * x.width, x.width)
            now, *earlier = (ir.narrow(weights, start=at, stop=at + x.width) for at in starts)
            total = y * now
            for tap in earlier:
                y = step.previous(y)
                total = total + y * tap
            return total

        return convolve(sublayer(convolve(x, 0)), 1)

    def score(self, normed: Tensor) -> Tensor:
        """The selector adds to these, so they must be on the scale of the target's."""
        logits = super().score(normed)
        if self.logit_scale:
            logits = logits * self.logit_scale
        return nn.softcap(logits, self.softcap) if self.softcap else logits

    def gate(self, normed: Tensor) -> Tensor:
        """Token b after token a gains sum(predecessors[a] * gate * successors[b])."""
        return nn.linear(normed, self.w.selector_hidden, self.rank)

    def _codebook(self, w: Weights) -> Weight:
        stored = w.weight(self.target.vocabulary, self.rank).origin
        assert isinstance(stored, Weight)
        return stored
