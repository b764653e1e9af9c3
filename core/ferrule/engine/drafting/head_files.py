"""Binds a head's tensors to a target, or says why they do not suit it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ferrule import ir
from ferrule.engine.cache import CacheLayout
from ferrule.engine.drafting.blocks import BlockAtOnce
from ferrule.engine.drafting.drafter import SPACE, Drafter
from ferrule.engine.drafting.heads import TokenByToken
from ferrule.engine.graphs import step_graph
from ferrule.engine.options import LoadOptions
from ferrule.errors import GraphError, ModelError
from ferrule.models.dflash import DFlash
from ferrule.models.dflash2 import DFlash2
from ferrule.models.eagle3 import Eagle3
from ferrule.models.mtp import Mtp
from ferrule.nn import Network, Settings, Weights
from ferrule.nn.decoder import Decoder
from ferrule.nn.scales import without_calibration
from ferrule.weights import Checkpoint


def mtp_drafter(target: Checkpoint, network: Network, options: LoadOptions) -> Drafter:
    """Of several heads it uses the first, for every token of a draft."""
    layer = network.cfg.layers if isinstance(network, Decoder) else None
    tensors = {name: x for name, x in target.tensors.items() if name.startswith(f"blk.{layer}.")}
    if layer is None or not tensors:
        raise ModelError(
            f"{target.path} has no MTP head. Fetch or convert a file that keeps it, or choose "
            "another way to speculate."
        )
    own = replace(target, tensors=tensors)

    def build(w: Weights, decoder: Decoder) -> Drafter:
        return TokenByToken(options, own, Mtp(w.blk[layer], decoder))

    return _checked(build, own, network, f"Cannot run the MTP head of {target.path}")


def head_drafter(
    target: Checkpoint, network: Network, own: Checkpoint, options: LoadOptions
) -> Drafter:
    settings = Settings(own.metadata, own.metadata["general.architecture"])

    def build(w: Weights, decoder: Decoder) -> Drafter:
        if settings.architecture == "eagle3":
            return TokenByToken(options, own, Eagle3(settings, w, decoder))
        kind = DFlash2 if w.selector_hidden else DFlash
        return BlockAtOnce(options, own, kind(settings, w, decoder))

    return _checked(build, own, network, f"{own.path} cannot draft for {target.path}")


def _checked(
    build: Callable[[Weights, Decoder], Drafter], own: Checkpoint, network: Network, failure: str
) -> Drafter:
    """A step of each shows that settings, tensors and target all fit together."""
    try:
        if not isinstance(network, Decoder):
            raise ModelError("the target's architecture is no Decoder, and has no layers to read")
        weights, layout = Weights(without_calibration(own.tensors)), CacheLayout(ir.F32, 1)
        drafter = build(weights, network)
        step_graph(network, layout, 1, 1, tap=drafter.tap)
        drafter.graphs(layout)
        if unused := weights.unused():
            raise ModelError(
                f"the head has no place for {len(unused)} of its tensors, such as {unused[0]}"
            )
    except GraphError as error:
        problem = f"its tensors and metadata disagree at {error}"
    except ModelError as error:
        problem = str(error)
    else:
        return drafter
    raise ModelError(f"{failure}: {problem.replace(SPACE, '')}.")
