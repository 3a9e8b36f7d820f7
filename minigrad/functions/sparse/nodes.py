"""Each of these maps is linear, and its backward is its transpose."""

from minigrad.engine import Arrays, Gradients, Indexes, Op, Variables
from minigrad.functions.sparse import kernels
from minigrad.functions.sparse.patterns import Members, Picks


class Gather(Op):
    def __init__(self, picks: Picks) -> None:
        self.picks = picks

    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(inputs[0]).gather(inputs[0], self.picks),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Scatter(self.picks).apply(grads)


class Scatter(Op):
    def __init__(self, picks: Picks) -> None:
        self.picks = picks

    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(inputs[0]).scatter(inputs[0], self.picks),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Gather(self.picks).apply(grads)


class SumMembers(Op):
    """On matrices, whose rows are the members."""

    def __init__(self, members: Members) -> None:
        self.members = members

    def forward(self, inputs: Arrays) -> Arrays:
        return (kernels(inputs[0]).sum_members(inputs[0], self.members),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return SumMembers(self.members.transposed).apply(grads)
