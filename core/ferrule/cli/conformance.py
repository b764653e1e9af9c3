"""`ferrule conformance`: runs the suite that a backend must pass."""

import contextlib
import faulthandler
import sys
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from ferrule.cli import flags
from ferrule.cli.terminal import note, show, show_json
from ferrule.conformance.report import OUTCOMES, Report


def conformance(
    backend: Annotated[str, typer.Option(help=flags.HELP["backend"])] = "auto",
    devices: Annotated[
        str, typer.Option(help="The members of a backend that groups devices: cpu,vulkan:0.")
    ] = "",
    full: Annotated[
        bool, typer.Option("--full", help="Run the whole case matrix, not a pairwise selection.")
    ] = False,
    match: Annotated[
        str | None,
        typer.Option(help="Run only the cases whose names have this regular expression."),
    ] = None,
    verbose: Annotated[
        bool,
        typer.Option("--verbose", help="Name each case as it starts, and show each traceback."),
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Test a backend against the contract and the reference ops."""
    from ferrule.conformance.suite import select  # No other command needs to load the cases.
    from ferrule.conformance.target import Target

    if sys.__stderr__:  # A kernel that crashes would otherwise end the process without a word.
        faulthandler.enable(sys.__stderr__)
    cases, results = select(full=full, match=match), []
    members = flags.items(devices) if devices else []
    counting = not verbose and sys.stderr is not None and sys.stderr.isatty()
    # What a plugin prints is not the result.
    with contextlib.redirect_stdout(sys.stderr), Target(backend, members) as target:
        for number, case in enumerate(cases, 1):
            if verbose:
                note(case.name)
            elif counting:
                note(f"\r{number}/{len(cases)}", end="\n" if number == len(cases) else "")
            results.append(target.run(case))
            if verbose:
                note(results[-1].traceback, end="")
    report = Report(target.info.id, tuple(results))
    if as_json:
        counts = {outcome: getattr(report, outcome) for outcome in OUTCOMES}
        show_json({"device": report.device, **counts, "results": [*map(asdict, results)]})
    else:
        for outcome in ("unsupported", "decomposed"):
            details = (result.detail for result in results if result.outcome == outcome)
            reasons = Counter(reason for detail in details for reason in detail.splitlines())
            for reason, count in reasons.most_common():
                show(f"{outcome} in {count} of the cases: {reason}")
        show(str(report))
    if report.failed:
        raise typer.Exit(1)
