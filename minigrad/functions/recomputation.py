"""Trading time for memory: a stretch of the graph is dropped, and built again by the backward.

A function may use Variables besides its arguments, such as a link's parameters. So it is run with a graph,
in which ranks tell what was computed from the arguments. What that part reads from elsewhere is *captured*,
and becomes a further input of the one node that replaces it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from minigrad._errors import bad_type, bad_value
from minigrad.backends.placement import beside
from minigrad.backprop import grad
from minigrad.configuration import config, force_backprop_mode, using_config
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions._arguments import on_device, variable
from minigrad.functions.activation import Identity
from minigrad.functions.noise.ops import taped
from minigrad.variable import Tensor, Variable, VariableNode

# Each is above the rank of every node that exists when it is taken.
_fresh_ranks = itertools.count(1 << 40, 1 << 40)


class _Trace:
    """One call of `func`, and the part of its graph that depends on its arguments."""

    def __init__(self, func: Callable[..., Any], xs: Variables) -> None:
        self.rank = next(_fresh_ranks)
        self.arguments = [self.alias(x) for x in xs]
        outputs = _outputs(func(*self.arguments))
        # With the arguments beside them, even outputs that ignore those lie in the traced part.
        self.outputs = Identity().apply((*outputs, *self.arguments))[: len(outputs)]

        self.functions: dict[FunctionNode, None] = {}
        captured: dict[VariableNode, None] = {}
        nodes = [y._node for y in self.outputs]
        while nodes:
            node = nodes.pop()
            if node.rank < self.rank and node.requires_grad:
                captured[node] = None
            elif node.rank > self.rank and node.creator is not None and node.creator not in self.functions:
                self.functions[node.creator] = None
                nodes.extend(node.creator.inputs)
        self.captured = [self._stand_in(node) for node in captured]

    def alias(self, x: Variable) -> Variable:
        (y,) = Identity().apply((x,)) if x.requires_grad else (Variable(x.array),)
        y._node.rank = self.rank
        return y

    def _stand_in(self, node: VariableNode) -> Variable:
        """A node holds no values, and none are needed: only a shape and a dtype."""
        xp = self.outputs[0].xp
        with beside(self.outputs[0].array):
            return Variable._at(node, xp.broadcast_to(xp.empty((), node.dtype), node.shape))

    def sources(self) -> list[Variable]:
        """The arguments, then an alias put in place of each captured node.

        One captured node may descend from another, and a gradient in the aliases counts no path twice.
        """
        aliases = {x._node: self.alias(x) for x in self.captured}
        for function in self.functions:
            function.inputs = tuple(aliases[x]._node if x in aliases else x for x in function.inputs)
        return [*self.arguments, *aliases.values()]


class Forget(FunctionNode):
    def __init__(self, func: Callable[..., Any], count: int, results: Arrays, draws: list[Any]) -> None:
        self.func, self.count, self.results, self.draws = func, count, results, draws

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(range(self.count))
        results, self.results = self.results, ()
        return results

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        with force_backprop_mode(), using_config("in_recomputing", True), taped(self.draws, replay=True):
            trace = _Trace(self.func, self.get_retained_inputs())
            sources = trace.sources()
        if [x.shape for x in sources] != [x.shape for x in self.inputs] or len(trace.outputs) != len(grads):
            raise bad_value("forget", "func", "do the same at every call", "another graph the second time")
        outputs, seeds = zip(*((y, g) for y, g in zip(trace.outputs, grads) if g is not None))
        wanted = [sources[i] for i in indexes]
        return grad(outputs, wanted, seeds, enable_double_backprop=config.enable_backprop)


@on_device("xs")
def forget(func: Callable[..., Any], *xs: Tensor) -> Any:
    """`func(*xs)`, keeping none of the values in between: the backward calls `func` again.

    `func` returns a Variable or a tuple of them. Parameters and other Variables that it uses get their
    gradients too, at every order. `dropout` and `gaussian` repeat their draws in the second call. In all else
    `func` must do the same each time, and can read `config.in_recomputing` to skip its side effects.
    """
    if not callable(func):
        raise bad_type("forget", "func", "be callable", type(func).__name__)
    inputs = tuple(variable("forget", f"xs[{i}]", x) for i, x in enumerate(xs))
    if config.enable_backprop and inputs:
        draws: list[Any] = []
        with taped(draws, replay=False):
            trace = _Trace(func, inputs)
        node = Forget(func, len(inputs), tuple(y.array for y in trace.outputs), draws)
        outputs = node.apply((*inputs, *trace.captured))
    else:
        outputs = _outputs(func(*inputs))
    return outputs[0] if len(outputs) == 1 else outputs


def _outputs(result: Any) -> Variables:
    outputs: Sequence[Any] = result if isinstance(result, tuple) and result else (result,)
    for y in outputs:
        if not isinstance(y, Variable):
            raise bad_type("forget", "func", "return a Variable or a tuple of them", type(y).__name__)
    return tuple(outputs)
