"""`ferrule inspect`: what is in a model's files and what it would take, with nothing loaded."""

import contextlib
import math
import reprlib
from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.cli import flags
from ferrule.cli.loading import devices_of, options_of
from ferrule.cli.terminal import show, show_table, size
from ferrule.engine.devices import Devices
from ferrule.engine.fit import fit
from ferrule.engine.footprint import footprint
from ferrule.engine.options import LoadOptions
from ferrule.engine.projectors import projector_type
from ferrule.errors import BackendError, ModelError
from ferrule.models.registry import SPEAKS
from ferrule.weights import Checkpoint, open_checkpoint, read_metadata

_SHOWN_ITEMS = 4
_SHORT = reprlib.Repr()
_SHORT.maxstring = 72


@flags.grouped(load=flags.without(flags.LOAD, *flags.REPLYING))
def inspect(source: flags.Source, *, load: flags.Values) -> None:
    """Show a model's metadata, tensors and memory needs."""
    options = options_of(load)
    try:
        devices: Devices | BackendError = devices_of(load)
    except BackendError as error:
        devices = error
    try:
        checkpoint = open_checkpoint(
            source, quantize=options.quantize, progress=options.progress, mmproj=options.mmproj
        )
    except ModelError:
        # A file that is cut short, or has tensors of an unknown type, still has its metadata.
        with contextlib.suppress(ModelError):
            _show_metadata(read_metadata(source))
        raise
    summary = _summary(checkpoint, options)
    _show_metadata(checkpoint.metadata)
    show()
    tensors = [
        (name, weight.dtype.name, " x ".join(map(str, weight.shape)), size(weight.nbytes))
        for name, weight in checkpoint.tensors.items()
    ]
    show_table(tensors, header=("tensor", "type", "shape", "size"))
    show()
    show_table(summary)  # Late, where hundreds of tensors do not scroll it away.
    if not dict(summary).keys() & {"problem", "adapter", "projector", "speech"}:
        show()
        _show_estimate(devices, checkpoint, options)


def _show_estimate(
    devices: Devices | BackendError, checkpoint: Checkpoint, options: LoadOptions
) -> None:
    from ferrule.cli.explanation import memory  # Other commands need not pay for it at start-up.

    try:
        if isinstance(devices, BackendError):
            raise devices
        fitted = fit(devices, checkpoint, options)
        with contextlib.closing(fitted.scheduler):
            rows = memory.rows(fitted)
    except BackendError as error:
        show_table([("no estimate", str(error))])
        return
    show_table(memory.facts(fitted))
    show()
    show_table(rows, header=memory.HEADER)


def _show_metadata(metadata: Mapping[str, object]) -> None:
    rows = [(key, _abridged(value)) for key, value in metadata.items()]
    show_table(rows, header=("metadata", "value"))


def _summary(checkpoint: Checkpoint, options: LoadOptions) -> list[tuple[str, str]]:
    weights = checkpoint.tensors.values()
    rows = [
        ("path", str(checkpoint.path)),
        ("architecture", str(checkpoint.metadata.get("general.architecture", "unknown"))),
        ("file type", checkpoint.file_type),
        ("parameters", f"{sum(math.prod(weight.shape) for weight in weights):,}"),
        ("weights", f"{size(sum(weight.nbytes for weight in weights))} in {len(weights)} tensors"),
    ]
    if checkpoint.metadata.get("general.type") == "adapter":
        ranks = [w.shape[-1] for w in weights if w.name.endswith(".lora_b")]
        listed = ", ".join(map(str, sorted(set(ranks))))
        return [*rows, ("adapter", f"{len(ranks)} pairs, of rank {listed}")]
    if checkpoint.metadata.get("general.architecture") == SPEAKS:
        return [*rows, ("speech", "`ferrule speak` runs it, with its projector")]
    if checkpoint.metadata.get("general.architecture") == "clip":
        return [
            *rows,
            ("projector", f"{projector_type(checkpoint.metadata)}; give it to a model as --mmproj"),
        ]
    try:
        needs = footprint(checkpoint, options)
    except ModelError as error:
        return [*rows, ("problem", str(error))]
    full = f"at the full context of {needs.context:,} tokens"
    return [
        *rows,
        ("KV per token", f"{size(needs.kv_per_token)} in {options.kv_type}"),
        ("KV cache", f"{size(needs.kv_at_context)} {full}"),
        ("weights and KV", f"{size(needs.weights + needs.kv_at_context)} {full}"),
    ]


def _abridged(value: object) -> str:
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str):
        items = ", ".join(_abridged(item) for item in value[:_SHOWN_ITEMS])
        more = f", ... {len(value):,} in all" if len(value) > _SHOWN_ITEMS else ""
        return f"[{items}{more}]"
    if isinstance(value, float | np.floating):
        return f"{value:.7g}"
    return _SHORT.repr(value) if isinstance(value, str) else str(value)
