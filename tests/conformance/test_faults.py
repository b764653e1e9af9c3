"""The suite bites: each planted fault fails a case of the default selection."""

from itertools import pairwise
from typing import ClassVar

import numpy as np
import pytest

from ferrule import ir, plugin
from ferrule.conformance.suite import select
from ferrule.conformance.target import Target
from tests.conformance.interpreted import Buffer, Device, Executable, Interpreted
from tests.conformance.test_tolerances import chunked_delta_net


def half(x):
    return x.astype(np.float16).astype(np.float32)


def in_steps(x, levels):
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / levels
    return (np.rint(blocks / np.where(step, step, 1)) * step).reshape(x.shape)


def dropped_tail(call, x, w):
    whole = x.shape[-1] // 8 * 8 or x.shape[-1]
    return call(x[..., :whole], w[..., :whole])


def dropped_last_block(call, x, w):
    long = call.inputs[1].dtype.quantized and x.shape[-1] > 2048
    return call(x[..., :-32], w[..., :-32]) if long else call(x, w)


def missing_tile(call, x, w):
    result = call(x, w)
    result[128:] = 0
    return result


def four_bit_activations(call, x, w):
    return call(in_steps(x, 7) if call.inputs[1].dtype.quantized else x, w)


def int8_against_f16(call, x, w):
    return call(
        in_steps(x, 127) if call.inputs[1].dtype is ir.F16 and not x.shape[-1] % 32 else x, w
    )


def by_batch_size(call, x, w):
    """Right to the last bit or so, but not the same bit."""
    result = call(x, w).astype(np.float32)
    return np.nextafter(result, np.float32(np.inf)) if len(x) > 16 else result


def racing(call, x, rng=np.random.default_rng(0), **_):  # noqa: B008
    result = call(x)
    return result if x.dtype.kind == "i" else result * np.float32(1 + rng.integers(2) * 2.0**-23)


def one_key_short(call, q, sequences, positions, ends, *cache):
    return call(q, sequences, positions, np.where(ends > 128, ends - 1, ends), *cache)


def interleaved_groups(call, q, *rest):
    order = np.arange(q.shape[1]).reshape(-1, rest[-1].shape[1]).T.reshape(-1)
    return call(q[:, order], *rest)[:, np.argsort(order)]


def masked_by_product(call, *arguments):
    return call(*arguments) + 0 * arguments[-1].sum()


def unshifted_softmax(call, q, *rest):
    top = np.abs(q).max(initial=0) * np.nanmax(np.abs(rest[-2])) * call.attrs["scale"]
    return call(q, *rest) * (np.nan if top > 88 else 1)


def clears_the_page(call, pool, x, slots):
    pool = pool.copy()
    pool[slots // pool.shape[2]] = 0
    return call(pool, x, slots)


def toward_zero(call, pool, x, slots):
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / 8
    return call(pool, (np.trunc(blocks / step) * step).reshape(x.shape), slots)


def taps_together(call, x):
    _, down, across, _ = call(x).shape
    return call(x, dilation=(1, 1))[:, :down, :across]


def largest_from_zero(call, x):
    return call(x).clip(0 if call.attrs["mode"] == "max" else -np.inf)


def first_256_experts(call, logits, *bias):
    return call(logits[:, :256], *(x[:256] for x in bias))


def last_of_equal_experts(call, logits, *bias):
    ids, weights = call(logits[:, ::-1], *(x[::-1] for x in bias))
    return logits.shape[1] - 1 - ids, weights


def biased_weights(call, logits, *bias):
    ids, weights = call(logits, *bias)
    return ids, weights + (bias[0][ids] if bias else 0)


def one_slot_for_an_expert(call, x, ids, weights, w):
    return call(x, ids, np.where(np.diff(ids, prepend=-1), weights, 0), w)


def bounded_groups(call, x, ids, w):
    """An expert has room for as many rows as there are tokens."""
    rank = np.tril(ids.reshape(-1, 1) == ids.reshape(-1)).sum(1).reshape(*ids.shape, 1)
    return np.where(rank > len(x), 0, call(x, ids, w))


def reset_by_product(call, pool, runs, positions, sources, *rest):
    after, y = call(pool, runs, positions, sources, *rest)
    stale = np.isnan(pool[sources[runs]]).any(axis=tuple(range(1, pool.ndim))) & (positions == 0)
    y[stale] = np.nan
    return after, y


def runs_at_once(call, pool, runs, positions, sources, targets, *rest):
    """Every run reads its source before any has written its target."""
    after, y = call(
        np.concatenate([pool, pool]), runs, positions, sources + len(pool), targets, *rest
    )
    return after[: len(pool)], y


def state_in_halves(call, pool, *rest):
    return call(pool, *rest)[0], call(half(pool), *rest)[1]


def sink_for_each_split(call, q, sequences, positions, ends, *rest):
    return call(
        q, sequences, positions, ends, *rest[:-1], rest[-1] + np.log(2) * (ends > 1024).any()
    )


def exact_gelu(call, gate, up):
    if call.attrs["activation"] == "gelu":
        return call(gate, gate * up, activation="normal")
    return call(gate, up)


class WrongCodebook(Device):
    def upload(self, weight, matrix):
        values = weight.values()
        if weight.dtype is not ir.IQ4_NL or not matrix:
            return values
        blocks = values.reshape(-1, 32)
        scales = weight.data.reshape(-1, 18)[:, :2].copy().view(np.float16).astype(np.float32)
        return np.where(blocks == 13 * scales, 15 * scales, blocks).reshape(values.shape)


class IgnoresAttributes(Device):
    def declines(self, node):
        return None if node.op is ir.attention else super().declines(node)


class UntypedFailure(Device):
    def allocate(self, nbytes):
        if nbytes > 1 << 32:
            raise plugin.BackendError("That is too much.")
        return super().allocate(nbytes)


class ClosesOnce(Device):
    def close(self):
        del self.backend


class Recycled(Buffer):
    free: ClassVar = {}

    def __init__(self, nbytes):
        self.bytes = self.free.pop(nbytes, np.zeros(nbytes, np.uint8))

    def __del__(self):
        self.free[len(self.bytes)] = self.bytes


class WholeWords(Buffer):
    def write(self, offset, data):
        super().write(offset, np.pad(data, (0, -len(data) % 4))[: len(self.bytes) - offset])


class CopiesLate(Buffer):
    pending = ()

    def write(self, offset, data):
        self.pending = (*self.pending, (offset, data))

    def read(self, offset, data):
        for write in self.pending:
            super().write(*write)
        self.pending = ()
        super().read(offset, data)


class StaleState(Executable):
    def load(self, tensor):
        seen = vars(self).setdefault("seen", {})
        values = super().load(tensor)
        return seen.setdefault(tensor, values) if tensor.pool else values


class StaleBuffers(Executable):
    def run(self, buffers, extents):
        super().run(getattr(self, "buffers", buffers), extents)


class StaleExtents(Executable):
    def shape(self, tensor):
        return tensor.type.resolve(vars(self).setdefault("first", self.extents))


class UpdatesEarly(Executable):
    """Moves each update ahead of a read of the old version, as a missing barrier lets it."""

    def order(self):
        nodes = list(super().order())
        for i, (read, update) in enumerate(pairwise(super().order())):
            if update.op.updates and read.op is ir.gather and read.inputs[0].pool:
                nodes[i : i + 2] = update, read
        return nodes


class Overruns(Executable):
    def store(self, tensor, values):
        super().store(tensor, values)
        slot = self.program.slots[tensor]
        self.buffers[slot.buffer].bytes[slot.offset + values.nbytes :][: -values.nbytes % 16] = 0


class UncheckedIndex(Executable):
    """Reports an index that is one too large, but only after storing through it."""

    def compute(self, node, *arguments):
        if node.op is ir.gather and (arguments[1] == len(arguments[0])).any():
            self.buffers[1].bytes[arguments[0].nbytes :][:4] = 0
        return super().compute(node, *arguments)


class ClobbersInput(Executable):
    def store(self, tensor, values):
        super().store(tensor, values)
        self.stored(tensor.origin.inputs[0])[:] = 0


class Accumulates(Executable):
    """Counts on its output being zeros."""

    def store(self, tensor, values):
        super().store(tensor, self.load(tensor) + values)


class SkipsZeros(Executable):
    def store(self, tensor, values):
        super().store(tensor, np.where(values == 0, self.load(tensor), values))


class ProfilesTwice(Executable):
    def profile(self, buffers, extents):
        for _ in range(2):
            self.run(buffers, extents)
        return [plugin.KernelTime("all", self.program.graph.nodes[0], 0, 1e-3)]


def kernel(name, function):
    return Interpreted({name: function})


FAULTS = {
    "dropped tail": (kernel("matmul", dropped_tail), "op/matmul/"),
    "dropped block of a long row": (kernel("matmul", dropped_last_block), "op/matmul/q"),
    "all-zero tile": (kernel("matmul", missing_tile), "op/matmul_add/"),
    "f32 through f16": (kernel("matmul", lambda call, x, w: call(half(x), w)), "op/matmul/f32"),
    "f16 through int8": (kernel("matmul", int8_against_f16), "op/matmul/f16"),
    "coarse activations": (kernel("matmul", four_bit_activations), "op/matmul/q"),
    "one codebook entry": (Interpreted(device=WrongCodebook), "op/matmul/.*iq4_nl"),
    "bits by batch size": (kernel("matmul", by_batch_size), "contract/deterministic"),
    "race": (kernel("reduce_sum", racing), "op/reduce_sum/"),
    "mask off by one": (kernel("attention", one_key_short), "op/attention/f16-q8_0"),
    "window off by one": (
        kernel(
            "attention", lambda call, *x: call(*x, window=(w := call.attrs["window"]) and w + 1)
        ),
        "op/attention/window64",
    ),
    "always causal": (
        kernel("attention", lambda call, q, s, at, _, *cache: call(q, s, at, at + 1, *cache)),
        "op/attention/span",
    ),
    "wrong KV head": (kernel("attention", interleaved_groups), "op/attention/"),
    "reads unseen slots": (kernel("attention", masked_by_product), "op/attention/"),
    "softmax overflows": (kernel("attention", unshifted_softmax), "op/attention/large"),
    "wrong rope pairing": (kernel("rope", lambda call, *x: call(*x, adjacent=True)), "op/rope/"),
    "rope offset ignored": (kernel("rope", lambda call, *x: call(*x, offset=0)), "op/rope_write/"),
    "fixed eps": (kernel("rms_norm", lambda call, *x: call(*x, eps=1e-5)), "op/norm_glu/q4_0"),
    "gate and up swapped": (kernel("glu", lambda call, a, b: call(b, a)), "model/llama/q4_k"),
    "maximum from zero": (kernel("reduce_max", lambda call, x: call(x).clip(0)), "op/reduce_max/"),
    "last of equals": (
        kernel("top_k", lambda call, x: x.shape[-1] - 1 - call(x[..., ::-1])),
        "op/top_k/",
    ),
    "division toward zero": (
        kernel("div", lambda _, a, b: np.where(b, a / b, 0).astype(a.dtype)),
        "op/div/i32",
    ),
    "loop limit ignored": (kernel("scan", lambda call, *x: call(*x, limit=1000)), "op/scan/"),
    "neighbours in the cache": (kernel("cache_write", clears_the_page), "op/cache_write/"),
    "q4_0 toward zero": (kernel("cache_write", toward_zero), "op/cache_write/q4_0"),
    "another GELU": (kernel("glu", exact_gelu), "op/norm_glu/gelu"),
    "sink counted twice": (kernel("sink_attention", sink_for_each_split), "op/sink_attention/long"),
    "experts past 256": (kernel("route", first_256_experts), "op/route/.*288"),
    "last of equal experts": (kernel("route", last_of_equal_experts), "op/route/"),
    "bias in the weights": (kernel("route", biased_weights), "op/route/"),
    "repeated expert dropped": (kernel("expert_sum", one_slot_for_an_expert), "op/expert_sum/q"),
    "crowded expert": (kernel("expert_matmul", bounded_groups), "op/expert_matmul/q"),
    "stale state times zero": (kernel("delta_net", reset_by_product), "op/delta_net/.*limit1$"),
    "chained runs at once": (kernel("causal_conv", runs_at_once), "op/causal_conv/"),
    "state through f16": (kernel("delta_net", state_in_halves), "op/delta_net/2x128"),
    "bits by where a run is cut": (
        kernel("delta_net", chunked_delta_net),
        "contract/deterministic/delta_net",
    ),
    "dilation ignored": (kernel("im2col", taps_together), "op/im2col/"),
    "windows mirrored": (kernel("col2im", lambda call, x: call(x[..., ::-1])), "op/col2im/"),
    "pooled from zero": (kernel("pool", largest_from_zero), "op/pool/"),
    "no antialiasing": (
        kernel("interpolate", lambda call, x: call(x, antialias=False)),
        "op/interpolate/down",
    ),
    "stale state": (Interpreted(executable=StaleState), "contract/run"),
    "stale buffers": (Interpreted(executable=StaleBuffers), "contract/run"),
    "stale extents": (Interpreted(executable=StaleExtents), "contract/run"),
    "update before a read": (Interpreted(executable=UpdatesEarly), "graph/"),
    "write past a slot": (Interpreted(executable=Overruns), "op/exp/"),
    "write past a state": (Interpreted(executable=UncheckedIndex), "contract/run"),
    "clobbered input": (Interpreted(executable=ClobbersInput), "op/sqrt/"),
    "output not cleared": (Interpreted(executable=Accumulates), "op/matmul/"),
    "zeros not written": (Interpreted(executable=SkipsZeros), "op/attention/blind"),
    "profile runs twice": (Interpreted(executable=ProfilesTwice), "contract/run"),
    "dirty allocation": (Interpreted(buffer=Recycled), "contract/buffer"),
    "unaligned write": (Interpreted(buffer=WholeWords), "contract/buffer"),
    "data copied late": (Interpreted(buffer=CopiesLate), "contract/buffer"),
    "untyped allocation failure": (Interpreted(device=UntypedFailure), "contract/buffer"),
    "attribute ignored": (Interpreted(device=IgnoresAttributes), "contract/device"),
    "second close raises": (Interpreted(device=ClosesOnce), "contract/device"),
}
"""Each with the cases that must catch it, which spares running the others."""

RAISING = {"untyped allocation failure": "BackendError", "second close raises": "AttributeError"}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_selection_catches(fault):
    backend, names = FAULTS[fault]
    with Target(backend) as faulty, Target(Interpreted()) as sound:
        results = ((case, faulty.run(case)) for case in select(match=names) if case.default)
        case, result = next(((c, r) for c, r in results if r.outcome == "failed"), (None, None))
        assert case, "No case failed."
        assert sound.run(case).outcome == "passed"
    # A fault that merely crashed here would prove nothing about the checks.
    assert result.detail.partition(" at ")[0].endswith("Error") == (fault in RAISING), result.detail
    assert result.detail.startswith(RAISING.get(fault, ""))
