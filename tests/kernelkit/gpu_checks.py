"""What holds for every backend over kernelkit. Its tests subclass these, and set `backend`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
from ferrule import ir, runtime
from ferrule.conformance.draws import random_weight
from ferrule.conformance.paged_batch import PagedBatch
from ferrule.engine.cache import PAGES, CacheLayout
from ferrule.engine.graphs import load_network, step_graph
from ferrule.ir.dtypes import WEIGHT_TYPES
from ferrule.kernelkit import heap
from ferrule.plugin import DeviceOptions
from ferrule.scheduler import Scheduler, registry
from ferrule.weights import open_checkpoint
from tests.engine.steps import calls_in_a_step
from tests.ir.weights import gguf_values
from tests.models.tiny import random_ids, write_llama
from tests.text.vocabularies import SMOLLM


def mean_kl(expected, actual):
    def log_softmax(logits):
        logits = logits.astype(float) - logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def logits(source, backend, ids, **options):
    """A chunk of 40 tokens, and then one token by itself, as in decoding."""
    with runtime.load(source, backend, strict=True, prefill_chunk=40, **options) as model:
        assert not model.placement.fallbacks and not model.placement.decomposed
        return model.logits(ids[:41]), set(model.placement.ops)


def greedy(source, backend, prompts, count, **options):
    with runtime.load(source, backend, strict=True, **options) as model:
        assert not model.placement.fallbacks and not model.placement.decomposed
        assert set(model.placement.ops) == {f"{backend}:0"}
        results = model.generate_batch(prompts, max_tokens=count, temperature=0, ignore_eos=True)
    assert all(len(result.tokens) == count for result in results)
    return [result.tokens for result in results]


def opened(backend):
    found = registry.installed()
    return found.open(found.select(backend), DeviceOptions())


def strictly(backend, graph):
    return runtime.compile(graph, backend, strict=True)


def outputs_of(backend, graph, **inputs):
    with strictly(backend, graph) as run:
        return run(**inputs)


def replace_with_less(monkeypatch, kind, *methods):
    """By a new class, since `isinstance` remembers which ones have met a protocol."""
    kept = {name: x for name, x in vars(kind).items() if name not in (*methods, "__dict__")}
    monkeypatch.setattr(f"{kind.__module__}.{kind.__name__}", type(kind.__name__, (), kept))


class ModelChecks:
    """Whole models, and with half their layers on the CPU, against the CPU alone."""

    backend: str

    def assert_agreement(self, source, ids, layers, limit, **options):
        expected, _ = logits(source, "cpu", ids, **options)
        own = f"{self.backend}:0"
        for gpu_layers, devices in ((None, {own}), (layers // 2, {"cpu:0", own})):
            actual, used = logits(source, self.backend, ids, gpu_layers=gpu_layers, **options)
            assert used == devices
            assert mean_kl(expected, actual) < limit
            assert mean_kl(expected[-1:], actual[-1:]) < limit

    @pytest.mark.parametrize(
        ("kinds", "limit"), [(["f16"], 1e-4), (["q4_k", "q5_k", "q6_k"], 2e-2)], ids=["f16", "k"]
    )
    def test_a_model_of_width_512(self, tmp_path, kinds, limit):
        path = write_llama(tmp_path / "model.gguf", kinds, width=512, head_dim=64)
        self.assert_agreement(path, random_ids(41), 2, limit)

    def test_a_deterministic_row_has_the_same_bits_in_any_chunk(self, tmp_path):
        path, ids = write_llama(tmp_path / "model.gguf", ["q8_0"]), random_ids(70)
        results = set()
        for chunk in (1, 7, 64):
            with runtime.load(path, self.backend, deterministic=True, prefill_chunk=chunk) as model:
                results.add(model.logits(ids).tobytes())
        assert len(results) == 1

    def test_a_batch_that_outgrows_the_cache_answers_as_on_the_cpu(self, tmp_path):
        path = write_llama(tmp_path / "model.gguf")
        prompts = [random_ids(length, seed=length) for length in (700, 3, 400)]
        cpu, own = (greedy(path, x, prompts, 6, kv_type="f32") for x in ("cpu", self.backend))
        assert own == cpu

    def test_a_step_makes_the_same_python_calls_at_any_depth(self, tmp_path):
        def calls(layers):
            path = write_llama(tmp_path / f"{layers}.gguf", layers=layers, text=False)
            with runtime.load(path, self.backend, strict=True) as model:
                return calls_in_a_step(model)

        assert 0 < calls(2) == calls(32)


class RealModelChecks(ModelChecks):
    """For a device that is quick enough."""

    @pytest.mark.slow
    @pytest.mark.parametrize(("quantize", "limit"), [(None, 1e-4), ("q8_0", 2e-2)])
    def test_a_real_model(self, quantize, limit):
        with runtime.load(SMOLLM, "cpu", quantize=quantize) as model:
            prompt = model.tokenize("The sky is blue because")
            ids = prompt + model.generate(prompt, max_tokens=41, seed=0, ignore_eos=True).tokens
        self.assert_agreement(SMOLLM, ids, 30, limit, quantize=quantize)


class MemoryChecks:
    backend: str
    allocation: type
    """The backend's class for device memory, whose last argument is the size."""

    @pytest.fixture
    def held(self, monkeypatch):
        """The sizes of the allocations that are alive."""
        sizes, kind, make = [], self.allocation, self.allocation.__init__

        def counted(memory, *arguments, **options):
            make(memory, *arguments, **options)
            if type(memory) is kind:  # A subclass is host memory.
                sizes.append(arguments[-1])
                weakref.finalize(memory, sizes.remove, arguments[-1])

        monkeypatch.setattr(kind, "__init__", counted)
        return sizes

    def scheduler(self, **options):
        found = registry.installed()
        info = found.select(self.backend)
        return contextlib.closing(Scheduler(found, info, DeviceOptions(**options), strict=True))

    def predicted_and_allocated(self, held, path, layout, sequences, **options):
        network, pages = load_network(open_checkpoint(path)), sequences * layout.pages_per_sequence
        sizes = (1, 1), (16, sequences), (256, sequences)
        graphs = [step_graph(network, layout, *size, selects=True) for size in sizes]
        with self.scheduler(**options) as scheduler:
            before = sum(held)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(ir.Weight, "data", property(pytest.fail))
                (need,) = scheduler.needs(scheduler.outline(*graphs), {PAGES.name: pages})
            assert sum(held) == before
            scheduler.grow(PAGES.name, pages)
            for graph in graphs:
                scheduler.plan(graph, lambda graph=graph: graph)
            return need.total, sum(held) - before

    @pytest.mark.parametrize(
        ("kinds", "cache", "context", "sequences", "deterministic"),
        [
            (["q8_0"], ir.F16, 64, 1, False),
            (["f16"], ir.F32, 4096, 2, False),
            (["q4_k", "q6_k", "f32"], ir.Q8_0, 1000, 8, False),
            (["q8_0"], ir.F16, 2048, 4, True),
        ],
        ids=["short", "long", "many", "deterministic"],
    )
    def test_predicted_memory_is_within_3_percent(
        self, held, tmp_path, kinds, cache, context, sequences, deterministic
    ):
        path = write_llama(tmp_path / "model.gguf", kinds, width=512, head_dim=64, text=False)
        predicted, allocated = self.predicted_and_allocated(
            held, path, CacheLayout(cache, context), sequences, deterministic=deterministic
        )
        assert predicted == pytest.approx(allocated, rel=0.03)

    def test_a_weight_takes_its_files_bytes_and_its_grid_exactly_as_measured(self, held):
        rng = np.random.default_rng(0)
        weights = [random_weight(rng, dtype, 129, 768) for dtype in WEIGHT_TYPES]
        with contextlib.closing(opened(self.backend)) as device:
            predicted, _ = device.measure([(weight, True) for weight in weights], [])
            before, views = sum(held), [device.upload(weight, True) for weight in weights]
            assert sum(held) - before == predicted
            for weight, view in zip(weights, views, strict=True):
                grid = weight.dtype.grid
                assert view.nbytes - weight.nbytes in (
                    (0,) if grid is None else (4 * len(grid), 4 * len(grid) + 2)
                )

    def test_plans_share_one_scratch_in_any_order(self, held):
        def top(rows):
            return ir.Graph({"y": ir.top_k(ir.input("x", [rows, 1000]), k=8)})

        def held_after(order):
            with self.scheduler() as scheduler:
                before = sum(held)
                for rows in (*order, *order):
                    plan = scheduler.plan(rows, lambda rows=rows: top(rows))
                    best = scheduler.run(plan, {"x": x[:rows]})["y"]
                    np.testing.assert_array_equal(best, np.argsort(-x[:rows])[:, :8])
                return sum(held) - before

        x = np.random.default_rng(0).standard_normal((40, 1000), np.float32)
        assert held_after((2, 40)) == held_after((40, 2))

    def test_an_upload_reads_a_weight_once(self, monkeypatch):
        reads, data = [], ir.Weight.data.fget
        weights = [random_weight(np.random.default_rng(0), x, 7, 64) for x in (ir.F16, ir.Q8_0)]
        monkeypatch.setattr(heap, "_SLICE_BLOCKS", 5)
        monkeypatch.setattr(ir.Weight, "data", property(lambda x: reads.append(x) or data(x)))
        with contextlib.closing(opened(self.backend)) as device:
            for weight in weights:
                device.upload(weight, True)
        assert reads == weights


class ThreadChecks:
    """The same device, opened several times, as the members of a group are."""

    backend: str

    def test_devices_open_compile_run_and_close_at_once(self, tmp_path):
        path = write_llama(tmp_path / "model.gguf", ["q8_0"], text=False)
        start = threading.Barrier(3, timeout=60)

        def life(seed):
            return logits(path, self.backend, random_ids(41, seed))[0].tobytes()

        def lives(*seeds):
            start.wait()
            return [life(seed) for seed in seeds]

        with ThreadPoolExecutor(3) as pool:
            threads = [pool.submit(lives, *seeds) for seeds in ([0], [1, 2], [2, 0])]
            results = [thread.result() for thread in threads]
        a, b, c = map(life, range(3))
        assert results == [[a], [b, c], [c, a]]

    def test_other_threads_run_while_one_waits(self):
        """A wait that held the GIL would leave this thread a few turns, however long it took."""
        y = ir.input("x", [ir.Dim("rows", 2048), 1]) * ir.constant(np.ones((1, 1024)))
        for _ in range(64):
            y = ir.sin(y)
        graph = ir.Graph({"y": ir.reduce_sum(y, axis=-1)})
        with runtime.compile(graph, self.backend) as run, ThreadPoolExecutor(1) as pool:
            run(x=[[1]])
            for rows in 2 ** np.arange(12):
                start, turns = time.perf_counter(), 0
                running = pool.submit(run, x=np.ones((rows, 1)))
                while not running.done():
                    time.sleep(0.001)
                    turns += 1
                running.result()
                if turns >= 30 or time.perf_counter() - start > 2:
                    break
        assert turns >= 30


class IndexChecks:
    backend: str

    @pytest.mark.parametrize("bad", [-1, 5, 2**31 - 1])
    def test_a_bad_index_is_named(self, bad):
        at, table = ir.input("at", [1], ir.I32), ir.constant(np.eye(5))
        written = ir.scatter(ir.state("pool", [5, 5]), at, ir.constant(np.ones((1, 5))))
        for y in (ir.gather(table, at), written + 0):
            with strictly(self.backend, ir.Graph({"y": y})) as run:
                with pytest.raises(ferrule.InputError, match=f"{bad} is not in 0 to 4"):
                    run(at=[bad])
                assert run(at=[4])["y"].any()

    @pytest.mark.parametrize("name", ["sequences", "table", "ends"])
    def test_a_bad_page_is_named(self, name):
        batch = PagedBatch(((20, 2),), 64, 64, kv_heads=1, group=1)
        inputs = batch.inputs()
        wrong = {**inputs, name: np.full_like(inputs[name], 1000)}
        with (
            strictly(self.backend, batch.graph(inputs)) as run,
            pytest.raises(ferrule.InputError, match="out of range"),
        ):
            run(**wrong)


class DialectChecks:
    """What drivers are free to do badly."""

    backend: str

    def test_sines_are_right_at_any_angle(self):
        rng = np.random.default_rng(0)
        angles = np.float32(rng.choice([-1, 1], 50000) * 2 ** rng.uniform(-30, 127.9, 50000))
        angles[:20000] = rng.uniform(-20, 20, 20000)
        x = ir.input("x", angles.shape)
        outputs = outputs_of(self.backend, ir.Graph({"sin": ir.sin(x), "cos": ir.cos(x)}), x=angles)
        for name, actual in outputs.items():
            np.testing.assert_allclose(actual, getattr(np, name)(angles.astype(float)), 0, 2e-7)

    @pytest.mark.parametrize("width", [2, 3])
    def test_halves_round_to_the_nearest(self, width):
        """Every half, every midpoint between two, and the floats on each side of those."""
        halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
        middles = (halves + np.append(halves[1:], np.float32(65536))) / 2
        values = [halves, middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)]
        values = np.concatenate([*values, [np.inf, np.nan, 1e30, 1e-30]], dtype=np.float32)
        values = np.resize([values, -values], (2 * len(values) // width + 1, width))
        pool = ir.state("pool", values.shape, ir.F16)
        stored = ir.scatter(pool, ir.constant(range(len(values))), ir.constant(values))
        actual = outputs_of(self.backend, ir.Graph({"y": ir.cast(stored, dtype=ir.F32)}))["y"]
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(actual, values.astype(np.float16))


class DecoderChecks:
    backend: str

    @pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
    def test_repacked_weights_decode_exactly_as_in_the_gguf_package(self, monkeypatch, dtype):
        monkeypatch.setattr(heap, "_SLICE_BLOCKS", 5)
        weight = random_weight(np.random.default_rng(0), dtype, 7, 3 * max(dtype.block, 32))
        self.assert_same_bits(weight)

    @pytest.mark.parametrize("dtype", [x for x in WEIGHT_TYPES if x.grid is not None], ids=str)
    def test_every_entry_of_a_grid_decodes_exactly(self, dtype):
        """Each entry is drawn 16 times on average."""
        count = 16 * dtype.grid.size // 256
        self.assert_same_bits(random_weight(np.random.default_rng(0), dtype, count + 1, 256))

    @pytest.mark.parametrize("dtype", [ir.MXFP4, ir.NVFP4], ids=str)
    def test_every_code_under_every_8_bit_scale_decodes_exactly(self, dtype):
        """MXFP4's values run from subnormal to infinite, and NVFP4 has a NaN that means zero."""
        blocks = np.empty((256, dtype.block_bytes), np.uint8)
        scales = dtype.block // dtype.group
        blocks[:, :scales] = np.arange(256)[:, None]
        blocks[:, scales:] = np.resize(np.arange(16) * 0x11, dtype.block // 2)
        with np.errstate(over="ignore"):
            self.assert_same_bits(ir.Weight("w", dtype, (256, dtype.block), blocks.reshape(-1)))

    @pytest.mark.parametrize("limit", [3, 40])
    @pytest.mark.parametrize("dtype", [ir.Q8_0, ir.Q4_0], ids=str)
    def test_a_constant_pool_is_read_as_planes(self, dtype, limit):
        batch = PagedBatch(((37, 3),), 64, 64, dtype, dtype)
        inputs = batch.inputs()
        stored = (np.nan_to_num(pool) for pool in batch.pools(inputs).values())
        pools = [ir.constant(ir.Weight("w", dtype, x.shape, dtype.encode(x))) for x in stored]
        graph = batch._attend(limit, inputs["table"].shape, pools)
        del inputs["k"], inputs["v"]
        expected = ir.evaluate(graph, inputs)["out"]
        np.testing.assert_allclose(
            outputs_of(self.backend, graph, **inputs)["out"], expected, atol=1e-2
        )

    def assert_same_bits(self, weight):
        table, rows = ir.constant(weight), ir.constant(range(weight.shape[0]))
        graph = ir.Graph({"cast": ir.cast(table, dtype=ir.F32), "gather": ir.gather(table, rows)})
        for actual in outputs_of(self.backend, graph).values():
            np.testing.assert_array_equal(actual.view("u4"), gguf_values(weight).view("u4"))

    @pytest.mark.parametrize("dtype", [ir.Q4_K, ir.IQ1_M], ids=str)
    def test_a_state_that_nothing_can_write_is_zeros(self, dtype):
        w, x = ir.state("w", [3, 256], dtype), ir.constant(np.ones((20, 256)))
        found = outputs_of(
            self.backend, ir.Graph({"w": ir.cast(w, dtype=ir.F32), "y": ir.matmul(x, w)})
        )
        assert not found["w"].any() and not found["y"].any()


class ForkChecks:
    """For a backend whose driver would hang in a child."""

    backend: str

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_a_forked_child_is_told_to_spawn(self):
        graph = ir.Graph({"y": ir.input("x", [1]) + 1})
        with runtime.compile(graph, self.backend) as run:
            if not (child := os.fork()):
                status = 1
                try:
                    signal.alarm(20)
                    with pytest.raises(ferrule.FerruleError, match="fork"):
                        run(x=[1])
                    with pytest.raises(ferrule.BackendError, match="spawn"):
                        runtime.compile(graph, self.backend)
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
            assert run(x=[1])["y"] == 2


class TraceChecks:
    backend: str
    prompt_attention = "attention"

    def test_a_trace_has_each_launch(self, tmp_path):
        path, trace = write_llama(tmp_path / "model.gguf"), tmp_path / "trace.json"
        command = "explain", path, "--backend", self.backend, "--trace", trace
        subprocess.run([sys.executable, "-m", "ferrule", *command], check=True)
        events = json.loads(trace.read_bytes())["traceEvents"]
        hot = "matvec", "tiled", "attention", self.prompt_attention
        for kernel in (*hot, "join_splits", "store_rows", "merge_piles"):
            assert sum(event.get("dur", 0) for event in events if event["name"] == kernel) > 0
