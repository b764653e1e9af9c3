"""The checks that a backend's tests subclass. They set `backend` and `allocation`."""

from tests.kernelkit import gpu_checks
from tests.kernelkit.engine_checks import EngineChecks
from tests.kernelkit.hybrid_checks import HybridChecks
from tests.models.oracles import ArchitectureChecks
from tests.train.learners import TrainingChecks


class GpuChecks(
    ArchitectureChecks,
    TrainingChecks,
    gpu_checks.ModelChecks,
    gpu_checks.MemoryChecks,
    gpu_checks.IndexChecks,
    gpu_checks.DecoderChecks,
    gpu_checks.ThreadChecks,
    HybridChecks,
    EngineChecks,
):
    """For any device, an emulated one too."""


class RealDriverChecks(
    GpuChecks,
    gpu_checks.RealModelChecks,
    gpu_checks.ForkChecks,
    gpu_checks.DialectChecks,
    gpu_checks.TraceChecks,
):
    """For a vendor's own driver and compiler."""
