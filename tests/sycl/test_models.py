"""Whole models, bad indices and the dialect, on Intel's CPU device."""

from tests.kernelkit.gpu_checks import (
    DialectChecks,
    ForkChecks,
    IndexChecks,
    RealModelChecks,
    TraceChecks,
)


class TestOnTheCpuDevice(RealModelChecks, IndexChecks, ForkChecks, DialectChecks, TraceChecks):
    backend = "sycl"
    prompt_attention = "attention_tiles"
