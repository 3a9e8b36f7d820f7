"""Reading and rewiring a graph, for the few ops that must."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

from minigrad.backends.devices import Array
from minigrad.backends.placement import device_scope
from minigrad.engine.function import FunctionNode, Variables
from minigrad.engine.variable import Variable, VariableNode, ops, stand_in

# Each is above the rank of every node that exists when it is taken.
_fresh_ranks = itertools.count(1 << 40, 1 << 40)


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


def apply_in_place(function: FunctionNode, x: Variable) -> None:
    """Make `x` the output of `function`, whose input takes its old place in the graph."""
    before = stand_in(x._node, x.array)
    (after,) = function.apply((before,))
    before._node.variable, after._node.variable = weakref.ref(before), weakref.ref(x)
    x._node, x._array = after._node, after.array


class Section:
    """One call of `func`, and the part of its graph that depends on its arguments: that of higher rank.

    What this part reads from elsewhere, such as a link's parameters, is *captured*.
    """

    def __init__(self, func: Callable[..., Variables], xs: Variables) -> None:
        self.rank = next(_fresh_ranks)
        self.arguments = [self._alias(x) for x in xs]
        outputs = func(*self.arguments)
        # With the arguments beside them, even outputs that ignore those lie in the section.
        self.outputs: Variables = ops.identity(*outputs, *self.arguments)[: len(outputs)]
        self.functions = creators(map(node_of, self.outputs), self.rank)
        read = dict.fromkeys(node for function in self.functions for node in function.inputs)
        captured = [node for node in read if node.rank < self.rank and node.requires_grad]
        # A node holds no values, and none are needed: only a shape and a dtype.
        xp = self.outputs[0].xp
        with device_scope(self.outputs[0].array):
            self.captured = [stand_in(n, xp.broadcast_to(xp.empty((), n.dtype), n.shape)) for n in captured]

    def _alias(self, x: Variable) -> Variable:
        y = ops.identity(x) if x.requires_grad else Variable(x.array)
        y._node.rank = self.rank
        return y

    def sources(self) -> list[Variable]:
        """The arguments, then an alias put in place of each captured node.

        One captured node may descend from another, and a gradient in the aliases counts no path twice.
        """
        aliases = {x._node: self._alias(x) for x in self.captured}
        for function in self.functions:
            function.inputs = tuple(aliases[x]._node if x in aliases else x for x in function.inputs)
        return [*self.arguments, *aliases.values()]
