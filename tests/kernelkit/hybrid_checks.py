"""What every backend over kernelkit does with experts, recurrent states and sliding windows, beyond
the conformance suite. Its tests subclass these, and set `backend`."""

from dataclasses import replace

import numpy as np
import pytest

import ferrule
from benchmarks import synthetic
from ferrule import ir
from ferrule.conformance.draws import layer_stack, normal
from ferrule.conformance.paged_batch import PagedBatch
from ferrule.conformance.recurrences import Convolution, DeltaNet, Run
from ferrule.conformance.tolerances import HALF, INT8
from ferrule.ir.ops import fused
from scripts.gpu_check.jobs.speed import worst_error
from tests.kernelkit.gpu_checks import logits, strictly
from tests.models.tiny import random_ids

RECURRENCES = {"causal_conv": Convolution(5, 4), "delta_net": DeltaNet(2, 8, 3)}


def experts_graph(dtype, limit):
    rng, tokens = np.random.default_rng(0), ir.Dim("tokens", limit)
    gate, up, down = (ir.constant(layer_stack(rng, dtype, 5, 64, 64)) for _ in range(3))
    x, ids = ir.input("x", [tokens, 64]), ir.input("ids", [tokens, 2], ir.I32)
    hidden = fused.expert_glu(x, ids, gate, up, activation="gelu")
    return ir.Graph({"y": ir.expert_sum(hidden, ids, ir.input("weights", [tokens, 2]), down)})


def experts_inputs(count):
    rng = np.random.default_rng(1)
    ids = rng.integers(5, size=(count, 2), dtype=np.int32)
    return {"x": normal(rng, count, 64), "ids": ids, "weights": normal(rng, count, 2)}


def over_four_slots(op, rng):
    """The op on a pool that has a fixed length, which is also an output."""
    (node,) = op.graph(rng, 16).nodes
    pool = ir.state("pool", (4, *node.inputs[0].shape[1:]))
    pool, y = node.op.apply([pool, *node.inputs[1:]], node.attrs)
    return ir.Graph({"y": y, "slots": pool + 0}, [pool])


class HybridChecks:
    backend: str

    @pytest.mark.parametrize("limit", [3, 40])
    def test_a_bad_expert_is_named(self, limit):
        inputs = experts_inputs(3)
        with strictly(self.backend, experts_graph(ir.F16, limit)) as run:
            before = run(**inputs)["y"].copy()
            for bad in (-1, 5, 2**31 - 1):
                ids = inputs["ids"].copy()
                ids[1, 1] = bad
                with pytest.raises(ferrule.InputError, match=f"{bad} is not in 0 to 4"):
                    run(**inputs | {"ids": ids})
            np.testing.assert_array_equal(run(**inputs)["y"], before)

    @pytest.mark.parametrize("limit", [3, 40])
    def test_experts_take_activations_that_no_half_holds(self, limit):
        graph, inputs = experts_graph(ir.F16, limit), experts_inputs(3)
        inputs["x"] *= np.float32([[1e6], [1], [1e3]])
        with strictly(self.backend, graph) as run:
            assert worst_error(run(**inputs)["y"], ir.evaluate(graph, inputs)["y"]) < 8 * HALF

    @pytest.mark.parametrize("name", ["runs", "sources", "targets"])
    @pytest.mark.parametrize("op", RECURRENCES)
    def test_a_bad_run_or_slot_is_named_and_spoils_no_other(self, op, name):
        rng, op = np.random.default_rng(0), RECURRENCES[op]
        every_slot = Run.inputs([Run(2, 0, slot, slot) for slot in range(4)]) | op.tokens(rng, 8)
        inputs = Run.inputs([Run(6, 2, 1, 1)]) | op.tokens(rng, 6)
        with strictly(self.backend, over_four_slots(op, rng)) as run:
            before = run(**every_slot)["slots"].copy()
            for bad in (-1, 4, 2**31 - 1):
                with pytest.raises(ferrule.InputError, match=f"{bad} is not in 0 to"):
                    run(**inputs | {name: np.full_like(inputs[name], bad)})
            np.testing.assert_array_equal(run(**inputs)["slots"][[0, 2, 3]], before[[0, 2, 3]])

    @pytest.mark.parametrize("queries", [1, 20])
    def test_the_pages_behind_a_window_are_never_looked_up(self, queries):
        """The first key that is seen starts a page, in the middle of any kernel's block."""
        spans = (84 + 8 + queries, queries), (93, 1)
        batch = PagedBatch(spans, 64, 64, kv_heads=1, group=2, page_size=4, window=9, sinks=(1,))
        inputs = batch.inputs()
        inputs["table"][:, : 84 // 4] = -1
        graph = batch.graph(inputs)
        with strictly(self.backend, graph) as run:
            actual = run(**inputs)["out"]
        np.testing.assert_allclose(actual, ir.evaluate(graph, inputs)["out"], atol=1e-2)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("size", "file_type", "kv_type", "limit"),
        [
            ("qwen35-tiny", "F16", "f16", 16 * HALF),
            ("gemma4-tiny", "F16", "f16", 16 * HALF),
            ("qwen3moe-tiny", "F16", "f16", 16 * HALF),
            ("qwen3moe-tiny", "Q4_K_M", "q4_0", 16 * INT8),
        ],
        ids=["qwen35", "gemma4", "qwen3moe", "qwen3moe-quantized"],
    )
    def test_the_kernels_for_prompts_agree_with_the_cpu(
        self, tmp_path, size, file_type, kv_type, limit
    ):
        """The oracles' runs are deterministic, and take none of them. The limits are those of the
        conformance suite for a whole graph."""
        blueprint = synthetic.SIZES[size]
        if size == "qwen3moe-tiny":  # With all chosen, rounding cannot change a token's experts.
            blueprint = replace(blueprint, experts=5, used=5)
        synthetic.write(path := tmp_path / "model.gguf", blueprint, file_type)
        expected, _ = logits(path, "cpu", random_ids(41), kv_type=kv_type)
        actual, used = logits(path, self.backend, random_ids(41), kv_type=kv_type)
        table_holders = {"cpu:0"} if size == "gemma4-tiny" else set()  # Of per-layer embeddings.
        assert used == {f"{self.backend}:0", *table_holders}
        assert worst_error(actual, expected) < limit
