"""The suite that a backend must pass. pytest imports this on every run, so it loads nothing yet."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ferrule.conformance.report import Report, Result

if TYPE_CHECKING:
    from ferrule.plugin import Backend

__all__ = ["Report", "Result", "run"]


def run(backend: str | Backend, *, full: bool = False, match: str | None = None) -> Report:
    """Runs the suite on a backend's name, a device id, or a `Backend` that need not be installed.

    `full` runs the whole case matrix rather than a pairwise selection. `match` is a regular
    expression, and keeps the cases in whose names it is found.
    """
    from ferrule.conformance.suite import select
    from ferrule.conformance.target import Target

    cases = select(full=full, match=match)
    with Target(backend) as target:
        return Report(target.info.id, tuple(map(target.run, cases)))
