"""Optimizers: `setup(link)` once, then `update()` after each backward."""

from minigrad.optimizers.methods import SGD, Adam, MomentumSGD

__all__ = ["SGD", "Adam", "MomentumSGD"]
