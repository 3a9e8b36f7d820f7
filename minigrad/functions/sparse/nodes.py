"""Each of these maps is linear, and its backward is its transpose."""

from minigrad.backends.dispatch import kernels
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.functions.sparse.patterns import Members, Picks

FAMILY = "minigrad.functions.sparse"


class Gather(FunctionNode):
    def __init__(self, picks: Picks) -> None:
        self.picks = picks

    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(FAMILY, inputs[0]).gather(inputs[0], self.picks),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Scatter(self.picks).apply(grads)


class Scatter(FunctionNode):
    def __init__(self, picks: Picks) -> None:
        self.picks = picks

    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(FAMILY, inputs[0]).scatter(inputs[0], self.picks),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Gather(self.picks).apply(grads)


class SumMembers(FunctionNode):
    """On matrices, whose rows are the members."""

    def __init__(self, members: Members) -> None:
        self.members = members

    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(FAMILY, inputs[0]).sum_members(inputs[0], self.members),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return SumMembers(self.members.transposed).apply(grads)
