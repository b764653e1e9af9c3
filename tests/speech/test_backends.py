"""Strictly on each GPU backend's software device, against transformers."""

import pytest

from tests.cuda.conftest import gpu  # noqa: F401 (these are fixtures)
from tests.opencl.conftest import pocl  # noqa: F401
from tests.speech.agreement import TOLERANCE, worst_error
from tests.vulkan.conftest import lavapipe  # noqa: F401

_FIXTURES = {"vulkan": "lavapipe", "cuda": "gpu"}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["vulkan", "opencl", "sycl", "cuda"])
def test_a_cloned_voice_with_noise(request, files, backend):
    if backend in _FIXTURES:
        request.getfixturevalue(_FIXTURES[backend])
    assert worst_error(files, backend, temperatures=[0.3]) < TOLERANCE


@pytest.mark.usefixtures("lavapipe")
def test_the_projector_on_a_device_of_its_own(files):
    small = {"text": "Hi.", "seconds": 0.2, "temperatures": [0.3]}
    assert worst_error(files, "cpu", mmproj_device="vulkan", **small) < TOLERANCE
