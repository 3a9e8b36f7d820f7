"""Reading a graph, for the few ops that must."""

import itertools
from collections.abc import Iterable, Iterator

from minigrad.backends.devices import Array
from minigrad.engine.function import FunctionNode
from minigrad.engine.variable import Variable, VariableNode


def node_of(x: Variable) -> VariableNode:
    return x._node


def creators(nodes: Iterable[VariableNode], above: int = -1) -> dict[FunctionNode, None]:
    """The functions that these nodes were computed by, as far back as nodes have a rank `above` that."""
    stack, found = list(nodes), dict[FunctionNode, None]()
    while stack:
        node = stack.pop()
        if node.rank > above and node.creator is not None and node.creator not in found:
            found[node.creator] = None
            stack.extend(node.creator.inputs)
    return found


def retained_arrays(function: FunctionNode) -> Iterator[Array]:
    return itertools.chain(function._input_arrays, function._output_arrays)
