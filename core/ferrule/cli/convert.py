"""`ferrule convert`: a model as a GGUF file of another type."""

from typing import Annotated

import typer

from ferrule.cli import flags
from ferrule.cli.signals import unwinding
from ferrule.cli.terminal import note, show, size
from ferrule.convert.mixes import MIXES, find_mix
from ferrule.engine.options import LoadOptions
from ferrule.errors import InputError

_FLAGS = {name: flags.LOAD[name] for name in ("lora", "lora_scaled", "threads", "progress")}
_SOURCE = "A folder of safetensors, owner/repo, a GGUF file, or a PEFT folder."
_USUAL_TYPE = "q4_k_m"


@flags.grouped(load=_FLAGS)
def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)],
    out: Annotated[str, typer.Argument(metavar="OUT.gguf", help="The file to write or replace.")],
    kind: Annotated[
        str | None,
        typer.Option("--type", help=f"One of: {', '.join(MIXES)}.", show_default=_USUAL_TYPE),
    ] = None,
    *,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The model that a PEFT folder adapts.")
    ] = None,
    mmproj: Annotated[
        bool,
        typer.Option("--mmproj", help="Write the model's projector instead, by default in f16."),
    ] = False,
    load: flags.Values,
) -> None:
    """Convert a model to GGUF, merging any adapters, and quantize it. Or convert an adapter."""
    options = LoadOptions(**load)
    usual = "f16" if mmproj else "q8_0" if options.lora else _USUAL_TYPE
    mix = find_mix(usual if kind is None else kind)
    if mmproj and (base is not None or options.lora):
        raise InputError("--mmproj writes a projector, so it takes neither --base nor --lora.")

    # Their imports would slow every other command.
    from ferrule.convert.destination import check_destination
    from ferrule.convert.importing import import_adapter, is_peft
    from ferrule.convert.merging import merged
    from ferrule.convert.plan import make_plan
    from ferrule.convert.projector import plan_projector
    from ferrule.convert.sources import open_source
    from ferrule.convert.writing import write

    path = check_destination(out)  # Before a download, which may take an hour.
    if base is not None or is_peft(source):
        if base is None or kind is not None or options.lora:
            raise InputError(
                "An adapter is converted with --base MODEL, and without --type or --lora. To "
                "merge one, use: ferrule convert MODEL OUT.gguf --lora ADAPTER."
            )
        with unwinding():
            for warning in import_adapter(source, base, path, progress=options.progress):
                note(f"warning: {warning}")
        return show(f"{path}: {size(path.stat().st_size)} (a LoRA adapter)")
    if mmproj:
        plan = plan_projector(source, mix, path, progress=options.progress)
    else:
        opened = open_source(source, progress=options.progress)
        plan = make_plan(merged(opened, options.adapters) if options.lora else opened, mix, path)
    if options.lora and mix.name not in ("f16", "bf16", "q8_0"):
        note(f"warning: rounding to {mix.name} can undo a small adapter. q8_0 and f16 keep it.")
    for warning in plan.warnings:
        note(f"warning: {warning}")
    with unwinding():
        written = write(plan, threads=options.threads, progress=options.progress)
    shares = ", ".join(f"{name} {share:.0%}" for name, share in plan.shares.items())
    show(f"{path}: {size(written)} ({shares})")
