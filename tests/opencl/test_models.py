import os
import subprocess
import sys

import pytest

from ferrule_opencl.stream import _Memory
from tests.kernelkit.suites import RealDriverChecks
from tests.opencl.setups import INTEL


class TestOnPocl(RealDriverChecks):
    backend = "opencl"
    allocation = _Memory


@pytest.mark.slow
def test_models_with_every_variant():
    """On Intel's runtime, which needs a process of its own."""
    script = """if True:
        import pathlib, tempfile
        from ferrule import runtime
        from tests.opencl.test_models import TestOnPocl as checks
        (device,) = (x for x in runtime.devices() if x.backend == "opencl")
        assert device.name.endswith("(sub-groups, fp16, integer dots)")
        for kinds, limit in ((["f16"], 1e-4), (["q4_k", "q5_k", "q6_k"], 2e-2)):
            with tempfile.TemporaryDirectory() as folder:
                checks().test_a_model_of_width_512(pathlib.Path(folder), kinds, limit)
        checks().test_a_real_model(None, 1e-4)
        checks().test_a_real_model("q8_0", 2e-2)
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | INTEL, check=True)
