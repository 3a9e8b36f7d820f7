"""A small define-by-run autograd framework whose ops can be differentiated to any order."""

from minigrad import (
    _absent,
    compat,
    cuda,
    distributed,
    functions,
    gradient_check,
    initializers,
    links,
    optimizer,
    optimizer_hooks,
    optimizers,
    serializers,
    testing,
)
from minigrad import backprop as backprop  # For Variable.backward. Not public.
from minigrad.backends.placement import get_device, using_device
from minigrad.backprop import grad
from minigrad.configuration import (
    config,
    force_backprop_mode,
    get_dtype,
    global_config,
    is_debug,
    no_backprop_mode,
    set_debug,
    using_config,
)
from minigrad.function import FunctionNode
from minigrad.link import Chain, ChainList, Link
from minigrad.optimizer import GradientMethod, Optimizer, UpdateRule
from minigrad.parameter import Parameter
from minigrad.sequential import Sequential
from minigrad.variable import Variable, as_array, as_variable

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "ChainList",
    "FunctionNode",
    "GradientMethod",
    "Link",
    "Optimizer",
    "Parameter",
    "Sequential",
    "UpdateRule",
    "Variable",
    "as_array",
    "as_variable",
    "compat",
    "config",
    "cuda",
    "distributed",
    "force_backprop_mode",
    "functions",
    "get_device",
    "get_dtype",
    "global_config",
    "grad",
    "gradient_check",
    "initializers",
    "is_debug",
    "links",
    "no_backprop_mode",
    "optimizer",
    "optimizer_hooks",
    "optimizers",
    "serializers",
    "set_debug",
    "testing",
    "using_config",
    "using_device",
]

_absent.install()
