"""Chooses the context and placement that the user left open, for the memory that is free."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ferrule.engine.adapted import with_adapters
from ferrule.engine.cache import entry_bytes
from ferrule.engine.devices import Devices
from ferrule.engine.drafting.choice import choose_drafter
from ferrule.engine.graphs import MAX_ACTIVE, trace_network
from ferrule.engine.offload import Offload, Split, layer_of
from ferrule.engine.options import LoadOptions
from ferrule.engine.projectors import Sight, choose_projector
from ferrule.engine.room import headroom, margin, spare
from ferrule.engine.runner import MAX_OUTPUTS
from ferrule.engine.survey import Choice, Survey
from ferrule.errors import OutOfMemoryError
from ferrule.ir import Graph, Weight
from ferrule.nn import Encoder
from ferrule.plugin import DeviceInfo, GroupInfo, Need
from ferrule.scheduler import Scheduler
from ferrule.scheduler.needs import merged
from ferrule.weights import Checkpoint
from ferrule.weights.source import open_adapter


class Fit(NamedTuple):
    """A model that is ready to load, with nothing allocated. Its owner closes `scheduler`."""

    survey: Survey
    choice: Choice
    chosen: Mapping[str, Any]
    """The load options that it set."""
    problem: str
    """Why it does not fit, if it was tried and does not."""

    @property
    def network(self) -> Encoder:
        return self.survey.network

    @property
    def scheduler(self) -> Scheduler:
        return self.survey.scheduler

    @property
    def options(self) -> LoadOptions:
        return replace(self.survey.options, context=self.choice.context)

    @property
    def seeing(self) -> tuple[Sight, DeviceInfo] | None:
        """The projector and its device."""
        sight = self.survey.sight
        return (sight, self.survey.offload.mmproj(self.choice.split)) if sight else None

    def needs(self) -> list[Need]:
        return self.survey.needs(self.choice)

    def check(self) -> None:
        if self.problem:
            raise OutOfMemoryError(self.problem)


def fit(devices: Devices, checkpoint: Checkpoint, options: LoadOptions) -> Fit:
    """With `options.fit` off, it only places the model as the options say."""
    network, step = trace_network(checkpoint)
    sight = choose_projector(checkpoint, network, options)
    if sight and (rows := sight.projector.both_ways):
        # They cannot take two steps, nor wait for one in which no other request replies.
        options = replace(options, prefill_chunk=max(options.prefill_chunk, rows + MAX_ACTIVE))
    offload = Offload(devices, placed_names(checkpoint, step), options, bool(sight))
    drafter = choose_drafter(checkpoint, network, options)
    if options.lora:  # Drafters go without: they only guess, and the adapted model judges.
        adapters = [(open_adapter(path, checkpoint), scale) for path, scale in options.adapters]
        network, step = with_adapters(network, step, adapters)
    survey = Survey(devices, network, drafter, offload, options, sight)
    with survey.scheduler.closed_on_error():
        choice = asked = Choice(
            survey.split(devices.split, offload.offloaded), survey.layout().context
        )
        needs: list[Need] = []
        if options.fit and (
            drafter.checkpoint or sight or not _sure_to_fit(survey, asked.split, step)
        ):
            from ferrule.engine.search import Search  # Most loads need none.

            choice, needs = Search(survey, step).run()
        survey.settle(choice.split)
        chosen = _changes(asked, choice, bool(devices.shares))
        return Fit(survey, choice, chosen, _problem(survey, choice, needs))


def placed_names(checkpoint: Checkpoint, step: Graph) -> list[str]:
    """Blocks at the end that a step never reads take no memory, and count as no layer."""
    read = (x.origin.name for x in step.constants if isinstance(x.origin, Weight))
    last = max((layer_of(name) or 0 for name in read), default=0)
    return [name for name in checkpoint.tensors if (layer_of(name) or 0) <= last]


def _sure_to_fit(survey: Survey, split: Split, step: Graph) -> bool:
    """Whether each device could hold the whole model, were it all decoded and decomposed. Nothing
    is traced or outlined for this: `step`, of one token in f32, has all the sizes."""
    layout = survey.layout()
    logits = step.outputs["logits"].type.nbytes if "logits" in step.outputs else 0
    weights = [4 * math.prod(x.type.bounds) for x in step.constants]
    entries = [entry for pool in step.states.values() for entry in entry_bytes([pool]).items()]
    extents = layout.extents(step)
    pages, pools = [n for _, n in entries], [n * extents[dim] for dim, n in entries]
    values = [y.type.nbytes for node in step.nodes for y in node.outputs if not y.pool]
    # Decomposed, attention takes a page of the cache and a row of the page table for each token.
    widest = max(*(n for n in values if n != logits), *pages, 4 * layout.pages_per_sequence)
    working = 16 * layout.chunk * widest + 8 * MAX_OUTPUTS * logits + (32 << 20)
    bounds = (
        replace(
            vacant,
            weights=(sum(weights) + max(weights)) * 5 // 4,  # A tied table twice, and padding.
            states=sum(pools),
            working=working,
            moving=max([working, *pools]),
        )
        for info in survey.offload.used(split)
        for vacant in survey.vacant(info)
    )
    return all(spare(bound) >= 0 for bound in merged(bounds))


def _changes(asked: Choice, choice: Choice, has_shares: bool) -> dict[str, Any]:
    """As options, so that a load which is given them ends the same."""
    changes: dict[str, Any] = {}
    (devices, counts, experts), layers = choice.split, sum(choice.split.counts)
    if choice.context != asked.context:
        changes["context"] = choice.context
    if layers != sum(asked.split.counts):
        changes["gpu_layers"] = layers
    if experts != asked.split.experts:
        changes["n_cpu_moe"] = experts
    if has_shares or not layers or (devices, counts) == asked.split[:2]:
        return changes
    if len(devices) > len(asked.split.devices):
        changes["devices"] = tuple(info.id for info in devices)
    if len(devices) > 1:
        changes["tensor_split"] = counts
    elif devices != asked.split.devices and isinstance(group := devices[0], GroupInfo):
        changes["tensor_split"] = tuple(round(share, 4) for share in group.shares)
    return changes


def _problem(survey: Survey, choice: Choice, needs: Iterable[Need]) -> str:
    if not (short := [need for need in needs if margin(need) < 0]):
        return ""
    sequences = survey.options.sequences
    cache = f"{sequences} sequences of " * (sequences > 1) + f"{choice.context:,} tokens"
    lines = [f"The model does not fit, with a cache for {cache}."]
    for need in short:
        weights = "" if need.host else f"{need.weights:,} for weights, "
        lines.append(
            f"{need.device} lacks {-margin(need):,} bytes: it has {need.free:,} free, and needs "
            f"{weights}{need.states:,} for the cache and {need.working + headroom(need):,} to work."
        )
    lines.append(survey.offload.advice(choice.split, all(need.host for need in short)))
    if sequences > 1:
        lines.append("Fewer sequences also take less.")
    return " ".join([*lines, "fit=False skips this check."])
