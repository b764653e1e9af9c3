"""The conformance suite on PoCL, on Intel's runtime, and under Oclgrind."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferrule.conformance import Report
from ferrule.conformance.suite import select
from tests.conformance.support_table import assert_column_is_current
from tests.conformance.worker import in_two
from tests.opencl.setups import SETUPS

NAMES = [case.name for case in select()]


def passing(jobs, folder):
    """Runs (setup, names) pairs two at a time. Every case must pass natively."""

    def run(number):
        setup, names = jobs[number]
        results = SETUPS[setup].run(names, folder / str(number))
        assert names and not [r for r in results if r.outcome != "passed"], setup
        return results

    with ThreadPoolExecutor(2) as pool:
        return [result for results in pool.map(run, range(len(jobs))) for result in results]


def matching(pattern, names=NAMES):
    return [name for name in names if re.match(pattern, name)]


def test_every_case_passes_on_pocl_as_the_support_table_says(tmp_path):
    results = passing([("pocl-quick", names) for names in in_two(NAMES)], tmp_path)
    assert len(results) == len(NAMES)
    assert_column_is_current("opencl", Report("opencl:0", tuple(results)))


def test_a_sample_of_the_variants(tmp_path):
    small = matching("op/(matmul_add/q[46]_k|attention/(group7|long))")
    halves = matching("op/matmul/(f16|q4_0)-.*limit300")
    passing([("intel-small", small), ("intel-halves", halves)], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["pocl", "intel"])
def test_every_case_passes(setup, tmp_path):
    """The one that compiles faster takes the whole matrix."""
    names = [case.name for case in select(full=setup == "intel")]
    assert len(passing([(setup, some) for some in in_two(names)], tmp_path)) == len(names)


@pytest.mark.slow
def test_the_other_forms_of_the_kernels(tmp_path):
    products, rest = in_two(NAMES)
    halves = [name for name in products if "limit300" in name or "extremes" in name]
    passing([("intel-small", rest), ("intel-small", products), ("intel-halves", halves)], tmp_path)


@pytest.mark.slow
def test_sub_groups_as_wide_as_a_gpus(tmp_path):
    products = matching("op/(matmul/(f16|q4_k)-9x2083|norm_glu/q8_0-limit16)")
    passing(
        [("intel-wide", products), ("intel-wide", matching("op/attention/group1-f16"))], tmp_path
    )
