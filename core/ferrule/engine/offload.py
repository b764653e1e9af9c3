"""Shares a model among devices and the host, by the names of its weights and caches."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ferrule.engine.devices import Devices
from ferrule.engine.options import LoadOptions
from ferrule.errors import InputError
from ferrule.plugin import DeviceInfo, GroupInfo
from ferrule.scheduler.placer import Homes

_LAYER = re.compile(r"(?:blk|keys|values|convolution|delta)\.([0-9]+)(?:\.|$)")

_HUGE_TABLE = "per_layer_token_embd.weight"
"""Gigabytes, which can pass a GPU's limit for one buffer, of which a token reads one row."""

_AHEAD_OF_LAYERS = "per_layer_", "position_embd.", "token_types.", "token_embd_norm."

_EXPERTS = re.compile(r"blk\.[0-9]+\.ffn_\w+_exps\.")
"""Most of a model's bytes, of which a token reads few. Routers and shared experts are not these."""


def layer_of(name: str) -> int | None:
    """The layer that a weight or a cache pool belongs to."""
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def owner_of(name: str) -> str:
    """The weight that an adapter's goes with, or else that weight itself."""
    return name.removesuffix(".lora_a").removesuffix(".lora_b")


class Split(NamedTuple):
    """How many layers each device has, in order. The host has any that come before them."""

    devices: tuple[DeviceInfo, ...]
    counts: tuple[int, ...]
    experts: int = 0
    """The layers, from the first, whose experts are on the host."""

    @classmethod
    def shared(cls, devices: tuple[DeviceInfo, ...], shares: Sequence[float], layers: int) -> Split:
        sums = [0, *itertools.accumulate(shares)]
        ends = [round(layers * (part / sums[-1])) for part in sums]
        return cls(devices, tuple(end - start for start, end in itertools.pairwise(ends)))


class Offload:
    """Where each of a model's weights and caches lives, for any split of its layers."""

    def __init__(
        self, devices: Devices, names: Collection[str], options: LoadOptions, sees: bool = False
    ) -> None:
        self._sees, self._mmproj = sees, devices.mmproj
        self._host = devices.registry.host
        self.layers = 1 + max((layer_of(name) or 0 for name in names), default=0)
        self.on_host = all(info.host and not isinstance(info, GroupInfo) for info in devices.split)
        """Whether the devices are the host, so that no layer can be moved there."""
        wanted = None if self.on_host else options.gpu_layers
        self.offloaded = self.layers if wanted is None else min(wanted, self.layers)
        """The most layers that the devices may have."""
        self.pinned: dict[str, DeviceInfo] = {}
        """The weights that do not go with their layer."""
        for label, pattern, device in self._rules(devices, names, options):
            if not (matches := list(filter(re.compile(pattern).search, names))):
                raise InputError(
                    f"{label} matches none of this model's tensors. `ferrule inspect` lists them."
                )
            self.pinned = dict.fromkeys(matches, device) | self.pinned
        if _HUGE_TABLE in names and not self.on_host:
            self.pinned.setdefault(_HUGE_TABLE, self._host())
        experts = list(filter(_EXPERTS.match, names))
        if options.n_cpu_moe and not experts:
            raise InputError("n_cpu_moe is set, and this model has no experts. Try n_cpu_ffn.")
        self.experts = {name: layer_of(name) or 0 for name in experts if name not in self.pinned}
        """The weights that `Split.experts` moves, with their layers."""

    def runs(self, split: Split) -> list[tuple[DeviceInfo, range]]:
        """The devices that have layers, with those layers, in order."""
        first = self.layers - sum(split.counts)
        spans = itertools.pairwise(itertools.accumulate(split.counts, initial=first))
        runs = [(info, range(*span)) for info, span in zip(split.devices, spans, strict=True)]
        return [run for run in ([(self._host(), range(first))] if first else []) + runs if run[1]]

    def mmproj(self, split: Split) -> DeviceInfo:
        """The projector's device, which unless the user names one is that of the last layer."""
        return current(self._mmproj, split) if self._mmproj else self.runs(split)[-1][0]

    def used(self, split: Split) -> list[DeviceInfo]:
        pins = [current(info, split) for info in dict.fromkeys(self.pinned.values())]
        if any(layer < split.experts for layer in self.experts.values()):
            pins.append(self._host())
        if self._sees:
            pins.append(self.mmproj(split))
        return list(dict.fromkeys([*(info for info, _ in self.runs(split)), *pins]))

    def homes(self, split: Split) -> Homes:
        """The embeddings go with the first layer, and the head with the last."""
        layers = [info for info, span in self.runs(split) for _ in span]
        pinned = self.pinned

        def home(name: str, looked_up: bool) -> DeviceInfo | None:
            looked_up |= name == "token_embd.weight.lora_b"  # It multiplies what was looked up.
            if (name := owner_of(name)) in pinned:
                return current(pinned[name], split)
            if (layer := layer_of(name)) is not None:
                moved = layer < split.experts and name in self.experts
                return self._host() if moved else layers[min(layer, len(layers) - 1)]  # Or drafts.
            if name.startswith(("token_embd.", "output.", "output_norm.")):
                # A tied table is both: looked up at one end, and multiplied by at the other.
                return layers[0 if looked_up else -1]
            return layers[0] if name.startswith(_AHEAD_OF_LAYERS) else None

        return home

    def advice(self, split: Split, host: bool) -> str:
        """What to do when the host, or else another device, is out of memory."""
        smaller = "a smaller context or prefill_chunk, or with kv_type='q8_0'"
        offloaded, ways = sum(split.counts), []
        if len(split.devices) > 1:
            ways.append("another tensor_split")
        if host and split.experts and offloaded and not self.on_host:
            ways.append(f"n_cpu_moe below {split.experts}")
        if host and offloaded < self.layers:
            ways.append("a higher gpu_layers")
        if not host and not all(info.host for info in self.pinned.values()):
            ways.append("less in override")
        if self._sees:
            ways.append("mmproj=False" if self.mmproj(split).host else "mmproj_device='host'")
        if not host and offloaded and not self.on_host:
            if self.experts and split.experts < self.layers:
                ways.append(f"n_cpu_moe above {split.experts}")
            ways.append(f"gpu_layers below {offloaded}")
        return f"Load the model with {', '.join([*ways, smaller])}."

    def _rules(
        self, devices: Devices, names: Collection[str], options: LoadOptions
    ) -> Iterator[tuple[str, str, DeviceInfo]]:
        """Each with its name for an error. The first that matches a weight has it."""
        for pattern, device in devices.overrides.items():
            yield f"The override {pattern!r:.80}", pattern, device
        if count := min(options.n_cpu_ffn, self.layers):
            if not (dense := [n for n in range(count) if f"blk.{n}.ffn_down.weight" in names]):
                raise InputError(
                    "n_cpu_ffn is set, and those layers have no dense feed-forward. Try n_cpu_moe."
                )
            yield "n_cpu_ffn", "|".join(_feed_forward(n, names) for n in dense), self._host()


def _feed_forward(layer: int, names: Collection[str]) -> str:
    """With its norm and biases it fuses as usual, and one value crosses each way."""
    norm = "ffn_norm" if f"blk.{layer}.ffn_norm.weight" in names else "post_attention_norm"
    return rf"^blk\.{layer}\.(?:{norm}|ffn_gate|ffn_up|ffn_down)\."


def current(info: DeviceInfo, split: Split) -> DeviceInfo:
    """A group keeps its id when it is given other shares."""
    return next((other for other in split.devices if other.id == info.id), info)
