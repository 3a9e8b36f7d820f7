"""Functions that inspect a graph."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from minigrad.backends.devices import Array
from minigrad.engine.function import FunctionNode
from minigrad.engine.variable import Variable, VariableNode, variable_at


def node_of(x: Variable) -> VariableNode:
    return x._node


def placeholder(node: VariableNode, xp: Any) -> Variable:
    """A Variable at `node` with its shape and dtype, whose values must not be read."""
    return variable_at(node, xp.broadcast_to(xp.empty((), node.dtype), node.shape))


def creators(nodes: Iterable[VariableNode], above: int = -1) -> dict[FunctionNode, None]:
    """The functions that computed these nodes, directly or not. The search stops at rank `above`."""
    stack, found = list(nodes), dict[FunctionNode, None]()
    while stack:
        node = stack.pop()
        if node.rank > above and node.creator is not None and node.creator not in found:
            found[node.creator] = None
            stack.extend(node.creator.inputs)
    return found


def retained_arrays(function: FunctionNode) -> Iterator[Array]:
    return itertools.chain(function._input_arrays, function._output_arrays)
