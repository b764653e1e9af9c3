"""The one primitive of control flow: a loop with a bound."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral

import numpy as np

from ferrule.ir.dtypes import I32, Array
from ferrule.ir.graph import Body, Graph, Renamed
from ferrule.ir.interpreter import run_nodes
from ferrule.ir.op import op, require
from ferrule.ir.ops.movement import reshape
from ferrule.ir.tensor import Input, Node, Tensor, TensorType


@op()
def scan(count: Tensor, *operands: Tensor, body: Body, limit: int) -> tuple[TensorType, ...]:
    """Runs `body` min(count, limit) times, and gives the last values that it carried.

    The body's parameters are the step number, then the operands. Its results replace the first
    operands for the next step; the other operands stay as they are.
    """
    require(count.dtype is I32 and count.type.nbytes == 4, "the count must be one i32")
    require(isinstance(limit, Integral) and 0 <= limit < 2**31, "the limit must be 0 to 2**31 - 1")
    carried = tuple(result.type for result in body.results)
    require(
        carried == tuple(operand.type for operand in operands[: len(carried)]),
        "the body's results must have the types of the values that they replace",
    )
    leaves = {*body.graph.inputs.values(), *body.graph.states.values()}
    require(leaves <= set(body.parameters), "the body may read only its parameters and constants")
    require(
        all(node.op.decompose is None for node in body.graph.nodes),
        "the body may hold only primitives",
    )
    require(all(map(_is_computed, body.results)), "the body must compute each of its results")
    return carried


def _is_computed(tensor: Tensor) -> bool:
    """Whether it has bytes of its own, so that carried values can be replaced in any order."""
    origin = tensor.origin
    return isinstance(origin, Node) and (origin.op is not reshape or _is_computed(origin.inputs[0]))


@scan.reference
def _(count: Array, *operands: Array, body: Body, limit: int) -> tuple[Array, ...]:
    carried, fixed = operands[: len(body.results)], operands[len(body.results) :]
    for index in range(min(count.item(), limit)):
        arguments = (np.array(index, np.int32), *carried, *fixed)
        carried = run_nodes(body.graph, dict(zip(body.parameters, arguments, strict=True)))
    return carried


def loop(
    step: Callable[..., Sequence[Tensor]], count: Tensor, *operands: Tensor, limit: int
) -> tuple[Tensor, ...]:
    """A `scan` whose body is the function `step(index, *operands)`."""
    types = (TensorType(I32, ()), *(operand.type for operand in operands))
    parameters = tuple(Tensor(type, Input(f"arg{i}")) for i, type in enumerate(types))
    results = {f"next{i + 1}": result for i, result in enumerate(step(*parameters))}
    body = Body(parameters, _private_copy(Graph(results)))
    return scan.apply((count, *operands), {"body": body, "limit": limit})


def _private_copy(graph: Graph) -> Graph:
    """A tensor has one place and one layout, so a body shares none with the graph around it."""
    own = {tensor: Tensor(tensor.type, tensor.origin) for tensor in graph.constants}

    def rule(node: Node, renamed: Renamed) -> dict[Tensor, Tensor]:
        copy = node.over([own.get(tensor) or renamed(tensor) for tensor in node.inputs])
        return dict(zip(node.outputs, copy.outputs, strict=True))

    return graph.rewrite(rule)
