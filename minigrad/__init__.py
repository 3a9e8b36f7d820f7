"""A small define-by-run autograd framework whose ops can be differentiated to any order."""

from minigrad import (
    _absent,
    _aliases,
    backend,
    compat,
    computational_graph,
    cuda,
    dataset,
    distributed,
    functions,
    gradient_check,
    initializer,
    initializers,
    iterators,
    links,
    optimizer,
    optimizer_hooks,
    optimizers,
    reporter,
    serializers,
    testing,
    utils,
)
from minigrad import backprop as backprop  # For Variable.backward. Not public.
from minigrad.array_function import Function
from minigrad.backends.placement import get_device, using_device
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
from minigrad.function_node import FunctionNode, grad
from minigrad.initializer import Initializer
from minigrad.link import Chain, ChainList, Link
from minigrad.optimizer import GradientMethod, Optimizer, UpdateRule
from minigrad.parameter import Parameter
from minigrad.reporter import Reporter, get_current_reporter, report, report_scope
from minigrad.sequential import Sequential
from minigrad.variable import Variable, as_array, as_variable

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "ChainList",
    "Function",
    "FunctionNode",
    "GradientMethod",
    "Initializer",
    "Link",
    "Optimizer",
    "Parameter",
    "Reporter",
    "Sequential",
    "UpdateRule",
    "Variable",
    "as_array",
    "as_variable",
    "backend",
    "compat",
    "computational_graph",
    "config",
    "cuda",
    "dataset",
    "distributed",
    "force_backprop_mode",
    "functions",
    "get_current_reporter",
    "get_device",
    "get_dtype",
    "global_config",
    "grad",
    "gradient_check",
    "initializer",
    "initializers",
    "is_debug",
    "iterators",
    "links",
    "no_backprop_mode",
    "optimizer",
    "optimizer_hooks",
    "optimizers",
    "report",
    "report_scope",
    "reporter",
    "serializers",
    "set_debug",
    "testing",
    "using_config",
    "using_device",
    "utils",
]

_aliases.install()
_absent.install()
