"""The conformance suite on the emulation, whose driver must find nothing to complain of."""

import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from ferrule.conformance import Report
from ferrule.conformance.suite import select
from tests.conformance.support_table import assert_column_is_current
from tests.cuda.emulation import builds
from tests.cuda.emulation.worker import run_cases

NAMES = [case.name for case in select()]
SETUPS = {
    "ascending": {"capability": 80},
    "descending": {"capability": 90, "multiprocessors": 132, "descending": True},
    "no-cores": {"capability": 75, "multiprocessors": 22, "name": "Emulated GTX 1660"},
}


def passing(jobs):
    """Runs (setup, names) pairs in two processes. Every case must pass natively."""
    builds.backend_kernels()
    parts = [(SETUPS[setup], names[i::4]) for setup, names in jobs for i in range(4)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        done = list(pool.map(run_cases, *zip(*parts, strict=True)))
    for (settings, _), (results, complaints) in zip(parts, done, strict=True):
        assert not complaints[:5], settings
        assert not [r for r in results if r.outcome != "passed"], settings
    return [result for results, _ in done for result in results]


@pytest.fixture(scope="module")
def shared_out():
    jobs = {setup: [] for setup in SETUPS}
    for name in NAMES:
        jobs[list(SETUPS)[zlib.crc32(name.encode()) % len(SETUPS)]].append(name)
    results = {result.name: result for result in passing(jobs.items())}
    return Report("cuda:0", tuple(results[name] for name in NAMES))


def test_every_case_passes_on_one_of_three_setups(shared_out):
    assert shared_out.passed == len(NAMES)


def test_the_support_table_is_current(shared_out):
    assert_column_is_current("cuda", shared_out)


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_every_case_passes_on_each_setup(setup):
    """The first setup takes the whole matrix."""
    names = [case.name for case in select(full=setup == "ascending")]
    assert len(passing([(setup, names)])) == len(names)
