"""The update kernels. Each takes flat arrays of one dtype (weights, gradient, state), and then scalars."""

from typing import TYPE_CHECKING, Protocol

from minigrad.backends.devices import Array
from minigrad.backends.dispatch import Family


class Kernels(Protocol):
    def sgd(self, w: Array, g: Array, lr: float) -> None: ...
    def momentum(self, w: Array, g: Array, v: Array, lr: float, momentum: float) -> None: ...
    def adam(self, w: Array, g: Array, m: Array, v: Array, scalars: tuple[float, ...]) -> None: ...
    def bounded_adam(
        self, w: Array, g: Array, m: Array, v: Array, vhat: Array, scalars: tuple[float, ...]
    ) -> None: ...
    def rmsprop(self, w: Array, g: Array, ms: Array, scalars: tuple[float, ...]) -> None: ...
    def squared_norm(self, g: Array) -> Array: ...


kernels: Family[Kernels] = Family("minigrad.optimizers")

if TYPE_CHECKING:
    from minigrad.optimizers import cpu, cuda, jit

    _: tuple[Kernels, ...] = cpu, jit, cuda
