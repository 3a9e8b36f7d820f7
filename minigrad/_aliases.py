"""Chainer's module paths, for names that live elsewhere here.

Chainer has a module for each function and link, and programs import from those. Each such path is another
name for the public module that holds them all.
"""

import sys
import types

import minigrad

# For each of Chainer's packages: the module that stands in for its submodules, and their names.
_PATHS = {
    "backends": ("cuda", "cuda"),
    "dataset": ("dataset", "convert"),
    "functions.activation": ("functions", "elu leaky_relu log_softmax relu sigmoid softmax softplus tanh"),
    "functions.array": (
        "functions",
        "broadcast cast concat depth2space expand_dims flatten get_item hstack pad repeat reshape "
        "resize_images rollaxis scatter_add select_item separate space2depth split_axis squeeze stack "
        "swapaxes tile transpose vstack where",
    ),
    "functions.connection": (
        "functions",
        "convolution_2d convolution_nd deconvolution_2d deconvolution_nd dilated_convolution_2d embed_id "
        "linear",
    ),
    "functions.evaluation": ("functions", "accuracy"),
    "functions.loss": (
        "functions",
        "huber_loss mean_absolute_error mean_squared_error sigmoid_cross_entropy softmax_cross_entropy",
    ),
    "functions.math": (
        "functions",
        "average batch_l2_norm_squared bias clip exponential identity logarithm_1p logsumexp matmul maximum "
        "minimum minmax scale sqrt square sum trigonometric",
    ),
    "functions.noise": ("functions", "dropout gaussian"),
    "functions.normalization": (
        "functions",
        "batch_normalization group_normalization l2_normalization layer_normalization",
    ),
    "functions.pooling": (
        "functions",
        "average_pooling_2d average_pooling_nd max_pooling_2d max_pooling_nd roi_average_align_2d "
        "roi_average_pooling_2d roi_max_align_2d roi_max_pooling_2d roi_pooling_2d unpooling_2d",
    ),
    "initializers": ("initializers", "constant normal orthogonal uniform"),
    "iterators": ("iterators", "serial_iterator"),
    "links.connection": (
        "links",
        "bias convolution_2d convolution_nd deconvolution_2d deconvolution_nd dilated_convolution_2d "
        "embed_id linear scale",
    ),
    "links.model": ("links", "classifier"),
    "links.normalization": ("links", "batch_normalization group_normalization layer_normalization"),
    "utils": ("utils.conv", "conv_nd"),
}
# Names that Chainer also offers in these modules, which come too early in the order of imports to have them.
_NAMES = {"function": "Function force_backprop_mode no_backprop_mode", "variable": "Parameter"}


def _register(path: str, module: types.ModuleType) -> None:
    parent, _, name = path.rpartition(".")
    sys.modules[path] = module
    vars(sys.modules[parent]).setdefault(name, module)  # A function of that name stays what it is.


def install() -> None:
    for package, (target, names) in _PATHS.items():
        path = f"minigrad.{package}"
        if path not in sys.modules:
            _register(path, types.ModuleType(path))
        for name in names.split():
            _register(f"{path}.{name}", sys.modules[f"minigrad.{target}"])
    for module, names in _NAMES.items():
        vars(getattr(minigrad, module)).update({name: getattr(minigrad, name) for name in names.split()})
