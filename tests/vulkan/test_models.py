import pytest

from ferrule_vulkan.memory import Allocation
from tests.kernelkit.engine_checks import EngineChecks
from tests.kernelkit.gpu_checks import (
    DecoderChecks,
    DialectChecks,
    ForkChecks,
    IndexChecks,
    MemoryChecks,
    RealModelChecks,
    ThreadChecks,
    TraceChecks,
)
from tests.kernelkit.hybrid_checks import HybridChecks
from tests.models.oracles import ArchitectureChecks
from tests.train.learners import TrainingChecks


@pytest.mark.usefixtures("lavapipe")
class TestOnLavapipe(
    ArchitectureChecks,
    TrainingChecks,
    RealModelChecks,
    MemoryChecks,
    IndexChecks,
    ForkChecks,
    DecoderChecks,
    DialectChecks,
    ThreadChecks,
    TraceChecks,
    HybridChecks,
    EngineChecks,
):
    backend = "vulkan"
    allocation = Allocation
