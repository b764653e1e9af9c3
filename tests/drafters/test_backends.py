"""Each head runs strictly on each software device, with the reference's scores."""

import pytest

from tests.cuda.conftest import gpu  # noqa: F401
from tests.drafters.recording import (
    SEEDED,
    TOLERANCE,
    load,
    mostly_right,
    prompt,
    recorded,
    worst_error,
)
from tests.opencl.conftest import pocl  # noqa: F401
from tests.vulkan.conftest import lavapipe  # noqa: F401

pytestmark = pytest.mark.slow

_FIXTURES = {"cuda": "gpu", "vulkan": "lavapipe", "opencl": "pocl", "sycl": None}


@pytest.fixture(params=_FIXTURES)
def backend(request):
    if fixture := _FIXTURES[request.param]:
        request.getfixturevalue(fixture)
    return request.param


def check(kind, head, backend, **options):
    prompts = [prompt(29), prompt(3, 1)]
    with load(kind, None, backend, **options) as plain:
        expected = [x.tokens for x in plain.generate_batch(prompts, max_tokens=9, **SEEDED)]
    steer = mostly_right(*(ids + list(x) for ids, x in zip(prompts, expected, strict=True)))
    with load(kind, head, backend, **options) as model, recorded(steer) as rounds:
        results = model.generate_batch(prompts, max_tokens=9, **SEEDED)
        assert not model.placement.fallbacks
    assert [result.tokens for result in results] == expected
    assert 0 < results[0].stats.accepted < results[0].stats.drafted
    assert worst_error(rounds, kind, head, candidates=True) < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("qwen3_5_text", "mtp"),
        ("hy_v3", "mtp"),
        *(("llama", head) for head in ("eagle3", "eagle3_options", "dflash_options", "dflash2")),
    ],
)
def test_a_head(kind, head, backend):
    check(kind, head, backend)


@pytest.mark.parametrize(("kind", "head"), [("hy_v3", "mtp"), ("llama", "dflash2")])
def test_a_target_that_is_partly_on_the_host(kind, head, backend):
    check(kind, head, backend, gpu_layers=1)
