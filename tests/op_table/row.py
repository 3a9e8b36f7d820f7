"""What a row of the op table holds."""

import dataclasses
import math
import zlib
from collections.abc import Callable

import numpy as np


class Call:
    """Arrays that are passed by position, and options that are passed by name.

    The floating arrays are the differentiable inputs. They are float64 here, and tests convert them.
    """

    def __init__(self, *inputs, **options):
        self.inputs, self.options = inputs, options


@dataclasses.dataclass
class Bad:
    call: Call
    error: type
    pattern: str
    cpu_only: bool = False


@dataclasses.dataclass(eq=False)
class Row:
    name: str  # The op's, and after a colon what tells its rows apart.
    op: Callable
    # Takes float64 arrays and shares no code with minigrad.
    reference: Callable
    samples: list[Call]
    empty: list[Call]
    bad: list[Bad]
    # For ops with kernels of their own: inputs that are cut into several blocks at the real block sizes.
    # They are too large for the reference, and are compared between the implementations.
    large: list[Call] = dataclasses.field(default_factory=list)

    @property
    def op_name(self):
        return self.name.partition(":")[0]


def _rng(shape, salt):
    # Seeded by the request, so that adding a sample changes no other.
    return np.random.default_rng(zlib.crc32(repr((shape, salt)).encode()))


def normal(*shape, salt=0):
    return np.asarray(_rng(shape, salt).standard_normal(shape))


def positive(*shape, salt=0):
    return np.asarray(_rng(shape, salt).uniform(0.5, 2, shape))


def distinct(*shape):
    """Values in (-2, 2) that are apart from each other and from 0, so that max and abs are smooth there."""
    count = math.prod(shape)
    return ((_rng(shape, 0).permutation(count) - count // 2 + 0.37) * 4 / (count + 1)).reshape(shape)


def labels(classes, *shape):
    return _rng(shape, classes).integers(classes, size=shape).astype(np.int32)
