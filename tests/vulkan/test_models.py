import pytest

from ferrule_vulkan.memory import Allocation
from tests.kernelkit.suites import RealDriverChecks


@pytest.mark.usefixtures("lavapipe")
class TestOnLavapipe(RealDriverChecks):
    backend = "vulkan"
    allocation = Allocation
