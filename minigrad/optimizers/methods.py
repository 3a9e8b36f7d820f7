"""The update formulas. They are Chainer's."""

import math

from minigrad._errors import bad_value, real
from minigrad.backends.devices import Array
from minigrad.backends.dispatch import kernels
from minigrad.optimizers.base import Optimizer

FAMILY = "minigrad.optimizers"


class SGD(Optimizer):
    """`w -= lr * g`."""

    def __init__(self, lr: float = 0.01) -> None:
        self.lr = lr
        super().__init__()

    def _check(self) -> None:
        real("SGD", "lr", self.lr, low=0)

    def _step(self, weights: Array, gradient: Array, t: int, **state: Array) -> None:
        kernels(FAMILY, weights).sgd(weights, gradient, float(self.lr))


class MomentumSGD(Optimizer):
    """`v = momentum * v - lr * g`, then `w += v`. The rate is inside the velocity."""

    _state_names = ("v",)

    def __init__(self, lr: float = 0.01, momentum: float = 0.9) -> None:
        self.lr, self.momentum = lr, momentum
        super().__init__()

    def _check(self) -> None:
        real("MomentumSGD", "lr", self.lr, low=0)
        real("MomentumSGD", "momentum", self.momentum, 0, 1)

    def _step(self, weights: Array, gradient: Array, t: int, **state: Array) -> None:
        kernels(FAMILY, weights).momentum(weights, gradient, state["v"], float(self.lr), float(self.momentum))


class Adam(Optimizer):
    """`w -= eta * (alpha_t * m / (sqrt(v) + eps) + weight_decay_rate * w)`.

    `m` and `v` are the running means of g and g**2, and `alpha_t` is
    `alpha * sqrt(1 - beta2**t) / (1 - beta1**t)`.
    Unlike in PyTorch, `eps` meets the uncorrected `v` and the decay is not scaled by `alpha`.
    """

    _state_names = ("m", "v")

    def __init__(
        self,
        alpha: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        eta: float = 1.0,
        weight_decay_rate: float = 0,
    ) -> None:
        self.alpha, self.beta1, self.beta2, self.eps = alpha, beta1, beta2, eps
        self.eta, self.weight_decay_rate = eta, weight_decay_rate
        super().__init__()

    @property
    def lr(self) -> float:
        """`alpha_t` of the last step. It is read-only, as a schedule must assign `alpha`."""
        return self._alpha_at(max(self.t, 1))

    def _alpha_at(self, t: int) -> float:
        return self.alpha * math.sqrt(1 - self.beta2**t) / (1 - self.beta1**t)

    def _check(self) -> None:
        for name in ("alpha", "eps", "eta", "weight_decay_rate"):
            real("Adam", name, getattr(self, name), low=0)
        for name in ("beta1", "beta2"):
            if not 0 <= real("Adam", name, getattr(self, name)) < 1:
                raise bad_value("Adam", name, "be in [0, 1)", getattr(self, name))

    def _step(self, weights: Array, gradient: Array, t: int, **state: Array) -> None:
        rate, keep = self.eta * self._alpha_at(t), 1 - self.eta * self.weight_decay_rate
        numbers = map(float, (rate, 1 - self.beta1, 1 - self.beta2, self.eps, keep))
        kernels(FAMILY, weights).adam(weights, gradient, state["m"], state["v"], *numbers)
