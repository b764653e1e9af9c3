import pytest

from tests.kernelkit.gpu_checks import DialectChecks, IndexChecks, RealModelChecks


@pytest.mark.usefixtures("lavapipe")
class TestOnLavapipe(RealModelChecks, IndexChecks, DialectChecks):
    backend = "vulkan"
