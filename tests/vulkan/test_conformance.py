"""The conformance suite on lavapipe, with synchronization validation on."""

import re
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferrule.conformance import Report
from ferrule.conformance.suite import select
from tests.conformance.support_table import assert_column_is_current
from tests.vulkan.setups import CONDA, EMULATED, SETUPS
from tests.vulkan.worker import run_cases

NAMES = [case.name for case in select()]
EVERY_SETUP = [
    pytest.param(name, marks=[pytest.mark.conda] * (setup.prefix == CONDA))
    for name, setup in SETUPS.items()
]


def passing(jobs, folder):
    """Runs (setup, names) pairs two at a time. Every case must pass natively, and in silence."""

    def run(number):
        results, said = run_cases(*jobs[number], folder / str(number))
        assert not [r for r in results if r.outcome != "passed"], jobs[number][0]
        assert not said[:5], jobs[number][0]
        return results

    with ThreadPoolExecutor(2) as pool:
        return [result for results in pool.map(run, range(len(jobs))) for result in results]


def quick_setup(name):
    """Lavapipe spends its time compiling, so cases that need the same pipelines stay together."""
    found = re.search(r"(?<![a-z])(b?f\d\d|[it]?q\d_\w+?|..fp4)(?![a-z])", name)
    key = zlib.crc32((found[0] if found else name.split("/")[1]).encode())
    on_cores = "limit300" in name and re.search("matmul|norm_glu|attention", name)
    if on_cores and (key % 3 == 0 or re.search("attention/page|far_scales", name)):
        return "cores-8"
    return "baseline" if key % 3 == 1 else "subgroups-4"


@pytest.fixture(scope="module")
def shared_out(tmp_path_factory):
    setups = "subgroups-4", "baseline", "cores-8"
    jobs = [(setup, [name for name in NAMES if quick_setup(name) == setup]) for setup in setups]
    assert all(len(names) > 20 for _, names in jobs)
    return Report("vulkan:0", tuple(passing(jobs, tmp_path_factory.mktemp("conformance"))))


@pytest.mark.conda
def test_every_case_passes_on_one_of_three_setups(shared_out):
    assert shared_out.passed == len(NAMES)


@pytest.mark.conda
def test_the_support_table_is_current(shared_out):
    assert_column_is_current("vulkan", shared_out)


@pytest.mark.slow
@pytest.mark.parametrize("setup", EVERY_SETUP[:3])
def test_every_case_passes_on_each_setup(setup, tmp_path):
    """The one that compiles fastest takes the whole matrix."""
    names = [case.name for case in select(full=setup == "subgroups-4")]
    middle = next(i for i, name in enumerate(names) if name.startswith("op/norm_glu"))
    jobs = [(setup, names[:middle]), (setup, names[middle:])]
    assert len(passing(jobs, tmp_path)) == len(names)


@pytest.mark.slow
@pytest.mark.conda
def test_the_cooperative_shaders_at_the_shapes_of_real_gpus(tmp_path):
    pattern = (
        r"op/(matmul(_add)?/(f16|q6_k|far_scales)|norm_glu/q4_k"
        r"|attention/(page|window|group|.*64x64))"
    )
    names = [name for name in NAMES if re.match(f"{pattern}.*limit300", name)]
    assert len(passing([(shape, names) for shape in ("subgroups-16", *EMULATED)], tmp_path)) > 40


@pytest.mark.parametrize("setup", EVERY_SETUP[:2])
def test_the_validation_layer_would_see_a_missing_barrier(setup, tmp_path):
    _, said = run_cases(setup, ["contract/run/keeps_state"], tmp_path, without_barriers=True)
    assert any("SYNC-HAZARD" in line for line in said)
