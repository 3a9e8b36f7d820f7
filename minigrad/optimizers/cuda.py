"""Updates on a GPU. Inside `together`, all that share a formula, a dtype and a device take one launch."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import cupy
import numpy as np

from minigrad.backends.devices import Array
from minigrad.backends.launch import BLOCK, Source, address, parts, record

UPDATES = Source("optimizers/updates.cu")
_EACH = 4  # as in updates.cu

_square = cupy.ElementwiseKernel("T g", "float64 y", "y = (double)g * (double)g", "minigrad_wide_square")

# The arrays and the numbers of one update.
_Update = tuple[Sequence[Array], Sequence[float]]
_waiting: ContextVar[dict[tuple[str, Any, int], list[_Update]] | None] = ContextVar("waiting", default=None)


@contextlib.contextmanager
def together() -> Iterator[None]:
    waiting: dict[tuple[str, Any, int], list[_Update]] = {}
    token = _waiting.set(waiting)
    try:
        yield
    finally:  # After an error too, as the rules so far have counted their step.
        _waiting.reset(token)
        for (formula, _, device), updates in waiting.items():
            with cupy.cuda.Device(device):
                _launch(formula, updates)


def _update(formula: str, arrays: Sequence[Array], numbers: Sequence[float]) -> None:
    w: Any = arrays[0]
    if (waiting := _waiting.get()) is None:
        _launch(formula, [(arrays, numbers)])
    elif w.size:
        waiting.setdefault((formula, w.dtype, w.device.id), []).append((arrays, numbers))


def _launch(formula: str, updates: list[_Update]) -> None:
    entries, blocks = [], 0
    for arrays, numbers in updates:
        pointers = [*map(address, arrays), 0, 0, 0][:5]
        entries.append(record([blocks, arrays[0].size, *pointers, *[*map(float, numbers), *[0.0] * 6][:7]]))
        blocks += parts(arrays[0].size, BLOCK * _EACH)
    table = cupy.asarray(np.frombuffer(b"".join(map(bytes, entries)), np.int64)) if len(entries) > 1 else None
    UPDATES.launch(formula, arrays[0].dtype, blocks * BLOCK, entries[0], table, len(entries))


def sgd(w: Array, g: Array, lr: float) -> None:
    _update("sgd", (w, g), (lr,))


def momentum(w: Array, g: Array, v: Array, lr: float, momentum: float) -> None:
    _update("momentum", (w, g, v), (lr, momentum))


def adam(w: Array, g: Array, m: Array, v: Array, numbers: tuple[float, ...]) -> None:
    _update("adam", (w, g, m, v), numbers)


def bounded_adam(w: Array, g: Array, m: Array, v: Array, vhat: Array, numbers: tuple[float, ...]) -> None:
    _update("bounded_adam", (w, g, m, v, vhat), numbers)


def rmsprop(w: Array, g: Array, ms: Array, numbers: tuple[float, ...]) -> None:
    _update("rmsprop", (w, g, ms), numbers)


def squared_norm(g: Array) -> Array:
    return _square(g).sum()
