"""Running statistics."""

from typing import Any, NamedTuple

from minigrad._errors import bad_type, bad_value
from minigrad.backends.devices import Shape, array_module, is_writable
from minigrad.backends.settings import config
from minigrad.engine import Variable
from minigrad.functions._arguments import floats, shaped
from minigrad.functions.normalization import kernels
from minigrad.functions.normalization.nodes import Normalize
from minigrad.functions.normalization.statistics import Statistics


class Running(NamedTuple):
    """Running statistics: arrays, or None, that move in place to `decay * running + (1 - decay) * batch`."""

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

    def update(self, node: Normalize) -> None:
        if config.in_recomputing:  # The first pass has counted this batch.
            return
        given = self.var if self.mean is None else self.mean
        if given is None:
            return
        mean, var = (array_module(given).zeros_like(given) if a is None else a for a in (self.mean, self.var))
        shared = node.grouping.across_batch
        rows = (table[0] if shared else table.sum(0, "float64") / len(table) for table in node.statistics)
        correction = node.count / max(node.count - 1, 1) if self.unbiased else 1.0
        statistics = Statistics(*(row.reshape(given.shape) for row in rows))
        kernels(given).update_running(mean, var, statistics, correction, self.decay)
