"""Drives one device as the scheduler does, but with no host to fall back on and with every byte
of its buffers in view."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.compiler.decompose import decode_weight, decompose
from ferrule.compiler.fuse import fuse
from ferrule.compiler.memory import plan_memory
from ferrule.compiler.prune import prune_rows
from ferrule.conformance.case import Mismatch, Unsupported
from ferrule.conformance.target import Target
from ferrule.ir import Array, Graph, Tensor, reshape
from ferrule.plugin import Buffer, Executable, Program
from ferrule.scheduler.residence import Residence

NAN = 0x7FC1_7FC1
"""What unwritten memory holds: a NaN as a float32 or two halves, and a huge index."""
LARGE = 0x6B1D_6B1D
"""Another filling, for what a NaN would hide: `max` may ignore one."""

_GUARD_BYTES = 1024


@dataclass(frozen=True)
class Compiled:
    program: Program
    executable: Executable
    arena_bytes: int

    def extents(self, inputs: Mapping[str, Array], pools: Mapping[str, int]) -> dict[str, int]:
        """The length of each `Dim`, in the order that `Executable.run` takes them."""
        graph = self.program.graph
        given = {x.type.dim: len(inputs[name]) for name, x in graph.inputs.items() if x.type.dim}
        return {d.name: given.get(d, pools.get(d.name, d.limit)) for d in graph.dims}


class Rig:
    """Programs that share weights, pools and an arena."""

    def __init__(self, target: Target, deterministic: bool = False) -> None:
        self.device = target.device(deterministic)
        self.pool_extents: dict[str, int] = {}
        self._target = target
        self._residence = Residence(target.info, self.device)
        self._arena_bytes = 0
        self._arena: Buffer | None = None
        self._pools: dict[str, tuple[Buffer, int]] = {}
        self._bindings: dict[tuple[str, ...], tuple[Buffer, ...]] = {}

    def compile(self, graph: Graph, optimize: bool = False) -> Compiled:
        """Without `optimize`, the device is given the very nodes of `graph`, if it takes them."""
        declines = self._residence.declines
        if optimize:
            graph = fuse(prune_rows(graph), lambda node: not declines(node))
        graph = decompose(
            graph,
            declines,
            decode_weight,
            lambda node, why: self._target.decomposed.append(f"{node.op.name}: {why}"),
        )
        for node in graph.nodes:
            if (why := declines(node)) is not None:
                raise Unsupported(f"{node.op.name}: {why}")
        memory = plan_memory(graph)
        program = Program(graph, memory.slots, self._residence.upload(graph))
        if self._arena_bytes < memory.arena_bytes + _GUARD_BYTES:
            self._arena_bytes = memory.arena_bytes + _GUARD_BYTES
            self.replace_arena()
        return Compiled(program, self.device.compile(program), memory.arena_bytes)

    @property
    def arena(self) -> Buffer:
        assert self._arena is not None
        return self._arena

    def replace_arena(self) -> None:
        self._bindings.clear()
        self._arena = self.device.allocate(self._arena_bytes)

    def replace_pool(self, name: str, contents: Array) -> None:
        """Gives a state a new buffer, which holds these bytes."""
        self._bindings.clear()
        buffer = self.device.allocate(len(contents) + _GUARD_BYTES)
        buffer.write(0, np.concatenate([contents, _filled(_GUARD_BYTES, NAN)]))
        self._pools[name] = buffer, len(contents)

    def write_pool(self, name: str, contents: Array) -> None:
        self._pools[name][0].write(0, contents)

    def read_pool(self, name: str) -> Array:
        buffer, nbytes = self._pools[name]
        contents = read(buffer, 0, nbytes + _GUARD_BYTES)
        if (contents[nbytes:] != _filled(_GUARD_BYTES, NAN)).any():
            raise Mismatch(f"It wrote past the end of the state {name}.")
        return contents[:nbytes]

    def buffers(self, compiled: Compiled) -> Sequence[Buffer]:
        """The same object until one of them is replaced, as the contract promises."""
        states = tuple(compiled.program.graph.states)
        if states not in self._bindings:
            self._bindings[states] = (self.arena, *(self._pools[name][0] for name in states))
        return self._bindings[states]

    def feed(self, compiled: Compiled, inputs: Mapping[str, Array]) -> list[int]:
        """Writes the inputs to their slots, and gives the run's extents."""
        for name, tensor in compiled.program.graph.inputs.items():
            if inputs[name].size:
                self.arena.write(compiled.program.slots[tensor].offset, as_bytes(inputs[name]))
        return list(compiled.extents(inputs, self.pool_extents).values())

    def launch(self, compiled: Compiled, inputs: Mapping[str, Array]) -> None:
        """Starts a run, and neither waits for it nor checks anything."""
        compiled.executable.run(self.buffers(compiled), self.feed(compiled, inputs))

    def outputs(self, compiled: Compiled, inputs: Mapping[str, Array]) -> dict[str, Array]:
        extents, outputs = compiled.extents(inputs, self.pool_extents), {}
        for name, tensor in compiled.program.graph.outputs.items():
            shape, offset = tensor.type.resolve(extents), compiled.program.slots[tensor].offset
            data = read(self.arena, offset, tensor.dtype.nbytes(shape))
            outputs[name] = tensor.dtype.decode(data, shape)
        return outputs

    def run(
        self, compiled: Compiled, inputs: Mapping[str, Array], filling: int = NAN
    ) -> dict[str, Array]:
        """Runs in an arena of `filling`, of which only the slots of results may change."""
        program = compiled.program
        expected = _filled(compiled.arena_bytes + _GUARD_BYTES, filling)
        self.arena.write(0, expected.copy())
        self.launch(compiled, inputs)
        outputs = self.outputs(compiled, inputs)
        for name, tensor in program.graph.inputs.items():
            expected[program.slots[tensor].offset :][: inputs[name].nbytes] = as_bytes(inputs[name])
        changed = read(self.arena, 0, len(expected)) != expected
        for tensor in _written(program, program.graph):
            if program.slots[tensor].buffer == 0:
                changed[program.slots[tensor].offset :][: tensor.type.nbytes] = False
        if changed.any():
            raise Mismatch(_trespass(program, int(changed.argmax())))
        return outputs


def read(buffer: Buffer, offset: int, nbytes: int) -> Array:
    data = np.full(nbytes, 0xFF, np.uint8)  # NaN, should the read leave it alone.
    if nbytes:
        buffer.read(offset, data)
    return data


def as_bytes(array: Array) -> Array:
    return np.frombuffer(bytearray(array.tobytes()), np.uint8)


def _filled(nbytes: int, word: int) -> Array:
    return np.full(nbytes // 4, word, np.uint32).view(np.uint8)


def _written(program: Program, graph: Graph) -> Iterator[Tensor]:
    for node in graph.nodes:
        if node.op is not reshape or node.inputs[0] not in program.slots:
            yield from node.outputs
        if body := node.attrs.get("body"):
            yield body.parameters[0]
            yield from _written(program, body.graph)


def _trespass(program: Program, byte: int) -> str:
    for name, tensor in program.graph.inputs.items():
        if 0 <= byte - program.slots[tensor].offset < tensor.type.nbytes:
            return f"It overwrote the input {name}: {tensor}."
    return f"It wrote byte {byte} of the arena, which is outside the slots of its results."
