"""Moves between devices, as part of a graph."""

import weakref

from minigrad.backends.placement import Device, device_of
from minigrad.configuration import force_backprop_mode
from minigrad.function import Arrays, FunctionNode, Gradients, Indexes, Variables
from minigrad.variable import Variable


class Move(FunctionNode):
    def __init__(self, target: Device) -> None:
        self.target = target

    def forward(self, inputs: Arrays) -> Arrays:
        self.source = device_of(inputs[0])
        return (self.target.send(inputs[0]),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Move(self.source).apply(grads)


def move_in_place(x: Variable, target: Device) -> None:
    """Make `x` the output of a Move, whose input takes its old place in the graph."""
    before = Variable._at(x._node, x.array)
    with force_backprop_mode():
        (after,) = Move(target).apply((before,))
    before._node.variable, after._node.variable = weakref.ref(before), weakref.ref(x)
    x._node, x._array = after._node, after.array
