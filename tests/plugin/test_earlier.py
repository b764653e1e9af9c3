"""A plugin that was written before the ops of experts and recurrent layers keeps working."""

import pytest

from ferrule import conformance
from ferrule.cli.template import backend as template

LATER_OPS = "route", "expert_", "causal_conv", "delta_net", "hadamard", "sink_attention", "glu/"


class Device(template.Device):
    """It holds Ferrule to what the contract first said of matrices and of `concat`."""

    def declines(self, node):
        if node.op.name == "concat" and node.inputs[0].dtype is not node.outputs[0].dtype:
            return "it does not decode"
        return super().declines(node)

    def upload(self, weight, matrix):
        assert not matrix or len(weight.shape) == 2, f"{weight} is no matrix"
        return super().upload(weight, matrix)


class Backend(template.Backend):
    def open(self, info, options):
        return Device()


@pytest.mark.parametrize("op", [*LATER_OPS, "concat/weights", "matmul/unpacked/q8_0"])
def test_it_runs_what_came_later(op):
    report = conformance.run(Backend(), match=f"^op/{op}(?!.*(limit300|full_batch))")
    assert report.failed == report.unsupported == 0, str(report)
    assert report.decomposed or op.startswith("matmul")
