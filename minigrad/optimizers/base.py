"""What every optimizer shares: finding the parameters, calling hooks and counting steps."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Self

from minigrad._errors import bad_type
from minigrad.backends.devices import is_cuda
from minigrad.backends.placement import Scope, device_scope, using_device
from minigrad.engine import Variable
from minigrad.links.link import Link
from minigrad.links.parameter import Parameter
from minigrad.links.slots import Slot, attribute_slot
from minigrad.optimizers.hookable import Hook, Hookable
from minigrad.optimizers.hyperparameters import Hyperparameter
from minigrad.optimizers.kernels import kernels
from minigrad.optimizers.rules import UpdateRule

__all__ = ["Optimizer", "UpdateRule"]


class Optimizer(Hookable):
    """Updates the parameters of the link `target`. `t` counts the steps, and `epoch` calls of `new_epoch`.

    Its hyperparameters are attributes, of itself and of `hyperparam`, and may be assigned between steps.
    An optimizer of your own fills `hyperparam` and defines `create_update_rule`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hyperparam = Hyperparameter()
        self.target: Link | None = None
        self.t = 0
        self.epoch = 0

    def create_update_rule(self) -> UpdateRule:
        """A new rule for one parameter, whose hyperparameters default to this optimizer's."""
        raise NotImplementedError(f"{type(self).__name__} defines no create_update_rule")

    def setup(self, link: Link) -> Self:
        """Start training `link`, with fresh state and no hooks. Each parameter gets a new `update_rule`."""
        if not isinstance(link, Link):
            raise bad_type(type(self).__name__, "link", "be a Link", type(link).__name__)
        params = link._trainable(type(self).__name__)
        self.target, self.t, self.epoch, self._hooks = link, 0, 0, {}
        for _, param in params:
            param.update_rule = self.create_update_rule()
        return self

    def add_hook(self, hook: Hook, name: str | None = None, timing: str = "auto") -> None:
        self._link()  # A later setup would drop the hook.
        super().add_hook(hook, name, timing)

    def new_epoch(self) -> None:
        """Add one to `epoch`."""
        self.epoch += 1

    def update(self, lossfun: Callable[..., Variable] | None = None, *args: Any, **kwds: Any) -> None:
        """Take one step. With `lossfun`, first replace the gradients by those of `lossfun(*args, **kwds)`.

        A gradient of None becomes zeros. A tied parameter is updated once, and one that has no shape
        yet is left for later.
        """
        link = self._link()
        if lossfun is not None:
            loss = lossfun(*args, **kwds)
            link.cleargrads()
            loss.backward()
            del loss  # Frees the graph before any state is allocated.
        paths = self._paths()
        for param, path in paths.items():
            if (rule := self._rule(param)).enabled:
                rule._check(type(self).__name__, path, param)
        self.call_hooks("pre")
        self.t += 1
        with self._together(list(paths)):
            for param in paths:
                if (rule := self._rule(param)).enabled:
                    _fill_gradients([param])
                    rule.update(param)
        self.call_hooks("post")

    def call_hooks(self, timing: str = "pre") -> None:
        """Run the optimizer's own "pre" or "post" hooks, as `update` does."""
        for hook in self._hooks_at(timing):
            params = self._paths()
            _fill_gradients(params)
            if getattr(hook, "call_for_each_param", False):
                for param in params:
                    with device_scope(param.array):
                        hook(self._rule(param), param)
            else:
                with using_device(self._link().device):
                    hook(self)

    def _together(self, params: list[Parameter]) -> Scope:
        """A GPU updates all in one launch, if no update looks at the result of one or shares its memory."""
        if not params or not is_cuda(params[0].array):
            return contextlib.nullcontext()
        params = [param for param in params if self._rule(param).enabled]
        memories = {id(param.array if param.array.base is None else param.array.base) for param in params}
        if params and len(memories) == len(params) and all(self._rule(p)._can_wait(p) for p in params):
            return kernels(params[0].array).together()
        return contextlib.nullcontext()

    def _paths(self) -> dict[Parameter, str]:
        """Each parameter that has a shape, once."""
        pairs = self._link()._trainable(type(self).__name__)
        return {param: path for path, param in pairs if param.is_initialized}

    def _rule(self, param: Parameter) -> UpdateRule:
        # A link that was added after setup has parameters with no rule yet.
        if param.update_rule is None:
            param.update_rule = self.create_update_rule()
        return param.update_rule

    def _link(self) -> Link:
        if self.target is None:
            raise RuntimeError(f"{type(self).__name__}: call setup(link) first")
        return self.target

    def _slots(self) -> dict[str, Slot]:
        slots = {name: attribute_slot(self, name) for name in ("t", "epoch")}
        for path, param in self._link()._trainable(type(self).__name__):
            slots |= self._rule(param)._slots(f"{path[1:]}/", param)
        return slots


def _fill_gradients(params: Iterable[Parameter]) -> None:
    for param in params:
        if param.grad is None:
            with device_scope(param.array):
                param.grad = param.xp.zeros(param.shape, param.dtype)
