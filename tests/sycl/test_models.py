"""Whole models, bad indices and the dialect, on Intel's CPU device."""

from ferrule_sycl.commands import Allocation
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


class TestOnTheCpuDevice(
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
    backend = "sycl"
    allocation = Allocation
    prompt_attention = "attention_tiles"
