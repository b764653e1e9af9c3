"""What a decode step costs, counted at the driver and in Python. No kernel needs to run."""

import json
import subprocess
import sys

import pytest

from ferrule import runtime
from tests.cuda.emulation.gpu import Settings
from tests.engine.steps import decoding
from tests.models.tiny import write_llama


@pytest.fixture
def llama(gpu, tmp_path):
    gpu.configure(idle=True)
    return lambda layers, **more: write_llama(tmp_path / f"{layers}.gguf", layers=layers, **more)


@pytest.mark.parametrize("kinds", [("f16",), ("q8_0",), ("q4_k", "q6_k", "q4_k")], ids="+".join)
def test_a_step_is_one_graph_launch_of_at_most_eight_kernels_a_layer(gpu, llama, kinds):
    def kernels(layers):
        path = llama(layers, kinds=kinds, width=256, head_dim=64, text=False)
        with runtime.load(path, "cuda", strict=True) as model:
            steps = decoding(model)
            gpu.take_counts()
            next(steps)
            recorded = gpu.take_counts()
            next(steps)
            counts = gpu.take_counts()
        assert counts.pop("cuCtxPushCurrent") == counts.pop("cuCtxPopCurrent") == 2
        assert counts.pop("cuMemcpyDtoHAsync") == 2  # The candidates' ids, and their logits.
        assert counts == {"cuMemcpyHtoDAsync": 1, "cuGraphLaunch": 1, "cuStreamSynchronize": 1}
        return recorded["cuGraphAddKernelNode"]

    assert 0 < (kernels(5) - kernels(2)) / 3 <= 8


def test_new_lengths_record_nothing(gpu, llama):
    with runtime.load(llama(2), "cuda") as model:
        model.logits([1] * 100)
        gpu.take_counts()
        for length in (17, 33, 128):
            model.logits([1] * length)
        counts = gpu.take_counts()
    assert {name: n for name, n in counts.items() if "Graph" in name} == {"cuGraphLaunch": 3}


def test_a_trace_has_each_launch(monkeypatch, tmp_path):
    path, trace = write_llama(tmp_path / "model.gguf", layers=1), tmp_path / "trace.json"
    for name, value in Settings().environment().items():
        monkeypatch.setenv(name, value)
    command = "explain", path, "--backend=cuda", "--prefill-chunk=16", "--trace", trace
    subprocess.run([sys.executable, "-m", "ferrule", *command], check=True)
    events = json.loads(trace.read_text())["traceEvents"]
    gathers = [event for event in events if event["name"] == "gather"]
    assert gathers and all(event["dur"] > 0 for event in gathers)
