"""`ferrule explain`: how a model would run, and with `--trace` how long each kernel takes."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import flags
from ferrule.cli.loading import devices_of, options_of
from ferrule.cli.terminal import note
from ferrule.engine.fit import fit
from ferrule.errors import InputError
from ferrule.weights import open_checkpoint


@flags.grouped(load=flags.without(flags.LOAD, *flags.REPLYING))
def explain(
    source: flags.Source,
    *,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page with the graph and a memory timeline."),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Run the model, and write kernel times for Perfetto."),
    ] = None,
    load: flags.Values,
) -> None:
    """Show a model's placement, fusions and memory."""
    # Here, so that other commands do not pay for them at start-up.
    from ferrule.cli.explanation import files, page, report, text, timing

    options, devices = options_of(load), devices_of(load)
    for path in filter(None, (html, trace)):
        files.check(path)
    if html and trace and html.resolve() == trace.resolve():
        raise InputError(f"--html and --trace both name {html}. Give each its own file.")
    checkpoint = open_checkpoint(
        source, quantize=options.quantize, progress=options.progress, mmproj=options.mmproj
    )
    fitted = fit(devices, checkpoint, options)
    with contextlib.closing(fitted.scheduler) as scheduler:
        explained = report.explain(checkpoint, fitted)
        text.show_report(explained)
        if html:
            files.write(html, page.render(explained))
            note(f"Wrote {html}.")
        if trace:
            fitted.check()
            steps = timing.record(fitted.network, scheduler, fitted.options)
            files.write(trace, timing.chrome_trace(steps))
            text.show_section("Kernel times", timing.summary(steps))
            note(f"Wrote {trace}. Open it in Perfetto.")
