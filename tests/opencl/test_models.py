from tests.kernelkit.gpu_checks import DialectChecks, IndexChecks, RealModelChecks


class TestOnPocl(RealModelChecks, IndexChecks, DialectChecks):
    backend = "opencl"
