"""The settings and the methods that Chainer's classes have and minigrad's own do not need."""

from typing import Any

from minigrad.backends import settings
from minigrad.backends.devices import Array
from minigrad.compat.chainer.absent import no_chainerx
from minigrad.compat.chainer.utils.type_check import InTypes, InvalidType
from minigrad.engine import FunctionNode, Variable
from minigrad.links.link import Link

# Only `type_check` does anything.
_SETTINGS = dict.fromkeys(("autotune", "cudnn_fast_batch_normalization", "lazy_grad_sum"), False) | {
    "type_check": True,
    "use_cudnn_tensor_core": "auto",
    "use_ideep": "never",
    "warn_nondeterministic": False,
}


def check_types(node: Any, arrays: list[Array]) -> None:
    try:
        if settings.config.type_check:
            node.check_type_forward(InTypes(arrays))
    except InvalidType as error:
        types = ", ".join("None" if a is None else f"{a.dtype} {a.shape}" for a in arrays)
        error.msg = f"{node.label}: {error}. The inputs are {types}"
        raise


def _check_nothing(self: FunctionNode, in_types: Any) -> None:
    pass


def _note_check(cls: Any, /, **kwargs: Any) -> None:
    super(FunctionNode, cls).__init_subclass__(**kwargs)
    # So that the ops which have no check do not pay for a call.
    cls._check_inputs = None if cls.check_type_forward is _check_nothing else check_types


def add_members() -> None:
    for name, value in _SETTINGS.items():
        setattr(settings.global_config, name, value)
    settings.ALIASES["cudnn_deterministic"] = "deterministic"
    node: Any = FunctionNode
    node.check_type_forward, node.__init_subclass__ = _check_nothing, classmethod(_note_check)
    for owner in list[Any]((Variable, Link)):
        owner.to_chx = owner.from_chx = no_chainerx
