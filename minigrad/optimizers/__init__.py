"""Optimizers: `setup(link)` once, then `update()` after each backward."""

from minigrad.optimizers.methods import SGD, Adam, AdamW, AMSGrad, MomentumSGD, RMSprop

__all__ = ["SGD", "AMSGrad", "Adam", "AdamW", "MomentumSGD", "RMSprop"]
