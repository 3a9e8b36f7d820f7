"""Errors for the parts of Chainer that minigrad leaves out."""

from typing import NoReturn

from minigrad._errors import CHAINERX, out_of_scope

# A subject, and a remedy.
Reason = tuple[str, str]

DOWNLOADS = "Downloads are", " Read the data yourself, into a datasets.TupleDataset or any sequence."
TESTS = "Chainer's test helpers are", " Use pytest's."
_TABLES = "Chainer's tabular data sets are", " Use datasets.DictDataset."
_TRANSFER = "Chainer's asynchronous transfers and DALI are", " Use iterators.MultiprocessIterator."
_RECURRENT = "Chainer's recurrent links and functions are", " Build a cell from links.Linear."
_ZOO = "Chainer's model zoo is", " Define the model, and open its weights with serializers.load_npz."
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
MODULES = set(_TABLE)


def no_attribute(module: str, name: str) -> NoReturn:
    """Raise the AttributeError of a module's `__getattr__`, with the reason if the name is out of scope."""
    if reason := _REASONS.get(f"{module}.{name}"):
        raise AttributeError(out_of_scope(f"{module}.{name}", reason))
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def check_import(path: str) -> None:
    if path in _REASONS:
        raise ImportError(out_of_scope(path, _REASONS[path]), name=path)
