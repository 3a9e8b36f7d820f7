"""Two fused passes over (N, C, S) arrays that are each other's backward.

A *table* is a float64 array that broadcasts to (N, C): one number for each run of S values. A *centre*
is a constant table in the array's own dtype, subtracted before anything else so that a mean far larger
than the standard deviation costs no accuracy. Any constant would give the same function.
"""

from minigrad.backends.devices import Array
from minigrad.engine import Arrays, FunctionNode, Gradients, Indexes, Op, Variable, Variables
from minigrad.functions.normalization import kernels
from minigrad.functions.shape import cast
from minigrad.functions.sums import sum_to


class Moments(Op):
    """The tables sum(u) and sum(u * v), where u = a - centre_a and v = b - centre_b."""

    def __init__(self, centre_a: Array | None, centre_b: Array | None) -> None:
        self.centres = centre_a, centre_b

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((0, 1))
        a, b = inputs
        return kernels(a).moments(a, self.centres[0], b, self.centres[1])

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        a, b = self.get_retained_inputs()
        zero = a.xp.zeros((1, 1))
        g_sum, g_product = (zero if g is None else g for g in grads)
        if indexes == (0, 1) and self.inputs[0] is self.inputs[1] and self.centres[0] is self.centres[1]:
            # A sum of squares. Both gradients go to one input, so one pass gives their total.
            return Combine(self.centres[0]).apply((g_product * 2, a, g_sum))[0], None
        operands = [(g_product, b, g_sum), (g_product, a, zero)]
        return [Combine(self.centres[1 - i]).apply(operands[i])[0] for i in indexes]


class Combine(Op):
    """`alpha * (a - centre) + shift`, and `+ beta * b` if given. Inputs: alpha, a, shift, beta, b."""

    def __init__(self, centre: Array | None) -> None:
        self.centre = centre

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(range(len(inputs)))
        return (kernels(inputs[1]).combine(self.centre, inputs[0], inputs[1], inputs[2], inputs[3:]),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        inputs, (g,) = self.get_retained_inputs(), grads
        found: dict[int, Variable] = {}
        if 0 in indexes or 2 in indexes:
            found[2], found[0] = Moments(None, self.centre).apply((g, inputs[1]))
        if 3 in indexes:
            _, found[3] = Moments(None, None).apply((g, inputs[4]))
        for i in {1, 4}.intersection(indexes):
            (found[i],) = Combine(None).apply((inputs[i - 1], g, g.xp.zeros((1, 1))))
        return like_inputs(self, indexes, found)


def like_inputs(node: FunctionNode, indexes: Indexes, found: dict[int, Variable]) -> Gradients:
    return [cast(sum_to(found[i], node.inputs[i].shape), node.inputs[i].dtype) for i in indexes]
