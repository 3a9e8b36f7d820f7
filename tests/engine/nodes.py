"""Small FunctionNodes for tests."""

from minigrad import FunctionNode


def node(forward, backward=None, **attributes):
    """A FunctionNode called Custom, made of two functions."""
    methods = {"forward": forward} | ({"backward": backward} if backward else {})
    return type("Custom", (FunctionNode,), methods | attributes)()


def linear_op(factor, gradient, **attributes):
    """The op `x * factor`, whose backward is `gradient` of the output's gradient."""
    methods = (lambda self, inputs: (inputs[0] * factor,)), (lambda self, indexes, gys: (gradient(*gys),))
    return lambda x: node(*methods, **attributes).apply((x,))[0]
