"""Running statistics."""

from typing import Any, NamedTuple

from minigrad._errors import bad_type, bad_value
from minigrad.backends.devices import Array, Shape, is_writable
from minigrad.backends.settings import config
from minigrad.engine import Variable
from minigrad.functions._arguments import floats, shaped
from minigrad.functions.normalization import kernels
from minigrad.functions.normalization.nodes import Normalize


class Running(NamedTuple):
    """Arrays, or None, that move in place to `decay * running + (1 - decay) * batch`."""

    mean: Any
    var: Any
    decay: float
    unbiased: bool

    def check(self, op: str, shape: Shape) -> None:
        for name, array in (("running_mean", self.mean), ("running_var", self.var)):
            if isinstance(array, Variable):
                raise bad_type(op, name, "be an array, as it is updated in place", "a Variable")
            if array is not None and not is_writable(shaped(op, name, floats(op, name, array), shape).array):
                raise bad_value(op, name, "be writable, as it is updated in place", "a read-only array")

    def follow(self, node: Normalize) -> None:
        if config.in_recomputing:  # The first pass has counted this batch.
            return
        if self.mean is not None:
            self._move(self.mean, node, node.statistics.centre + node.statistics.offset)
        if self.var is not None:
            correction = node.count / max(node.count - 1, 1) if self.unbiased else 1
            self._move(self.var, node, node.statistics.variance * correction)

    def _move(self, array: Array, node: Normalize, table: Array) -> None:
        value = table[0] if node.grouping.across_batch else table.sum(0) / len(table)
        kernels(array).decay_toward(array, value.reshape(array.shape), self.decay)
