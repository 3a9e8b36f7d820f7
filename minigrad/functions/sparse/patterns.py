"""Which inputs each output reads."""

from typing import NamedTuple

from minigrad.backends.caching import cached_property
from minigrad.backends.devices import Array, Shape, array_module


class Picks(NamedTuple):
    """Each value of an output of (R, C, ...) comes from one place of its own channel, in a map of `shape`."""

    shape: Shape  # (N, C, ...)
    images: Array  # (R,)
    cells: Array  # int32, (R, ..., C): a flat index into the spatial axes, or -1 for none
    # For 2-D maps, (2, R, ..., C): how far down and across from the cell a bilinear sample lies.
    fractions: Array | None = None


class Members:
    """Row `targets[i]` of the output gets `weights[i]` times row `sources[i]` of the input.

    `shape` counts the rows of the output and of the input. The members are kept in order of target, and
    those of one target, a *run*, in the order given.
    """

    def __init__(self, targets: Array, sources: Array, weights: Array, shape: tuple[int, int]) -> None:
        order = array_module(targets).argsort(targets, kind="stable")
        self.targets, self.sources, self.weights, self.shape = (
            targets[order],
            sources[order],
            weights[order],
            shape,
        )
        self.starts = run_starts(self.targets)

    @cached_property
    def transposed(self) -> "Members":
        return Members(self.sources, self.targets, self.weights, self.shape[::-1])


def run_starts(values: Array) -> Array:
    """Where each run of equal values starts, and then where the last one ends."""
    xp = array_module(values)
    changes = xp.ones(len(values) + 1, bool)
    changes[1:-1] = values[1:] != values[:-1]
    return xp.flatnonzero(changes)
