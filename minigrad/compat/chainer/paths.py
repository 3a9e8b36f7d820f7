"""The import paths that have no file of their own. Programs and pickles use them.

Each is another name for the module that holds its names.
"""

import importlib
import sys
import types

# For each path in `minigrad`: its module, and then any names of `minigrad` that it offers too.
_MODULES = {
    "array_function": "compat.chainer.array_function",
    "backend": "compat.chainer.backend",
    "backprop": "engine.backprop grad",
    "configuration": "backends.settings",
    "cuda": "compat.chainer.cuda",
    "distributed": "training.distributed",
    "function": "engine.function Function FunctionNode force_backprop_mode no_backprop_mode",
    "function_node": "engine.function FunctionNode grad",
    "initializer": "links.initializer",
    "initializers": "links.initializers",
    "iterators": "training.iterators",
    "link": "links.link",
    "optimizer": "compat.chainer.optimizer",
    "optimizer_hooks": "optimizers.hooks",
    "parameter": "links.parameter",
    "reporter": "links.reporter",
    "serializer": "serializers.protocol",
    "sequential": "links.link",
    "utils": "compat.chainer.utils",
    "utils.argument": "compat.chainer.utils.argument",
    "utils.conv": "compat.chainer.utils.conv",
    "utils.type_check": "compat.chainer.utils.type_check",
    "variable": "engine.variable Parameter Variable as_array as_variable",
}
# Chainer has a module for each function and link.
# For each of Chainer's packages: the module that stands in for its submodules, and their names.
_PATHS = {
    "backends": ("cuda", "cuda"),
    "dataset": ("dataset", "convert dataset_mixin iterator"),
    "functions.activation": (
        "functions",
        "elu leaky_relu log_softmax prelu relu sigmoid softmax softplus tanh",
    ),
    "functions.array": (
        "functions",
        "broadcast cast concat depth2space expand_dims flatten get_item hstack pad repeat reshape "
        "resize_images rollaxis scatter_add select_item separate space2depth split_axis squeeze stack "
        "spatial_transformer_grid spatial_transformer_sampler swapaxes tile transpose vstack where",
    ),
    "functions.connection": (
        "functions",
        "convolution_2d convolution_nd deconvolution_2d deconvolution_nd dilated_convolution_2d embed_id "
        "deformable_convolution_2d_sampler linear",
    ),
    "functions.evaluation": ("functions", "accuracy"),
    "functions.loss": (
        "functions",
        "huber_loss mean_absolute_error mean_squared_error sigmoid_cross_entropy softmax_cross_entropy",
    ),
    "functions.math": (
        "functions",
        "average batch_l2_norm_squared bias clip einsum exponential identity logarithm_1p logsumexp matmul "
        "maximum minimum minmax scale sqrt square sum trigonometric",
    ),
    "functions.noise": ("functions", "dropout gaussian"),
    "functions.normalization": (
        "functions",
        "batch_normalization group_normalization l2_normalization layer_normalization "
        "local_response_normalization",
    ),
    "functions.pooling": (
        "functions",
        "average_pooling_2d average_pooling_nd max_pooling_2d max_pooling_nd roi_average_align_2d "
        "roi_average_pooling_2d roi_max_align_2d roi_max_pooling_2d roi_pooling_2d unpooling_2d "
        "upsampling_2d",
    ),
    "initializers": ("initializers", "constant normal orthogonal uniform"),
    "iterators": ("iterators", "multiprocess_iterator multithread_iterator serial_iterator"),
    "links.activation": ("links", "prelu"),
    "links.connection": (
        "links",
        "bias convolution_2d convolution_nd deconvolution_2d deconvolution_nd dilated_convolution_2d "
        "deformable_convolution_2d embed_id linear scale",
    ),
    "links.model": ("links", "classifier"),
    "links.normalization": ("links", "batch_normalization group_normalization layer_normalization"),
    "serializers": ("serializers", "npz"),
    "utils": ("utils.conv", "conv_nd"),
}
# The same for the packages that `import minigrad` does not load. Only `install` adds these.
_TRAINING_PATHS = {
    "datasets": (
        "datasets",
        "concatenated_dataset dict_dataset image_dataset sub_dataset transform_dataset tuple_dataset",
    ),
    "training": ("training", "trigger updater util"),
    "training.extensions": (
        "training.extensions",
        "computational_graph exponential_shift fail_on_nonnumber linear_shift log_report plot_report "
        "print_report progress_bar value_observation",
    ),
    "training.triggers": (
        "training.triggers",
        "early_stopping_trigger interval_trigger manual_schedule_trigger minmax_value_trigger",
    ),
    "training.updaters": ("training.updaters", "standard_updater"),
}


def register(path: str, module: types.ModuleType) -> None:
    parent, _, name = path.rpartition(".")
    sys.modules[path] = module
    vars(sys.modules[parent]).setdefault(name, module)  # A function of that name stays what it is.


def add_paths() -> None:
    for path, entry in _MODULES.items():
        target, *offered = entry.split()
        module = importlib.import_module(f"minigrad.{target}")
        if offered:  # In a copy, so that the engine does not get them.
            namespace = vars(module) | {name: getattr(sys.modules["minigrad"], name) for name in offered}
            module = types.ModuleType(path)
            vars(module).update(namespace, __name__=f"minigrad.{path}", __all__=offered)
        register(f"minigrad.{path}", module)
    _add_packages(_PATHS)


def add_training_paths() -> None:
    for package in [*_TRAINING_PATHS, "training.trainer"]:
        importlib.import_module(f"minigrad.{package}")
    _add_packages(_TRAINING_PATHS)


def _add_packages(table: dict[str, tuple[str, str]]) -> None:
    for package, (target, names) in table.items():
        path = f"minigrad.{package}"
        if path not in sys.modules:
            register(path, types.ModuleType(path))
        for name in names.split():
            register(f"{path}.{name}", sys.modules[f"minigrad.{target}"])
