"""Layers with a weight `W` and a bias `b`, other than convolutions."""

import math
from collections.abc import Iterable
from typing import Any

from minigrad import functions as F
from minigrad._errors import bad_value, check_flags, integer
from minigrad.backends.devices import PartialShape
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import floats
from minigrad.links import initializers
from minigrad.links.link import Chain, Link
from minigrad.links.parameter import Parameter


class _AffineLink(Link):
    b: Any

    def __init__(
        self,
        inputs: int | None,
        outputs: int,
        partial_shape: PartialShape,
        nobias: bool,
        initialW: Any,
        initial_bias: Any,
    ) -> None:
        super().__init__()
        with self.init_scope():
            self.W = Parameter(initializers.as_initializer(initialW))
            self.W._partial_shape = partial_shape
            # W draws its random numbers before b does, as in Chainer.
            if inputs is not None:
                self._initialize_params(inputs)
            self.b = None if nobias else Parameter(0 if initial_bias is None else initial_bias, outputs)

    def _initialize_params(self, inputs: int, /) -> None:
        """Make `W`. Layers that were derived from Chainer's call and override this, by this name."""
        raise NotImplementedError


class Linear(_AffineLink):
    """`F.linear`, with `W` of shape (out_size, in_size). `Linear(n)` has n outputs and infers its inputs.

    `initialW` (LeCun normal by default) and `initial_bias` (0) are initializers, numbers or arrays.
    """

    def __init__(
        self,
        in_size: int | None,
        out_size: int | None = None,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
    ) -> None:
        check_flags(type(self).__name__, nobias=nobias)
        if out_size is None:
            in_size, out_size = None, in_size
        self.out_size = integer("Linear", "out_size", out_size, least=1)
        self.in_size = in_size
        super().__init__(in_size, self.out_size, (self.out_size, None), nobias, initialW, initial_bias)

    def _initialize_params(self, inputs: int, /) -> None:
        self.W.initialize((self.out_size, integer("Linear", "in_size", inputs, least=1)))

    @property
    def printable_specs(self) -> Iterable[tuple[str, Any]]:
        return {"in_size": self.in_size, "out_size": self.out_size, "nobias": self.b is None}.items()

    def forward(self, x: Tensor, n_batch_axes: int = 1) -> Variable:
        """`x @ W.T + b`. The axes of `x` after the first `n_batch_axes` are flattened to `in_size`."""
        if self.W.array is None:
            x = floats("Linear", "x", x)
            if x.ndim <= integer("Linear", "n_batch_axes", n_batch_axes, least=1):
                raise bad_value("Linear", "x", f"have more than {n_batch_axes} axes", f"shape {x.shape}")
            self._initialize_params(math.prod(x.shape[n_batch_axes:]))
        return F.linear(x, self.W, self.b, n_batch_axes)


class EmbedID(Link):
    """`F.embed_id`: the rows of `W`, which is (in_size, out_size) and standard normal by default.

    The id `ignore_label` gives a row of zeros.
    """

    def __init__(
        self, in_size: int, out_size: int, initialW: Any = None, ignore_label: int | None = None
    ) -> None:
        super().__init__()
        self.ignore_label = ignore_label
        rows = integer("EmbedID", "in_size", in_size, least=1)
        shape = rows, integer("EmbedID", "out_size", out_size, least=1)
        with self.init_scope():
            self.W = Parameter(initializers.Normal(1.0) if initialW is None else initialW, shape)

    @property
    def printable_specs(self) -> Iterable[tuple[str, Any]]:
        return zip(("in_size", "out_size"), self.W.shape)

    def forward(self, x: Tensor) -> Variable:
        return F.embed_id(x, self.W, ignore_label=self.ignore_label)


class PReLU(Link):
    """`F.prelu`, with slopes `W` of `shape` that start at `init`."""

    def __init__(self, shape: Any = (), init: Any = 0.25) -> None:
        super().__init__()
        with self.init_scope():
            self.W = Parameter(init, shape)

    def forward(self, x: Tensor) -> Variable:
        return F.prelu(x, self.W)


class Bias(Link):
    """`F.bias`: adds `b`, whose first axis matches `axis` of x. With no `shape`, b is a second input."""

    def __init__(self, axis: int = 1, shape: Any = None) -> None:
        super().__init__()
        self.axis = axis
        if shape is not None:
            with self.init_scope():
                self.b = Parameter(0, shape)

    def forward(self, *xs: Tensor) -> Variable:
        return F.bias(*_operands(self, "b", xs), self.axis)


class Scale(Chain):
    """`F.scale`: multiplies by `W`, which starts at 1, and with `bias_term` then applies a `Bias`.

    With no `W_shape`, W is a second input, and the bias has `bias_shape`.
    """

    def __init__(
        self, axis: int = 1, W_shape: Any = None, bias_term: bool = False, bias_shape: Any = None
    ) -> None:
        check_flags(type(self).__name__, bias_term=bias_term)
        super().__init__()
        if bias_term and W_shape is None and bias_shape is None:
            raise bad_value("Scale", "bias_shape", "be given for a bias_term with no W_shape", None)
        self.axis = axis
        with self.init_scope():
            if W_shape is not None:
                self.W = Parameter(1, W_shape)
            if bias_term:
                self.bias = Bias(axis, bias_shape if W_shape is None else W_shape)

    def forward(self, *xs: Tensor) -> Variable:
        y = F.scale(*_operands(self, "W", xs), self.axis)
        return self.bias(y) if hasattr(self, "bias") else y


def _operands(link: Link, name: str, xs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    operands = [*xs, getattr(link, name)] if hasattr(link, name) else xs
    if len(operands) != 2:
        raise bad_value(type(link).__name__, "the number of inputs", f"be {2 - hasattr(link, name)}", len(xs))
    return operands[0], operands[1]
