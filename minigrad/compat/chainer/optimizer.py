"""The classes that optimizers are made of, and the hooks under their older names."""

from minigrad.optimizers.base import Optimizer
from minigrad.optimizers.hooks import GradientClipping, WeightDecay
from minigrad.optimizers.hyperparameters import Hyperparameter, HyperparameterProxy
from minigrad.optimizers.rules import UpdateRule

__all__ = [
    "GradientClipping",
    "GradientMethod",
    "Hyperparameter",
    "HyperparameterProxy",
    "Optimizer",
    "UpdateRule",
    "WeightDecay",
]

GradientMethod = Optimizer
"""`Optimizer`. Every optimizer here works from gradients, so Chainer's two base classes are one."""
