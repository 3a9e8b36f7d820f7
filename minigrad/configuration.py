"""Settings: process-wide defaults, which each thread may override."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad._errors import bad_value, one_of
from minigrad.backends.devices import float_dtype

__all__ = ["config", "force_backprop_mode", "global_config", "no_backprop_mode", "using_config"]

_CPU_KERNELS = ("auto", "numpy", "numba")


class _Config(threading.local):
    """The class attributes are the defaults, and an instance attribute is one thread's override."""

    train: bool = True
    enable_backprop: bool = True
    dtype: np.dtype[Any] = np.dtype(np.float32)
    debug: bool = False
    deterministic: bool = False
    check_values: bool = True
    cpu_kernels: str = one_of(
        "minigrad", "MINIGRAD_CPU_KERNELS", os.environ.get("MINIGRAD_CPU_KERNELS") or "auto", _CPU_KERNELS
    )
    # Chainer programs set these. They do nothing.
    use_cudnn: str = "auto"
    autotune: bool = False
    type_check: bool = True

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(_Config, name):
            keys = sorted(key for key in vars(_Config) if not key.startswith("_"))
            raise bad_value("config", "the key", f"be one of {keys} or set on global_config", repr(name))
        super().__setattr__(name, _checked(name, value))


class _GlobalConfig:
    """Reads and writes the defaults. A new name set here becomes a key."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_Config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_Config, name, _checked(name, value))


def _checked(name: str, value: Any) -> Any:
    if name == "cpu_kernels":
        return one_of("config", name, value, _CPU_KERNELS)
    if name == "dtype":
        return float_dtype("config", name, value)
    return value


config = _Config()
global_config = _GlobalConfig()


@contextlib.contextmanager
def using_config(name: str, value: Any, config: Any = config) -> Iterator[None]:
    """Change one setting inside a `with` block: for this thread, unless `global_config` is given."""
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
