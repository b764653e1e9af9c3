import pytest

from tests.kernelkit.gpu_checks import DialectChecks, IndexChecks, RealModelChecks, TraceChecks


@pytest.mark.usefixtures("lavapipe")
class TestOnLavapipe(RealModelChecks, IndexChecks, DialectChecks, TraceChecks):
    backend = "vulkan"
