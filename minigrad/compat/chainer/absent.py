"""Errors for the parts of Chainer that minigrad leaves out."""

import functools
import sys
from typing import NoReturn

# A subject, and a remedy.
Reason = tuple[str, str]

DOWNLOADS = "Downloads are", " Read the data yourself, into a datasets.TupleDataset or any sequence."
TESTS = "Chainer's test helpers are", " Use pytest's."
_TABLES = "Chainer's tabular data sets are", " Use datasets.DictDataset."
_TRANSFER = "Chainer's asynchronous transfers and DALI are", " Use iterators.MultiprocessIterator."
_RECURRENT = "Chainer's recurrent links and functions are", " Build a cell from links.Linear."
_ZOO = "Chainer's model zoo is", " Define the model, and open its weights with serializers.load_npz."
CHAINERX = "ChainerX is", " Arrays are NumPy's or CuPy's."
_HOOKS = "Chainer's link and function hooks are", " Override the link's forward."

DATA_SETS = (
    "get_cifar10 get_cifar100 get_fashion_mnist get_kuzushiji_mnist get_mnist get_ptb_words "
    "get_ptb_words_vocabulary get_svhn"
)

_TABLE = {
    "minigrad": {
        CHAINERX: "chainerx",
        _HOOKS: "FunctionHook LinkHook function_hook function_hooks link_hook link_hooks",
    },
    "minigrad.backend": {CHAINERX: "ChainerxDevice from_chx to_chx"},
    "minigrad.dataset": {
        DOWNLOADS: "cache_or_load_file cached_download download get_dataset_directory get_dataset_root "
        "set_dataset_root",
        _TABLES: "TabularDataset tabular",
        _TRANSFER: "ConcatWithAsyncTransfer",
    },
    "minigrad.datasets": {DOWNLOADS: DATA_SETS},
    "minigrad.functions": {
        _RECURRENT: "lstm n_step_bigru n_step_bilstm n_step_birnn n_step_gru n_step_lstm n_step_rnn rnn "
        "slstm tree_lstm"
    },
    "minigrad.iterators": {_TRANSFER: "DaliIterator"},
    "minigrad.links": {
        _RECURRENT: "ChildSumTreeLSTM GRU LSTM NStepBiGRU NStepBiLSTM NStepBiRNNReLU NStepBiRNNTanh NStepGRU "
        "NStepLSTM NStepRNNReLU NStepRNNTanh NaryTreeLSTM StatefulGRU StatefulMGU StatefulPeepholeLSTM "
        "StatefulZoneoutLSTM StatelessGRU StatelessLSTM StatelessMGU rnn",
        _ZOO: "GoogLeNet ResNet50Layers ResNet101Layers ResNet152Layers VGG16Layers VGG19Layers caffe",
    },
    "minigrad.links.model": {_ZOO: "vision"},
}
_REASONS = {
    f"{module}.{name}": reason
    for module, groups in _TABLE.items()
    for reason, names in groups.items()
    for name in names.split()
}
# A package is searched under the name of its file, which may not be the one in the table.
_PUBLIC_NAMES: dict[str, str] = {}


def message(name: str, reason: Reason) -> str:
    subject, remedy = reason
    return f'{name}: {subject} out of minigrad\'s scope.{remedy} See "Coming from Chainer" (docs/chainer.md)'


def no_attribute(module: str, name: str) -> NoReturn:
    """The end of a module's `__getattr__`."""
    if reason := _REASONS.get(f"{module}.{name}"):
        raise AttributeError(message(f"{module}.{name}", reason))
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def no_chainerx(owner: object) -> NoReturn:
    """The methods `to_chx` and `from_chx`."""
    raise NotImplementedError(message(type(owner).__name__, CHAINERX))


class _Finder:
    """`from package import name` discards an AttributeError, but then looks for a submodule of that name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package, _, member = name.rpartition(".")
        if (path := f"{_PUBLIC_NAMES.get(package, package)}.{member}") in _REASONS:
            raise ImportError(message(path, _REASONS[path]), name=name)


def add_errors() -> None:
    sys.meta_path.append(_Finder())
    for name in _TABLE.keys() & sys.modules.keys():
        namespace = vars(sys.modules[name])
        _PUBLIC_NAMES[namespace["__name__"]] = name
        namespace.setdefault("__getattr__", functools.partial(no_attribute, name))
        namespace.setdefault("__path__", [])  # Only a package is searched for submodules.
