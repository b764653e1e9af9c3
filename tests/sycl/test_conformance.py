"""The conformance suite on Intel's CPU device."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from ferrule.conformance import Report
from ferrule.conformance.suite import select
from ferrule_sycl.backend import SyclBackend
from tests.conformance.support_table import assert_column_is_current
from tests.conformance.worker import in_two, run_cases

NAMES = [case.name for case in select()]
AS_IT_IS = {}
AS_A_GPU = {"gpu": True, "work_group": 1024, "local_bytes": 64 << 10, "compute_units": 512}
SMALLEST = {"work_group": 24, "local_bytes": 16 << 10, "compute_units": 1}


def passing(limits, names, folder):
    halves = in_two(names)
    backend = partial(SyclBackend, partial(replace, **limits))
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(partial(run_cases, backend), halves, (folder / "0", folder / "1"))
    results = [result for _, some, _ in runs for result in some]
    assert all(halves) and len(results) == len(names)
    assert not [result for result in results if result.outcome != "passed"]
    return results


def matching(pattern):
    return [name for name in NAMES if re.match(pattern, name)]


def test_every_case_passes_as_the_support_table_says(tmp_path):
    results = passing(AS_IT_IS, NAMES, tmp_path)
    assert_column_is_current("sycl", Report("sycl:0", tuple(results)))


def test_a_sample_of_the_forms_that_a_gpu_runs(tmp_path):
    names = matching("op/(matmul/(q6_k-.*limit1$|q8_0-.*limit(16|300))|attention/long/limit1-)")
    passing(AS_A_GPU, names, tmp_path)


@pytest.mark.slow
def test_the_whole_matrix(tmp_path):
    passing(AS_IT_IS, [case.name for case in select(full=True)], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [AS_A_GPU, SMALLEST], ids=["gpu", "smallest"])
def test_every_case_passes_within_other_limits(limits, tmp_path):
    passing(limits, NAMES, tmp_path)
