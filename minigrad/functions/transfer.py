"""Moves between devices, as part of a graph."""

import weakref

from minigrad.backends.placement import Device, device_of
from minigrad.backends.settings import force_backprop_mode
from minigrad.engine import Arrays, Gradients, Indexes, Op, Variable, Variables
from minigrad.engine.variable import variable_at


class Move(Op):
    def __init__(self, target: Device) -> None:
        self.target = target

    def forward(self, inputs: Arrays) -> Arrays:
        self.source = device_of(inputs[0])
        return (self.target.send(inputs[0]),)

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        return Move(self.source).apply(grads)


def move(x: Variable, target: Device) -> Variable:
    return Move(target).apply((x,))[0]


def move_in_place(x: Variable, target: Device) -> None:
    """Make `x` the output of a Move, whose input takes its old place in the graph."""
    before = variable_at(x._node, x.array)
    with force_backprop_mode():
        after = move(before, target)
    before._node.variable, after._node.variable = weakref.ref(before), weakref.ref(x)
    x._node, x._array = after._node, after.array
