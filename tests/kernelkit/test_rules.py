"""Which rule takes a node, what it launches, and what is said of its mistakes."""

import contextlib

import pytest

from ferrule import BackendError, ir
from ferrule.kernelkit import KernelDevice, Rule, Size, portable_kernels
from ferrule.plugin import DeviceInfo, DeviceOptions
from ferrule.scheduler import CompiledGraph
from tests.plugin.fakes import schedule

X = ir.input("x", [100])
GRAPH = ir.Graph({"y": ir.exp(X)})
UNARY = portable_kernels()["unary"]


class Idle(contextlib.nullcontext):
    """A stream, its memory, its recordings and its backend, which only take notes."""

    name, api_version, threads = "idle", 1, 32
    up = down = memoryview(bytearray(2 << 20))

    def __init__(self, **rules):
        super().__init__()
        self.rules, self.sizes = rules, []

    def devices(self):
        return [DeviceInfo("idle", 0, "Idle", 1 << 30)]

    def open(self, info, options):
        return KernelDevice(self, self.rules, options)

    def allocate(self, nbytes):
        return Idle()

    def record(self, segment, find, table):
        self.launches = segment.launches
        return self

    def resize(self, extents):
        self.sizes.append(list(extents))

    upload = download = replay = wait = close = lambda *_: None


def launches(rule):
    idle = Idle(exp=rule)
    with CompiledGraph(GRAPH, schedule(idle, strict=True)) as run:
        run(x=[0] * 100)
    return idle.launches


def test_the_portable_rule_takes_what_a_tuned_one_declines():
    (launch,) = launches(Rule(pytest.fail, declines=lambda node: "not this one"))
    assert launch.kernel is UNARY
    (node,) = ir.Graph({"y": ir.reduce_sum(X, axis=0)}).nodes
    assert Idle(reduce_sum=Rule(pytest.fail)).open(None, DeviceOptions()).declines(node) is None


def test_without_a_portable_rule_the_tuned_ones_reason_stands():
    device = Idle(attention=Rule(pytest.fail, declines=lambda node: "no")).open(0, DeviceOptions())
    assert device.declines(ir.Node(ir.attention, (), {}, ())) == "no"
    assert "attribute scale" in device.declines(ir.Node(ir.attention, (), {"scale": 1}, ()))


def test_each_counts_groups_of_the_threads_that_it_is_given():
    def lower(kit, node):
        kit.each(UNARY, 100, x=node.inputs[0], y=node.outputs[0], op=6, threads=8)

    (launch,) = launches(Rule(lower))
    assert (launch.groups.limit, launch.threads, launch.arguments[2:]) == (13, 8, (6, 0, 100))


def test_a_recording_is_resized_only_when_its_extents_change():
    idle, graph = Idle(), ir.Graph({"y": ir.exp(ir.input("x", [ir.Dim("n", 9)]))})
    with CompiledGraph(graph, schedule(idle, strict=True)) as run:
        for length in (2, 2, 5, 5, 2):
            run(x=[0] * length)
    assert idle.sizes == [[2], [5], [2]]


@pytest.mark.parametrize(
    ("name", "message"), [("mat_mul", "no op. Did you mean matmul"), ("scan", "only kernelkit")]
)
def test_a_rule_that_would_never_be_used_is_refused(name, message):
    with pytest.raises(BackendError, match=message):
        KernelDevice(Idle(), {name: Rule(pytest.fail)}, DeviceOptions())


@pytest.mark.parametrize("changes", [{"threads": 8}, {"threads": 48}, {"up": memoryview(b"1")}])
def test_a_stream_that_is_too_small_is_refused(changes):
    vars(idle := Idle()).update(changes)
    with pytest.raises(BackendError, match=f"stream's `{next(iter(changes))}`"):
        idle.open(None, DeviceOptions())


@pytest.mark.parametrize(
    ("count", "changes", "message"),
    [
        (100, {"count": 5}, "passes `count` itself"),
        (100, {"op": ..., "code": 6}, "unary takes x, y, op, count.*not given op.*not take code"),
        (100, {"x": 0}, "takes a tensor or a View as x, and got int"),
        (100, {"op": 0.5}, "takes an integer as op, and got float"),
        (100, {"op": Size.of(6)}, "takes an integer as op, and got Size"),
        (100, {"threads": 0}, "positive integer, not 0"),
        (Size.of(100).tiles(4), {}, "counts tiles"),
    ],
)
def test_a_mistake_in_a_launch_is_named(count, changes, message):
    def lower(kit, node):
        given = {"x": node.inputs[0], "y": node.outputs[0], "op": 6} | changes
        kit.each(UNARY, count, **{name: x for name, x in given.items() if x is not ...})

    with pytest.raises(BackendError, match=message):
        launches(Rule(lower))


def test_a_size_follows_one_length():
    with pytest.raises(BackendError, match="one run-time length"):
        Size.of(ir.Dim("a", 2), ir.Dim("b", 3))
