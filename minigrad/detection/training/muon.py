"""The Muon update rule: momentum that is orthogonalized by Newton-Schulz iterations."""

import math
from typing import Any

import minigrad
import minigrad.functions as F

from ..model.boxes import Array

MOMENTUM = 0.9
# Each iteration maps a singular value s to a*s + b*s**3 + c*s**5, which drives small ones quickly to near 1.
A, B, C = 3.4445, -4.775, 2.0315
ITERATIONS = 4


class MuonRule(minigrad.UpdateRule):
    """Muon, at `factor` times its optimizer's `alpha`. At 1 its steps are about as long as Adam's."""

    def __init__(self, parent_hyperparam: Any, factor: float) -> None:
        super().__init__(parent_hyperparam)
        self.factor = factor

    def init_state(self, param: minigrad.Parameter) -> None:
        self.state["m"] = param.xp.zeros(param.shape, param.dtype)

    def update_core(self, param: minigrad.Parameter) -> None:
        momentum = self.state["m"]
        momentum *= MOMENTUM
        momentum += param.grad
        nesterov = (param.grad + MOMENTUM * momentum).reshape(len(momentum), -1)
        rate = self.hyperparam.alpha * self.factor * 0.2 * math.sqrt(max(nesterov.shape))
        param.array -= (rate * orthogonalized(nesterov, param.xp)).reshape(param.shape)


def orthogonalized(matrix: Array, xp: Any) -> Array:
    """A matrix with the same singular vectors, and all but the smallest singular values near 1."""

    def product(a: Array, b: Array) -> Array:
        return F.matmul(a, b).array

    # So that its fourth powers neither overflow nor vanish.
    matrix = matrix / (abs(matrix).max() + 1e-30)
    # A layer has far fewer rows than columns, so the iterations work on this small square.
    gram = product(matrix, matrix.T)
    bound = xp.sqrt((gram * gram).sum()) + 1e-30  # of its eigenvalues
    gram, identity = gram / bound, xp.eye(len(gram), dtype=gram.dtype)

    def polynomial(gram: Array) -> Array:
        return A * identity + B * gram + C * product(gram, gram)

    step = polynomial(gram)
    transform = step * (1 / xp.sqrt(bound))
    for _ in range(ITERATIONS - 1):
        gram = product(product(step, gram), step)
        step = polynomial(gram)
        transform = product(step, transform)
    return product(transform, matrix)
