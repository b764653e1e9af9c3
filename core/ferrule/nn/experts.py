"""A mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import ir
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn.layers import linear
from ferrule.nn.parameters import Settings, Weights

_SCORINGS = {1: "softmax", 2: "sigmoid"}
"""By the value of `expert_gating_func`."""


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    scoring: str
    normalize: bool
    scale: float

    @classmethod
    def read(
        cls, settings: Settings, *, scoring: str = "softmax", normalize: bool = True
    ) -> Experts | None:
        """None for a dense model. The arguments are what a file that does not say means."""
        if not (count := settings.count("expert_count", 0, least=0)):
            return None
        if (used := settings.count("expert_used_count")) > count:
            raise ModelError(f"it uses {used} experts for a token, and has {count}")
        if (function := settings.count("expert_gating_func", 0, least=0)) > len(_SCORINGS):
            raise ModelError(f"its expert_gating_func is {function}, and Ferrule needs 1 or 2")
        normalize = settings.flag("expert_weights_norm", normalize)
        scale = settings.number("expert_weights_scale", 0) or 1.0
        return cls(count, used, _SCORINGS.get(function, scoring), normalize, scale)

    def __call__(
        self, x: Tensor, w: Weights, activation: str = "silu", logits: Tensor | None = None
    ) -> Tensor:
        """`w` is the block. By default the router's `logits` are `ffn_gate_inp` times `x`."""
        if w.ffn_gate[0]:
            raise ModelError(
                "it has a tensor for each expert, as Mixtral's first GGUFs did, and not one stack "
                "of them (ffn_gate_exps). Fetch a newer file, or convert the safetensors"
            )
        ids, weights = self._route(logits or linear(x, w.ffn_gate_inp, self.count), w)
        if w.ffn_gate_up_exps:
            both = self._project(x, ids, w.ffn_gate_up_exps, None)
            half = both.width // 2
            w.ffn_gate_up_exps.matrix(self.count, 2 * half, x.width)  # Its rows must be even.
            gates = ir.narrow(both, start=0, stop=half)
            ups = ir.narrow(both, start=half, stop=both.width)
        else:
            gates = self._project(x, ids, w.ffn_gate_exps, None)
            ups = self._project(x, ids, w.ffn_up_exps.like(w.ffn_gate_exps), gates.width)
        return self._sum(ir.glu(gates, ups, activation=activation), ids, weights, w, x.width)

    def _route(self, logits: Tensor, w: Weights) -> tuple[Tensor, ...]:
        bias = [w.tensor("exp_probs_b", self.count)] if w.has("exp_probs_b") else []
        rule = {"scoring": self.scoring, "normalize": self.normalize, "scale": self.scale}
        return ir.route.apply([logits, *bias], {"k": self.used, **rule})

    def _project(self, x: Tensor, ids: Tensor, w: Weights, width: int | None) -> Tensor:
        stack, scales = w.matrix(self.count, width, x.width)
        y = ir.expert_matmul(x, ids, stack)
        if scales is not None:
            y = y * ir.gather(scales, ids).reshape(*ids.shape, 1)
        biases = w.bias(self.count, y.width)
        return y if biases is None else y + ir.gather(biases, ids)

    def _sum(self, hidden: Tensor, ids: Tensor, weights: Tensor, w: Weights, width: int) -> Tensor:
        stack, scales = w.ffn_down_exps.matrix(self.count, width, hidden.width)
        scaled = weights if scales is None else weights * ir.gather(scales, ids)
        y = ir.expert_sum(hidden, ids, scaled, stack)
        if (biases := w.ffn_down_exps.bias(self.count, width)) is None:
            return y
        weighted = ir.gather(biases, ids) * weights.reshape(*ids.shape, 1)
        return y + ir.reduce_sum(weighted, axis=1).reshape(*y.shape)
