"""The graphs of a step: a network over the cache, from tokens to logits or to features."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ferrule import ir
from ferrule.engine.adapted import Adapted
from ferrule.engine.cache import CacheLayout
from ferrule.engine.selection import CANDIDATES, select
from ferrule.engine.step import PagedStep
from ferrule.errors import BackendError, DeviceLostError, ModelError
from ferrule.ir import I32, Dim, Graph, Tensor
from ferrule.models.registry import find_architecture
from ferrule.nn import Encoder, Network, Settings, Weights
from ferrule.nn.scales import without_calibration
from ferrule.nn.tracing import refuse_unused, tracing
from ferrule.scheduler import Scheduler
from ferrule.weights import Checkpoint

MAX_ACTIVE = 32
"""Sequences that hold cache pages at once. The rest of a batch waits its turn."""

Tap = Callable[[Mapping[int, Tensor], Tensor], Tensor]
"""Makes a row for each token, of the inputs of a network's layers and the last one's output."""


def step_graph(
    network: Encoder,
    layout: CacheLayout,
    tokens: int,
    outputs: int,
    selects: bool = False,
    tap: Tap | None = None,
) -> Graph:
    """A step of up to `tokens` tokens, of which up to `outputs` get logits: all of them, or if it
    `selects`, those of a few candidates. An encoder has only its `feature_graph`."""
    if not isinstance(network, Network):
        return feature_graph(network, layout, tokens)
    step = paged_step(layout, tokens, outputs)
    x = network.embed(step.tokens)
    if layout.pictures and tokens == layout.chunk:  # The plans that decode do without.
        x = step.with_pictures(x)
    hidden = network.hidden(x, step)
    logits = network.logits(wanted_rows(hidden, outputs))
    tapped = {"tapped": tap(step.exposed, hidden)} if tap else {}
    results = select(logits) if selects else {"logits": logits}
    return _adapted(network, Graph(results | tapped, step.updates))


def paged_step(layout: CacheLayout, tokens: int, outputs: int) -> PagedStep:
    """Every sequence in a step wants logits, but for one whose prompt is not finished. Each is cut
    into a run for each row of logits at most, and three more for checkpoints."""
    sequences = min(tokens, outputs + 1)
    runs = min(tokens, outputs + 1 + 3 * min(sequences, MAX_ACTIVE))
    return PagedStep(Dim("tokens", tokens), Dim("sequences", sequences), layout, runs)


def wanted_rows(x: Tensor, outputs: int) -> Tensor:
    return ir.gather(x, ir.input("rows", [Dim("outputs", outputs)], I32))


def feature_graph(network: Encoder, layout: CacheLayout, tokens: int) -> Graph:
    step = PagedStep(Dim("tokens", tokens), Dim("sequences", min(tokens, MAX_ACTIVE)), layout)
    hidden = network.hidden(network.embed(step.tokens), step)
    return _adapted(network, Graph({"features": network.features(hidden)}, step.updates))


def _adapted(network: Encoder, graph: Graph) -> Graph:
    return network.rewrite(graph) if isinstance(network, Adapted) else graph


def can_select(network: Encoder, layout: CacheLayout, scheduler: Scheduler, outputs: int) -> bool:
    """Whether the head and the selection both run away from the host. If not, there is no copy
    for a selection to save."""

    def off_host(logits: Tensor) -> bool:
        try:
            (outline,) = scheduler.outline(Graph(select(logits)))
        except DeviceLostError:
            raise
        except BackendError:  # An op is declined, and may not or cannot fall back.
            return False
        return not any(stage.device.host for stage in outline.stages)

    if not isinstance(network, Network):
        return False
    # The selection alone comes first, since that settles it for the host with no layer traced.
    logits = ir.input("scores", [Dim("outputs", outputs), network.vocabulary])
    if network.vocabulary <= CANDIDATES or not off_host(logits):
        return False
    step = paged_step(layout, outputs, outputs)
    wanted = wanted_rows(network.hidden(network.embed(step.tokens), step), outputs)
    return off_host(network.logits(ir.input("hidden", wanted.shape)))


def load_network(checkpoint: Checkpoint) -> Encoder:
    return trace_network(checkpoint)[0]


def trace_network(checkpoint: Checkpoint) -> tuple[Encoder, Graph]:
    """The checkpoint's architecture, and the step of one token, with a cache in f32, that shows
    its settings and tensors to fit together."""
    with tracing(f"Cannot run {checkpoint.path}"):
        if checkpoint.metadata.get("general.type") == "adapter":
            raise ModelError("it is an adapter. Load its base model, and give this file as lora")
        name = checkpoint.metadata.get("general.architecture")
        if name == "clip":
            raise ModelError("it is a projector. Load its model, and give this file as mmproj")
        weights = Weights(without_calibration(checkpoint.tensors))
        network = find_architecture(name)(
            settings := Settings(checkpoint.metadata, str(name)), weights
        )
        causal = isinstance(network, Network)
        if settings.flag("attention.causal", causal) != causal:
            raise ModelError(
                f"its attention.causal is {not causal}, and Ferrule runs {name} only with {causal}"
            )
        step = step_graph(network, CacheLayout(ir.F32, 1), 1, 1)
        refuse_unused(weights.unused(), name)
    return network, step
