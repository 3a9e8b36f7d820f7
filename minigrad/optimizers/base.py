"""What every optimizer shares: finding the parameters, counting steps and describing its state."""

import functools
from collections.abc import Callable
from typing import Any, Self

from minigrad._errors import bad_type, bad_value
from minigrad._state import Slot, attribute_slot
from minigrad.backends.devices import Array, is_writable, sum_dtype, widen
from minigrad.backends.placement import beside, one_device
from minigrad.link import Link
from minigrad.parameter import Parameter
from minigrad.variable import Variable


class UpdateRule:
    """One parameter's share of an optimizer. `t` counts its updates, and `enabled = False` stops them."""

    def __init__(self) -> None:
        self.enabled = True
        self.t = 0
        self.state: dict[str, Array] = {}


class Optimizer:
    """Hyperparameters are plain attributes, which may be assigned between steps."""

    _state_names: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.target: Link | None = None
        self.t = 0
        self.epoch = 0
        self._check()

    def _check(self) -> None:
        """Refuse bad hyperparameters."""
        raise NotImplementedError

    def _step(self, weights: Array, gradient: Array, t: int, **state: Array) -> None:
        """Update `weights` and `state` in place. All arrays are flat, and of one dtype, float32 or wider."""
        raise NotImplementedError

    def setup(self, link: Link) -> Self:
        """Start training `link`, from fresh state."""
        if not isinstance(link, Link):
            raise bad_type(type(self).__name__, "link", "be a Link", type(link).__name__)
        self.target, self.t, self.epoch = link, 0, 0
        for param in link.params():
            param.update_rule = UpdateRule()
        return self

    def new_epoch(self) -> None:
        self.epoch += 1

    def update(self, lossfun: Callable[..., Variable] | None = None, *args: Any, **kwargs: Any) -> None:
        """Take one step. With `lossfun`, first replace the gradients by those of `lossfun(*args, **kwargs)`.

        A gradient of None counts as zeros. A tied parameter is updated once, and one that has no shape
        yet is left for later.
        """
        self._check()
        if lossfun is not None:
            loss = lossfun(*args, **kwargs)
            self._link().cleargrads()
            loss.backward()
        paths = {param: path for path, param in self._link().namedparams(include_uninit=False)}
        params = [param for param in paths if _rule(param).enabled]
        for param in params:
            self._check_parameter(paths[param], param)
        self.t += 1
        for param in params:
            with beside(param.array):
                self._update(param)

    def _check_parameter(self, path: str, param: Parameter) -> None:
        if not is_writable(param.array):
            raise bad_value(type(self).__name__, path, "be writable", "a read-only array")
        if param.grad is not None:
            one_device(type(self).__name__, [(path, param.array), (f"grad of {path}", param.grad)])
        for name, array in {"grad": param.grad, **_rule(param).state}.items():
            if array is not None and array.shape != param.shape:
                raise bad_value(
                    type(self).__name__, f"{name} of {path}", f"have shape {param.shape}", array.shape
                )

    def _update(self, param: Parameter) -> None:
        xp, rule = param.xp, _rule(param)
        # float16 cannot hold Adam's squared gradients, so state and arithmetic are at least float32.
        weights = xp.ascontiguousarray(widen(param.array))
        gradient = (
            xp.zeros_like(weights) if param.grad is None else xp.ascontiguousarray(param.grad, weights.dtype)
        )
        if param._loss_scale is not None:
            gradient = gradient / weights.dtype.type(param._loss_scale)
        for name in self._state_names:
            state = rule.state[name] if name in rule.state else xp.zeros(param.shape, weights.dtype)
            rule.state[name] = param.device.send(state).astype(weights.dtype, order="C", copy=False)
        rule.t += 1
        flat = {name: rule.state[name].reshape(-1) for name in self._state_names}
        self._step(weights.reshape(-1), gradient.reshape(-1), rule.t, **flat)
        if weights is not param.array:
            param.array[...] = weights.reshape(param.shape)

    def _link(self) -> Link:
        if self.target is None:
            raise RuntimeError(f"{type(self).__name__}: call setup(link) first")
        return self.target

    def _slots(self) -> dict[str, Slot]:
        slots = {name: attribute_slot(self, name) for name in ("t", "epoch")}
        for path, param in self._link().namedparams():
            rule, counter = _rule(param), f"{path[1:]}/t"
            slots[counter] = attribute_slot(rule, "t")
            dtype, shape = sum_dtype(param.dtype), param._known_shape()
            for name in self._state_names:
                restore = functools.partial(_restore, param, name)
                slots[f"{path[1:]}/{name}"] = Slot(rule.state.get(name), restore, dtype, shape, counter)
        return slots


def _rule(param: Parameter) -> UpdateRule:
    # A link that was added after setup has parameters with no rule yet.
    if param.update_rule is None:
        param.update_rule = UpdateRule()
    return param.update_rule


def _restore(param: Parameter, name: str, array: Array | None) -> None:
    if array is None:
        _rule(param).state.pop(name, None)
    else:
        _rule(param).state[name] = param.device.send(array)
