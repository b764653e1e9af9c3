"""Whole models, bad indices and the dialect, on Intel's CPU device."""

from ferrule_sycl.commands import Allocation
from tests.kernelkit.suites import RealDriverChecks


class TestOnTheCpuDevice(RealDriverChecks):
    backend = "sycl"
    allocation = Allocation
    prompt_attention = "attention_tiles"
