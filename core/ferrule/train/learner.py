"""A model and its adapter on their devices: batches in, optimizer steps out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import gguf
import numpy as np

from ferrule.convert.encoders import encode
from ferrule.engine.devices import Devices
from ferrule.engine.fit import placed_names
from ferrule.engine.graphs import trace_network
from ferrule.engine.offload import Offload, Split
from ferrule.engine.options import LoadOptions
from ferrule.errors import InputError, ModelError
from ferrule.ir import F32, Array, Graph, TensorType, Weight
from ferrule.nn import Network
from ferrule.plugin import DeviceInfo
from ferrule.scheduler import Placement, Plan, Scheduler
from ferrule.train.example import Example
from ferrule.train.graphs import Forward, norm_graph
from ferrule.train.optimizers import first_type, update_graph, update_inputs
from ferrule.train.packing import micro_batches
from ferrule.train.parameters import Layer, Pairs, choose_layers
from ferrule.train.recipe import Recipe
from ferrule.weights import Checkpoint

_OFFLOADED = ".gradients", ".first", ".second", ".centres"
_SURE_BUFFER = 1 << 30
"""Many drivers allow one allocation far less than the device has."""

Progress = Callable[[int], None]
"""Told of each micro-batch's tokens. If it raises, the step is abandoned with no trace."""


class Outcome(NamedTuple):
    loss: float
    """The mean over the scored tokens."""
    scored: int
    norm: float
    """That of the gradient, before clipping."""


def trace_trainable(checkpoint: Checkpoint) -> tuple[Network, Graph]:
    network, graph = trace_network(checkpoint)
    if not isinstance(network, Network):
        raise ModelError(f"Cannot train {checkpoint.path}: it embeds text, and predicts none.")
    return network, graph


class Learner:
    """An exception from outside, such as `KeyboardInterrupt`, may leave a step half taken."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        devices: Devices,
        options: LoadOptions,
        recipe: Recipe,
        traced: tuple[Network, Graph] | None = None,
    ) -> None:
        """`traced` is what `trace_trainable` gave, if the caller has it already."""
        network, graph = traced or trace_trainable(checkpoint)
        self._recipe = recipe
        self._layers = choose_layers(graph, recipe)
        self.parameters = sum(math.prod(x) for layer in self._layers for x in layer.factors)
        self.steps = 0
        self._forward: Callable[[], Forward] | None = partial(
            Forward, network, self._layers, recipe
        )
        self._types: dict[str, TensorType] = {}
        """Of all that lasts from step to step."""
        self._held: dict[str, Array] = {}
        """The bytes of those moments whose type no device can store."""
        self._scheduler = _scheduler(devices, placed_names(checkpoint, graph), options, recipe)
        with self._scheduler.closed_on_error():
            self.recomputes = self._is_short() if recipe.recompute is None else recipe.recompute
            self._gradient_plan()
            for layer in self._layers:
                self._prepare(layer)
            self.assign(dict(x for each in self._layers for x in each.fresh(recipe.seed).items()))

    @property
    def placement(self) -> Placement:
        return self._scheduler.placement

    def step(
        self, batch: Sequence[Example], lr: float, progress: Progress = lambda tokens: None
    ) -> Outcome:
        """If the loss or the gradient is not finite, nothing changes."""
        loss, scored = self._run(self._gradient_plan(), batch, progress)
        scheduler, clip = self._scheduler, self._recipe.clip
        squares = scheduler.run(scheduler.plan("norm", partial(norm_graph, self._layers)), {})
        norm = math.sqrt(sum(x.item() for x in squares.values())) / scored
        if math.isfinite(loss + norm):
            self.steps += 1
            for layer in self._layers:
                self._update(layer, lr, (clip / norm if 0 < clip < norm else 1) / scored)
        return Outcome(loss, scored, norm)

    def loss(self, examples: Sequence[Example], progress: Progress = lambda tokens: None) -> float:
        plan = self._scheduler.plan("loss", lambda: self._traced().loss_graph())
        return self._run(plan, examples, progress)[0]

    def adapter(self, role: str = "parameters") -> Pairs:
        """Or, for "gradients", those of the last step's summed loss."""
        pairs: Pairs = {}
        for layer in self._layers:
            data = self._read(layer.name(role), TensorType(F32, layer.shape))
            pairs |= layer.unpack(F32.decode(data, layer.shape))
        return pairs

    def assign(self, pairs: Pairs) -> None:
        for layer in self._layers:
            self._write(layer.name("parameters"), F32.encode(layer.pack(pairs)))

    def state(self) -> dict[str, Weight]:
        return {
            name: Weight(name, type.dtype, type.bounds, self._read(name, type))
            for name, type in self._types.items()
        }

    def restore(self, state: Mapping[str, Weight], steps: int) -> None:
        found = {name: (weight.dtype, weight.shape) for name, weight in state.items()}
        needed = {name: (type.dtype, type.bounds) for name, type in self._types.items()}
        for name, _ in sorted(found.items() ^ needed.items(), key=lambda item: item[0]):
            raise InputError(
                f"The checkpoint's tensor {name!r:.80} is {found.get(name, 'missing')}, and this "
                f"run needs {needed.get(name, 'none')}."
            )
        for name, weight in state.items():
            self._write(name, weight.data)
        self.steps = steps

    def close(self) -> None:
        self._forward = None  # Its weights keep the file mapped.
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _traced(self) -> Forward:
        assert self._forward
        return self._forward()

    def _gradient_plan(self) -> Plan:
        return self._scheduler.plan(
            "gradient", lambda: self._traced().gradient_graph(self.recomputes)
        )

    def _is_short(self) -> bool:
        """Whether keeping every value would take over half of what the model leaves of a device's
        free memory, or more than one buffer is sure to hold."""
        updates = (update_graph(layer, self._recipe) for layer in self._layers)
        outlines = self._scheduler.outline(self._traced().gradient_graph(False), *updates)
        return any(
            need.working
            > min(
                (need.free - need.weights - need.states) / 2,
                math.inf if need.host else _SURE_BUFFER,
            )
            for need in self._scheduler.needs(outlines, {})
        )

    def _update_plan(self, layer: Layer) -> Plan:
        return self._scheduler.plan(layer.number, partial(update_graph, layer, self._recipe))

    def _prepare(self, layer: Layer) -> None:
        graph = update_graph(layer, self._recipe)
        self._scheduler.plan(layer.number, lambda: graph)
        self._types |= {name: x.type for name, x in graph.states.items()}
        del self._types[layer.name("gradients")]
        if "first" in graph.inputs:
            type = self._types[layer.name("first")] = TensorType(
                first_type(self._recipe), layer.shape
            )
            self._held[layer.name("first")] = np.zeros(type.nbytes, np.uint8)

    def _run(
        self, plan: Plan, examples: Sequence[Example], progress: Progress
    ) -> tuple[float, int]:
        total, scored = 0.0, 0
        for at, inputs in enumerate(micro_batches(examples, self._recipe.micro_batch)):
            inputs["adding"] = np.array(at > 0, np.int32)
            for losses in self._scheduler.run(plan, inputs).values():
                total, scored = total + float(losses.sum(dtype=np.float64)), scored + len(losses)
            progress(len(inputs["tokens"]))
        if not scored:
            raise InputError("These examples have no token to learn.")
        return total / scored, scored

    def _update(self, layer: Layer, lr: float, factor: float) -> None:
        inputs = update_inputs(layer, self._recipe, self.steps, lr, factor)
        if held := (name := layer.name("first")) in self._held:
            dtype = self._types[name].dtype
            inputs["first"] = dtype.decode(self._held[name], layer.shape)
        outputs = self._scheduler.run(self._update_plan(layer), inputs)
        if held:
            self._held[name] = encode(outputs["first"], gguf.GGMLQuantizationType(dtype.gguf_id))

    def _read(self, name: str, type: TensorType) -> Array:
        if name in self._held:
            return self._held[name]
        self._scheduler.read_state(name, 0, data := np.empty(type.nbytes, np.uint8))
        return data

    def _write(self, name: str, data: Array) -> None:
        if name in self._held:
            self._held[name] = data.copy()
        else:
            self._scheduler.write_state(name, 0, data)


def _scheduler(
    devices: Devices, names: Sequence[str], options: LoadOptions, recipe: Recipe
) -> Scheduler:
    offload = Offload(devices, names, options)
    shares = devices.shares or [1] * len(devices.split)
    split = Split.shared(devices.split, shares, offload.offloaded)
    usual = offload.homes(split._replace(experts=min(options.n_cpu_moe or 0, offload.layers)))

    def homes(name: str, looked_up: bool) -> DeviceInfo | None:
        moved = recipe.offload and name.endswith(_OFFLOADED)
        return devices.registry.host() if moved else usual(name, looked_up)

    def advice(info: DeviceInfo) -> str:
        ways = ["a smaller micro_batch or rank", *["recompute"] * (recipe.recompute is False)]
        ways += [] if info.host else [*["offload"] * (not recipe.offload), "a lower gpu_layers"]
        return f"Train with {', '.join(ways)}, or a quantized optimizer."

    main = offload.runs(split)[-1][0]
    return Scheduler(devices.registry, main, options.for_devices, options.strict, homes, advice)
