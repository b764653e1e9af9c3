"""Every GPU backend's software device at once, for the checks that run outside pytest."""

import contextlib
import os

from tests.cuda.emulation.gpu import Gpu
from tests.opencl.setups import QUICK_POCL
from tests.vulkan.setups import SETUPS


def software_devices():
    os.environ.update(QUICK_POCL | SETUPS["subgroups-4"].environment())
    return contextlib.closing(Gpu())
