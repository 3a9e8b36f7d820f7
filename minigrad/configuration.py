"""Settings: process-wide defaults, which each thread may override."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad._errors import bad_value, one_of
from minigrad.backends.devices import float_dtype

__all__ = [
    "config",
    "force_backprop_mode",
    "get_dtype",
    "global_config",
    "is_debug",
    "no_backprop_mode",
    "set_debug",
    "using_config",
]

_CPU_KERNELS = ("auto", "numpy", "numba")
_ALIASES = {"cudnn_deterministic": "deterministic"}


class _Config(threading.local):
    """The settings as this thread sees them. Assign one, or use `using_config`."""

    # The class attributes are the defaults, and an instance attribute is one thread's override.
    train: bool = True
    enable_backprop: bool = True
    dtype: np.dtype[Any] = np.dtype(np.float32)
    debug: bool = False
    deterministic: bool = False
    check_values: bool = True
    cpu_kernels: str = one_of(
        "minigrad", "MINIGRAD_CPU_KERNELS", os.environ.get("MINIGRAD_CPU_KERNELS") or "auto", _CPU_KERNELS
    )
    type_check: bool = True
    keep_graph_on_report: bool = False
    # True while `F.forget` runs its function for the second time.
    in_recomputing: bool = False
    # Chainer programs set these. They do nothing.
    autotune: bool = False
    cudnn_fast_batch_normalization: bool = False
    lazy_grad_sum: bool = False
    use_cudnn: str = "auto"
    use_cudnn_tensor_core: str = "auto"
    use_ideep: str = "never"
    warn_nondeterministic: bool = False

    @property
    def cudnn_deterministic(self) -> bool:
        return self.deterministic

    def __setattr__(self, name: str, value: Any) -> None:
        name = _ALIASES.get(name, name)
        if not hasattr(_Config, name):
            keys = sorted(key for key in vars(_Config) if not key.startswith("_"))
            raise bad_value("config", "the key", f"be one of {keys} or set on global_config", repr(name))
        super().__setattr__(name, _checked(name, value))


class _GlobalConfig:
    """The default settings of all threads. A new name set here becomes a key."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_Config, _ALIASES.get(name, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_Config, _ALIASES.get(name, name), _checked(name, value))


def _checked(name: str, value: Any) -> Any:
    if name == "cpu_kernels":
        return one_of("config", name, value, _CPU_KERNELS)
    if name == "dtype":
        return float_dtype("config", name, value)
    return value


config = _Config()
"""The settings of the current thread, as attributes. `using_config` changes one for a block."""

global_config = _GlobalConfig()
"""The defaults of all threads. A new name that is assigned here becomes a setting."""


@contextlib.contextmanager
def using_config(name: str, value: Any, config: Any = config) -> Iterator[None]:
    """Change one setting inside a `with` block: for this thread, unless `global_config` is given."""
    name = _ALIASES.get(name, name)
    had_value = config is global_config or name in vars(config)
    before = getattr(config, name, None)
    setattr(config, name, value)
    try:
        yield
    finally:
        if had_value:
            setattr(config, name, before)
        else:
            delattr(config, name)


def no_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Record no graph inside a `with` block."""
    return using_config("enable_backprop", False)


def force_backprop_mode() -> contextlib.AbstractContextManager[None]:
    """Record a graph even inside `no_backprop_mode`."""
    return using_config("enable_backprop", True)


def get_dtype(dtype: Any = None, map_mixed16: Any = None) -> np.dtype[Any]:
    """`dtype` as a NumPy dtype, or `config.dtype` for None. There is no mixed16 to map."""
    return config.dtype if dtype is None else np.dtype(dtype)


def is_debug() -> bool:
    """`config.debug`."""
    return config.debug


def set_debug(debug: bool) -> None:
    """Set `config.debug` for this thread."""
    config.debug = debug
