"""Runs conformance cases on the emulation. It has one thread, so each core needs a process."""

import contextlib

from ferrule.conformance.suite import select
from ferrule.conformance.target import Target
from tests.cuda.emulation.gpu import Gpu


def run_cases(settings, names):
    """Gives the results, and the driver's complaints."""
    cases = {case.name: case for case in select(full=True)}
    with contextlib.closing(Gpu()) as gpu:
        gpu.configure(**settings)
        with Target("cuda") as target:
            assert ("no tensor cores" in target.info.name) == ("GTX" in gpu.settings.name)
            results = [target.run(cases[name]) for name in names]
        return results, gpu.take_complaints()
