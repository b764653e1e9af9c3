import contextlib
import os
from pathlib import Path

import pytest

from ferrule.scheduler import CompiledGraph
from ferrule_cpu import tiers
from ferrule_cpu.backend import CpuBackend
from ferrule_cpu.device import CpuDevice
from ferrule_cpu.lowering import KERNELS
from tests.plugin.fakes import schedule


def _libraries():
    """Every tier that can run here, or only the library that FERRULE_TEST_KERNELS names."""
    if chosen := os.environ.get("FERRULE_TEST_KERNELS"):
        return {"chosen": lambda: Path(chosen)}
    return {tier.name: lambda tier=tier: tier.library for tier in tiers.usable()}


@pytest.fixture(scope="session", params=_libraries())
def library(request):
    return _libraries()[request.param]()


class _Unpacking(CpuBackend):
    def open(self, info, options):
        return CpuDevice(self._library, options.threads, 0, options.deterministic)


@pytest.fixture
def compile(library):
    """Compiles a graph for the tier under test, and closes it after the test."""
    with contextlib.ExitStack() as stack:

        def compile(graph, threads=1, packed=True, **options):
            backend = (CpuBackend if packed else _Unpacking)(library)
            scheduler = schedule(backend, threads=threads, strict=True, **options)
            compiled = stack.enter_context(CompiledGraph(graph, scheduler))
            assert not KERNELS.keys() & {remark.op for remark in compiled.placement.decomposed}
            return compiled

        yield compile
