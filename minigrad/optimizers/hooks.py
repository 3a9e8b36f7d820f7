"""Hooks that change gradients before an update. Pass them to `add_hook`."""

import math

from minigrad._errors import bad_type, positive, real
from minigrad.backends.devices import Array, array_module, is_cuda, sum_dtype, widen
from minigrad.backends.placement import device_scope
from minigrad.engine import loss_scale
from minigrad.links.parameter import Parameter
from minigrad.optimizers.base import Optimizer, unfrozen
from minigrad.optimizers.kernels import kernels
from minigrad.optimizers.rules import UpdateRule, copy_gradient

__all__ = ["GradientClipping", "WeightDecay"]


class WeightDecay:
    """Weight decay: `g += rate * w`, the gradient of the penalty `rate / 2 * sum(w**2)`.

    Add it to an optimizer for all parameters, or to `param.update_rule` for one. `rate` may be assigned.
    """

    name = "WeightDecay"
    timing = "pre"
    call_for_each_param = True
    _never_writes = True

    def __init__(self, rate: float) -> None:
        self.rate = real(self.name, "rate", rate)

    def __call__(self, rule: UpdateRule, param: Parameter) -> None:
        if param.array is None or param.grad is None:
            return
        rate = real(self.name, "rate", self.rate) * loss_scale(param)
        with device_scope(param.array):
            weights = _flat(param.array)
            copy_gradient(param)
            gradient = param.grad
            if gradient.dtype == weights.dtype and gradient.size == weights.size:
                # A step of SGD with the roles swapped: one pass, and no temporary array.
                kernels(weights).sgd(gradient.reshape(-1), weights, -rate)
            else:
                gradient += rate * weights.reshape(param.shape)


class GradientClipping:
    """Scale all gradients by one factor, so that their joint Euclidean norm is at most `threshold`.

    Add it to an optimizer. The norm is summed in float64, over the parameters that are not frozen,
    and after a loss scale is divided out. `threshold` may be assigned.
    """

    name = "GradientClipping"
    timing = "pre"
    _never_writes = True

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold if threshold == math.inf else positive(self.name, "threshold", threshold)

    def __call__(self, opt: Optimizer, param: None = None) -> None:
        if param is not None:
            raise bad_type(self.name, "the hook", "be added to an optimizer", "an update rule")
        params = [p for p in unfrozen(opt._paths()) if p.grad is not None]
        if not params or self.threshold == math.inf:
            return
        threshold, device = positive(self.name, "threshold", self.threshold), params[0].device
        squares = [device.send(_squared_norm(p)) for p in params]
        with device_scope(squares[0]):
            factor = threshold / device.xp.maximum(device.xp.sqrt(sum(squares)), threshold)
        # On a GPU, looking at the factor would wait for all the work before it.
        if not is_cuda(factor) and factor == 1:
            return
        for p in params:
            with device_scope(p.array):
                scaled = widen(p.grad) * p.device.send(factor).astype(sum_dtype(p.dtype))
                p.grad = scaled.astype(p.dtype, copy=False)


def _squared_norm(param: Parameter) -> Array:
    with device_scope(param.grad):
        total = kernels(param.grad).squared_norm(_flat(param.grad))
        return total if loss_scale(param) == 1 else total / loss_scale(param) ** 2


def _flat(array: Array) -> Array:
    return array_module(array).ascontiguousarray(widen(array)).reshape(-1)
