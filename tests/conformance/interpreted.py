"""A backend that runs every op in NumPy, with a place to change each thing that it does."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ferrule import ir, plugin
from ferrule.ir.op import several
from ferrule.ir.tensor import OPS


class Buffer:
    def __init__(self, nbytes):
        self.bytes = np.zeros(nbytes, np.uint8)

    def write(self, offset, data):
        self.bytes[offset : offset + len(data)] = data

    def read(self, offset, data):
        data[:] = self.bytes[offset : offset + len(data)]


class Executable:
    def __init__(self, program, kernels):
        self.program, self.kernels = program, kernels

    def run(self, buffers, extents):
        names = [dim.name for dim in self.program.graph.dims]
        self.buffers, self.extents = buffers, dict(zip(names, extents, strict=True))
        try:
            with np.errstate(all="ignore"):
                for node in self.order():
                    results = several(self.compute(node, *map(self.load, node.inputs)))
                    for tensor, values in zip(node.outputs, results, strict=True):
                        self.store(tensor, np.asarray(values))
        except (IndexError, MemoryError) as error:
            raise plugin.InputError(str(error)) from None

    def order(self):
        return self.program.graph.nodes

    def stored(self, tensor):
        slot, nbytes = self.program.slots[tensor], tensor.dtype.nbytes(self.shape(tensor))
        return self.buffers[slot.buffer].bytes[slot.offset : slot.offset + nbytes]

    def shape(self, tensor):
        return tensor.type.resolve(self.extents)

    def load(self, tensor):
        if tensor in self.program.weights:
            return self.program.weights[tensor]
        return tensor.dtype.decode(self.stored(tensor).copy(), self.shape(tensor))

    def store(self, tensor, values):
        self.stored(tensor)[:] = tensor.dtype.encode(values)

    def compute(self, node, *arguments):
        """A fusion is made of the other kernels, so that it shares their faults."""

        def results(name, *arguments, inputs=node.inputs, **attrs):
            def reference(*arguments, **changes):
                return OPS[name].evaluate(*arguments, **{**attrs, **changes})

            kernel = self.kernels.get(name, lambda _, *arguments: reference(*arguments))
            result = kernel(Call(reference, inputs, attrs), *arguments)
            return tuple(np.asarray(x).astype(kind(x)) for x in several(result))

        def call(name, *arguments, **rest):
            (result,) = results(name, *arguments, **rest)
            return result

        def products(x, first):
            pairs = zip(arguments[first:], node.inputs[first:], strict=True)
            return tuple(call("matmul", x, w, inputs=(node.inputs[0], at)) for w, at in pairs)

        match node.op.name:
            case "norm_matmul":
                return products(call("rms_norm", *arguments[:2], **node.attrs), 2)
            case "norm_glu":
                normed = call("rms_norm", *arguments[:2], eps=node.attrs["eps"])
                return call("glu", *products(normed, 2), activation=node.attrs["activation"])
            case "expert_glu":
                halves = (
                    call("expert_matmul", *arguments[:2], w, inputs=(*node.inputs[:2], at))
                    for w, at in zip(arguments[2:], node.inputs[2:], strict=True)
                )
                return call("glu", *halves, **node.attrs)
            case "matmul_add":
                return call("add", arguments[1], *products(arguments[0], 2))
            case "rope_write":
                pool, x, slots, cos, sin = arguments
                return call("cache_write", pool, call("rope", x, cos, sin, **node.attrs), slots)
            case "delta_net" if "delta_net" not in self.kernels:
                return token_by_token(partial(results, "delta_net", **node.attrs), *arguments)
            case "attention" if (arguments[3] > 1 << 20).any():
                raise IndexError("a key position is out of range")
        return results(node.op.name, *arguments, **node.attrs)


def token_by_token(delta_net, pool, runs, positions, sources, targets, *inputs):
    """The state is rounded to float32 after each token, so it is the same wherever a run ends."""
    y, held = np.empty_like(inputs[2]), sources.copy()
    for t, run in enumerate(runs):
        batch = np.zeros(1, int), positions[[t]], held[[run]], targets[[run]]
        pool, y[[t]] = delta_net(pool, *batch, *(x[[t]] for x in inputs[:5]), *inputs[5:])
        held[run] = targets[run]
    return pool, y


def kind(result):
    return np.float32 if np.asarray(result).dtype.kind == "f" else np.int32


@dataclass
class Call:
    """What a kernel is given. Calling it gives the right result, or that of changed attributes."""

    reference: object
    inputs: tuple
    attrs: dict

    def __call__(self, *arguments, **changes):
        return self.reference(*arguments, **changes)


class Device:
    def __init__(self, backend):
        self.backend = backend

    def declines(self, node):
        if node.op.name not in OPS or node.attrs.keys() - attributes(node.op):
            return "it is unknown"
        return self.backend.declines(node)

    def allocate(self, nbytes):
        if nbytes > 1 << 32:
            raise plugin.OutOfMemoryError("That is too much.")
        return self.backend.buffer(nbytes)

    def upload(self, weight, matrix):
        return weight.values()

    def compile(self, program):
        return self.backend.executable(program, self.backend.kernels)

    def close(self):
        pass


def attributes(op):
    code = op.rule.__code__
    return set(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])


@dataclass
class Interpreted:
    kernels: dict = field(default_factory=dict)
    """Functions of a `Call` and the op's arrays, by the op's name."""
    declines: object = lambda node: None
    buffer: type = Buffer
    executable: type = Executable
    device: type = Device
    name = "interpreted"
    api_version = 1

    def devices(self):
        return [plugin.DeviceInfo(self.name, 0, "NumPy", 1 << 32, software=True)]

    def open(self, info, options):
        return self.device(self)


def primitives_only(node):
    if any(x.dtype is ir.Q4_1 for x in node.inputs):
        return "no q4_1"
    return "no kernel" if node.op.decompose or node.op is ir.top_k else None
