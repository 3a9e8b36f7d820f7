"""The part of a graph that one call of a function adds."""

import itertools
from collections.abc import Callable

from minigrad.backends.placement import device_scope
from minigrad.engine import Variable, Variables
from minigrad.engine.graph import creators, node_of, placeholder
from minigrad.functions.activation import identity

# Each is above the rank of every node that exists when it is taken.
_fresh_ranks = itertools.count(1 << 40, 1 << 40)


class Subgraph:
    """One call of `func`, and the part of its graph that depends on its arguments: that of higher rank.

    What this part reads from elsewhere, such as a link's parameters, is *captured*.
    """

    def __init__(self, func: Callable[..., Variables], xs: Variables) -> None:
        self.rank = next(_fresh_ranks)
        self.arguments = [self._alias(x) for x in xs]
        outputs = func(*self.arguments)
        # One node for outputs and arguments puts even an output that ignores the arguments in the subgraph.
        self.outputs: Variables = identity(*outputs, *self.arguments)[: len(outputs)]
        self.functions = creators(map(node_of, self.outputs), self.rank)
        read = dict.fromkeys(node for function in self.functions for node in function.inputs)
        captured = [node for node in read if node.rank < self.rank and node.requires_grad]
        with device_scope(self.outputs[0].array):
            self.captured = [placeholder(node, self.outputs[0].xp) for node in captured]

    def _alias(self, x: Variable) -> Variable:
        y = identity(x) if x.requires_grad else Variable(x.array)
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
